"""A GPU, and the context that calls on it run in."""

import threading
from contextlib import suppress
from typing import Any

from greenroom_kernels.bindings import call, driver
from greenroom_kernels.errors import ContextLost, CudaError, CudaUnavailable


class Device:
    """One GPU's primary context, which PyTorch shares. Get one from `get_device`.

    `with device:` makes the context current on this thread, then puts the old one back: PyTorch
    takes its current device from it, and the thread may be the caller's.
    """

    def __init__(self, index: int) -> None:
        handle = call("cuDeviceGet", index)
        attribute = driver().CUdevice_attribute
        major, minor = (
            call("cuDeviceGetAttribute", part, handle)
            for part in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.index = index
        self.name: str = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        self.architecture = f"sm_{major}{minor}"
        # Never released: tensors that we gave to callers can outlive every model.
        self.context: Any = call("cuDevicePrimaryCtxRetain", handle)
        self.fault: str | None = None
        """The first sticky error seen on this device."""
        self.loading = threading.RLock()
        """Held to load a model or capture a graph, which waiting for the device would spoil."""
        self.capturing = threading.RLock()
        """Held for a capture alone. `synchronize` waits for it, since CUDA would fail them both."""

    def __repr__(self) -> str:
        return f"cuda:{self.index}"

    def __enter__(self) -> None:
        self._call("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: object) -> None:
        driver().cuCtxPopCurrent()

    def call(self, function: str, *args: object) -> Any:
        """Calls the driver in this device's context."""
        with self:
            return self._call(function, *args)

    def release(self, function: str, *args: object) -> None:
        """Calls a function that frees something. A lost device has nothing left to free."""
        with suppress(ContextLost):
            self.call(function, *args)

    def synchronize(self) -> None:
        """Blocks until all work on the device is done, on every stream."""
        with self.capturing:
            self.call("cuCtxSynchronize")

    def _call(self, function: str, *args: object) -> Any:
        try:
            return call(function, *args)
        except CudaError as error:
            error.args = (f"On {self}, {error}",)
            if isinstance(error, ContextLost) and self.fault is None:
                self.fault = str(error)
            raise


_devices: dict[int, Device] = {}
_devices_lock = threading.RLock()


def device_count() -> int:
    """How many GPUs this process can use: zero, too, with no driver or no `cuda` extra."""
    try:
        return int(call("cuDeviceGetCount"))
    except CudaUnavailable:
        return 0


def get_device(index: int) -> Device:
    """The GPU with this index. Raises `CudaUnavailable`, with the reason, if there is none."""
    with _devices_lock:
        if index not in _devices:
            count = call("cuDeviceGetCount")
            if not 0 <= index < count:
                raise CudaUnavailable(
                    f"There is no cuda:{index}: this process sees {count} GPU(s), numbered from 0."
                )
            _devices[index] = Device(index)
        return _devices[index]
