"""A step's buffers as tensors on the model's device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from greenroom_actors.schedulers.generation.buffers import Buffer, SparseRows, StepBuffers

Upload = Callable[[Mapping[str, Buffer]], dict[str, Tensor]]
"""Copies all of a step's buffers to a device at once."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StepTensors:
    """`StepBuffers` describes the fields. A step leaves out the optional ones that it can."""

    host: StepBuffers  # It gives their sizes with no wait for the device.
    token_ids: Tensor
    position_ids: Tensor
    token_places: Tensor
    token_sequences: Tensor
    logit_rows: Tensor
    past_lengths: Tensor
    query_lengths: Tensor
    first_beams: Tensor
    blocks: list[Tensor]  # For each pool.
    passed: dict[int, Tensor]  # For each pool that has a window.
    sources: list[Tensor]  # The encoder's inputs that are new in this step.
    indirection: Tensor | None = None
    tree_mask: Tensor | None = None
    long_rope: Tensor | None = None
    source_lengths: Tensor | None = None
    cross_blocks: Tensor | None = None
    cross_mask: Tensor | None = None
    packed_mask: Tensor | None = None
    packed_row_starts: Tensor | None = None


def copy_to(device: str) -> Upload:
    """One copy for each buffer. On a CPU, the tensors share the buffers' memory."""
    return lambda buffers: {
        name: torch.from_numpy(b.dense() if isinstance(b, SparseRows) else b).to(device)
        for name, b in buffers.items()
    }


def step_tensors(buffers: StepBuffers, upload: Upload, *, packed_mask: bool) -> StepTensors:
    placed = upload(buffers.named(packed_mask=packed_mask))
    pools = list(enumerate(buffers.tables))
    new_sources = buffers.cross.sources if buffers.cross else []
    blocks = [placed.pop(f"blocks {pool}") for pool, _ in pools]
    passed = {n: placed.pop(f"passed {n}") for n, table in pools if table.passed is not None}
    sources = [placed.pop(f"source {sequence}") for sequence, _ in new_sources]
    return StepTensors(host=buffers, blocks=blocks, passed=passed, sources=sources, **placed)
