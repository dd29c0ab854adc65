"""Pinned and device memory for one GPU."""

import weakref
from contextlib import suppress
from functools import partial

from greenroom_kernels import (
    Allocation,
    ContextLost,
    Device,
    OrderedAllocator,
    OutOfMemory,
    allocate_device,
    allocate_pinned,
)
from greenroom_runtime.tensors.memory import BufferPool, PooledBuffer


class GpuPools:
    """Two pools, each within its limit and allocating directly past it."""

    def __init__(self, device: Device, *, pinned_bytes: int, device_bytes: int) -> None:
        self.device = device
        self.pinned = BufferPool(partial(allocate_pinned, device), Allocation.free, pinned_bytes)
        self.on_device = BufferPool(partial(allocate_device, device), Allocation.free, device_bytes)
        self._ordered: OrderedAllocator | None = None
        self._unwanted: list[Allocation] = []
        self._closed = False

    def take(self, pool: BufferPool[Allocation], nbytes: int) -> PooledBuffer[Allocation]:
        """Raises OutOfMemory only if giving up the pool's idle blocks does not help."""
        self._free_unwanted()
        try:
            return pool.take(nbytes)
        except OutOfMemory:
            pool.trim()
            return pool.take(nbytes)

    def disown(
        self, pool: BufferPool[Allocation], lease: PooledBuffer[Allocation], holder: object
    ) -> None:
        """Give up a block that is still viewed. The first `take` after `holder` goes frees it.

        The holder may go on the event loop, where a free, which waits for the device, must not run.
        """
        pool.disown(lease)
        weakref.finalize(holder, self._unwant, lease.block).atexit = False

    @property
    def ordered(self) -> OrderedAllocator:
        """For tensors that go to callers. Made on first use: most callers are on the host."""
        if self._ordered is None:
            self._ordered = OrderedAllocator(self.device, self.on_device.max_bytes)
        return self._ordered

    def close(self) -> None:
        self._closed = True
        self._free_unwanted()
        self.pinned.close()
        self.on_device.close()
        self._ordered = None

    def _unwant(self, block: Allocation) -> None:
        if not self._closed:
            self._unwanted.append(block)

    def _free_unwanted(self) -> None:
        blocks, self._unwanted = self._unwanted, []
        if blocks:
            with suppress(ContextLost):
                self.device.synchronize()  # Its last holder may have queued work on any stream.
        for block in blocks:
            block.free()
