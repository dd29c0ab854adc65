"""A model that records its batches, and helpers for tests on virtual time."""

import asyncio
import threading
from contextlib import asynccontextmanager

import numpy as np

import greenroom as gr


def now_ms():
    return round(asyncio.get_running_loop().time() * 1000, 3)


def rows(*values, dtype=np.float32):
    return {"x": np.array(values, dtype).reshape(-1, 1)}


def batching(max_batch_size=8, instances=1, config=None, **options):
    return gr.ModelConfig(
        max_batch_size=max_batch_size,
        dynamic_batching=gr.DynamicBatching(**options),
        instance_group=[gr.InstanceGroup(instances)],
        **(config or {}),
    )


class Recorder(gr.Model):
    """Doubles `x` after `ms` of virtual time. Its copies share one record."""

    def __init__(self, ms=100, poison=()):
        self.ms = ms
        self.poison = set(poison)
        self.batches = []
        self.reasons = []
        self.instances = []

    @property
    def members(self):
        return [values for _, values in self.batches]

    async def execute(self, batch):
        values = batch["x"].reshape(len(batch["x"]), -1)[:, 0].astype(int).tolist()
        self.batches.append((now_ms(), values))
        self.reasons.append(batch.reason)
        self.instances.append(batch.instance)
        await asyncio.sleep(self.ms / 1000)
        if self.poison & set(values):
            raise ValueError("poison")
        return {"y": batch["x"] * 2}


class Gate:
    """A plain model that stays inside each batch until it is let through."""

    def __init__(self):
        self.members = []
        self._entered = threading.Semaphore(0)
        self._passes = threading.Semaphore(0)

    def __call__(self, batch):
        self.members.append(batch["x"][:, 0].astype(int).tolist())
        self._entered.release()
        assert self._passes.acquire(timeout=20)
        return {"y": batch["x"] * 2}

    async def entered(self):
        await until(lambda: self._entered.acquire(blocking=False))

    def open(self, times=1000):
        self._passes.release(times)


@asynccontextmanager
async def serving(model, config=None, **engine_options):
    async with gr.Engine(**engine_options) as engine:
        yield engine, await engine.load("m", model, config)


def at(ms, call, *args, **options):
    """A task that makes a call at a time, and gives (when it ended, its result or error)."""

    async def run():
        await asyncio.sleep(ms / 1000 - asyncio.get_running_loop().time())
        try:
            result = await call(*args, **options)
        except gr.Error as error:
            result = error
        return now_ms(), result

    return asyncio.create_task(run())


async def outcomes(*tasks):
    """For each task from `at`: its time, and "ok" or its error's class."""
    ended = await asyncio.gather(*tasks)
    return [(ms, type(r) if isinstance(r, Exception) else "ok") for ms, r in ended]


async def until(condition):
    """Wait, in real time, for something that another thread does."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


earlier_threads = set()  # A `@batched` function's may last as long as the process.


def engine_threads():
    """Those that have started during this test."""
    started = set(threading.enumerate()) - earlier_threads
    return [thread for thread in started if thread.name.startswith("greenroom")]


def waits(engine, request_id):
    return [(w.reason, round(w.seconds * 1000, 3)) for w in engine.explain(request_id).waits]
