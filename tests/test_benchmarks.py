"""The benchmarks are too slow to run here, so check that the names they use still exist."""

import ast
import pkgutil
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "benchmarks"


def imported_names():
    for script in FOLDER.glob("*.py"):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("greenroom"):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", sorted(set(imported_names())))
def test_what_a_benchmark_imports_exists(name):
    assert pkgutil.resolve_name(name) is not None
