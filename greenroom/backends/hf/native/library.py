"""Compiles the kernels, keeps the result for the next process, and loads it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

_FOLDER = Path(__file__).parent
_FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fopenmp -fPIC -Wno-psabi"
_COMPILE_SECONDS = 120

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_PARAMETERS = {
    "linear": "ppipi",
    "llama_project": "ppippppi",
    "llama_finish": "ppipppi",
    "llama_mlp": "ppipppi",
    "attend": "ppppipipiipiiidi",
}


class NoKernels(Exception):
    """The message says why they cannot be used here."""


def load_kernels() -> ctypes.CDLL:
    """PyTorch must be imported first, so that both use its OpenMP threads."""
    return _load(os.environ.get("CC") or "cc")


@functools.cache
def _load(compiler: str) -> ctypes.CDLL:
    command = [*shlex.split(compiler), *_FLAGS.split()]
    # The macros name the compiler's version and every feature of this CPU that it would use.
    digest = hashlib.sha256(_run([*command, "-E", "-dM", "-x", "c", os.devnull]))
    for part in _FLAGS.encode(), *map(Path.read_bytes, sorted(_FOLDER.glob("*.[ch]"))):
        digest.update(part)
    try:
        with tempfile.TemporaryDirectory(dir=(cache := _cache_folder())) as scratch:
            built = Path(scratch, f"kernels-{digest.hexdigest()[:24]}.so")
            kept = cache / built.name if cache else built
            if not kept.exists():
                _run([*command, "-shared", str(_FOLDER / "kernels.c"), "-o", str(built), "-lm"])
                built.replace(kept)  # At once, since another process may be loading it.
            library = ctypes.CDLL(str(kept))
    except OSError as error:
        raise NoKernels(f"they could not be loaded: {error}") from error
    for name, parameters in _PARAMETERS.items():
        getattr(library, name).argtypes = [_TYPES[code] for code in parameters]
    return library


def _cache_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "greenroom")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _run(command: list[str]) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_COMPILE_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernels(f"the C compiler did not run: {error}") from error
    if done.returncode:
        raise NoKernels(f"{command[0]} failed: {done.stderr.decode(errors='replace')[-500:]}")
    return done.stdout
