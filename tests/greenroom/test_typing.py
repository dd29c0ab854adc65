"""Users' type checkers see what each call takes and returns."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_use.py")


@pytest.mark.parametrize(
    "checker",
    [("mypy", "--strict", "--follow-imports=silent"), ("pyright", "--pythonpath", sys.executable)],
    ids=lambda checker: checker[0],
)
def test_a_program_checks(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks online for an update.
    done = subprocess.run(
        [sys.executable, "-m", *checker, str(PROGRAM)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
