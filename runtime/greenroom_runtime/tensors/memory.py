"""A pool of reusable memory blocks with a byte limit, for host, pinned or device memory."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

Block = TypeVar("Block")

_SMALLEST_BLOCK_BYTES = 256


class PooledBuffer(Struct, Generic[Block], frozen=True, eq=False):
    block: Block
    nbytes: int
    pooled: bool


class BufferPool(Generic[Block]):
    """Keeps at most `max_bytes`, lent or idle. Past that it allocates directly and frees on return.

    With `max_bytes=0` every lease is one allocation of its exact size. Thread-safe. What
    `allocate` raises reaches the caller of `take`.
    """

    def __init__(
        self, allocate: Callable[[int], Block], free: Callable[[Block], None], max_bytes: int
    ) -> None:
        self.max_bytes = max_bytes
        self.pooled_bytes = 0
        self.lent_bytes = 0
        self._allocate = allocate
        self._free = free
        self._idle: dict[int, list[Block]] = {}
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> PooledBuffer[Block]:
        """Lend a block of at least `nbytes`."""
        size = _size_class(nbytes)
        with self._lock:
            if idle := self._idle.get(size):
                self.lent_bytes += size
                return PooledBuffer(idle.pop(), size, True)
            evicted = self._evict(self.max_bytes - size) if size <= self.max_bytes else []
            if pooled := self.pooled_bytes + size <= self.max_bytes:
                self.pooled_bytes += size
            else:
                size = max(nbytes, 1)
            self.lent_bytes += size
        try:
            for block in evicted:
                self._free(block)
            return PooledBuffer(self._allocate(size), size, pooled)
        except BaseException:
            self._write_off(size, pooled)
            raise

    def give_back(self, lease: PooledBuffer[Block]) -> None:
        with self._lock:
            if lease.pooled and self.max_bytes:
                self.lent_bytes -= lease.nbytes
                self._idle.setdefault(lease.nbytes, []).append(lease.block)
                return
        self.disown(lease)
        self._free(lease.block)

    def disown(self, lease: PooledBuffer[Block]) -> None:
        """Forget a block that someone else still holds, and so must never be lent again."""
        self._write_off(lease.nbytes, lease.pooled)

    def trim(self) -> None:
        """Free every idle block."""
        with self._lock:
            evicted = self._evict(0)
        for block in evicted:
            self._free(block)

    def close(self) -> None:
        """Free the idle blocks now, and the lent ones as they come back."""
        self.max_bytes = 0
        self.trim()

    def _write_off(self, nbytes: int, pooled: bool) -> None:
        with self._lock:
            self.lent_bytes -= nbytes
            self.pooled_bytes -= nbytes if pooled else 0

    def _evict(self, keep_bytes: int) -> list[Block]:
        evicted = []
        for size, blocks in self._idle.items():
            while blocks and self.pooled_bytes > keep_bytes:
                evicted.append(blocks.pop())
                self.pooled_bytes -= size
        return evicted


def _size_class(nbytes: int) -> int:
    """Round up to one of four sizes for each power of two, which wastes at most a quarter."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST_BLOCK_BYTES)
    return max(-(-nbytes // step), 1) * step
