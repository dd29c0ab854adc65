"""A worker in a Ray actor: the transport to it, and the actor's class."""

import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from greenroom.workers.service import WorkerService
from greenroom.workers.transport import WorkerCall, WorkerGone, WorkerReply, pickled
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.host import Array

RayMessage = bytes | tuple[bytes, list[Array]]  # Ray passes plain bytes fastest.

EXIT_SECONDS = 5.0
STORED_BYTES = 2**17  # From here on, Ray puts a value in its object store.
_ASIDE = "aside"  # Ray's name for the threads that answer while the model runs.


class RayTransport:
    """Ray starts a cluster of its own when it is used without one, so every use checks first."""

    def __init__(self, needs: Mapping[str, float], start_timeout: float) -> None:
        self._ray: Any = require("ray", extra="ray", needed_for="gr.RayActor")
        if not self._ray.is_initialized():
            raise ConfigError("gr.RayActor needs a cluster. Call ray.init(address=...) first.")
        self._needs = {name: float(amount) for name, amount in needs.items()}
        self._start_timeout = start_timeout
        self._actor: Any = None
        self._replies: deque[Any] = deque()
        self._killed = False
        self._ended = threading.Event()
        self._name = "its Ray actor"

    def open(self, on_end: Callable[[WorkerGone], None]) -> None:
        def ended(watching: Any) -> None:
            self._ended.set()
            on_end(self._gone(watching.exception()))

        self._check_connected()
        needs = dict(self._needs)
        try:
            self._actor = actor = (
                _actor_class(self._ray)
                .options(num_cpus=needs.pop("CPU"), num_gpus=needs.pop("GPU"), resources=needs)
                .remote()
            )
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray refused the actor: {error}") from error
        actor.watch.options(concurrency_group=_ASIDE).remote().future().add_done_callback(ended)
        if self._killed:
            self._kill()
        try:
            self._name = self._ray.get(actor.describe.remote(), timeout=self._start_timeout)
        except self._ray.exceptions.GetTimeoutError:
            free = self._ray.available_resources()
            needs = {name: amount for name, amount in self._needs.items() if amount}
            raise Unavailable(
                f"Ray did not start an actor within {self._start_timeout:g} s (start_timeout). It "
                f"needs {needs} on one node, and the cluster has "
                f"{ {name: free.get(name, 0.0) for name in needs} } free."
            ) from None
        except self._ray.exceptions.RayError as error:
            raise self._gone(error) from error

    def send(self, call: WorkerCall) -> None:
        self._check_connected()
        self._replies.append(self._actor.answer.remote(_outgoing(call)))

    def receive(self) -> WorkerReply:
        expected = self._replies.popleft()
        self._check_connected()
        try:
            reply: WorkerReply = _incoming(self._ray.get(expected))
        except Exception as error:
            raise self._gone(error) from None
        return reply

    def notify(self, ended: list[int]) -> None:
        if self._ray.is_initialized() and not self._ended.is_set():
            self._actor.notice.options(concurrency_group=_ASIDE).remote(ended)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            threading.Thread(target=self._kill, name="greenroom kill", daemon=True).start()

    def close(self) -> None:
        self._killed = True
        if self._kill():
            self._ended.wait(EXIT_SECONDS)

    def _kill(self) -> bool:
        if self._actor is None or not self._ray.is_initialized():
            return False
        try:
            self._ray.kill(self._actor)
        except Exception:  # The cluster has gone, and the actor with it.
            return False
        return True

    def _check_connected(self) -> None:
        if not self._ray.is_initialized():
            raise WorkerGone("ray.shutdown() was called")

    def _gone(self, error: BaseException | None) -> WorkerGone:
        return WorkerGone(f"{self._name} has gone: {' '.join(str(error).split())}")


class GreenroomWorker:
    def __init__(self) -> None:
        self._service = WorkerService()

    def describe(self) -> str:
        node = sys.modules["ray"].util.get_node_ip_address()
        return f"its Ray actor (process {os.getpid()} on {node})"

    def answer(self, call: RayMessage) -> RayMessage:
        return _outgoing(self._service.answer(_incoming(call)))

    def notice(self, ended: list[int]) -> None:
        self._service.notice(ended)

    def watch(self) -> None:
        """It fails when the actor dies, which is how an idle one's death is noticed."""
        threading.Event().wait()


def _outgoing(message: object) -> RayMessage:
    body, large = pickled(message, STORED_BYTES)
    return (body, large) if large else body


def _incoming(message: RayMessage) -> Any:
    if isinstance(message, bytes):
        return pickle.loads(message)
    # The store's memory is read-only, and a model that kept its batches would fill it.
    return pickle.loads(message[0], buffers=[buffer.copy() for buffer in message[1]])


@cache
def _actor_class(ray: Any) -> Any:
    # Restarts and retries are the engine's, which knows what may run twice.
    return ray.remote(
        max_restarts=0,
        max_task_retries=0,
        concurrency_groups={_ASIDE: 2},
        allow_out_of_order_execution=False,
        enable_task_events=False,
    )(GreenroomWorker)
