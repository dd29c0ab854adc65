"""The native Llama layer, for a rank that holds part of it."""

from typing import Any

import torch
from torch import Tensor

from greenroom.backends.hf.native.llama import FusedLlamaLayer, _Scratch
from greenroom.backends.llm.paging import PagedStep
from greenroom.backends.llm.parallel.groups import Group


class SharedLlamaLayer(FusedLlamaLayer):
    """The attention's output and the MLP's are each summed over the ranks of a stage."""

    def __init__(self, layer: Any, *, last: bool, stage: Group) -> None:
        super().__init__(layer, last=last)
        self._stage = stage

    def forward(self, hidden_states: Tensor, *, paged: PagedStep, **options: Any) -> Tensor:
        if paged.scratch is not None and paged.scratch.qkv.shape[1] != self._layer.qkv.outputs:
            paged.scratch = None  # The layer before had another share of the heads.
        return super().forward(hidden_states, paged=paged, **options)

    def _finish(self, states: Tensor, attended: Tensor, scratch: _Scratch) -> Tensor:
        attended, threads = attended.contiguous(), torch.get_num_threads()
        part = self._stage.output_buffer(states)
        self._kernels.linear(
            self._address + type(self._layer).out.offset,
            attended.data_ptr(),
            len(attended),
            part.data_ptr(),
            threads,
        )
        states += self._stage.sum(part)
        part = self._stage.output_buffer(states)
        self._kernels.llama_mlp(
            self._address,
            states.data_ptr(),
            len(attended),
            part.data_ptr(),
            scratch.normed.data_ptr(),
            scratch.gated.data_ptr(),
            threads,
        )
        return states.add_(self._stage.sum(part))
