"""An engine inside an aiohttp service. Needs aiohttp, and the `demo` extra.

python examples/aiohttp_service.py
curl localhost:8000/embed --data 'Five minutes, please'
"""

import argparse
import asyncio
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler
from embedder import Embedder

import greenroom as gr

EMBED = web.AppKey("embed")


async def run_engine(app: web.Application) -> AsyncIterator[None]:
    embedder = await asyncio.to_thread(Embedder)
    async with gr.Engine() as engine:  # Leaving it lets the requests in hand finish.
        app[EMBED] = await engine.load("minilm", embedder.embed)
        yield


@web.middleware
async def refuse(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except gr.Error as error:
        # A ModelError repeats the model's own words, which are not for clients.
        message = "The model failed." if isinstance(error, gr.ModelError) else str(error)
        return web.json_response({"error": message}, status=error.status_code)


async def embed(request: web.Request) -> web.Response:
    if not (text := (await request.read()).decode(errors="replace")):
        raise gr.InvalidRequest("The body is empty. Send the text to embed.")
    vector = await request.app[EMBED].with_options(queue_timeout=5)(text)
    return web.json_response(vector.tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    app = web.Application(middlewares=[refuse], client_max_size=10_000)
    app.cleanup_ctx.append(run_engine)
    app.router.add_post("/embed", embed)
    # With handler_cancellation, a client that goes away takes its request out of the queue.
    web.run_app(app, host="127.0.0.1", port=parser.parse_args().port, handler_cancellation=True)
