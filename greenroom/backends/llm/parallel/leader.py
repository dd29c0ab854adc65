"""The first rank, which makes the others follow each call to its network."""

import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.parallel.followers import Followers
from greenroom.backends.llm.parallel.network import Links, RankNetwork
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.core.errors import InstanceLost
from greenroom_actors.schedulers.generation.buffers import StepBuffers
from greenroom_actors.schedulers.generation.handover.payload import KVPayload
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.verification import Moves


class Crew:
    """All the ranks of one instance. They fail together, since they cannot get back in step."""

    def __init__(self, links: Links, on_exit: Callable[[], object]) -> None:
        def ended() -> None:
            on_exit()
            links.abort()

        self.links = links
        self.followers = Followers(on_exit=ended)
        self._seconds: float | None = None
        self._folder: str | None = None
        self._lost: str | None = None

    def start(self, plans: Sequence[object]) -> None:
        with self._guard():
            self.followers.start(plans)

    def meet(self) -> None:
        with self._guard():
            self.followers.wait_until_ready()
            self._folder = tempfile.mkdtemp(prefix="greenroom-ranks-")
            self.followers.tell(self._folder)
            self.links.connect(self._folder)
            self.followers.wait_until_ready()
        if self.links.world.on_cpu:  # NCCL goes on using its store.
            shutil.rmtree(self._folder, ignore_errors=True)

    def limit_waits(self, seconds: float) -> None:
        self._seconds = seconds
        self.links.limit_waits(seconds)
        self.followers.limit_waits(seconds)

    @contextmanager
    def calling(self, method: str, *arguments: Any, **options: Any) -> Iterator[None]:
        """The others call this method of their networks while the block runs."""
        if self._lost is not None:
            raise InstanceLost(self._lost)
        with self._guard():
            self.followers.tell((method, arguments, options))
            yield
            self.links.check()

    def explain(self, error: Exception) -> str:
        return f"The model's ranks have stopped: {self._cause(error).rstrip('.')}."

    def stop(self) -> None:
        self.followers.kill()
        self.links.close()
        self.followers.join()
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
        if isinstance(error, ConnectionError) and (endings := self.followers.endings()):
            return "; ".join(endings)
        if self._seconds is None:
            return "one of them did not get ready in time"
        return f"one of them did not answer for {self._seconds:g} s (execution_timeout)"


class LeaderNetwork(RankNetwork):
    def __init__(
        self, checkpoint: Checkpoint, limits: Limits, device: str, backend: str, crew: Crew
    ) -> None:
        super().__init__(checkpoint, limits, device, backend, crew.links)
        self._calling = crew.calling

    def logits(self, buffers: StepBuffers, tensors: StepTensors) -> Tensor:
        with self._calling("logits", buffers):
            return super().logits(buffers, tensors)

    def move(self, moves: Moves) -> None:
        with self._calling("move", moves):
            super().move(moves)

    def watch(self, layers: Sequence[int], *, every_token: bool) -> None:
        with self._calling("watch", layers, every_token=every_token):
            super().watch(layers, every_token=every_token)

    def embed(self, token_ids: Tensor) -> Tensor:
        with self._calling("embed", token_ids.to("cpu", copy=True)):
            return super().embed(token_ids)

    def head(self, states: Tensor) -> Tensor:
        with self._calling("head", states.to("cpu", copy=True)):
            return super().head(states)

    def fill(self, payload: KVPayload) -> None:
        slots = payload.slots
        with self._calling("send_slots", slots):
            own = self._memory.read(slots)
            for layer, into in enumerate(self._packing.views(payload)):
                for holder, share in self._shares(layer, into):
                    share.copy_(
                        self._receive_layer(slots, holder, layer, holder) if holder else next(own)
                    )

    def unpack(self, payload: KVPayload) -> None:
        with self._calling("receive_slots", payload.slots):
            self._memory.write(payload.slots, list(self._deal(payload)))

    def _deal(self, payload: KVPayload) -> Iterator[Tensor]:
        """Send the others their shares, and yield its own."""
        for layer, whole in enumerate(self._packing.copies(payload)):
            for holder, share in self._shares(layer, whole):
                if holder:
                    self._links.world.send(share.to(self._spare_row.device), holder)
                else:
                    yield share

    def _shares(self, layer: int, whole: Tensor) -> Iterator[tuple[int, Tensor]]:
        for holder in self._layout.holders(layer):
            heads = self._layout.heads(holder, layer).keys
            yield holder, whole[:, heads.start : heads.stop]
