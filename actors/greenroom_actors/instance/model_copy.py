"""One copy of a model with its executor, from its load to its unload."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.collector.base import Collector
from greenroom_actors.core.errors import Error, InstanceLost
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import InstanceInfo, Model, is_async, overrides
from greenroom_actors.core.placement import Placement
from greenroom_actors.core.request import Request
from greenroom_actors.instance.executors.base import Executor, Role, WorkerExecutor, WorkerTerms
from greenroom_actors.instance.executors.loop import LoopExecutor
from greenroom_actors.instance.executors.thread import ThreadExecutor
from greenroom_actors.instance.runner import Runner
from greenroom_actors.messages import InstanceMessage, Outcome, WorkerExited
from greenroom_kernels import get_device
from greenroom_runtime.actor import Actor
from greenroom_runtime.logs import log, log_exception
from greenroom_runtime.supervisor import Supervisor
from greenroom_runtime.threads import post

_LOAD_TURN_SECONDS = 600.0
_INTERRUPTED_SECONDS = 1.0  # For a call that was cancelled or killed to end.


class MultiRankModel(Model):
    """A model with processes of its own, such as a language model's ranks.

    It is lost with any of them, and they hold nothing that needs saving. A call that finds one gone
    raises InstanceLost.
    """

    on_exit: Callable[[], object]  # Set before `load`. For any thread to call when one has ended.

    def loss(self) -> InstanceLost:
        """What happened. Asked on the loop, after `on_exit`, while no call runs."""
        raise NotImplementedError

    def kill(self) -> None:
        """End them, and so any call that waits for them. It may come at any time, on the loop."""
        raise NotImplementedError


class ModelWithExecutor(Model):
    """A model that brings its own executor, as a simulated one does."""

    def make_executor(self, deliver: Callable[[Outcome], None]) -> Executor:
        raise NotImplementedError


class CopySource(Struct, frozen=True):
    """What every copy of one load is made from."""

    model_name: str
    model: Model
    make_collector: Callable[[Model, InstanceInfo], Collector]
    streams: bool
    warmup_jobs: Callable[[], Iterator[Job]]


class ModelCopy:
    """It hides where the model is: on the loop, on a thread, over ranks, or in a worker."""

    def __init__(
        self,
        source: CopySource,
        info: InstanceInfo,
        placement: Placement,
        instance: Actor[InstanceMessage],
        supervisor: Supervisor,
    ) -> None:
        self.depth = 2  # The most jobs that it holds, if it stages.
        self._source = source
        self._info = info
        self._supervisor = supervisor
        self._culprit = f"Model {source.model_name!r}"
        self._worker: WorkerExecutor | None = None
        self._collector: Collector | None = None
        self._unloads = False
        name, loop, deliver = instance.name, supervisor.loop, instance.deliver
        self.executor: Executor
        if placement.worker is not None:

            def died(executor: WorkerExecutor, error: Error) -> None:
                deliver(WorkerExited(executor, error))

            terms = WorkerTerms(name, self._culprit, loop, source.model, info, deliver, died)
            self.executor = self._worker = placement.worker.make_executor(terms)
            self.model = self._worker.stand_in
            # A batch sent ahead may have run, unheard, by the time its worker is lost.
            self.depth = self._worker.depth if info.config.isolate_failures else 1
        else:
            self.model = copy.copy(source.model)
            if isinstance(self.model, ModelWithExecutor):
                self.executor = self.model.make_executor(deliver)
            elif is_async(self.model.execute):
                self.executor = LoopExecutor(name, loop, deliver, instance)
            else:
                self.executor = ThreadExecutor(name, loop, deliver)
        self.killable = self._worker is not None or isinstance(self.model, MultiRankModel)
        if isinstance(self.model, MultiRankModel):
            self.model.on_exit = partial(post, loop, deliver, WorkerExited(self.executor, None))

    def load(self) -> asyncio.Future[list[Any]] | None:
        """The future gives each call's result or error. None if there is nothing to load."""
        calls = [] if self._worker is None else [self._worker.launch()]
        if overrides(self.model, "load"):
            culprit = f"{self._culprit}, while loading,"
            load: Callable[..., Any] = self.model.load
            if self._info.device != "cpu" and self._worker is None and not is_async(load):
                load = partial(_load_in_turn, load)
            calls.append(self.executor.call("load", culprit, load, self._info))
        self._unloads = True
        return asyncio.gather(*calls, return_exceptions=True) if calls else None

    def connect(self) -> None:
        """Get ready for jobs, once it has loaded."""
        source, now = self._source, self._supervisor.clock.now
        # A worker's batches are gathered here on the host, whatever its device.
        info = self._info if self._worker is None else replace(self._info, device="cpu")
        self._collector = collector = source.make_collector(self.model, info)
        self.executor.runner = Runner(source.model_name, self.model, collector, now, source.streams)
        self.executor.runner.thins = self._worker is None

    def call_hook(self, role: Role, hook: str, *args: Any) -> asyncio.Future[Any]:
        """For a hook whose failure has no caller to go to."""
        culprit = f"{self._culprit}, in {hook},"
        called = self.executor.call(role, culprit, getattr(self.model, hook), *args)
        called.add_done_callback(_log_failure)
        return called

    def note_ended(self, request: Request) -> None:
        if self._worker is not None:
            self._worker.note_ended(request)

    def close(self, *, busy: bool) -> None:
        """It unloads the model if and when its current call returns. `busy` cuts that short."""
        if isinstance(self.model, MultiRankModel):
            self.model.kill()
        if busy:
            self.executor.interrupt()
        if self._unloads and overrides(self.model, "unload"):
            self.call_hook("unload", "unload")
        self._unloads = False
        self.executor.stop(self._collector.close if self._collector else None)

    async def closed(self, *, busy: bool) -> None:
        """Wait a while for `close`, but not for a thread that is still inside the model."""
        if busy and not self.killable and isinstance(self.executor, ThreadExecutor):
            return
        brief = busy and self._worker is None
        try:
            async with asyncio.timeout(_INTERRUPTED_SECONDS if brief else None):
                await self.executor.stopped()
        except Exception as error:
            log.warning("%s is still unloading, and was left to it: %r", self._culprit, error)
        finally:
            if self._worker is not None:
                self._worker.interrupt()


def _load_in_turn(load: Callable[[InstanceInfo], Any], info: InstanceInfo) -> Any:
    """A load may capture a CUDA graph, which another load on the same GPU would spoil."""
    loading = get_device(int(info.device.partition(":")[2])).loading
    if not loading.acquire(timeout=_LOAD_TURN_SECONDS):
        log.warning("A load on %s has not ended, so another no longer waits for it.", info.device)
        return load(info)
    try:
        return load(info)
    finally:
        loading.release()


def _log_failure(future: asyncio.Future[Any]) -> None:
    if not future.cancelled() and (error := future.exception()):
        log_exception("A hook failed", error)
