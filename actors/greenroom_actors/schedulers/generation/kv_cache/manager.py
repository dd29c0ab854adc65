"""The paged KV cache: the blocks that each running request holds in every pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.core.snapshots import KVCacheSnapshot, PoolStats
from greenroom_actors.schedulers.generation.kv_cache.blocks import NO_BLOCK, BlockPool
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.state import GenerationState


class BlockTable:
    """A request's blocks in one pool, with a row of equal length for each beam.

    The `passed` columns that the window has left behind are cut out, after those of the sinks.
    """

    def __init__(self, pool: BlockPool, window: int | None) -> None:
        self.pool = pool
        self.window = window
        self.beams: list[list[int]] = [[]]
        self.passed = 0

    def slot_mapping(self, places: NDArray[np.int64], limits: Limits) -> NDArray[np.int64]:
        """The slots that hold these positions of the first beam. A slot is one token's room."""
        columns, offsets = np.divmod(places, limits.block_tokens)
        columns -= (columns >= limits.sink_columns) * self.passed
        return np.asarray(np.array(self.beams[0])[columns] * limits.block_tokens + offsets)


class BlockAllocation:
    """What one request holds while it runs.

    A beam writes only to its own row, and reads position t from row `indirection[beam, t]`, so
    beams change parents without a block being copied.
    """

    def __init__(self, state: GenerationState, tables: list[BlockTable]) -> None:
        self.state = state
        self.tables = tables
        self.computed = 0
        self.published = 0  # In columns.
        self.cross: list[int] = []
        self.encoded = state.source is None
        self.arriving = False  # Its next step must first fill the prompt's blocks from a hand-over.
        self.proposer_state: dict[str, Any] = {}
        self.indirection: NDArray[np.int32] | None = None
        if state.max_width > 1:
            self.indirection = np.zeros((state.max_width, state.max_length), np.int32)


