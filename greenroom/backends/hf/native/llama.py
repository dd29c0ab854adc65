"""A stand-in for a Llama-family layer that runs as three C calls, not forty PyTorch operations."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.linear import PanelLinear, Weights, address, pad_rows
from greenroom.backends.llm.paging import PagedStep


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, Weights) for name in ("qkv", "out", "gate_up", "down")),
        *((f"{name}_norm", ctypes.c_void_p) for name in ("attention", "mlp", "query", "key")),
        *((name, ctypes.c_int64) for name in ("heads", "kv_heads", "head_size")),
        ("epsilon", ctypes.c_double),
    )


class _Scratch:
    """The activations that all layers of a step use in turn."""

    def __init__(self, layer: _Layer, rotation: tuple[Tensor, Tensor]) -> None:
        self.cosines, self.sines = (part.float().contiguous() for part in rotation)
        rows, rotated = self.cosines.shape[-2:]
        assert rotated == layer.head_size, "the kernel rotates whole heads"
        self.normed, self.qkv, self.gated = (
            self.cosines.new_empty(rows, width)
            for width in (layer.qkv.inputs, layer.qkv.outputs, layer.down.inputs)
        )
        heads = [layer.heads, layer.kv_heads, layer.kv_heads]
        self.parts = self.qkv.view(rows, -1, layer.head_size).split_with_sizes(heads, 1)


class FusedLlamaLayer(nn.Module):
    """It updates the hidden states in place, in float32, and the last layer casts them back."""

    def __init__(self, layer: Any, *, last: bool) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._kernels = DECODER_KERNELS.load()
        self._index, self._scale, self._last = attention.layer_idx, attention.scaling, last
        self._dtype = mlp.down_proj.weight.dtype
        lanes = self._kernels.vector_lanes()
        self._linears = [
            _joined([attention.q_proj, attention.k_proj, attention.v_proj], None),
            _joined([attention.o_proj], None),
            _joined([mlp.gate_proj, mlp.up_proj], lanes),
            _joined([mlp.down_proj], None),
        ]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self._norms = [None if norm is None else norm.weight.float().clone() for norm in norms]
        size = attention.head_dim
        self._layer = _Layer(
            *(linear.weights for linear in self._linears),
            *map(address, self._norms),
            attention.q_proj.out_features // size,
            attention.k_proj.out_features // size,
            size,
            layer.input_layernorm.variance_epsilon,
        )
        self._layer.gate_up.outputs = mlp.gate_proj.out_features
        self._address = ctypes.addressof(self._layer)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        paged: PagedStep,
        **_: object,
    ) -> Tensor:
        if paged.scratch is None:
            paged.scratch = _Scratch(self._layer, position_embeddings)
            hidden_states = hidden_states.float().contiguous()
        scratch: _Scratch = paged.scratch
        self._kernels.llama_project(
            self._address,
            hidden_states.data_ptr(),
            len(scratch.qkv),
            scratch.cosines.data_ptr(),
            scratch.sines.data_ptr(),
            scratch.normed.data_ptr(),
            scratch.qkv.data_ptr(),
            torch.get_num_threads(),
        )
        queries, keys, values = scratch.parts
        attended = paged.attend(self._index, queries, keys, values, self._scale)
        if not self._last:
            return self._finish(hidden_states, attended, scratch)
        # Nothing reads the other tokens' states after this layer.
        rows = paged.logit_rows
        hidden_states[:, rows] = self._finish(hidden_states[:, rows], attended[rows], scratch)
        return hidden_states.to(self._dtype)

    def _finish(self, states: Tensor, attended: Tensor, scratch: _Scratch) -> Tensor:
        attended = attended.contiguous()
        self._kernels.llama_finish(
            self._address,
            states.data_ptr(),
            len(attended),
            attended.data_ptr(),
            scratch.normed.data_ptr(),
            scratch.gated.data_ptr(),
            torch.get_num_threads(),
        )
        return states


def _joined(linears: Sequence[nn.Linear], run: int | None) -> PanelLinear:
    """One layer with the outputs of all: end to end, or taking turns in runs of this length."""

    def join(parts: list[Tensor]) -> Tensor:
        if run is None:
            return torch.cat(parts)
        runs = [pad_rows(part, run).view(-1, run, *part.shape[1:]) for part in parts]
        return torch.stack(runs, 1).flatten(0, 2)

    bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
    return PanelLinear(join([linear.weight for linear in linears]), bias)
