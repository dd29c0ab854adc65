"""The KV cache's memory, and one step's way into it: from block tables to slots."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.hf.attention.metadata import (
    Attention,
    AttentionMetadata,
    LayerCache,
    Scoring,
)
from greenroom.backends.llm.handover import PayloadLayout
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.schedulers.generation.buffers import CrossBuffers
from greenroom_actors.schedulers.generation.handover.payload import KVPayload, PromptSlots
from greenroom_actors.schedulers.generation.limits import Limits, PoolSpec
from greenroom_actors.schedulers.generation.speculation.verification import Moves


class KVMemory:
    """Never cleared, since attention reads no slot that its own sequence has not filled.

    A rank holds only part of it, so `held` gives the KV heads of each of its own layers.
    """

    _host_bytes: ClassVar[WeakKeyDictionary["KVMemory", int]] = WeakKeyDictionary()

    def __init__(
        self,
        limits: Limits,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: str,
        held: Mapping[int, int] | None = None,
    ) -> None:
        self._pools: list[Tensor] = []

        def allocate(pool: PoolSpec) -> dict[int, LayerCache]:
            own = dict.fromkeys(pool.layers, kv_heads) if held is None else held
            heads = {layer: own[layer] for layer in pool.layers if layer in own}
            shape = 2 * sum(heads.values()), (pool.blocks + 1) * limits.block_tokens, head_size
            memory = torch.empty(shape, dtype=dtype, device=device)
            self._pools.append(memory)
            parts = memory.split_with_sizes([2 * count for count in heads.values()])
            return {layer: LayerCache(*part.chunk(2)) for layer, part in zip(heads, parts)}

        self.limits = limits
        self.device = device
        self._payload = PayloadLayout(kv_heads, head_size, dtype)
        self.layers = {
            layer: (index, cache)
            for index, pool in enumerate(limits.pools)
            for layer, cache in allocate(pool).items()
        }
        self.cross_layers = allocate(limits.cross_pool) if limits.cross_pool else {}
        self._host_bytes[self] = sum(pool.nbytes for pool in self._pools if pool.is_cpu)

    @classmethod
    def host_bytes(cls) -> int:
        """What all the caches of this process may come to hold, outside GPUs."""
        return sum(cls._host_bytes.copy().values())

    def move(self, moves: Moves) -> None:
        """Copy slots within each pool, in all its layers. All are read before any is written."""
        for memory, slots in zip(self._pools, moves):
            sources, targets = torch.from_numpy(slots).to(memory.device)
            memory.index_copy_(1, targets, memory.index_select(1, sources))

    def fill(self, payload: KVPayload) -> None:
        """Copy its slots' keys and values into the payload."""
        for into, layer in zip(self._payload.views(payload), self._read(payload.slots)):
            into.copy_(layer)

    def unpack(self, payload: KVPayload) -> None:
        self._write(payload.slots, self._payload.copies(payload))

    def _read(self, slots: PromptSlots) -> Iterator[Tensor]:
        """For each layer that it holds: [keys and values, KV heads, slots, channels]."""
        for cache, at in self._places(slots):
            yield torch.stack([cache.keys.index_select(1, at), cache.values.index_select(1, at)])

    def _write(self, slots: PromptSlots, layers: Iterable[Tensor]) -> None:
        """Takes what `_read` gives."""
        for (cache, at), (keys, values) in zip(self._places(slots), layers, strict=True):
            cache.keys.index_copy_(1, at, keys.to(at.device))
            cache.values.index_copy_(1, at, values.to(at.device))

    def _places(self, slots: PromptSlots) -> Iterator[tuple[LayerCache, Tensor]]:
        places = [(self.layers[layer][1], slots.layers[layer]) for layer in sorted(self.layers)]
        for cache, at in *places, *zip(self.cross_layers.values(), slots.cross_layers):
            yield cache, torch.from_numpy(at).to(cache.keys.device)


