"""Loads a compiled kernel onto a device and launches it."""

import ctypes
import struct
import weakref

from greenroom_kernels.device import Device
from greenroom_kernels.streams import Stream

# The markers in cuLaunchKernel's `extra` list.
_END, _BUFFER_POINTER, _BUFFER_SIZE = 0, 1, 2
_Extra = ctypes.c_void_p * 5


class Kernel:
    """One `__global__` function. `parameters` gives their types as `struct` codes, like "QI"."""

    def __init__(self, device: Device, cubin: bytes, name: str, parameters: str) -> None:
        module = device.call("cuModuleLoadData", cubin)
        weakref.finalize(self, device.release, "cuModuleUnload", module).atexit = False
        self._function = device.call("cuModuleGetFunction", module, name.encode())
        self._parameters = struct.Struct(f"@{parameters}")  # Aligned as the device aligns them.

    def launch(self, stream: Stream, blocks: int, threads: int, *arguments: int) -> None:
        """Queues the kernel on a one-dimensional grid."""
        size = ctypes.c_size_t(self._parameters.size)
        packed = ctypes.create_string_buffer(self._parameters.pack(*arguments), size.value)
        extra = _Extra(
            _BUFFER_POINTER, ctypes.addressof(packed), _BUFFER_SIZE, ctypes.addressof(size), _END
        )
        shape = (blocks, 1, 1, threads, 1, 1)
        stream.device.call(
            "cuLaunchKernel", self._function, *shape, 0, stream.handle, 0, ctypes.addressof(extra)
        )
