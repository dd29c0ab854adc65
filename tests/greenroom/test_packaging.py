"""The installed package works away from the checkout, with only its own dependencies."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ["greenroom", "actors", "runtime", "cuda_kernels"]
PACKAGES = ["greenroom", "greenroom_actors", "greenroom_runtime", "greenroom_kernels"]
DATA = {
    *(f"{package}/py.typed" for package in PACKAGES),
    *(f"greenroom_kernels/{name}" for name in ("gather.cu", "batch_copy.cu", "chunk.cuh")),
    "greenroom/tools/demo/sentences.txt",
    "greenroom/backends/hf/native/decoder.c",
    "greenroom/dashboard/static/index.html",
}

USE = """
import asyncio, json, sys
from pathlib import Path
import numpy as np
import greenroom as gr

async def main():
    async with gr.Engine() as engine:
        config = gr.ModelConfig(max_batch_size=4)
        model = await engine.load("double", lambda batch: {"y": batch["x"] * 2}, config)
        return (await model.infer({"x": np.array([21])}))["y"].item()

print(json.dumps([asyncio.run(main()), str(Path(gr.__file__).parents[1])]))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that changes not yet committed are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder)
    for name in "pyproject.toml", "README.md", "LICENSE", "NOTICE", ".gitignore":
        shutil.copy(ROOT / name, copy)
    settings = "user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for arguments in ["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]:
        run(*git, *arguments, cwd=copy)
    return copy


def install_and_use(requirement, folder):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    scripts = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
    python = shutil.which("python", path=scripts)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    answer, site = json.loads(run(python, "-I", "-c", USE, cwd=folder))
    assert answer == 42
    assert Path(site).resolve().is_relative_to((folder / "venv").resolve())
    assert [name for name in DATA if not (Path(site) / name).is_file()] == []
    assert "demo" in run(shutil.which("greenroom", path=scripts), "--help", cwd=folder)


def test_the_wheel_works_outside_the_checkout(repository, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=repository)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == set(PACKAGES)
    assert {"LICENSE", "NOTICE"} <= {Path(name).name for name in names}
    install_and_use(wheel, tmp_path)


def test_pip_installs_from_git(repository, tmp_path):
    install_and_use(f"git+{repository.as_uri()}", tmp_path)


def test_importing_greenroom_imports_only_its_four_dependencies(tmp_path):
    script = """
import sys
import anyio, msgspec, numpy
before = set(sys.modules)
import greenroom
added = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*added - sys.stdlib_module_names)
"""
    imported = set(run(sys.executable, "-c", script, cwd=tmp_path).split())
    # anyio loads lazily, and brings typing_extensions, and sniffio where that is installed.
    allowed = {*PACKAGES, "anyio", "msgspec", "numpy", "uvloop", "typing_extensions", "sniffio"}
    assert "greenroom" in imported and imported <= allowed
