"""Stand-ins for the Llama family: a layer that runs as three C calls, and a decoder as one."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, float32, nn

from greenroom.backends.hf.attention.interface import current_context
from greenroom.backends.hf.attention.metadata import Attention, LayerCache, Scoring
from greenroom.backends.hf.attention.native import NativeAttention
from greenroom.backends.hf.families import decoder_layers
from greenroom.backends.hf.layers.linear import PackedTable, dense_weights
from greenroom.backends.hf.layers.low_rank import StepAdapters
from greenroom.backends.hf.layers.panels import (
    Arena,
    CWeights,
    PanelLinear,
    indices_below,
    pad_rows,
)
from greenroom.backends.hf.layers.quantization import combine_rows
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import address

_POINTER, _INTEGER, _DOUBLE = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double


class TensorParallelGroup(Protocol):
    """The ranks that each hold part of a layer."""

    def output_buffer(self, like: Tensor) -> Tensor: ...

    def all_reduce(self, part: Tensor) -> Tensor: ...


class _CLayer(ctypes.Structure):
    _fields_ = (
        *((name, CWeights) for name in ("qkv", "out", "gate_up", "down")),
        *((f"{name}_norm", _POINTER) for name in ("attention", "mlp", "query", "key")),
        *((name, _INTEGER) for name in ("heads", "kv_heads", "head_size")),
        ("epsilon", _DOUBLE),
        ("index", _INTEGER),
    )


class _CActivations(ctypes.Structure):
    _fields_ = (
        *((name, _POINTER) for name in ("cosines", "sines", "qkv", "gated", "scratch")),
        ("threads", _INTEGER),
        ("adapters", _POINTER),
    )


class _CCachedLayer(ctypes.Structure):
    _fields_ = (
        *((name, _POINTER) for name in ("layer", "keys", "values")),
        ("pool", _INTEGER),
        ("scale", _DOUBLE),
        ("tap", _POINTER),
    )


class _CDecoder(ctypes.Structure):
    _fields_ = (
        *((name, _POINTER) for name in ("embedding", "head", "layers")),
        ("layer_count", _INTEGER),
        *((name, _POINTER) for name in ("frequencies", "final_norm")),
        *((name, _DOUBLE) for name in ("rotary_gain", "epsilon")),
    )


class _CStep(ctypes.Structure):
    _fields_ = (
        *((name, _POINTER) for name in ("pools", "token_ids", "positions")),
        ("rows", _INTEGER),
        ("wanted", _POINTER),
        ("count", _INTEGER),
        *((name, _POINTER) for name in ("states", "logits")),
        ("threads", _INTEGER),
        *((name, _POINTER) for name in ("adapters", "wanted_adapters")),
    )


class _Activations:
    """What the layers of a step use in turn, while their `sizes` are the same."""

    def __init__(self, layer: "FusedLlamaLayer", rows: int, rotation: Sequence[Tensor]) -> None:
        self.sizes = _, heads, kv_heads, head_size, inner = layer.sizes
        self.rows, threads, size = rows, torch.get_num_threads(), _INTEGER()
        DECODER_KERNELS.load().llama_scratch_bytes(layer.address, rows, threads, ctypes.byref(size))
        self._rotation = [part.float().contiguous() for part in rotation]
        self._buffers = [
            torch.empty(count, dtype=float32, device="cpu")
            for count in (rows * (heads + 2 * kv_heads) * head_size, rows * inner, size.value // 4)
        ]
        by_head = self._buffers[0].view(rows, -1, head_size)
        self.parts = by_head.split_with_sizes([heads, kv_heads, kv_heads], 1)
        self._described = _CActivations(
            *(address(part, float32, 1, rows, head_size) for part in self._rotation),
            *(buffer.data_ptr() for buffer in self._buffers),
            threads,
        )
        self.address = ctypes.addressof(self._described)

    def adapt(self, adapters: StepAdapters) -> None:
        self._adapters, self._described.adapters = adapters, adapters.address


class FusedLlamaLayer(nn.Module):
    """It updates the hidden states in place, in float32, and the last layer casts them back."""

    def __init__(
        self,
        layer: Any,
        *,
        last: bool,
        group: TensorParallelGroup | None = None,
        bits: int | None = None,
        arena: Arena | None = None,
    ) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._kernels = DECODER_KERNELS.load()
        self._index, self.scoring = attention.layer_idx, Scoring(attention.scaling)
        self._last, self._group, self._dtype = last, group, mlp.down_proj.weight.dtype
        size, (width, inner) = attention.head_dim, mlp.down_proj.weight.shape
        heads, kv_heads = (len(p.weight) // size for p in (attention.q_proj, attention.k_proj))
        self.sizes = width, heads, kv_heads, size, inner
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        parts = (
            (projections, width, [heads * size, kv_heads * size, kv_heads * size], None),
            ([attention.o_proj], heads * size, [width], None),
            ([mlp.gate_proj, mlp.up_proj], width, [inner] * 2, self._kernels.vector_lanes()),
            ([mlp.down_proj], inner, [width], None),
        )
        self._linears = [_joined(*part, bits=bits, arena=arena) for part in parts]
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
            self._index,
        )
        self._layer.gate_up.outputs = inner
        self.address = ctypes.addressof(self._layer)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: Sequence[Tensor], **_: object
    ) -> Tensor:
        context = current_context()
        shared: _Activations | None = context.scratch
        if shared is None or shared.sizes != self.sizes:  # A rank's share varies by layer.
            shared = _Activations(self, hidden_states.shape[1], position_embeddings)
            context.scratch, hidden_states = shared, hidden_states.float().contiguous()
            if context.adapters is not None:
                shared.adapt(context.adapters)
        x = address(hidden_states, float32, 1, shared.rows, self.sizes[0])
        self._kernels.llama_project(self.address, shared.address, x, shared.rows)
        queries, keys, values = shared.parts
        attended = context.attend(self._index, queries, keys, values, self.scoring)
        if not self._last:
            return self._finish(hidden_states, attended, shared)
        # Nothing reads the other tokens' states after this layer.
        rows = context.logit_rows
        if context.adapters is not None:
            shared.adapt(context.adapters.only(rows))
        hidden_states[:, rows] = self._finish(hidden_states[:, rows], attended[rows], shared)
        return hidden_states.to(self._dtype)

    def _finish(self, states: Tensor, attended: Tensor, shared: _Activations) -> Tensor:
        """Add the attention's projection and then the MLP to the states."""
        width, heads, _, size, _ = self.sizes
        attended, rows = attended.contiguous(), min(attended.shape[0], shared.rows)
        inputs = address(attended, float32, rows, heads, size)
        x = address(states, float32, 1, rows, width)
        if (group := self._group) is None:
            self._kernels.llama_finish(self.address, shared.address, x, rows, inputs)
            return states
        part = group.output_buffer(states).copy_(self._linears[1](attended.flatten(1)))
        states += group.all_reduce(part)
        part = group.output_buffer(states)
        out = address(part, float32, 1, rows, width)
        self._kernels.llama_mlp(self.address, shared.address, x, rows, out)
        return states.add_(group.all_reduce(part))


