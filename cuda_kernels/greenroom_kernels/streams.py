"""Streams, the copies that are queued on them, and the events that order them."""

import weakref
from typing import Any, NamedTuple, Protocol

from greenroom_kernels.bindings import driver
from greenroom_kernels.device import Device

DEFAULT_STREAM = 1
"""The handle of the legacy default stream, both to the driver and in DLPack."""

_FILLS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


class LaunchStream(Protocol):
    """Where a kernel can be queued."""

    @property
    def device(self) -> Device: ...

    @property
    def handle(self) -> int: ...


class BorrowedStream(NamedTuple):
    """One that another library owns."""

    device: Device
    handle: int


class Event:
    """A point in one stream's work. It is destroyed with its last reference."""

    def __init__(self, device: Device, stream_handle: int) -> None:
        """Marks everything that has been queued on the stream so far."""
        flags = driver().CUevent_flags
        self.device = device
        self.handle: Any = device.call(
            # A blocking event puts its waiter to sleep; the default kind spins on a core.
            "cuEventCreate",
            int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING),
        )
        weakref.finalize(self, device.release, "cuEventDestroy", self.handle).atexit = False
        device.call("cuEventRecord", self.handle, stream_handle)

    def synchronize(self) -> None:
        """Blocks this thread, with the GIL released, until the marked work is done."""
        self.device.call("cuEventSynchronize", self.handle)


class CudaStream:
    """An ordered queue of work that does not wait for the default stream.

    Its methods only queue work. Whatever memory they name must stay alive, and a source must stay
    unchanged, until `synchronize` or a later event says that the work is done.
    """

    def __init__(self, device: Device) -> None:
        flags = int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.device = device
        self.handle = int(device.call("cuStreamCreate", flags))
        self._destroy = weakref.finalize(self, device.release, "cuStreamDestroy", self.handle)
        self._destroy.atexit = False

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copies between this device and the host, or within the device."""
        self.device.call("cuMemcpyAsync", destination, source, nbytes, self.handle)

    def copy_peer(
        self, destination: int, to_device: Device, source: int, from_device: Device, nbytes: int
    ) -> None:
        """Copies between two GPUs. With no direct link, the driver goes through the host."""
        self.device.call(
            "cuMemcpyPeerAsync",
            destination,
            to_device.context,
            source,
            from_device.context,
            nbytes,
            self.handle,
        )

    def fill(self, destination: int, pattern: bytes, count: int) -> None:
        """Writes `count` repeats of a pattern of 1, 2 or 4 bytes."""
        value = int.from_bytes(pattern, "little")
        self.device.call(_FILLS[len(pattern)], destination, value, count, self.handle)

    def record(self) -> Event:
        return Event(self.device, self.handle)

    def wait(self, event: Event | int) -> None:
        """Holds later work back until an event, or a raw `CUevent` handle, has fired."""
        handle = event if isinstance(event, int) else event.handle
        self.device.call("cuStreamWaitEvent", self.handle, handle, 0)

    def synchronize(self) -> None:
        """Blocks this thread until everything queued so far is done."""
        self.record().synchronize()

    def close(self) -> None:
        """Destroys the stream. Work that is already queued still runs."""
        self._destroy()
