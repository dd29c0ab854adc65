"""Load: callers that each send again as soon as they have an answer, or arrivals at random."""

import asyncio
import random
from array import array
from itertools import accumulate
from time import perf_counter

import numpy as np
import uvloop

import greenroom as gr
from greenroom.tools.tune.simulator import RecordedRequest, Workload

BATCH = 32
CONFIG = gr.ModelConfig(
    max_batch_size=BATCH,
    inputs=[gr.Input("x", "FP32", [16])],
    outputs=[gr.Output("x", "FP32", [16])],
)


def one_row(value):
    return {"x": np.full((1, 16), value, np.float32)}


def drive(contender, callers, seconds=0.4):
    """`contender` is an async context manager that gives a call, or one call for each caller."""

    async def caller(call, inputs, opens, closes, latencies):
        before = perf_counter()
        while before < closes:
            await call(inputs)
            after = perf_counter()
            if opens <= after < closes:
                latencies.append(after - before)
            before = after

    async def check(call, inputs):
        for _ in range(2):
            assert np.array_equal((await call(inputs))["x"], inputs["x"])

    async def main():
        async with contender() as calls:
            calls = calls if isinstance(calls, list) else [calls] * callers
            work = [(call, one_row(index)) for index, call in enumerate(calls)]
            await asyncio.gather(*(check(*each) for each in work))
            latencies = array("d")
            opens = perf_counter() + seconds / 5
            await asyncio.gather(
                *(caller(*each, opens, opens + seconds, latencies) for each in work)
            )
        p50, p99 = np.percentile(latencies, [50, 99]) * 1e6
        return {"requests/s": len(latencies) / seconds, "p50 us": p50, "p99 us": p99}

    return uvloop.run(main())


def resident_megabytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096 / 2**20


def poisson(rate, count, seed=0):
    """Requests of one row, at random times."""
    gap = random.Random(seed).expovariate
    times = accumulate(gap(rate) for _ in range(count))
    return Workload([RecordedRequest(round(at * 1e6) * 1000) for at in times])
