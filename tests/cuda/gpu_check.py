"""Runs the CUDA tests on a real GPU, then the gather benchmark. This is `make gpu-check`.

It works from a bare checkout, with any Python that has PyTorch for CUDA. For a machine with no
network, first run it elsewhere with --fetch-wheels, and bring the .wheels folder along.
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

# By import name. PyTorch for CUDA brings cuda-bindings and NVRTC itself.
SMALL_PACKAGES = {
    "anyio": "anyio>=4.4",
    "llguidance": "llguidance>=1.7",
    "ml_dtypes": "ml_dtypes>=0.5",
    "msgspec": "msgspec>=0.19",
    "numpy": "numpy>=2.0",
    "pytest": "pytest>=8.4",
    "transformers": "transformers>=5.27,<6",
}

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
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "2014")]
    target = [f"--python-version={python_version}", "--only-binary=:all:", *platforms]
    return run("-m", "pip", "download", "-q", *target, "-d", WHEELS, *SMALL_PACKAGES.values())


def install_missing(folder: Path) -> None:
    missing = [
        wanted for name, wanted in SMALL_PACKAGES.items() if not importlib.util.find_spec(name)
    ]
    offline = ["--no-index", "--find-links", WHEELS, "--target", folder]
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
