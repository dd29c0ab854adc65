"""The recipes of docs/guide/blocking.md, under the real servers."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from celery import Celery

import greenroom as gr

PAGE = Path(__file__).parents[2] / "docs/guide/blocking.md"
TEXTS = [f"{count} minutes, please" for count in range(16)]


@pytest.fixture(scope="module")
def expected():
    with gr.Engine().sync as engine:
        return engine.load("m", gr.Embedder("sentence-transformers/all-MiniLM-L6-v2")).embed(TEXTS)


@contextmanager
def running(folder, *command, **options):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE.read_text(), re.DOTALL):
        (folder / name).write_text(code)
    with subprocess.Popen([sys.executable, "-m", *command], cwd=folder, **options) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "command",
    [
        "uvicorn fastapi_app:app --fd {}",
        "gunicorn --preload --workers 2 --threads 8 --bind fd://{} flask_app:app",
    ],
)
def test_a_web_server_answers_from_its_threads(command, expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/embed", listener.fileno()

        def embed(text):
            return httpx.get(url, params={"text": text}, timeout=100).json()

        with running(tmp_path, *command.format(fd).split(), pass_fds=[fd]):
            with ThreadPoolExecutor(8) as threads:
                np.testing.assert_allclose(list(threads.map(embed, TEXTS)), expected, atol=1e-5)


@pytest.mark.parametrize("pool", ["threads", "prefork"])
def test_a_celery_worker_answers(pool, expected, tmp_path):
    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(tmp_path))
    settings = {
        "broker_url": "filesystem://",
        "broker_transport_options": folders | {"polling_interval": 0.05},
        "result_backend": f"file://{tmp_path}",
    }
    (tmp_path / "celeryconfig.py").write_text(
        "".join(f"{k} = {v!r}\n" for k, v in settings.items())
    )
    command = f"celery -A tasks --config celeryconfig worker --pool {pool} --concurrency 2"
    with Celery(set_as_current=False, changes=settings) as client:
        results = [client.send_task("tasks.embed", [text]) for text in TEXTS[:4]]
        with running(tmp_path, *command.split(), "--without-mingle", "--without-gossip"):
            vectors = [result.get(timeout=100, interval=0.05) for result in results]
    np.testing.assert_allclose(vectors, expected[:4], atol=1e-5)
