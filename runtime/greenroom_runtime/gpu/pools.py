"""Pinned and device memory for one GPU."""

from functools import partial

from greenroom_kernels import (
    Allocation,
    Device,
    OrderedAllocator,
    OutOfMemory,
    allocate_device,
    allocate_pinned,
)
from greenroom_runtime.memory import Lease, Pool


class GpuPools:
    """Two pools, each within its limit and allocating directly past it."""

    def __init__(self, device: Device, *, pinned_bytes: int, device_bytes: int) -> None:
        self.device = device
        self.pinned = Pool(partial(allocate_pinned, device), Allocation.free, pinned_bytes)
        self.on_device = Pool(partial(allocate_device, device), Allocation.free, device_bytes)
        self._ordered: OrderedAllocator | None = None

    def take(self, pool: Pool[Allocation], nbytes: int) -> Lease[Allocation]:
        """Raises OutOfMemory only if giving up the pool's idle blocks does not help."""
        try:
            return pool.take(nbytes)
        except OutOfMemory:
            pool.trim()
            return pool.take(nbytes)

    @property
    def ordered(self) -> OrderedAllocator:
        """For tensors that go to callers. Made on first use: most callers are on the host."""
        if self._ordered is None:
            self._ordered = OrderedAllocator(self.device, self.on_device.max_bytes)
        return self._ordered

    def close(self) -> None:
        self.pinned.close()
        self.on_device.close()
        self._ordered = None
