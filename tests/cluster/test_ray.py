"""Runs ray_suite.py in namespaces of its own, and checks what needs no cluster."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "examples"


def python(*arguments, prefix=()):
    return subprocess.run(
        [*prefix, sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": str(EXAMPLES)},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


@pytest.fixture
def unshare(monkeypatch):
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    if not (find_spec("ray") and shutil.which("unshare")):
        stop("The Ray tests need ray[serve], and Linux's unshare.")
    monkeypatch.syspath_prepend(EXAMPLES)
    from local_ray import UNSHARE

    if (tried := python("-c", "", prefix=UNSHARE)).returncode:
        stop(f"The Ray tests need namespaces of their own: {tried.stdout}")
    return UNSHARE


@pytest.mark.timeout(1800)
def test_on_a_cluster_of_two_nodes(unshare, tmp_path):
    options = (
        "-q",
        "--tb=short",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}",
    )
    ran = python("-m", "pytest", *options, HERE / "ray_suite.py", prefix=unshare)
    assert ran.returncode == 0, ran.stdout


def test_with_no_cluster_a_load_is_refused_and_none_is_started(unshare):
    script = """
import asyncio, sys, greenroom as gr
async def load():
    config = gr.ModelConfig(instance_group=[gr.InstanceGroup(placement=gr.RayActor())])
    async with gr.Engine() as engine:
        try:
            await engine.load("m", lambda batch: batch, config)
        except (gr.ConfigError, ImportError) as error:
            print(error)
sys.modules["ray"] = None
asyncio.run(load())
del sys.modules["ray"]
asyncio.run(load())
print(sys.modules["ray"].is_initialized())
"""
    no_extra, no_cluster, started = python("-c", script, prefix=unshare).stdout.splitlines()
    assert "'ray' extra" in no_extra and "ray.init(address=...)" in no_cluster
    assert started == "False"


def test_the_private_cluster_does_not_start_unless_it_is_sealed(unshare):
    only_the_network = ["unshare", "--map-root-user", "--net"]
    script = "import local_ray\nwith local_ray.cluster(): pass"
    assert "Call seal() first" in python("-c", script, prefix=only_the_network).stdout
