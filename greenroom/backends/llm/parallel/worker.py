"""What runs in the process of each rank but the first."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.model import LanguageModel
from greenroom.backends.llm.parallel.layout import ParallelLayout
from greenroom.backends.llm.parallel.processes import RankChannel
from greenroom.backends.llm.parallel.runner import ParallelState, RankKVMemory, RankRunner
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.model import InstanceInfo
from greenroom_actors.schedulers.generation.limits import Limits

_PATIENCE_SECONDS = 7 * 86_400.0  # The first rank keeps the time, and ends the others.


@dataclass(frozen=True)
class RankConfig:
    checkpoint: Checkpoint
    limits: Limits
    backend: str
    threads: int | None
    layout: ParallelLayout
    rank: int
    device: str


class RankWorker(LanguageModel):
    def __init__(self, config: RankConfig) -> None:
        super().__init__(config.checkpoint, config.limits, config.backend, config.threads)
        self.parallel = ParallelState.of(config.layout, config.rank, config.device)
        self._device = config.device

    def serve(self, channel: RankChannel) -> None:
        """Until the channel closes. While it waits here, no time limit runs."""
        self.load(InstanceInfo(0, self._device, ModelConfig()))
        channel.send(None)
        try:
            self.parallel.connect(channel.receive())
            self.parallel.limit_waits(_PATIENCE_SECONDS)
            channel.send(None)
            while True:
                self._call(*channel.receive())
        except ConnectionError:
            pass  # Another rank is at fault. To end now would be to take the blame.
        finally:
            self.parallel.close()  # Any rank that waits for this one then fails too.
        channel.hang_up()

    def _call(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        runner = self._runner
        assert runner is not None
        with torch.inference_mode():
            placed = [a.to(self._device) if isinstance(a, Tensor) else a for a in arguments]
            if method == "forward":
                placed = [self.prepare(arguments[0])]
            attrgetter(method)(runner)(*placed, **options)

    def _make_runner(self, instance: InstanceInfo) -> RankRunner:
        kv_cache = RankKVMemory(self._checkpoint, self._limits, self._device, self.parallel)
        return RankRunner(self._checkpoint, kv_cache, self._backend, self.parallel)


def serve(end: socket.socket) -> None:
    """Follow the config that comes first, until there is an error or the channel closes."""
    channel = RankChannel(end)
    try:
        RankWorker(channel.receive()).serve(channel)
    except Exception as error:
        with suppress(OSError):
            channel.send(f"raised {type(error).__name__}: {error}")
    channel.close()


def main(end: socket.socket) -> None:
    serve(end)
    os._exit(1)  # An orderly exit could wait for the other ranks.
