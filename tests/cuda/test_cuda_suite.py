"""Runs suite/ against the stand-in driver, and checks the errors of a machine with no GPU."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
REAL_GPU_ONLY = {"test_pytorch.py", "test_ranks.py"}
FILES = sorted({path.name for path in HERE.glob("suite/test_*.py")} - REAL_GPU_ONLY)


def python(*arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=HERE,
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=600,
    )


@pytest.fixture(scope="module")
def cuda_tools() -> None:
    missing = python("-c", "import standin; print(*standin.missing_parts())").stdout.split()
    if sys.platform != "linux":
        missing.append("Linux")
    if missing:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"The CUDA tests need {' '.join(missing)}.")


@pytest.mark.usefixtures("cuda_tools")
@pytest.mark.parametrize("file", FILES)
def test_on_the_stand_in_driver(file: str) -> None:
    ran = python("-m", "pytest", "-q", f"suite/{file}")
    assert ran.returncode == 0, ran.stdout


@pytest.mark.usefixtures("cuda_tools")
def test_no_gpu_is_told_apart() -> None:
    script = "import greenroom_kernels as gk; print(gk.device_count()); gk.get_device(0)"
    output = python("-c", script, CUDA_VISIBLE_DEVICES="").stdout
    assert output.startswith("0\n") or output.endswith("\n0\n")
    assert "CudaUnavailable: No GPU was found" in output


def test_a_missing_extra_is_named() -> None:
    script = (
        "import sys; sys.modules['cuda'] = sys.modules['cuda.bindings'] = None\n"
        "import greenroom_kernels as gk; gk.get_device(0)"
    )
    assert "needs the `cuda` extra" in python("-c", script).stdout


def test_gpu_check_goes_on_after_a_failure_or_a_hang_and_keeps_the_output(tmp_path: Path) -> None:
    check = runpy.run_path(str(HERE / "gpu_check.py"))
    stages = {
        "first": (60, ["-c", "raise OSError('no kernel')"]),
        "second": (0.5, ["-c", "import time; time.sleep(60)"]),
        "third": (60, ["-c", "import greenroom; print('imported')"]),
    }
    assert check["run_stages"](stages, check["SOURCES"], results := tmp_path / "results") == 2
    expected = "no kernel.*first: failed.*second: ran out of time.*imported.*third: passed"
    assert re.search(expected, results.read_text(), re.DOTALL)
    named = [part for _, command in check["STAGES"].values() for part in command if "s/" in part]
    assert len(named) == 5 and all((check["ROOT"] / part).exists() for part in named)


@pytest.mark.parametrize(
    ("part", "peer"), [("decoding", "continuous batching"), ("embedding", "sentence-transformers")]
)
def test_the_benchmarks_of_models_run_on_a_cpu(part: str, peer: str) -> None:
    ran = python("../../benchmarks/gpu_models.py", part, "--device", "cpu", ROUNDS="1")
    assert ran.returncode == 0 and f"x {peer}" in ran.stdout, ran.stdout