class PagedContext:
    """The forward context of one step. It turns block tables into each pool's metadata."""

    def __init__(
        self,
        memory: KVMemory,
        backend: type[Attention],
        step: StepTensors,
        distance_bias: Tensor | None,
    ) -> None:
        self.logit_rows = step.logit_rows
        self.scratch: Any = None
        self.adapters: Any = None
        self._memory = memory
        self._limits = memory.limits
        self._step = step
        self.query_starts = [0, *step.host.query_lengths.cumsum().tolist()]
        self._backend = backend
        self._metadata = [
            self._pool_metadata(index, pool.window, distance_bias)
            for index, pool in enumerate(memory.limits.pools)
        ]
        self.pools = list(map(backend, self._metadata))
        if (cross := step.host.cross) is not None and not cross.skip:
            metadata = self._cross_metadata(cross)
            self._cross, self._new_sources = backend(metadata), len(metadata.slot_mapping)

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        pool, cache = self._memory.layers[layer]
        return self.pools[pool].attend(cache, queries, keys, values, scoring)

    def cross_attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        """The keys and values are those of the sources encoded in this step, then a spare row."""
        cache, new = self._memory.cross_layers[layer], slice(self._new_sources)
        return self._cross.attend(cache, queries, keys[new], values[new], scoring)

    def part(self, first: int, stop: int) -> Self:
        """These sequences, as a step of their own. The model must have no encoder."""
        if stop - first == len(self.query_starts) - 1:
            return self
        own, starts = slice(first, stop), self.query_starts[first : stop + 1]
        tokens, rows = slice(starts[0], starts[-1]), self.logit_rows
        part = copy(self)
        part.logit_rows = rows[(rows >= tokens.start) & (rows < tokens.stop)] - tokens.start
        part.query_starts = [start - tokens.start for start in starts]
        part._metadata = [
            replace(
                whole,
                key_slots=whole.key_slots[own],
                key_counts=whole.key_counts[own],
                slot_mapping=whole.slot_mapping[tokens],
                host_key_counts=whole.host_key_counts[own],
                query_starts=part.query_starts,
                key_places=None if whole.key_places is None else whole.key_places[own],
                tree_mask=None if whole.tree_mask is None else whole.tree_mask[tokens],
            )
            for whole in self._metadata
        ]
        part.pools = list(map(self._backend, part._metadata))
        return part

    def _pool_metadata(
        self, pool: int, window: int | None, distance_bias: Tensor | None
    ) -> AttentionMetadata:
        step, size, sinks = self._step, self._limits.block_tokens, self._limits.sink_tokens
        counts = step.past_lengths + step.query_lengths
        host_counts = step.host.past_lengths + step.host.query_lengths
        own_keys, owners = step.token_places, step.token_sequences
        if window:
            # The keys between the sinks and the first query's window are left out.
            gaps = (step.past_lengths - (window - 1 + sinks)).clamp(min=0)
            host_counts -= np.maximum(step.host.past_lengths - (window - 1 + sinks), 0)
            counts, own_keys = counts - gaps, own_keys - gaps[owners]
        most = step.host.key_width or int(host_counts.max())
        if window and step.host.key_width:
            most = min(most, window + sinks)
        places = _up_to(counts, most)
        if window:
            places = places + (places >= sinks) * gaps[:, None]
        columns = places // size
        offsets = places - columns * size
        if window:
            columns -= (columns >= self._limits.sink_columns) * step.passed[pool][:, None]
        beams = step.first_beams[:, None]
        if step.indirection is not None:
            beams = beams + step.indirection.gather(1, places)
        slots = offsets.add_(step.blocks[pool][beams, columns], alpha=size)
        return AttentionMetadata(
            key_slots=slots,
            key_counts=counts,
            slot_mapping=slots[owners, own_keys],
            host_key_counts=host_counts.tolist(),
            query_starts=self.query_starts,
            causal=True,
            window=window,
            sinks=sinks,
            key_places=places,
            distance_bias=distance_bias,
            tree_mask=step.tree_mask,
        )

    def _cross_metadata(self, cross: CrossBuffers) -> AttentionMetadata:
        step, size = self._step, self._limits.block_tokens
        assert step.source_lengths is not None and step.cross_blocks is not None
        counts, host_counts = step.source_lengths, cross.lengths.tolist()
        places = _up_to(counts.clamp(min=1), max(host_counts))
        slots = (places % size).add_(step.cross_blocks.gather(1, places // size), alpha=size)
        new = [slots[sequence, : host_counts[sequence]] for sequence, _ in cross.sources]
        return AttentionMetadata(
            key_slots=slots,
            key_counts=counts,
            slot_mapping=torch.cat([slots[0, :0], *new]),
            host_key_counts=host_counts,
            query_starts=self.query_starts,
            causal=False,
            mask=step.cross_mask,
            packed_mask=step.packed_mask,
            packed_row_starts=step.packed_row_starts,
        )


def _up_to(counts: Tensor, most: int) -> Tensor:
    """A row for each count: 0, 1, and so on, and then its last value again."""
    return torch.minimum(torch.arange(most, device=counts.device), counts[:, None] - 1)
