"""A stand-in for a Llama-family layer that runs as three C calls, not forty PyTorch operations."""

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, float32, nn

from greenroom.backends.hf.attention.interface import current_context
from greenroom.backends.hf.attention.metadata import Scoring
from greenroom.backends.hf.layers.panels import CWeights, PanelLinear, pad_rows
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import address


class TensorParallelGroup(Protocol):
    """The ranks that each hold part of a layer."""

    def output_buffer(self, like: Tensor) -> Tensor: ...

    def all_reduce(self, part: Tensor) -> Tensor: ...


class _CLayer(ctypes.Structure):
    _fields_ = (
        *((name, CWeights) for name in ("qkv", "out", "gate_up", "down")),
        *((f"{name}_norm", ctypes.c_void_p) for name in ("attention", "mlp", "query", "key")),
        *((name, ctypes.c_int64) for name in ("heads", "kv_heads", "head_size")),
        ("epsilon", ctypes.c_double),
    )


class _Scratch:
    """The activations that the layers of a step use in turn, while their `sizes` are the same."""

    def __init__(self, sizes: tuple[int, ...], rows: int, rotation: Sequence[Tensor]) -> None:
        self.sizes = width, heads, kv_heads, head_size, inner = sizes
        self.rows = rows
        self._rotation = [part.float().contiguous() for part in rotation]
        self.cosines, self.sines = (address(p, float32, 1, rows, head_size) for p in self._rotation)
        self.normed, self.qkv, self.gated = (
            torch.empty(rows, columns, dtype=float32, device="cpu")
            for columns in (width, (heads + 2 * kv_heads) * head_size, inner)
        )
        by_head = self.qkv.view(rows, -1, head_size)
        self.parts = by_head.split_with_sizes([heads, kv_heads, kv_heads], 1)


class FusedLlamaLayer(nn.Module):
    """It updates the hidden states in place, in float32, and the last layer casts them back."""

    def __init__(self, layer: Any, *, last: bool, group: TensorParallelGroup | None = None) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._kernels = DECODER_KERNELS.load()
        self._index, self._scoring = attention.layer_idx, Scoring(attention.scaling)
        self._last, self._group, self._dtype = last, group, mlp.down_proj.weight.dtype
        size, (width, inner) = attention.head_dim, mlp.down_proj.weight.shape
        heads, kv_heads = (len(p.weight) // size for p in (attention.q_proj, attention.k_proj))
        self._sizes = width, heads, kv_heads, size, inner
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self._linears = [
            _joined(projections, width, [heads * size, kv_heads * size, kv_heads * size]),
            _joined([attention.o_proj], heads * size, [width]),
            _joined([mlp.gate_proj, mlp.up_proj], width, [inner] * 2, self._kernels.vector_lanes()),
            _joined([mlp.down_proj], inner, [width]),
        ]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self._norms = [None if norm is None else norm.weight.float().clone() for norm in norms]
        self._layer = _CLayer(
            *(linear.weights for linear in self._linears),
            *(address(n, float32, w) for n, w in zip(self._norms, (width, width, size, size))),
            heads,
            kv_heads,
            size,
            layer.input_layernorm.variance_epsilon,
        )
        self._layer.gate_up.outputs = inner
        self._address = ctypes.addressof(self._layer)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: Sequence[Tensor], **_: object
    ) -> Tensor:
        context = current_context()
        scratch: _Scratch | None = context.scratch
        if scratch is None or scratch.sizes != self._sizes:  # A rank's share varies by layer.
            scratch = _Scratch(self._sizes, hidden_states.shape[1], position_embeddings)
            context.scratch, hidden_states = scratch, hidden_states.float().contiguous()
        self._kernels.llama_project(
            self._address,
            address(hidden_states, float32, 1, scratch.rows, self._sizes[0]),
            scratch.rows,
            scratch.cosines,
            scratch.sines,
            scratch.normed.data_ptr(),
            scratch.qkv.data_ptr(),
            torch.get_num_threads(),
        )
        queries, keys, values = scratch.parts
        attended = context.attend(self._index, queries, keys, values, self._scoring)
        if not self._last:
            return self._finish(hidden_states, attended, scratch)
        # Nothing reads the other tokens' states after this layer.
        rows = context.logit_rows
        hidden_states[:, rows] = self._finish(hidden_states[:, rows], attended[rows], scratch)
        return hidden_states.to(self._dtype)

    def _finish(self, states: Tensor, attended: Tensor, scratch: _Scratch) -> Tensor:
        """Add the attention's projection and then the MLP to the states."""
        kernels, group, threads = self._kernels, self._group, torch.get_num_threads()
        width, heads, _, size, _ = self._sizes
        attended, rows = attended.contiguous(), min(attended.shape[0], scratch.rows)
        inputs = address(attended, float32, rows, heads, size)
        x = address(states, float32, 1, rows, width)
        normed, gated = scratch.normed.data_ptr(), scratch.gated.data_ptr()
        if group is None:
            kernels.llama_finish(self._address, x, rows, inputs, normed, gated, threads)
            return states
        part = group.output_buffer(states)
        out = address(part, float32, 1, rows, width)
        kernels.linear(self._address + _CLayer.out.offset, inputs, rows, out, threads)
        states += group.all_reduce(part)
        part = group.output_buffer(states)
        out = address(part, float32, 1, rows, width)
        kernels.llama_mlp(self._address, x, rows, out, normed, gated, threads)
        return states.add_(group.all_reduce(part))


def _joined(
    linears: Sequence[nn.Linear], inputs: int, outputs: Sequence[int], run: int | None = None
) -> PanelLinear:
    """One layer with the outputs of all: end to end, or taking turns in runs of this length."""
    found = [tuple(linear.weight.shape) for linear in linears]
    if found != (expected := [(count, inputs) for count in outputs]):
        raise ValueError(f"A fused Llama layer needs weights of {expected}. It was given {found}.")

    def join(parts: list[Tensor]) -> Tensor:
        if run is None:
            return torch.cat(parts)
        runs = [pad_rows(part, run).view(-1, run, *part.shape[1:]) for part in parts]
        return torch.stack(runs, 1).flatten(0, 2)

    bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
    return PanelLinear(join([linear.weight for linear in linears]), bias)
