"""Builds C kernels, keeps them for the next process, loads them, and checks their arguments.

Each `.c` file under `greenroom/backends` is one library. It may include the headers beside it and
those of this folder. It is built for the best target that the CPU supports, and its file's name
holds a hash of all that went in and a hash of what came out. So finding it needs no compiler, and
a damaged file is noticed before it is mapped.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

with suppress(ImportError):  # Encoders run without it.
    import torch  # Before any kernel, so that both use its OpenMP threads.
    from torch import Tensor

_HERE = Path(__file__).parent
_FLAGS = "-O3 -ffp-contract=fast -fno-math-errno -fopenmp -fPIC -Wno-psabi -shared"
_COMPILE_SECONDS = 120
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}

_AVX2 = "avx2", "fma", "f16c", "bmi2"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"
_X86_TARGETS = {
    "avx512vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
}
_TARGETS = (_X86_TARGETS if platform.machine() == "x86_64" else {}) | {"portable": ()}
"""Best first, with the CPU features that each needs, as Linux spells them."""


class NoKernels(Exception):
    """The message says why they cannot be used here."""


class KernelLibrary:
    """One C file. `signatures` has a letter for each parameter: p(ointer), i(nt64) or d(ouble)."""

    def __init__(self, source: Path, signatures: Mapping[str, str]) -> None:
        self._source = source
        self._signatures = signatures
        self._loaded: dict[tuple[str, Path | None], ctypes.CDLL] = {}

    def load(self) -> ctypes.CDLL:
        """Raises NoKernels. Options in `$CC`, such as `-mno-avx512f`, override the target's."""
        settings = _compiler(), cache_folder()
        if settings not in self._loaded:
            library = self._load_best(settings[1])
            for name, parameters in self._signatures.items():
                getattr(library, name).argtypes = [_TYPES[code] for code in parameters]
            self._loaded[settings] = library
        return self._loaded[settings]

    def _load_best(self, cache: Path | None) -> ctypes.CDLL:
        problem: Exception | None = None
        for target in _supported_targets():  # An old compiler may not know the best.
            try:
                if cache and (kept := _find(self._source, target, cache)):
                    return ctypes.CDLL(str(kept))
                if cache and _writable(cache):
                    return ctypes.CDLL(str(_build(self._source, target, cache)))
                with tempfile.TemporaryDirectory() as scratch:
                    return ctypes.CDLL(str(_build(self._source, target, Path(scratch))))
            except (NoKernels, OSError) as error:
                problem = error
        raise NoKernels(str(problem)) from problem


def address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    """Where a contiguous CPU tensor lies. C trusts it, so any other raises ValueError."""
    if tensor is None:
        return None
    if not (
        tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()
    ):
        raise ValueError(
            f"A C kernel needs a contiguous {dtype} tensor of shape {shape} on the CPU. It was "
            f"given {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} "
            f"on {tensor.device}."
        )
    return tensor.data_ptr()


def build_all() -> Iterator[Path]:
    """Fill the cache for every CPU of this architecture. Raises NoKernels."""
    if (cache := cache_folder()) is None or not _writable(cache):
        raise NoKernels(f"{cache} is not writable. Set GREENROOM_KERNEL_CACHE to another folder.")
    for source in sorted(_HERE.parents[1].rglob("*.c")):
        for target in _TARGETS:
            yield _find(source, target, cache) or _build(source, target, cache)


def cache_folder() -> Path | None:
    if chosen := os.environ.get("GREENROOM_KERNEL_CACHE"):
        return Path(chosen).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "greenroom")
    except RuntimeError:  # A user with no home.
        return None


def _writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


@functools.cache
def _supported_targets() -> list[str]:
    features: set[str] = set()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        features.update(next((line for line in lines if line.startswith("flags")), "").split())
    return [name for name, needed in _TARGETS.items() if features.issuperset(needed)]


def _compiler() -> str:
    return os.environ.get("CC") or "cc"


def _command(target: str) -> tuple[list[str], list[str]]:
    """The compiler, and its options."""
    words = shlex.split(_compiler())
    split = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    features = [f"-m{feature.replace('_', '')}" for feature in _TARGETS[target]]
    return words[:split], [*_FLAGS.split(), *features, *words[split:]]


def _stem(source: Path, target: str) -> str:
    headers = sorted({*_HERE.glob("*.h"), *source.parent.glob("*.h")})
    digest = hashlib.sha256(repr((sys.platform, platform.machine(), _command(target)[1])).encode())
    for part in source, *headers:
        digest.update(part.read_bytes())
    return f"{source.stem}-{target}-{digest.hexdigest()[:16]}"


def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def _find(source: Path, target: str, folder: Path) -> Path | None:
    for library in folder.glob(f"{_stem(source, target)}-*.so"):
        with suppress(OSError):
            if library.stem.endswith(_checksum(library)):
                return library
    return None


def _build(source: Path, target: str, folder: Path) -> Path:
    compiler, options = _command(target)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "built.so")
        command = [*compiler, *options, f"-I{_HERE}", str(source), "-o", str(built), "-lm"]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_COMPILE_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoKernels(f"the C compiler did not run: {error}") from error
        if done.returncode:
            raise NoKernels(f"{command[0]} failed: {done.stderr.decode(errors='replace')[-500:]}")
        # Renamed into place, since another process may be loading it.
        return built.replace(folder / f"{_stem(source, target)}-{_checksum(built)}.so")
