"""Starts the servers that benchmarks/serving.py measures, each in processes of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(os.environ.get("PEERS", Path(__file__).parents[1] / ".venv-serving")).absolute()

MODEL = """
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        {work}
        inputs = [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x.as_numpy())]) for x in inputs]
"""
CONFIG = """
backend: "python"
max_batch_size: {rows}
input {{ name: "x" data_type: TYPE_FP32 dims: 16 }}
output {{ name: "y" data_type: TYPE_FP32 dims: 16 }}
instance_group {{ kind: KIND_CPU }}
dynamic_batching {{ {batching} }}
"""


@dataclass
class Server:
    pid: int
    ports: dict[str, int]


def write_model(repository, name, rows=32, seconds=0, batching=""):
    """A Python-backend model that gives back its input, after `seconds` for each batch."""
    (version := Path(repository, name, "1")).mkdir(parents=True)
    (version / "model.py").write_text(MODEL.format(work=f"time.sleep({seconds})" * bool(seconds)))
    (version.parent / "config.pbtxt").write_text(CONFIG.format(rows=rows, batching=batching))


def peer_package(name):
    for found in PEERS.glob(f"lib/python3.*/site-packages/{name}"):
        return found
    sys.exit(
        f"{PEERS} has no {name}. Make a venv there (or set PEERS to another), and install "
        "benchmarks/requirements-serving.txt in it."
    )


def greenroom(repository):
    ports = {"http": _free_port(), "grpc": _free_port()}
    command = [sys.executable, "-m", "greenroom", "serve", repository]
    return _running(command + [f"--{kind}-port={port}" for kind, port in ports.items()], ports)


@contextmanager
def triton(repository):
    home, ports = peer_package("pytriton/tritonserver"), {"http": _free_port()}
    ports["grpc"] = _free_port()
    packages = home.parents[1]
    release = packages.parent.name.removeprefix("python")
    base = Path(os.path.realpath(PEERS / "bin/python")).parents[1]
    with tempfile.TemporaryDirectory() as backends:
        # The wheel has a stub for each Python release, and the backend wants one beside it.
        (python := Path(backends, "python")).mkdir()
        for part in (home / "backends/python").iterdir():
            (python / part.name).symlink_to(part)
        stub = shutil.copy(
            home / f"python_backend_stubs/{release}/triton_python_backend_stub", python
        )
        os.chmod(stub, 0o755)
        command = [home / "bin/tritonserver", f"--model-repository={repository}"]
        command += [f"--backend-directory={backends}", "--allow-metrics=false"]
        for kind, port in ports.items():
            command += [f"--{kind}-port={port}", f"--{kind}-address=127.0.0.1"]
        libraries = f"{base / 'lib'}:{packages / 'nvidia_pytriton.libs'}"
        env = {"LD_LIBRARY_PATH": libraries, "PATH": f"{PEERS / 'bin'}:{os.defpath}"}
        with _running(command, ports, env) as server:
            yield server


def mounted(*arguments):
    script, port = Path(__file__).with_name("serving_mounted.py"), _free_port()
    return _running([sys.executable, script, str(port), *arguments], {"http": port})


def litserve(repository, rows=32):
    peer_package("litserve")
    script, port = Path(__file__).with_name("serving_litserve.py"), _free_port()
    return _running([PEERS / "bin/python", script, str(port), str(rows)], {"http": port})


@contextmanager
def _running(command, ports, env=None):
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, env=os.environ | (env or {}), stdout=log, stderr=log, process_group=0
        )
        try:
            deadline = time.monotonic() + 90
            while not _is_ready(ports["http"]):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Server(process.pid, ports)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_ready(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}/v2/models/noop/ready", timeout=5):
            return True
    except OSError:
        return False


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
