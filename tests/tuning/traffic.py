"""Real engines on looptime's virtual time, and the traces that they leave."""

import asyncio
import random
from itertools import accumulate

import looptime

import greenroom as gr
from greenroom.observe import tracefile
from support import at, rows


def linear(size):
    """Milliseconds. The odd microseconds keep a batch's end from meeting an arrival."""
    return 4.001 + 0.25 * size


def timed(milliseconds=linear):
    async def model(batch):
        await asyncio.sleep(milliseconds(batch.size) / 1000)
        return batch

    return model


def at_random(rate, count=400, inputs=lambda _: rows(1), options=lambda _: {}):
    """On a grid of 0.1 ms, with no two at once."""
    gap = random.Random(0).expovariate
    steps = list(accumulate(max(round(gap(rate) * 1e4), 1) for _ in range(count)))

    async def send(call):
        calls = [at(step / 10, call, inputs(n), **options(n)) for n, step in enumerate(steps)]
        await asyncio.gather(*calls)

    return send


def from_callers(callers, count=480, think_ms=0):
    async def send(call):
        unsent = iter(range(count))

        async def caller():
            for _ in unsent:
                await call(rows(1))
                if think_ms:
                    await asyncio.sleep(think_ms / 1000)

        await asyncio.gather(*(caller() for _ in range(callers)))

    return send


def traced(config, send, model=None, name="m", loop=None, **engine_options):
    async def main():
        async with gr.Engine(**engine_options) as engine:
            loaded = await engine.load(name, model or timed(), config)
            await send(getattr(loaded, "infer", loaded))
            return tracefile.capture(engine.running())

    def virtual_loop():
        # It may overshoot a timer by one step, so keep that below what the engine can see.
        return looptime.patch_event_loop(
            asyncio.SelectorEventLoop(), noop_cycles=0, resolution=1e-8
        )

    with asyncio.Runner(loop_factory=loop or virtual_loop) as runner:
        return runner.run(main())
