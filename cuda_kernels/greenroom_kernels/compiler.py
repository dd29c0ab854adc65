"""Compiles CUDA C++ with NVRTC."""

import functools
from typing import Any

from greenroom_kernels.bindings import nvrtc
from greenroom_kernels.errors import CompileError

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
