"""Device memory and pinned host memory."""

import weakref
from typing import Any

from greenroom_kernels.bindings import driver
from greenroom_kernels.device import Device
from greenroom_kernels.errors import OutOfMemory
from greenroom_kernels.streams import DEFAULT_STREAM, CudaStream


class Allocation:
    """Memory that is freed by `free`, or else with its last reference."""

    def __init__(self, address: int, nbytes: int, device: Device, *free: Any) -> None:
        self.address = address
        self.nbytes = nbytes
        self._free = weakref.finalize(self, device.release, *free)
        self._free.atexit = False  # The driver may be gone by then.

    def free(self) -> None:
        self._free()


def allocate_device(device: Device, nbytes: int) -> Allocation:
    """Allocates on the GPU. Both this and freeing can wait for the whole device, so pool it."""
    address = _allocate(device, "device", nbytes, "cuMemAlloc")
    return Allocation(address, nbytes, device, "cuMemFree", address)


def allocate_pinned(device: Device, nbytes: int) -> Allocation:
    """Allocates page-locked host memory, which every GPU can reach at the same address."""
    flags = driver().CU_MEMHOSTALLOC_PORTABLE | driver().CU_MEMHOSTALLOC_DEVICEMAP
    address = _allocate(device, "pinned", nbytes, "cuMemHostAlloc", flags)
    return Allocation(address, nbytes, device, "cuMemFreeHost", address)


def is_pinned(device: Device, address: int, nbytes: int) -> bool:
    """Whether a kernel on `device` can read all of this host memory, at the same address."""
    attribute = driver().CUpointer_attribute
    asked = [
        attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    ]
    for end in (address, address + nbytes - 1):  # A caller can register part of an array.
        # Unlike its singular twin, this call does not fail on ordinary memory.
        kind, seen_at = device.call("cuPointerGetAttributes", len(asked), asked, end)
        if kind != driver().CUmemorytype.CU_MEMORYTYPE_HOST or int(seen_at) != end:
            return False
    return True


def within_one_allocation(device: Device, address: int, nbytes: int) -> bool:
    """Two allocations can happen to be adjacent, but the driver will not copy across them."""
    asked = [driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR]
    first, last = (
        int(device.call("cuPointerGetAttributes", 1, asked, end)[0])
        for end in (address, address + nbytes - 1)
    )
    return first == last != 0


class OrderedAllocator:
    """Device memory to give away: neither allocating nor freeing it blocks a thread.

    Freeing is queued on the default stream, behind whatever the last owner queued there. Up to
    `keep_bytes` of freed memory is kept for reuse.
    """

    def __init__(self, device: Device, keep_bytes: int) -> None:
        api = driver()
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.index
        self._device = device
        self._pool = device.call("cuMemPoolCreate", properties)
        # The driver puts the destruction off until the pool's last allocation is freed.
        weakref.finalize(self, device.release, "cuMemPoolDestroy", self._pool).atexit = False
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        device.call("cuMemPoolSetAttribute", self._pool, threshold, api.cuuint64_t(keep_bytes))

    def allocate(self, nbytes: int, stream: CudaStream) -> Allocation:
        """Memory that work queued on `stream` from now on can use.

        Keep the allocation until that work is done.
        """
        device = self._device
        address = _allocate(
            device, "device", nbytes, "cuMemAllocFromPoolAsync", self._pool, stream.handle
        )
        return Allocation(address, nbytes, device, "cuMemFreeAsync", address, DEFAULT_STREAM)


def _allocate(device: Device, kind: str, nbytes: int, function: str, *args: object) -> int:
    try:
        # The driver refuses zero bytes, but an empty tensor still needs a valid address.
        return int(device.call(function, max(nbytes, 1), *args))
    except OutOfMemory:
        raise OutOfMemory(
            f"Could not allocate {nbytes:,} bytes of {kind} memory for {device}. "
            "Use smaller batches or fewer instances, or free some memory."
        ) from None
