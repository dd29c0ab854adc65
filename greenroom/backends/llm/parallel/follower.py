"""What runs in the process of each rank but the first."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.model import LanguageModel
from greenroom.backends.llm.parallel.followers import Line
from greenroom.backends.llm.parallel.layout import Layout
from greenroom.backends.llm.parallel.network import Links, RankNetwork
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.model import InstanceInfo
from greenroom_actors.schedulers.generation.limits import Limits

_PATIENCE_SECONDS = 7 * 86_400.0  # The first rank keeps the time, and ends the others.


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    limits: Limits
    backend: str
    threads: int | None
    layout: Layout
    rank: int
    device: str


class Follower(LanguageModel):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.checkpoint, plan.limits, plan.backend, plan.threads)
        self.links = Links.of(plan.layout, plan.rank, plan.device)
        self._device = plan.device

    def serve(self, line: Line) -> None:
        """Until the line closes. While it waits here, no time limit runs."""
        self.load(InstanceInfo(0, self._device, ModelConfig()))
        line.send(None)
        try:
            self.links.connect(line.receive())
            self.links.limit_waits(_PATIENCE_SECONDS)
            line.send(None)
            while True:
                self._call(*line.receive())
        except ConnectionError:
            pass  # Another rank is at fault. To end now would be to take the blame.
        finally:
            self.links.close()  # Any rank that waits for this one then fails too.
        line.hang_up()

    def _call(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        network = self._network
        assert network is not None
        with torch.inference_mode():
            placed = [a.to(self._device) if isinstance(a, Tensor) else a for a in arguments]
            if method == "logits":
                placed.append(self.prepare(arguments[0]))
            getattr(network, method)(*placed, **options)

    def _make_network(self, instance: InstanceInfo) -> RankNetwork:
        return RankNetwork(self._checkpoint, self._limits, self._device, self._backend, self.links)


def serve(end: socket.socket) -> None:
    """Follow the plan that comes first, until there is an error to report or the line closes."""
    line = Line(end)
    try:
        Follower(line.receive()).serve(line)
    except Exception as error:
        with suppress(OSError):
            line.send(f"raised {type(error).__name__}: {error}")
    line.close()


def follow(end: socket.socket) -> None:
    serve(end)
    os._exit(1)  # An orderly exit could wait for the other ranks.
