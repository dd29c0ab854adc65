"""Compiles a kernel with NVRTC, loads it onto a device, and launches it."""

import ctypes
import functools
import struct
import weakref
from typing import Any

from greenroom_kernels.bindings import nvrtc
from greenroom_kernels.device import Device
from greenroom_kernels.errors import CompileError
from greenroom_kernels.streams import LaunchStream

# The markers in cuLaunchKernel's `extra` list.
_END, _BUFFER_POINTER, _BUFFER_SIZE = 0, 1, 2
_Extra = ctypes.c_void_p * 5


CACHED_CUBINS = 64


@functools.lru_cache(maxsize=CACHED_CUBINS)
def compile_cubin(
    name: str,
    source: str,
    architecture: str,
    headers: tuple[tuple[str, str], ...] = (),
    options: tuple[str, ...] = (),
) -> bytes:
    """Machine code for an architecture such as "sm_90". `headers` holds (name, text) pairs.

    We make a cubin because a driver that is older than NVRTC rejects its PTX. Needs no GPU.
    """
    api = nvrtc()
    program = _result(
        api.nvrtcCreateProgram(
            source.encode(),
            name.encode(),
            len(headers),
            [text.encode() for _, text in headers],
            [header.encode() for header, _ in headers],
        )
    )
    try:
        # Line information costs nothing at run time, and lets a sanitizer name the line.
        flags = [flag.encode() for flag in (f"-arch={architecture}", "-lineinfo", *options)]
        (status,) = api.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, program)
            details = log.rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC could not compile {name} for {architecture}:\n{details}")
        return _read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program)
    finally:
        api.nvrtcDestroyProgram(program)


def _read(get_size: Any, get_bytes: Any, program: object) -> bytes:
    buffer = bytearray(_result(get_size(program)))
    _result(get_bytes(program, buffer))
    return bytes(buffer)


def _result(returned: tuple[Any, ...]) -> Any:
    if status := returned[0]:
        raise CompileError(f"NVRTC failed with {status.name}.")
    return returned[-1]


class Kernel:
    """One `__global__` function. `parameters` gives their types as `struct` codes, like "QI"."""

    def __init__(self, device: Device, cubin: bytes, name: str, parameters: str) -> None:
        module = device.call("cuModuleLoadData", cubin)
        weakref.finalize(self, device.release, "cuModuleUnload", module).atexit = False
        self._function = device.call("cuModuleGetFunction", module, name.encode())
        self._parameters = struct.Struct(f"@{parameters}")  # Aligned as the device aligns them.

    def launch(self, stream: LaunchStream, blocks: int, threads: int, *arguments: float) -> None:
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
