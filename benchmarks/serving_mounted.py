"""`gr.inference_app` behind uvicorn, with a model that does nothing. benchmarks/serving.py runs it.

python benchmarks/serving_mounted.py PORT [bare]

With `bare`, a plain ASGI function answers the infer route, which shows what uvicorn itself costs.
"""

import json
import sys

import uvicorn
import uvloop

import greenroom as gr

OUTPUT = {"name": "y", "datatype": "FP32", "shape": [1, 16], "data": [0.0] * 16}
REPLY = json.dumps({"model_name": "noop", "outputs": [OUTPUT]}).encode()
HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(REPLY))]


async def noop(batch):
    return {"y": batch["x"]}


async def main(port, bare=False):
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


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
