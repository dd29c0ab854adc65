"""Cuts a transformers model down to the part that one rank holds."""

from typing import Any

import torch

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.hf.families import ShardingPlan, decoder_layers
from greenroom.backends.hf.layers.linear import dense_weights, select, shard_inputs, shard_outputs
from greenroom.backends.llm.parallel.layout import ParallelLayout


def shard(model: Any, checkpoint: Checkpoint, layout: ParallelLayout, rank: int) -> None:
    """What is kept is copied, in the checkpoint's dtype. The rest of a mapped file is not read."""
    plan, own = checkpoint.family.sharding, layout.layers(rank)
    assert plan is not None
    name, layers = decoder_layers(model)
    layers = layers[own.start : own.stop]
    setattr(model.get_decoder(), name, layers)
    if layout.tensor > 1:
        for index, layer in zip(own, layers):
            _shard_attention(layer, plan, layout, rank, index, checkpoint.head_size)
            _shard_mlp(layer, plan, layout, rank)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied, rows = embedding.weight is head.weight, layout.vocabulary(rank)
    shard_outputs(head, rows)
    embedding.weight = head.weight if tied else select(embedding.weight, 0, rows)
    embedding.num_embeddings, embedding.padding_idx = len(rows), None
    for weight in model.parameters():  # Not the buffers, such as rotary frequencies.
        weight.data = weight.data.to(
            checkpoint.dtype, memory_format=torch.contiguous_format, copy=True
        )


def _shard_attention(
    layer: Any, plan: ShardingPlan, layout: ParallelLayout, rank: int, index: int, head_size: int
) -> None:
    heads = layout.heads(rank, index)
    queries, keys = (
        range(own.start * head_size, own.stop * head_size) for own in (heads.queries, heads.keys)
    )
    projections = [layer.get_submodule(name) for name in plan.qkv]
    if plan.qkv_width is None:
        for projection, own in zip(projections, (queries, keys, keys), strict=True):
            shard_outputs(projection, own)
    else:
        width = layout.head_count * head_size
        shard_outputs(projections[0], [third * width + at for third in range(3) for at in queries])
        owner, _, attribute = plan.qkv_width.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, len(queries))
    out = layer.get_submodule(plan.attention_out)
    shard_inputs(out, queries, with_bias=rank % layout.tensor == 0)


def _shard_mlp(layer: Any, plan: ShardingPlan, layout: ParallelLayout, rank: int) -> None:
    out = layer.get_submodule(plan.mlp_out)
    inner = layout.channels(rank, dense_weights(out)[0].shape[1])
    for name in plan.mlp_in:
        shard_outputs(layer.get_submodule(name), inner)
    shard_inputs(out, inner, with_bias=rank % layout.tensor == 0)
