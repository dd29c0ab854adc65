"""Runs the CUDA tests on a real GPU, then the gather benchmark. This is `make gpu-check`.

It works from a bare checkout, with any Python that has PyTorch for CUDA, transformers and pytest.
For a machine with no network, first run it elsewhere with --fetch-wheels, and bring the .wheels
folder along.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".wheels"
SOURCES = [ROOT, ROOT / "actors", ROOT / "runtime", ROOT / "cuda_kernels"]

# What a machine set up for PyTorch usually has. PyTorch itself brings cuda-bindings and NVRTC.
EXPECTED = ["anyio", "ml_dtypes", "numpy", "pytest", "torch", "transformers"]
# What it usually lacks, by import name. Neither has dependencies, and together they are under 4 MB.
FETCHED = {"llguidance": "llguidance>=1.7", "msgspec": "msgspec>=0.19"}
# pip matches a wheel's glibc tag exactly, so list every one up to Ubuntu 22.04's.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]

PROBE = """
import greenroom_kernels as gk
try:
    device = gk.get_device(0)
    gk.compile_copy_kernel("gather", device.architecture)
    import torch
except (gk.CudaError, ImportError) as error:
    raise SystemExit(f"gpu-check cannot run. {error}")
if not torch.cuda.is_available():
    raise SystemExit(f"gpu-check cannot run. PyTorch {torch.__version__} cannot use the GPU.")
print(f"{gk.device_count()} x {device.name} ({device.architecture}), PyTorch {torch.__version__}")
"""


def run(*arguments: object, paths: list[Path] | None = None) -> int:
    known = [*map(str, paths or []), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(known)}
    return subprocess.call([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment)


def fetch_wheels(python_version: str) -> int:
    platforms = [f"--platform={tag}" for tag in PLATFORMS]
    target = [f"--python-version={python_version}", "--only-binary=:all:", "--no-deps", *platforms]
    return run("-m", "pip", "download", "-q", *target, "-d", WHEELS, *FETCHED.values())


def install_missing(folder: Path) -> None:
    if absent := [name for name in EXPECTED if not importlib.util.find_spec(name)]:
        raise SystemExit(f"gpu-check cannot run: install {', '.join(absent)} in this Python.")
    missing = [wanted for name, wanted in FETCHED.items() if not importlib.util.find_spec(name)]
    offline = ["--no-index", "--no-deps", "--find-links", WHEELS, "--target", folder]
    if missing and (not WHEELS.is_dir() or run("-m", "pip", "install", "-q", *offline, *missing)):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise SystemExit(
            f"gpu-check cannot run: this Python lacks {', '.join(missing)}. Install what is "
            f"missing, or fill .wheels by running this script with --fetch-wheels {version}."
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fetch-wheels",
        nargs="?",
        const="3.12",
        metavar="PYTHON_VERSION",
        help="only download wheels, for this Python (default 3.12) on x86-64 Linux",
    )
    if version := parser.parse_args().fetch_wheels:
        return fetch_wheels(version)
    with tempfile.TemporaryDirectory() as installed:
        install_missing(Path(installed))
        paths = [*SOURCES, Path(installed)]
        if status := run("-c", PROBE, paths=paths):
            return status
        # The benchmark runs even after a failure, since time on a GPU is scarce.
        tested = run("-m", "pytest", "-q", "tests/cuda/suite", "--real-gpu", paths=paths)
        timed = run("benchmarks/gpu_gather.py", paths=paths)
        return tested or timed


if __name__ == "__main__":
    sys.exit(main())
