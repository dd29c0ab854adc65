"""`greenroom serve` beside Infinity, on OpenAI's embeddings route, with one text in each request.

Install Infinity in a venv of its own, from requirements-infinity.txt, and name that venv.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import anyio
import httpx
import uvloop

import encoders_texts as texts
import harness

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CALLERS = 64
PRIVATE = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}


@contextmanager
def server(*command: str | Path) -> Iterator[str]:
    """The command ends with its flag for a port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen([*command, str(port)], env=os.environ | PRIVATE, stdout=quiet) as process:
        try:
            while process.poll() is None:
                try:
                    httpx.get(f"{url}/health").raise_for_status()
                    break
                except httpx.HTTPError:
                    time.sleep(0.2)
            yield f"{url}/v1/embeddings"
        finally:
            process.terminate()


async def load(url: str, items: list[str]) -> harness.Figures:
    unsent = iter(items)

    async def caller(session: aiohttp.ClientSession) -> None:
        for text in unsent:
            async with session.post(url, json={"model": MODEL, "input": text}) as reply:
                assert len((await reply.json())["data"][0]["embedding"]) == 384

    began = time.perf_counter()
    async with aiohttp.ClientSession() as session, anyio.create_task_group() as callers:
        for _ in range(CALLERS):
            callers.start_soon(caller, session)
    return {"texts/s": len(items) / (time.perf_counter() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, help="where Infinity is installed")
    ours = Path(sys.executable).with_name("greenroom"), "serve", MODEL, "--no-grpc"
    theirs = parser.parse_args().venv / "bin/infinity_emb", "v2", "--model-id", MODEL
    options = "--engine torch --no-bettertransformer --url-prefix /v1 --host 127.0.0.1".split()  # noqa: SIM905
    print(harness.machine())
    with ExitStack() as stack:
        urls = {
            "greenroom": stack.enter_context(server(*ours, "--http-port")),
            "Infinity": stack.enter_context(server(*theirs, *options, "--port")),
        }
        for title, items in ("queries", texts.queries(512)), ("passages", texts.passages(192)):
            runs = {n: partial(lambda *a: uvloop.run(load(*a)), u, items) for n, u in urls.items()}
            harness.report(title, harness.interleave(runs), "texts/s", ["Infinity"])


if __name__ == "__main__":
    main()
