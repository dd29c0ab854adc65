"""One stage of a pipeline. A step passes through in micro-batches, so that stages overlap."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from greenroom.backends.hf.attention.interface import current_context, forward_context
from greenroom.backends.llm.paging import PagedContext
from greenroom.backends.llm.parallel.communicator import Communicator
from greenroom.backends.llm.parallel.layout import ParallelLayout

# With fewer tokens, reading the weights once more for each micro-batch costs more than it saves.
LEAST_TOKENS_ON_CPU = 12
LEAST_TOKENS_ON_GPU = 256
_MOST_PER_STAGE = 4


class PipelineStage(nn.Module):
    """Stands in for all of a decoder's layers. Every rank gets the last stage's output.

    Between stages, states have the dtype that the layers `work_in`.
    """

    def __init__(
        self,
        layers: nn.ModuleList,
        layout: ParallelLayout,
        world: Communicator,
        work_in: torch.dtype,
    ) -> None:
        super().__init__()
        self.layers = layers
        self._layout = layout
        self._world = world
        self._work_in = work_in

    def forward(self, states: Tensor, *inputs: Any, **options: Any) -> Tensor:
        world, layout, paged = self._world, self._layout, current_context()
        assert isinstance(paged, PagedContext)
        last_stage, starts = layout.size - layout.tensor, paged.query_starts
        least = LEAST_TOKENS_ON_CPU if world.on_cpu else LEAST_TOKENS_ON_GPU
        rotation = options.get("position_embeddings")
        for first, stop in micro_batches(starts, least, _MOST_PER_STAGE * layout.pipeline):
            tokens, part = slice(starts[first], starts[stop]), paged.part(first, stop)
            if rotation is not None:
                options["position_embeddings"] = tuple(half[:, tokens] for half in rotation)
            own = states[:, tokens].to(self._work_in)
            if world.rank >= layout.tensor:
                world.receive(own, world.rank - layout.tensor)
            with forward_context(part):
                for layer in self.layers:
                    own = layer(own, *inputs, **options)
            if world.rank < last_stage:
                world.send(own, world.rank + layout.tensor)
            else:
                states[:, tokens] = own
        return world.broadcast(states, last_stage)


def micro_batches(starts: list[int], least_tokens: int, most: int) -> list[tuple[int, int]]:
    """Runs of whole sequences with about equally many tokens, as (first, stop)."""
    count = max(min(starts[-1] // least_tokens, most), 1)
    even = np.linspace(0, starts[-1], count + 1)
    nearest = np.abs(np.subtract.outer(even, starts)).argmin(1)
    return list(pairwise(dict.fromkeys(nearest.tolist())))
