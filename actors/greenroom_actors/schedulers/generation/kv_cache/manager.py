"""The paged KV cache: the blocks that each running request holds in every pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.kv_cache.blocks import NO_BLOCK, BlockPool
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.state import Slot


class Table:
    """A request's blocks in one pool, with a lane of equal length for each beam.

    The `passed` columns that the window has left behind are cut out, after those of the sinks.
    """

    def __init__(self, pool: BlockPool, window: int | None) -> None:
        self.pool = pool
        self.window = window
        self.lanes: list[list[int]] = [[]]
        self.passed = 0

    def cells(self, places: NDArray[np.int64], limits: Limits) -> NDArray[np.int64]:
        """Where the first lane keeps these places."""
        columns, offsets = np.divmod(places, limits.block_tokens)
        columns -= (columns >= limits.sink_columns) * self.passed
        return np.asarray(np.array(self.lanes[0])[columns] * limits.block_tokens + offsets)


class Lease:
    """What one request holds while it runs.

    A beam writes only to its own lane, and reads position t from lane `indirection[beam, t]`, so
    beams change parents without a block being copied.
    """

    def __init__(self, slot: Slot, tables: list[Table]) -> None:
        self.slot = slot
        self.tables = tables
        self.computed = 0
        self.published = 0  # In columns.
        self.cross: list[int] = []
        self.encoded = slot.source is None
        self.arriving = False  # Its next step must first fill the prompt's blocks from a hand-over.
        self.proposer_state: dict[str, Any] = {}
        self.indirection: NDArray[np.int32] | None = None
        if slot.max_width > 1:
            self.indirection = np.zeros((slot.max_width, slot.max_length), np.int32)


class PagedCache:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pools = [BlockPool(spec.blocks) for spec in limits.pools]
        self.cross_pool = BlockPool(limits.cross_pool.blocks if limits.cross_pool else 0)

    def open(self, slot: Slot, *, prefilled: bool = False) -> Lease | None:
        """Start from the longest cached prefix, or else from the end of a `prefilled` prompt.

        None if what the request knows would not fit.
        """
        limits = self.limits
        tables = [Table(pool, spec.window) for pool, spec in zip(self.pools, limits.pools)]
        lease = Lease(slot, tables)
        self._reuse(lease)
        fits = all(
            limits.peak_blocks(table.window, len(slot.prompt), slot.known, slot.width)
            <= table.pool.available + len(table.lanes[0])
            for table in tables
        )
        if fits and (lease.encoded or self._hold_source(lease)):
            if prefilled:
                self._hold_prompt(lease)
            return lease
        self.close(lease)
        return None

    def grow(self, lease: Lease, tokens: int, width: int) -> int:
        """Find blocks for up to `tokens` more in `width` lanes. Returns how many have one."""
        start, size = lease.computed, self.limits.block_tokens
        stop = start + tokens
        for column in range(start // size, self.limits.columns(stop)):
            if not self._add_column(lease, column, width):
                stop = max(column * size, start)
                break
        if lease.indirection is not None:
            lease.indirection[:width, start:stop] = np.arange(width)[:, None]
        return stop - start

    def commit(self, lease: Lease, computed: int, parents: Sequence[int] | None) -> None:
        """A step has run: publish what it filled, and let go of what no later token will see."""
        lease.computed = computed
        if parents is not None and lease.indirection is not None:
            lease.indirection[: len(parents), :computed] = lease.indirection[parents, :computed]
        if lease.slot.keys is not None:
            self._publish(lease)
        lease.encoded, lease.arriving = True, False
        for table in lease.tables:
            if lease.slot.drafting is not None:  # Blocks that held only rejected drafts.
                beyond = slice(self.limits.columns(computed) - table.passed, None)
                table.pool.release(reversed(table.lanes[0][beyond]))
                del table.lanes[0][beyond]
            if more := self.limits.passed_columns(table.window, computed) - table.passed:
                behind = slice(self.limits.sink_columns, self.limits.sink_columns + more)
                for lane in table.lanes:
                    table.pool.release(lane[behind])
                    del lane[behind]
                table.passed += more

    def close(self, lease: Lease) -> None:
        # Last block first, since a prefix is of no use without its start.
        for table in lease.tables:
            for lane in table.lanes:
                table.pool.release(reversed(lane))
        self.cross_pool.release(lease.cross)

    def _add_column(self, lease: Lease, column: int, width: int) -> bool:
        missing: list[tuple[Table, list[int]]] = []
        for table in lease.tables:
            lanes, at = table.lanes, column - table.passed
            while len(lanes) < width:
                lanes.append([NO_BLOCK] * len(lanes[0]))
            empty = [lane for lane in lanes[:width] if at == len(lane) or lane[at] == NO_BLOCK]
            if len(empty) > table.pool.available:
                return False
            missing += [(table, lane) for lane in empty]
        for table, lane in missing:
            at = column - table.passed
            if at == len(lane):
                for other in table.lanes:
                    other.append(NO_BLOCK)
            lane[at] = table.pool.take()
        return True

    def _reuse(self, lease: Lease) -> None:
        if (keys := lease.slot.keys) is None:
            return
        slot, size, sinks = lease.slot, self.limits.block_tokens, self.limits.sink_columns
        # The last token is always computed, for its logits.
        most = slot.keyed_columns(slot.known - 1)
        usable = np.ones(most + 1, bool)
        for table in lease.tables:
            misses = np.cumsum([0, *(keys[column] not in table.pool for column in range(most))])
            # A prefix of n blocks needs its sinks, and those that its window has not passed.
            passed = [self.limits.passed_columns(table.window, n * size) for n in range(most + 1)]
            sink_ends = np.minimum(np.arange(most + 1), sinks)
            window_starts = sink_ends + np.array(passed, np.int64)
            usable &= (misses[sink_ends] == 0) & (misses == misses[window_starts])
        lease.published = columns = int(np.flatnonzero(usable)[-1])
        lease.computed = columns * size
        for table in lease.tables:
            table.passed = self.limits.passed_columns(table.window, lease.computed)
            seen = [*range(min(sinks, columns)), *range(sinks + table.passed, columns)]
            table.lanes[0] = [table.pool.share(keys[column]) for column in seen]

    def _hold_prompt(self, lease: Lease) -> None:
        lease.computed = len(lease.slot.prompt)
        lease.encoded = lease.arriving = True
        columns = self.limits.columns(lease.computed)
        for table in lease.tables:
            table.passed = self.limits.passed_columns(table.window, lease.computed)
            table.lanes[0] = [table.pool.take() for _ in range(columns - table.passed)]

    def _hold_source(self, lease: Lease) -> bool:
        pool, columns = self.cross_pool, self.limits.columns(lease.slot.source_length)
        keys = lease.slot.keys.of_source(columns) if lease.slot.keys is not None else []
        if keys and all(key in pool for key in keys):
            lease.cross, lease.encoded = [pool.share(key) for key in keys], True
        elif columns <= pool.available:
            lease.cross = [pool.take() for _ in range(columns)]
        return bool(lease.cross)

    def _publish(self, lease: Lease) -> None:
        keys = lease.slot.keys
        assert keys is not None
        if not lease.encoded:
            for block, key in zip(lease.cross, keys.of_source(len(lease.cross))):
                self.cross_pool.publish(block, key)
        columns = lease.slot.keyed_columns(lease.computed)
        for column in range(lease.published, columns):
            for table in lease.tables:
                table.pool.publish(table.lanes[0][column - table.passed], keys[column])
        lease.published = columns
