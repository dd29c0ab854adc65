"""A checking stand-in for the NVIDIA driver, so that CUDA code can be tested with no GPU.

Once it is loaded, cuda-python finds it in place of libcuda for the rest of the process.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import threading
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from standin import ptx

INVALID_VALUE, OUT_OF_MEMORY, LAUNCH_OUT_OF_RESOURCES = 1, 2, 701

_HERE = Path(__file__).parent
_Translator = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
_u64 = ctypes.c_uint64


class Live(NamedTuple):
    device_bytes: int
    pinned_bytes: int
    streams: int
    events: int


def missing_parts() -> list[str]:
    """What building and using the stand-in needs, and this machine lacks."""
    missing = [] if shutil.which("g++") else ["g++"]
    for name in ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"):
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


class StandIn:
    """Builds and loads the stand-in, and is the tests' handle on its controls."""

    def __init__(self, build_folder: Path) -> None:
        self._folder = build_folder
        files = metadata.files("nvidia-cuda-runtime") or []
        header = next(Path(file.locate()) for file in files if file.name == "cuda.h")
        library = self._build(
            (_HERE / "driver.cpp").read_text(),
            f"-I{header.parent}",
            "-Wl,-soname,libcuda.so.1",
            "-Wl,-Bsymbolic",
        )
        self._c = ctypes.CDLL(str(library))
        self._c.standin_count.restype = self._c.standin_run_ready.restype = _u64
        self._translator = _Translator(self._translate)
        self._c.standin_set_translator(self._translator)

    def reset(self, seed: int) -> None:
        """Clears faults, counts and limits. The seed picks the order in which work runs."""
        self._c.standin_reset(_u64(seed))

    def problems(self) -> list[str]:
        """Runs all queued work, then returns and forgets what the checks have found."""
        self._c.standin_drain()
        text = ctypes.create_string_buffer(8192)
        self._c.standin_take_problems(text, len(text))
        return text.value.decode().splitlines()

    def live(self) -> Live:
        values = (_u64 * 4)()
        self._c.standin_live(values)
        return Live(*values)

    def count(self, name: str) -> int:
        """Since the reset: the calls of a driver function, or `copied_bytes`, `pageable_copies`,
        `wide_stores` (of 16 bytes) or `blocked_main_thread` (calls that can wait for a device).
        """
        return self._c.standin_count(name.encode())

    def fail(self, function: str, status: int, *, skip: int = 0, times: int = 1 << 30) -> None:
        self._c.standin_fail(function.encode(), status, ctypes.c_long(skip), ctypes.c_long(times))

    def fail_copies_from(self, address: int, nbytes: int) -> None:
        self._c.standin_fail_copies_from(_u64(address), _u64(nbytes))

    def limit_memory(self, *, pinned: bool, more_bytes: int) -> None:
        self._c.standin_limit_memory(pinned, _u64(more_bytes))

    def crash(self, stream_handle: int) -> None:
        """Queues work that ends in a sticky error."""
        self._c.standin_crash(_u64(stream_handle))

    def hold(self, stream_handle: int) -> int:
        """Queues work that lasts until the returned gate is opened."""
        return self._c.standin_hold(_u64(stream_handle))

    def open(self, gate: int) -> None:
        self._c.standin_open(ctypes.c_long(gate))

    def run_ready(self) -> int:
        """Runs all work that is not held back. Returns how many device bytes are now set."""
        return self._c.standin_run_ready()

    def _translate(self, cubin: int, answer: int, answer_bytes: int) -> bool:
        try:
            text, done = str(self._build(ptx.translate(ptx.read_ptx(cubin)))), True
        except Exception as error:  # It cannot cross the C call, so the driver reports it.
            text, done = repr(error), False
        encoded = text.encode()[: answer_bytes - 1] + b"\0"
        ctypes.memmove(answer, encoded, len(encoded))
        return done

    def _build(self, source: str, *flags: str) -> Path:
        headers = [path.read_text() for path in sorted(_HERE.glob("*.h"))]
        digest = hashlib.sha256(repr((source, headers, flags)).encode()).hexdigest()
        library = self._folder / f"{digest[:24]}.so"
        if not library.exists():
            partial = library.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            command = ["g++", "-std=c++17", "-O1", "-fwrapv", "-fno-strict-aliasing", "-fPIC"]
            command += ["-shared", f"-I{_HERE}", *flags, "-o", str(partial), "-x", "c++", "-"]
            built = subprocess.run(command, input=source, text=True, capture_output=True)
            if built.returncode:
                raise RuntimeError(f"g++ failed:\n{built.stderr}")
            partial.replace(library)
        return library
