"""Runs the CUDA tests and benchmarks on a real GPU, in eight minutes. This is `make gpu-check`.

It works from a bare checkout, with any Python that has PyTorch for CUDA, transformers and pytest.
For a machine with no network, first run it elsewhere with --fetch-wheels, and bring the .wheels
folder along.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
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

# A peer for one benchmark, which goes on without it if its own dependencies are missing.
OPTIONAL = {"sentence_transformers": "sentence-transformers"}

SECONDS = 8 * 60
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider"
ALONE = "-c", os.devnull, "--noconftest"  # The project's settings need plugins.
# The most useful first. Each has a limit in seconds, so that one that hangs leaves time for others.
STAGES = {
    "fast paths": (75, [*PYTEST, *ALONE, "tests/cuda/test_models.py"]),
    "kernels, transfers and models": (150, [*PYTEST, "tests/cuda/suite", "--real-gpu"]),
    "decoding speed": (170, ["benchmarks/gpu_models.py", "decoding"]),
    "embedding speed": (60, ["benchmarks/gpu_models.py", "embedding"]),
    "gather speed": (60, ["benchmarks/gpu_gather.py"]),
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


def environment(paths: list[Path]) -> dict[str, str]:
    known = [*map(str, paths), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(known)}


def run(*arguments: object, paths: list[Path] | None = None) -> int:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.call(command, cwd=ROOT, env=environment(paths or []))


def run_stages(stages: dict, paths: list[Path], results: Path, seconds: float = SECONDS) -> int:
    """Gives how many failed. Each one's output goes straight to the file, in case time runs out."""
    deadline, outcomes = time.monotonic() + seconds, {}
    settings = {"HF_HUB_OFFLINE": "1", "GREENROOM_TEST_DEVICE": "cuda", "PYTHONUNBUFFERED": "1"}
    options = {"cwd": ROOT, "env": environment(paths) | settings, "start_new_session": True}
    with results.open("w") as file:
        for name, (limit, arguments) in stages.items():
            print(f"\n# {name}\n", file=file, flush=True)
            began, command = time.monotonic(), [sys.executable, *arguments]
            stage = subprocess.Popen(command, stdout=file, stderr=file, **options)
            try:
                status = stage.wait(max(min(limit, deadline - began), 0))
                outcomes[name] = "failed" if status else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "ran out of time"
            finally:
                if stage.poll() is None:
                    os.killpg(stage.pid, signal.SIGKILL)
                    stage.wait()
            for out in file, sys.stdout:
                took = time.monotonic() - began
                print(f"{name}: {outcomes[name]} after {took:.0f} s", file=out, flush=True)
    print(f"The output is in {results}.")
    return sum(outcome != "passed" for outcome in outcomes.values())


def fetch_wheels(python_version: str) -> int:
    platforms = [f"--platform={tag}" for tag in PLATFORMS]
    target = [f"--python-version={python_version}", "--only-binary=:all:", "--no-deps", *platforms]
    return run("-m", "pip", "download", "-q", *target, "-d", WHEELS, *(FETCHED | OPTIONAL).values())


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
    for name, wanted in OPTIONAL.items():
        if WHEELS.is_dir() and not importlib.util.find_spec(name):
            run("-m", "pip", "install", "-q", *offline, wanted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fetch-wheels",
        nargs="?",
        const="3.12",
        metavar="PYTHON_VERSION",
        help="only download wheels, for this Python (default 3.12) on x86-64 Linux",
    )
    results = Path(os.environ.get("GPU_CHECK_RESULTS", ROOT / "gpu-check.txt"))
    if version := parser.parse_args().fetch_wheels:
        return fetch_wheels(version)
    with tempfile.TemporaryDirectory() as installed:
        install_missing(Path(installed))
        paths = [*SOURCES, Path(installed)]
        if status := run("-c", PROBE, paths=paths):
            return status
        return run_stages(STAGES, paths, results)


if __name__ == "__main__":
    sys.exit(main())
