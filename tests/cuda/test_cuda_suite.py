"""Runs suite/ against the stand-in driver, and checks the errors of a machine with no GPU."""

import os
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