class FusedLlamaDecoder:
    """From token ids to logits in one C call, for a model whose layers are fused.

    `caches` gives each layer's pool and cache.
    """

    def __init__(self, model: Any, caches: Mapping[int, tuple[int, LayerCache]]) -> None:
        decoder, self._kernels = model.get_decoder(), DECODER_KERNELS.load()
        layers: list[Any] = list(decoder_layers(model)[1])
        self._layers = layers
        self._embedding: PanelLinear = model.get_input_embeddings().weight.linear
        self._head: PanelLinear = model.get_output_embeddings()
        self._width, _, kv_heads, size, _ = layers[0].sizes
        self._caches = dict(caches)
        self._pools = dict(sorted(dict(caches.values()).items()))  # One cache of each.
        self._cached = (_CCachedLayer * len(layers))()
        for index, layer in enumerate(layers):
            pool, cache = caches[index]
            like = self._pools[pool].keys
            keys, values = (
                address(part, like.dtype, kv_heads, like.shape[1], size)
                for part in (cache.keys, cache.values)
            )
            self._cached[index] = _CCachedLayer(
                layer.address, keys, values, pool, layer.scoring.scale
            )
        self._frequencies = decoder.rotary_emb.inv_freq.float().clone()
        self._norm = decoder.norm.weight.float().clone()
        self._decoder = _CDecoder(
            ctypes.addressof(self._embedding.weights),
            ctypes.addressof(self._head.weights),
            ctypes.addressof(self._cached),
            len(layers),
            address(self._frequencies, float32, size // 2),
            address(self._norm, float32, self._width),
            decoder.rotary_emb.attention_scaling,
            decoder.norm.variance_epsilon,
        )

    @staticmethod
    def suits(model: Any) -> bool:
        layers: list[Any] = list(decoder_layers(model)[1])
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
        return (
            all(isinstance(layer, FusedLlamaLayer) for layer in layers)
            and all(layer.sizes == layers[0].sizes for layer in layers)
            and isinstance(table, PackedTable)
            and isinstance(head, PanelLinear)
            and table.linear.in_features == head.in_features == layers[0].sizes[0]
        )

    def logits(
        self,
        token_ids: Tensor,
        positions: Tensor,
        pools: Sequence[Attention],
        wanted: Tensor,
        adapters: StepAdapters | None,
    ) -> Tensor:
        """For the rows that are `wanted`."""
        logits = torch.empty(wanted.shape[0], self._head.out_features, dtype=float32, device="cpu")
        self._decode(token_ids, positions, pools, wanted, adapters, logits.data_ptr())
        return logits

    def states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        pools: Sequence[Attention],
        wanted: Tensor,
        adapters: StepAdapters | None,
        tapped: Sequence[int],
    ) -> list[Tensor]:
        """The input of each layer that is `tapped`, then the last states of the rows `wanted`."""
        taps = [self._new_states(len(token_ids)) for _ in tapped]
        try:
            for index, tap in zip(tapped, taps):
                self._cached[index].tap = tap.data_ptr()
            return [*taps, self._decode(token_ids, positions, pools, wanted, adapters, None)]
        finally:
            for index in tapped:
                self._cached[index].tap = None

    def _new_states(self, rows: int) -> Tensor:
        return torch.empty(rows, self._width, dtype=float32, device="cpu")

    def _decode(
        self,
        token_ids: Tensor,
        positions: Tensor,
        pools: Sequence[Attention],
        wanted: Tensor,
        adapters: StepAdapters | None,
        logits: int | None,
    ) -> Tensor:
        rows, count = token_ids.shape[0], wanted.shape[0]
        described = (_POINTER * len(self._pools))()
        for index, cache in self._pools.items():
            pool = pools[index]
            assert isinstance(pool, NativeAttention)
            if not rows == pool.metadata.query_starts[-1] == len(pool.metadata.slot_mapping):
                raise ValueError(f"A step's attention is not for its {rows} tokens.")
            described[index] = ctypes.addressof(pool.describe(cache))
        states = self._new_states(count)
        step = _CStep(
            ctypes.addressof(described),
            indices_below(self._embedding.out_features, token_ids, rows),
            address(positions, torch.int64, rows),
            rows,
            indices_below(rows, wanted, count),
            count,
            states.data_ptr(),
            logits,
            torch.get_num_threads(),
        )
        if adapters is not None:
            last = adapters.only(wanted)
            step.adapters, step.wanted_adapters = adapters.address, last.address
        if not self._kernels.llama_decode(ctypes.addressof(self._decoder), ctypes.addressof(step)):
            raise MemoryError("There is no memory left for a step to work in.")
        return states


def _joined(
    linears: Sequence[nn.Linear],
    inputs: int,
    outputs: Sequence[int],
    run: int | None,
    *,
    bits: int | None,
    arena: Arena | None,
) -> PanelLinear:
    """One layer with the outputs of all: end to end, or taking turns in runs of this length."""
    found = [tuple(linear.weight.shape) for linear in linears]
    if found != (expected := [(count, inputs) for count in outputs]):
        raise ValueError(f"A fused Llama layer needs weights of {expected}. It was given {found}.")

    def join(parts: list[Tensor]) -> Tensor:
        if run is None:
            return torch.cat(parts) if len(parts) > 1 else parts[0]
        runs = [pad_rows(part, run).view(-1, run, *part.shape[1:]) for part in parts]
        return torch.stack(runs, 1).flatten(0, 2)

    bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
    weight = combine_rows(join, [dense_weights(linear, bits)[0] for linear in linears])
    return PanelLinear(weight, bias, arena)
