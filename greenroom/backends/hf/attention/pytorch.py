"""Attention in plain PyTorch, for any device and dtype."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from greenroom.backends.hf.attention.metadata import Context, LayerCache

GATHERED_KEYS = 2**15
"""Sequences share a call up to this many keys, which bounds the memory of the copy."""

_MOST_PADDING = 2


@dataclass(frozen=True, slots=True)
class _Group:
    """Sequences with equally many queries, which one call serves."""

    tokens: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    visible: Tensor  # [sequences, 1 or heads, queries, keys]: booleans, or a bias.


class TorchAttention:
    reads_packed_mask = False

    def __init__(self, context: Context) -> None:
        self.context = context

    def attend(
        self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        for pool, new in (cache.keys, keys), (cache.values, values):
            pool.index_copy_(1, self.context.slot_mapping, new.transpose(0, 1).to(pool.dtype))
        out = queries.new_zeros(queries.shape)
        for group in self._groups:
            seen_keys, seen_values = (
                pool.index_select(1, group.slots.view(-1))
                .view(len(pool), *group.slots.shape, -1)
                .transpose(0, 1)
                .to(queries.dtype)
                for pool in (cache.keys, cache.values)
            )
            asking = queries[group.tokens].transpose(1, 2)
            shape = asking.shape
            if shape[2] == group.visible.shape[1] == 1:
                # The heads that share a KV head pass for its queries, so it is read only once.
                asking = asking.reshape(shape[0], keys.shape[1], -1, shape[3])
            shared = asking.shape[1] != keys.shape[1]
            attended = scaled_dot_product_attention(
                asking, seen_keys, seen_values, group.visible, scale=scale, enable_gqa=shared
            )
            out[group.tokens] = attended.reshape(shape).transpose(1, 2)
        return out

    @cached_property
    def _groups(self) -> list[_Group]:
        return [self._group(*members) for members in self._alike()]

    def _alike(self) -> Iterator[tuple[list[int], int, int]]:
        """Lists of sequences, each with its number of queries and the most keys among them."""
        context = self.context
        lengths = [stop - start for start, stop in pairwise(context.query_starts)]
        shapes = zip(lengths, context.host_key_counts, range(len(lengths)))
        members: list[int] = []
        queries = keys = 0
        for length, count, sequence in sorted((s for s in shapes if s[1]), reverse=True):
            full = (len(members) + 1) * keys > GATHERED_KEYS or count * _MOST_PADDING < keys
            if members and (length != queries or full):
                yield members, queries, keys
                members = []
            if not members:
                queries, keys = length, count
            members.append(sequence)
        if members:
            yield members, queries, keys

    def _group(self, members: list[int], queries: int, keys: int) -> _Group:
        context, device = self.context, self.context.key_slots.device
        starts = [context.query_starts[member] for member in members]
        sequences, first_tokens = torch.tensor([members, starts], device=device)
        offsets, key_index = torch.arange(queries, device=device), torch.arange(keys, device=device)
        tokens = first_tokens[:, None] + offsets
        last_seen = context.key_counts[sequences, None] - 1
        if context.causal:
            last_seen = last_seen - (queries - 1) + offsets
        visible = key_index <= last_seen[..., None]
        skipped: Tensor | int = 0  # Between each key and each query, the keys of other branches.
        if context.tree_mask is not None:
            back = (last_seen[..., None] - key_index).clamp(0, context.tree_mask.shape[1] - 1)
            in_line = context.tree_mask[tokens]
            visible &= in_line.gather(2, back)
            skipped = (~in_line).cumsum(2).gather(2, back)
        if context.window:
            recent = key_index + skipped > last_seen[..., None] - context.window
            visible &= recent | (key_index < context.sinks)
        if context.mask is not None:
            visible = visible & context.mask[tokens, :keys]
        visible = visible[:, None]
        if context.distance_bias is not None and context.key_places is not None:
            places = context.key_places[sequences, :keys]
            distances = places.gather(1, last_seen)[..., None] - places[:, None] - skipped
            bias = context.distance_bias[:, distances * visible[:, 0]].transpose(0, 1)
            visible = bias.masked_fill(~visible, -torch.inf)
        return _Group(tokens, context.key_slots[sequences, :keys].contiguous(), visible)
