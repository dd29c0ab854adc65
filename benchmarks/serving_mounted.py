"""The CPU that `gr.inference_app` adds to uvicorn's own, for a model that does nothing.

    python benchmarks/serving_mounted.py

The client is h2load, from Debian's nghttp2-client, with 32 connections.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import psutil
import uvicorn
import uvloop

import greenroom as gr
import harness
import serving_servers as servers

TENSOR = {"datatype": "FP32", "shape": [1, 16], "data": [1.5] * 16}
REQUEST = json.dumps({"id": "1", "inputs": [TENSOR | {"name": "x"}]}).encode()
REPLY = json.dumps({"id": "1", "model_name": "noop", "outputs": [TENSOR | {"name": "y"}]}).encode()
HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(REPLY))]


async def noop(batch):
    return {"y": batch["x"]}


async def serve(port, bare=False):
    async def canned(scope, receive, send):
        if scope["method"] != "POST":
            return await app(scope, receive, send)
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await send({"type": "http.response.body", "body": REPLY})

    tensors = {"inputs": [gr.Input("x", "FP32", [16])], "outputs": [gr.Output("y", "FP32", [16])]}
    async with gr.Engine() as engine:
        await engine.load("noop", noop, gr.ModelConfig(max_batch_size=32, **tensors))
        app = gr.inference_app(engine)
        options = {"port": int(port), "log_level": "error", "lifespan": "off", "access_log": False}
        await uvicorn.Server(uvicorn.Config(canned if bare else app, **options)).serve()


def measure(server, file):
    process, url = psutil.Process(server.pid), f"http://127.0.0.1:{server.ports['http']}"
    before = sum(process.cpu_times()[:2])
    command = ["h2load", "-D1", "--h1", "-c32", "-d", file, f"{url}/v2/models/noop/infer"]
    answered = int(re.search(r"(\d+) 2xx", subprocess.check_output(command, text=True))[1])
    return {"us of CPU": (sum(process.cpu_times()[:2]) - before) / answered * 1e6}


def main():
    print(harness.machine())
    with servers.mounted() as ours, servers.mounted("bare") as bare:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(REQUEST)
            running = {"greenroom": ours, "bare ASGI": bare}
            runs = {name: partial(measure, each, file.name) for name, each in running.items()}
            harness.report("A JSON request", harness.interleave(runs), "us of CPU", ["bare ASGI"])


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:])) if sys.argv[1:] else main()
