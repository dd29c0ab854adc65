"""Attention in plain PyTorch, for any device and dtype."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from greenroom.backends.hf.attention.metadata import AttentionMetadata, LayerCache, Scoring

GATHERED_KEYS = 2**15
"""Sequences share a call up to this many keys, which bounds the memory of the copy."""

_MOST_PADDING = 2
_SCORES_AT_ONCE = 2**24


@dataclass(frozen=True, slots=True)
class _SequenceGroup:
    """Sequences with equally many queries, which one call serves."""

    tokens: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    visible: Tensor  # [sequences, 1 or heads, queries, keys]: booleans, or a bias.


class TorchAttention:
    reads_packed_mask = False

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.metadata = metadata

    def attend(
        self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        self.store(cache, keys, values)
        return self.read(cache, queries, scoring)

    def store(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        for pool, new in (cache.keys, keys), (cache.values, values):
            pool.index_copy_(1, self.metadata.slot_mapping, new.transpose(0, 1).to(pool.dtype))

    def read(self, cache: LayerCache, queries: Tensor, scoring: Scoring) -> Tensor:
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
            plain = not scoring.soft_cap and scoring.sink_logits is None
            attend = _attend_fused if plain else _attend_in_steps
            attended = attend(asking, seen_keys, seen_values, group.visible, scoring)
            out[group.tokens] = attended.transpose(1, 2)
        return out

    @cached_property
    def _groups(self) -> list[_SequenceGroup]:
        return [self._group(*members) for members in self._alike()]

    def _alike(self) -> Iterator[tuple[list[int], int, int]]:
        """Lists of sequences, each with its number of queries and the most keys among them."""
        metadata = self.metadata
        lengths = [stop - start for start, stop in pairwise(metadata.query_starts)]
        shapes = zip(lengths, metadata.host_key_counts, range(len(lengths)))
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

    def _group(self, members: list[int], queries: int, keys: int) -> _SequenceGroup:
        metadata, device = self.metadata, self.metadata.key_slots.device
        starts = [metadata.query_starts[member] for member in members]
        sequences, first_tokens = torch.tensor([members, starts], device=device)
        offsets, key_index = torch.arange(queries, device=device), torch.arange(keys, device=device)
        tokens = first_tokens[:, None] + offsets
        last_seen = metadata.key_counts[sequences, None] - 1
        if metadata.causal:
            last_seen = last_seen - (queries - 1) + offsets
        visible = key_index <= last_seen[..., None]
        skipped: Tensor | int = 0  # Between each key and each query, the keys of other branches.
        if metadata.tree_mask is not None:
            back = (last_seen[..., None] - key_index).clamp(0, metadata.tree_mask.shape[1] - 1)
            in_line = metadata.tree_mask[tokens]
            visible &= in_line.gather(2, back)
            skipped = (~in_line).cumsum(2).gather(2, back)
        if metadata.window:
            recent = key_index + skipped > last_seen[..., None] - metadata.window
            visible &= recent | (key_index < metadata.sinks)
        if metadata.mask is not None:
            visible = visible & metadata.mask[tokens, :keys]
        visible = visible[:, None]
        if metadata.distance_bias is not None and metadata.key_places is not None:
            places = metadata.key_places[sequences, :keys]
            distances = places.gather(1, last_seen)[..., None] - places[:, None] - skipped
            bias = metadata.distance_bias[:, distances * visible[:, 0]].transpose(0, 1)
            visible = bias.masked_fill(~visible, -torch.inf)
        return _SequenceGroup(tokens, metadata.key_slots[sequences, :keys].contiguous(), visible)


def _attend_fused(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring
) -> Tensor:
    """Tensors are [sequences, heads, tokens, channels]."""
    shape = queries.shape
    if shape[2] == visible.shape[1] == 1:
        # The heads that share a KV head pass for its queries, so it is read only once.
        queries = queries.reshape(shape[0], keys.shape[1], -1, shape[3])
    shared = queries.shape[1] != keys.shape[1]
    return scaled_dot_product_attention(
        queries, keys, values, visible, scale=scoring.scale, enable_gqa=shared
    ).reshape(shape)


def _attend_in_steps(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring
) -> Tensor:
    """The same with a soft cap or sinks, which PyTorch's own attention does not take."""
    sequences, heads, count, size = queries.shape
    by_kv_head = sequences, keys.shape[1], -1
    rows = max(_SCORES_AT_ONCE // (sequences * heads * keys.shape[2]), 1)
    out = torch.empty_like(queries)
    for first in range(0, count, rows):
        own = slice(first, first + rows)
        products = queries[:, :, own].reshape(*by_kv_head, size) @ keys.mT
        scores = products.view(sequences, heads, -1, keys.shape[2]).float() * scoring.scale
        if scoring.soft_cap:
            scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
        mask = visible[:, :, own]
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        total = scores.logsumexp(-1, keepdim=True)
        if scoring.sink_logits is not None:
            total = torch.logaddexp(total, scoring.sink_logits.float()[:, None, None])
        weights = (scores - total).exp().to(values.dtype).reshape(*by_kv_head, keys.shape[2])
        out[:, :, own] = (weights @ values).view(sequences, heads, -1, size)
    return out
