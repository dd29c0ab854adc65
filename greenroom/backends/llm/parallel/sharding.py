"""Cuts a transformers model down to the part that one rank holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from greenroom.backends.llm.parallel.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Anatomy:
    """Where a family's decoder keeps the parts that are cut."""

    layers: str
    summed: tuple[str, str]  # In a layer, the linears whose outputs are partial sums.
    cut_layer: Callable[[Any, Layout, int, int], None]  # Given the rank and the layer's index.


def _cut_llama_layer(layer: Any, layout: Layout, rank: int, index: int) -> None:
    attention, mlp, heads = layer.self_attn, layer.mlp, layout.heads(rank, index)
    queries, keys = (_channels(own, attention.head_dim) for own in (heads.queries, heads.keys))
    inner = layout.channels(rank, mlp.gate_proj.out_features)
    for linear, own in (
        (attention.q_proj, queries),
        (attention.k_proj, keys),
        (attention.v_proj, keys),
        (mlp.gate_proj, inner),
        (mlp.up_proj, inner),
    ):
        _keep_outputs(linear, own)
    for linear, own in (attention.o_proj, queries), (mlp.down_proj, inner):
        _keep_inputs(linear, own, with_bias=rank % layout.tensor == 0)


def _cut_gpt2_layer(layer: Any, layout: Layout, rank: int, index: int) -> None:
    attention, mlp = layer.attn, layer.mlp
    heads = _channels(layout.heads(rank, index).queries, attention.head_dim)
    inner = layout.channels(rank, mlp.c_fc.nf)
    # Queries, keys and values come from one layer.
    thirds = [third * attention.split_size + at for third in range(3) for at in heads]
    _keep_outputs(attention.c_attn, thirds)
    _keep_outputs(mlp.c_fc, inner)
    attention.split_size = len(heads)
    for linear, own in (attention.c_proj, heads), (mlp.c_proj, inner):
        _keep_inputs(linear, own, with_bias=rank % layout.tensor == 0)


_LLAMA = Anatomy(
    layers="layers",
    summed=("self_attn.o_proj", "mlp.down_proj"),
    cut_layer=_cut_llama_layer,
)
_GPT2 = Anatomy(layers="h", summed=("attn.c_proj", "mlp.c_proj"), cut_layer=_cut_gpt2_layer)

ANATOMIES = {"llama": _LLAMA, "mistral": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA, "gpt2": _GPT2}
"""By `model_type`."""


def cut(model: Any, layout: Layout, rank: int, dtype: torch.dtype) -> None:
    """What is kept is copied as `dtype`. What is dropped is never read from a mapped file."""
    anatomy, decoder = ANATOMIES[model.config.model_type], model.get_decoder()
    own = layout.layers(rank)
    layers = getattr(decoder, anatomy.layers)[own.start : own.stop]
    setattr(decoder, anatomy.layers, layers)
    if layout.tensor > 1:
        for index, layer in zip(own, layers):
            anatomy.cut_layer(layer, layout, rank, index)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied, words = embedding.weight is head.weight, layout.words(rank)
    _keep_outputs(head, words)
    embedding.weight = head.weight if tied else _part(embedding.weight, 0, words)
    embedding.num_embeddings, embedding.padding_idx = len(words), None
    for weight in model.parameters():  # Not the buffers, such as rotary frequencies.
        weight.data = weight.data.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _channels(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)


def _keep_outputs(linear: Any, own: Sequence[int]) -> None:
    transposed = isinstance(linear, Conv1D)
    linear.weight = _part(linear.weight, int(transposed), own)
    if linear.bias is not None:
        linear.bias = _part(linear.bias, 0, own)
    setattr(linear, "nf" if transposed else "out_features", len(own))


def _keep_inputs(linear: Any, own: range, *, with_bias: bool) -> None:
    """The ranks' outputs are summed, so only one of them adds the bias."""
    transposed = isinstance(linear, Conv1D)
    linear.weight = _part(linear.weight, int(not transposed), own)
    if linear.bias is not None and not with_bias:
        linear.bias = nn.Parameter(torch.zeros_like(linear.bias), requires_grad=False)
    setattr(linear, "nx" if transposed else "in_features", len(own))


def _part(weight: Tensor, dim: int, own: Sequence[int]) -> nn.Parameter:
    if isinstance(own, range):
        return nn.Parameter(weight.narrow(dim, own.start, len(own)), requires_grad=False)
    return nn.Parameter(weight.index_select(dim, torch.tensor(own)), requires_grad=False)
