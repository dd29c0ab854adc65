"""An engine with a known past, on virtual time, and ways to ask a dashboard about it."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
import numpy as np

import greenroom as gr
from greenroom.dashboard import dashboard_app
from greenroom.dashboard.app import make_app
from greenroom.dashboard.sources import FileSource
from greenroom.observe import tracefile
from support import Recorder, at, batching, rows

FIXTURE = Path(__file__).with_name("trace-v1.json")  # What `scene` saved, at version 1.
VIEWS = ["overview", "actors", "timeline", "requests", "slots", "findings"]
MARKUP = '<img src=x onerror="window.hacked=1">'
SECRET = 31337


def wide(width):
    return {"x": np.full((1, width), SECRET, np.float32)}


def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


def saved_app(path):
    return make_app(FileSource(tracefile.load(path), Path(path).name))


async def ask(source, view, status=200, **parameters):
    """`source` is an app, or an engine to make a new one for."""
    app = dashboard_app(source) if isinstance(source, gr.Engine) else source
    async with client(app) as http:
        response = await http.get(f"/api/{view}", params=parameters)
    assert response.status_code == status, response.text
    return response.json()


def named(entries, name):
    (entry,) = [entry for entry in entries if entry["name"] == name]
    return entry


async def batch_of(source, request_id):
    parts = (await ask(source, "request", id=request_id))["parts"]
    return await ask(source, "batch", number=[p for p in parts if p["kind"] == "run"][-1]["batch"])


@asynccontextmanager
async def scene():
    """Two seconds of all three schedulers. At the end, one sequence waits for a slot."""
    from generation.scripted import Script, greedy, scripted

    async with gr.Engine() as engine, AsyncExitStack() as held:
        config = batching(4, max_queue_delay=0.05, config={"response_cache": gr.ResponseCache()})
        embed = await engine.load("embed", Recorder(100, poison=[13]), config)
        slots = gr.SequenceBatching(direct=gr.Direct())
        config = gr.ModelConfig(max_batch_size=2, sequence_batching=slots)
        listen = await engine.load("listen", Recorder(10), config)
        chat = await engine.load("chat", scripted(Script(), max_batch_size=2))
        odd = await engine.load(MARKUP, Recorder(1), batching(max_queue_delay=0.02))

        async def lonely():
            for index in range(25):
                await odd.infer(rows(1), request_id=f"{MARKUP}{index}")

        prompt = list(range(1, 10))
        await asyncio.gather(
            *(at(0, embed.infer, rows(n), request_id=f"e{n}") for n in range(5)),
            at(300, embed.infer, wide(2), request_id="narrow"),
            at(300, embed.infer, wide(3), request_id="wide"),
            at(700, embed.infer, rows(12), request_id="innocent"),
            at(700, embed.infer, rows(13), request_id="guilty"),
            at(720, embed.infer, rows(1), request_id="cached"),
            at(800, embed.infer, rows(14), request_id="impatient", queue_timeout=0.03),
            at(900, embed.infer, rows(*range(5)), request_id="huge"),
            at(0, chat.generate, prompt, greedy(6), request_id="g0"),
            at(15, chat.generate, prompt, greedy(3), request_id="g1"),
            at(16, chat.generate, prompt, greedy(2), request_id="g2"),
            lonely(),
        )
        first, second, third = [await held.enter_async_context(listen.sequence()) for _ in "abc"]
        await asyncio.gather(first.infer(rows(1)), second.infer(rows(2)))
        waiting = at(0, third.infer, rows(3), request_id="unseated")
        await asyncio.sleep(2 - asyncio.get_running_loop().time())
        yield engine
        waiting.cancel()
