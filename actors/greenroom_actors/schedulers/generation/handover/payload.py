"""Where a prompt's keys and values lie in the cache, in the order that a hand-over keeps them.

That is by position, so two engines need not have blocks of one size.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.kv_cache.manager import BlockAllocation
from greenroom_actors.schedulers.generation.limits import Limits

Ints = NDArray[np.int64]


class PromptSlots(Struct, frozen=True):
    """For each layer, the slots that later tokens can still see."""

    layers: list[Ints]
    cross_layers: list[Ints]

    @property
    def count(self) -> int:
        return sum(map(len, [*self.layers, *self.cross_layers]))


class KVPayload(Struct, frozen=True):
    """`data` has, for each layer in turn, [keys and values, KV heads, slots, channels]."""

    slots: PromptSlots
    data: NDArray[np.uint8]


def count_slots(limits: Limits, prompt: int, source: int) -> int:
    return sum(
        len(pool.layers) * (len(_in_sight(limits, pool.window, prompt)) + source)
        for pool in limits.pools
    )


def prompt_slots(limits: Limits, allocation: BlockAllocation) -> PromptSlots:
    size, state = limits.block_tokens, allocation.state
    layers: dict[int, Ints] = {}
    for pool, table in zip(limits.pools, allocation.tables):
        places = _in_sight(limits, pool.window, len(state.prompt))
        layers |= dict.fromkeys(pool.layers, table.slot_mapping(places, limits))
    columns, offsets = np.divmod(np.arange(state.source_length), size)
    cross = [np.array(allocation.cross)[columns] * size + offsets] if state.source_length else []
    return PromptSlots([layers[layer] for layer in range(len(layers))], cross * len(layers))


def _in_sight(limits: Limits, window: int | None, prompt: int) -> Ints:
    """The prompt's positions that the first new token sees."""
    places = np.arange(prompt)
    return places[(places < limits.sink_tokens) | (places > prompt - window)] if window else places
