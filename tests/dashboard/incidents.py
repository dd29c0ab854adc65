"""Models that go wrong while they serve, and the traffic that meets them."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import greenroom as gr
from support import Recorder, batching, rows


class Fickle(gr.Model):
    """All its copies do as `now` says."""

    def __init__(self):
        self.now = {"ms": 10, "load_error": None}

    async def load(self, instance):
        if self.now["load_error"]:
            raise RuntimeError(self.now["load_error"])

    async def execute(self, batch):
        await asyncio.sleep(self.now["ms"] / 1000)
        return {"y": batch["x"]}


class InWorker(gr.Model):
    """Answers with its process id, and cannot load while a file exists."""

    def __init__(self, flag):
        self.flag = Path(flag)

    def load(self, instance):
        if self.flag.exists():
            raise RuntimeError("CUDA out of memory")

    def execute(self, batch):
        return {"y": batch["x"].astype("int64") * 0 + os.getpid()}


def timing_out(model, seconds):
    async def infer(inputs):
        with suppress(TimeoutError):
            await asyncio.wait_for(model.infer(inputs), seconds)

    return SimpleNamespace(infer=infer)


async def arrivals(model, rate, seconds, value=1, **options):
    """Requests at an even rate, whatever becomes of them. Gives the time that each took."""
    now = asyncio.get_running_loop().time

    async def call():
        began = now()
        with suppress(gr.Error):
            await model.infer(rows(value), **options)
        return now() - began

    async with asyncio.TaskGroup() as group:
        calls = []
        for _ in range(round(rate * seconds)):
            calls.append(group.create_task(call()))
            await asyncio.sleep(1 / rate)
    return [call.result() for call in calls]


@asynccontextmanager
async def bad_day():
    """On virtual time. Five seconds were good, and 45 s have passed since."""

    async def by_the_row(batch):
        await asyncio.sleep(0.01 * batch.size)
        return {"y": batch["x"]}

    slowed, hung = Fickle(), Fickle()
    async with gr.Engine() as engine:
        healthy = await engine.load("healthy", Recorder(100), batching(8, 2))
        mixed = await engine.load("mixed", by_the_row, batching(64))
        impatient = await engine.load("impatient", Recorder(300), batching(2))
        models = [
            await engine.load(*pair, batching()) for pair in [("slowed", slowed), ("hung", hung)]
        ]
        traffic = [arrivals(healthy, 5, 60), arrivals(models[0], 1, 60), arrivals(models[1], 2, 60)]
        tasks = [*map(asyncio.create_task, traffic)]
        await asyncio.sleep(5.25)
        slowed.now["ms"], hung.now["ms"] = 5000, 1e9
        await asyncio.sleep(35)
        traffic = [arrivals(timing_out(impatient, 0.5), 30, 20), arrivals(mixed, 2, 20, priority=1)]
        traffic += [mixed.infer(rows(1)) for _ in range(1100)]
        tasks += map(asyncio.create_task, traffic)
        await asyncio.sleep(10.3)
        yield engine
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await engine.aclose(grace=0)
