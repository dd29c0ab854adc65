"""The first rank, which makes the others follow each call to its runner."""

import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.parallel.processes import RankProcesses
from greenroom.backends.llm.parallel.runner import ParallelState, RankKVMemory, RankRunner
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.core.errors import InstanceLost
from greenroom_actors.schedulers.generation.handover.payload import KVPayload
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.verification import Moves


class RankDriver:
    """All the ranks of one instance. They fail together, since they cannot get back in step."""

    def __init__(self, parallel: ParallelState, on_exit: Callable[[], object]) -> None:
        def ended() -> None:
            on_exit()
            parallel.abort()

        self.parallel = parallel
        self.processes = RankProcesses(on_exit=ended)
        self._seconds: float | None = None
        self._folder: str | None = None
        self._lost: str | None = None

    def start(self, configs: Sequence[object]) -> None:
        with self._guard():
            self.processes.start(configs)

    def meet(self) -> None:
        with self._guard():
            self.processes.wait_until_ready()
            self._folder = tempfile.mkdtemp(prefix="greenroom-ranks-")
            self.processes.tell(self._folder)
            self.parallel.connect(self._folder)
            self.processes.wait_until_ready()
        if self.parallel.world.on_cpu:  # NCCL goes on using its store.
            shutil.rmtree(self._folder, ignore_errors=True)

    def limit_waits(self, seconds: float) -> None:
        self._seconds = seconds
        self.parallel.limit_waits(seconds)
        self.processes.limit_waits(seconds)

    @contextmanager
    def calling(self, method: str, *arguments: Any, **options: Any) -> Iterator[None]:
        """The others call this method of their runners while the block runs."""
        if self._lost is not None:
            raise InstanceLost(self._lost)
        with self._guard():
            self.processes.tell((method, arguments, options))
            yield
            self.parallel.check()

    def explain(self, error: Exception) -> str:
        return f"The model's ranks have stopped: {self._cause(error).rstrip('.')}."

    def stop(self) -> None:
        self.processes.kill()
        self.parallel.close()
        self.processes.join()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lost = self.explain(error)
            # The callers keep this error, and must not keep the weights and sockets with it.
            traceback.clear_frames(error.__traceback__)
            self.stop()
            raise InstanceLost(self._lost) from error

    def _cause(self, error: Exception) -> str:
        if not isinstance(error, ConnectionError | TimeoutError):
            return f"rank 0 raised {type(error).__name__}: {error}"
        if isinstance(error, ConnectionError) and (endings := self.processes.endings()):
            return "; ".join(endings)
        if self._seconds is None:
            return "one of them did not get ready in time"
        return f"one of them did not answer for {self._seconds:g} s (execution_timeout)"


class DriverRunner(RankRunner):
    def __init__(
        self, checkpoint: Checkpoint, limits: Limits, device: str, backend: str, driver: RankDriver
    ) -> None:
        kv_cache = _DriverKVMemory(checkpoint, limits, device, driver)
        super().__init__(checkpoint, kv_cache, backend, driver.parallel)
        self._calling = driver.calling

    def forward(self, step: StepTensors) -> Tensor:
        with self._calling("forward", step.host):
            return super().forward(step)

    def watch(self, layers: Sequence[int], *, every_token: bool) -> None:
        with self._calling("watch", layers, every_token=every_token):
            super().watch(layers, every_token=every_token)

    def embed(self, token_ids: Tensor) -> Tensor:
        with self._calling("embed", token_ids.to("cpu", copy=True)):
            return super().embed(token_ids)

    def head(self, states: Tensor) -> Tensor:
        with self._calling("head", states.to("cpu", copy=True)):
            return super().head(states)


class _DriverKVMemory(RankKVMemory):
    def __init__(
        self, checkpoint: Checkpoint, limits: Limits, device: str, driver: RankDriver
    ) -> None:
        super().__init__(checkpoint, limits, device, driver.parallel)
        self._calling = driver.calling

    def move(self, moves: Moves) -> None:
        with self._calling("kv_cache.move", moves):
            super().move(moves)

    def fill(self, payload: KVPayload) -> None:
        slots = payload.slots
        with self._calling("kv_cache.send_slots", slots):
            own = self._read(slots)
            for layer, into in enumerate(self._payload.views(payload)):
                for holder, share in self._shares(layer, into):
                    share.copy_(
                        self._receive_layer(slots, holder, layer, holder) if holder else next(own)
                    )

    def unpack(self, payload: KVPayload) -> None:
        with self._calling("kv_cache.receive_slots", payload.slots):
            self._write(payload.slots, list(self._deal(payload)))

    def _deal(self, payload: KVPayload) -> Iterator[Tensor]:
        """Send the others their shares, and yield its own."""
        for layer, whole in enumerate(self._payload.copies(payload)):
            for holder, share in self._shares(layer, whole):
                if holder:
                    self._world.send(share.to(self.device), holder)
                else:
                    yield share

    def _shares(self, layer: int, whole: Tensor) -> Iterator[tuple[int, Tensor]]:
        for holder in self._layout.holders(layer):
            heads = self._layout.heads(holder, layer).keys
            yield holder, whole[:, heads.start : heads.stop]