class KVCacheManager:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pools = [BlockPool(spec.blocks) for spec in limits.pools]
        self.cross_pool = BlockPool(limits.cross_pool.blocks if limits.cross_pool else 0)

    def snapshot(self, requests: int) -> KVCacheSnapshot:
        pools = [("self", spec.window, pool) for spec, pool in zip(self.limits.pools, self.pools)]
        pools += [("cross", None, self.cross_pool)] if self.limits.cross_pool else []
        stats = [
            PoolStats(
                kind=kind, window=window, blocks=p.size, used=p.size - p.available, cached=p.idle
            )
            for kind, window, p in pools
        ]
        return KVCacheSnapshot(
            requests=requests, tokens_per_block=self.limits.block_tokens, pools=tuple(stats)
        )

    def open(self, state: GenerationState, *, prefilled: bool = False) -> BlockAllocation | None:
        """Start from the longest cached prefix, or else from the end of a `prefilled` prompt.

        None if what the request knows would not fit.
        """
        limits = self.limits
        tables = [BlockTable(pool, spec.window) for pool, spec in zip(self.pools, limits.pools)]
        allocation = BlockAllocation(state, tables)
        self._reuse(allocation)
        fits = all(
            limits.peak_blocks(table.window, len(state.prompt), state.num_tokens, state.width)
            <= table.pool.available + len(table.beams[0])
            for table in tables
        )
        if fits and (allocation.encoded or self._hold_source(allocation)):
            if prefilled:
                self._hold_prompt(allocation)
            return allocation
        self.close(allocation)
        return None

    def grow(self, allocation: BlockAllocation, tokens: int, width: int) -> int:
        """Find blocks for up to `tokens` more in `width` beams. Returns how many have one."""
        start, size = allocation.computed, self.limits.block_tokens
        stop = start + tokens
        for column in range(start // size, self.limits.columns(stop)):
            if not self._add_column(allocation, column, width):
                stop = max(column * size, start)
                break
        if allocation.indirection is not None:
            allocation.indirection[:width, start:stop] = np.arange(width)[:, None]
        return stop - start

    def commit(
        self, allocation: BlockAllocation, computed: int, parents: Sequence[int] | None
    ) -> None:
        """A step has run: publish what it filled, and let go of what no later token will see."""
        allocation.computed = computed
        if parents is not None and allocation.indirection is not None:
            allocation.indirection[: len(parents), :computed] = allocation.indirection[
                parents, :computed
            ]
        if allocation.state.keys is not None:
            self._publish(allocation)
        allocation.encoded, allocation.arriving = True, False
        for table in allocation.tables:
            if allocation.state.drafting is not None:  # Blocks that held only rejected drafts.
                beyond = slice(self.limits.columns(computed) - table.passed, None)
                table.pool.release(reversed(table.beams[0][beyond]))
                del table.beams[0][beyond]
            if more := self.limits.passed_columns(table.window, computed) - table.passed:
                behind = slice(self.limits.sink_columns, self.limits.sink_columns + more)
                for beam in table.beams:
                    table.pool.release(beam[behind])
                    del beam[behind]
                table.passed += more

    def close(self, allocation: BlockAllocation) -> None:
        # Last block first, since a prefix is of no use without its start.
        for table in allocation.tables:
            for beam in table.beams:
                table.pool.release(reversed(beam))
        self.cross_pool.release(allocation.cross)

    def _add_column(self, allocation: BlockAllocation, column: int, width: int) -> bool:
        missing: list[tuple[BlockTable, list[int]]] = []
        for table in allocation.tables:
            beams, at = table.beams, column - table.passed
            while len(beams) < width:
                beams.append([NO_BLOCK] * len(beams[0]))
            empty = [beam for beam in beams[:width] if at == len(beam) or beam[at] == NO_BLOCK]
            if len(empty) > table.pool.available:
                return False
            missing += [(table, beam) for beam in empty]
        for table, beam in missing:
            at = column - table.passed
            if at == len(beam):
                for other in table.beams:
                    other.append(NO_BLOCK)
            beam[at] = table.pool.take()
        return True

    def _reuse(self, allocation: BlockAllocation) -> None:
        if (keys := allocation.state.keys) is None:
            return
        state, size, sinks = allocation.state, self.limits.block_tokens, self.limits.sink_columns
        # The cache holds no logits, so the last token and any that are to be scored are computed.
        unscored = state.unscored
        most = state.keyed_columns(unscored.start if unscored else state.num_tokens - 1)
        usable = np.ones(most + 1, bool)
        for table in allocation.tables:
            misses = np.cumsum([0, *(keys[column] not in table.pool for column in range(most))])
            # A prefix of n blocks needs its sinks, and those that its window has not passed.
            passed = [self.limits.passed_columns(table.window, n * size) for n in range(most + 1)]
            sink_ends = np.minimum(np.arange(most + 1), sinks)
            window_starts = sink_ends + np.array(passed, np.int64)
            usable &= (misses[sink_ends] == 0) & (misses == misses[window_starts])
        allocation.published = columns = int(np.flatnonzero(usable)[-1])
        allocation.computed = columns * size
        for table in allocation.tables:
            table.passed = self.limits.passed_columns(table.window, allocation.computed)
            seen = [*range(min(sinks, columns)), *range(sinks + table.passed, columns)]
            table.beams[0] = [table.pool.share(keys[column]) for column in seen]

    def _hold_prompt(self, allocation: BlockAllocation) -> None:
        allocation.computed = len(allocation.state.prompt)
        allocation.encoded = allocation.arriving = True
        columns = self.limits.columns(allocation.computed)
        for table in allocation.tables:
            table.passed = self.limits.passed_columns(table.window, allocation.computed)
            table.beams[0] = [table.pool.take() for _ in range(columns - table.passed)]

    def _hold_source(self, allocation: BlockAllocation) -> bool:
        pool, columns = self.cross_pool, self.limits.columns(allocation.state.source_length)
        keys = allocation.state.keys.of_source(columns) if allocation.state.keys is not None else []
        if keys and all(key in pool for key in keys):
            allocation.cross, allocation.encoded = [pool.share(key) for key in keys], True
        elif columns <= pool.available:
            allocation.cross = [pool.take() for _ in range(columns)]
        return bool(allocation.cross)

    def _publish(self, allocation: BlockAllocation) -> None:
        keys = allocation.state.keys
        assert keys is not None
        if not allocation.encoded:
            for block, key in zip(allocation.cross, keys.of_source(len(allocation.cross))):
                self.cross_pool.publish(block, key)
        columns = allocation.state.keyed_columns(allocation.computed)
        for column in range(allocation.published, columns):
            for table in allocation.tables:
                table.pool.publish(table.beams[0][column - table.passed], keys[column])
        allocation.published = columns
