"""A service for uvicorn's `--workers`, with greenroom's `/metrics` and one of its own."""

import os
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

import greenroom as gr
from support import batching, rows

engine = gr.Engine()


@asynccontextmanager
async def lifespan(app):
    async with engine:
        await engine.load("m", lambda batch: batch, batching(priority_levels=2))
        yield


async def infer(request):
    await engine["m"].infer(rows(1), priority=1)
    return Response(str(os.getpid()))


def own_metrics(request):
    MultiProcessCollector(registry := CollectorRegistry())
    registry.register(gr.prometheus_collector(engine))
    return Response(generate_latest(registry))


routes = [Route("/infer", infer), Route("/own", own_metrics), Mount("", gr.inference_app(engine))]
app = Starlette(routes=routes, lifespan=lifespan)
