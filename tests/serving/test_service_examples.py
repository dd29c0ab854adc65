"""The two service examples, run as their docstrings say."""

import asyncio
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "fastapi": ["-m", "uvicorn", "--app-dir", "examples", "fastapi_service:app"],
    "aiohttp": ["examples/aiohttp_service.py"],
}
TEXTS = ["The cat sleeps.", "A kitten is napping.", "Interest rates rose again this spring."]


@pytest.mark.parametrize("framework", COMMANDS)
async def test_an_example_embeds_refuses_and_stops(framework):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, *COMMANDS[framework], "--port", str(port)]
    server = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:

            def embed(text):
                body = {"json": {"text": text}} if framework == "fastapi" else {"content": text}
                return client.post("/embed", **body)

            while True:
                assert server.poll() is None, server.stderr.read()
                try:
                    assert (await embed("")).status_code in (400, 422)
                    break
                except httpx.ConnectError:
                    await asyncio.sleep(0.1)
            replies = await asyncio.gather(*map(embed, TEXTS))
            cat, kitten, rates = (np.array(reply.json()) for reply in replies)
            assert cat @ kitten > 0.5 > cat @ rates
            if framework == "fastapi":
                body = {"model": "minilm", "input": TEXTS[0]}
                mounted = (await client.post("/inference/v1/embeddings", json=body)).json()
                assert mounted["data"][0]["embedding"] == pytest.approx(cat, abs=1e-5)
                assert "<html" in (await client.get("/dashboard/")).text
        server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[1]
        assert server.returncode in (0, -signal.SIGTERM)
    finally:
        server.kill()
        server.communicate()
