"""What batching itself costs, with a model that does nothing. Tracing and validation are on.

Usage: overhead.py [throughput] [lone] [duty] [scale] [delay] [memory] [idle]
"""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import uvloop

import greenroom as gr
import harness
import peers
from load import BATCH, CONFIG, drive, one_row, resident_megabytes

RATE = "requests/s"


def echo(batch):
    return batch


def by_hand(model):
    """What a user of a list batcher writes: gather, run, split."""

    def work(items):
        rows = model({"x": np.concatenate([item["x"] for item in items])})["x"]
        return [{"x": rows[index : index + 1]} for index in range(len(items))]

    return work


@asynccontextmanager
async def decorator(work):
    yield gr.batched(max_batch_size=BATCH)(work)


@asynccontextmanager
async def engine_model(model):
    async with gr.Engine() as engine:
        yield (await engine.load("echo", model, CONFIG)).infer


def contenders(model, libraries=peers.LIBRARIES):
    makers = {"floor": peers.floor, **libraries, "@batched": decorator}
    made = {name: partial(make, by_hand(model)) for name, make in makers.items()}
    return made | {"model.infer": partial(engine_model, model)}


def compare(made, callers, rounds=25, seconds=0.2):
    runs = {name: partial(drive, make, callers, seconds) for name, make in made.items()}
    return harness.interleave(runs, rounds)


def throughput():
    for callers in 32, 256:
        samples = compare(contenders(echo), callers)
        fastest = harness.best(samples, peers.LIBRARIES, RATE)
        harness.report(f"No-op model, {callers} callers", samples, RATE, ["floor", fastest])
        versus = harness.ratios(samples, "@batched", fastest, RATE)
        harness.print_median(f"@batched / {fastest}", versus)
        versus = harness.ratios(samples, "model.infer", "floor", RATE)
        harness.print_median("model.infer / floor", versus)


def lone():
    made = contenders(echo, {}) | {"bare": partial(peers.bare_hand_off, by_hand(echo))}
    samples = compare(made, 1)
    harness.report("A lone caller", samples)
    for name in "@batched", "model.infer":
        added = [a["p50 us"] - b["p50 us"] for a, b in zip(samples[name], samples["bare"])]
        harness.print_median(f"us that {name} adds to a bare hand-off", added)


def duty():
    spans = []

    def one_millisecond(batch):
        began = time.perf_counter()
        time.sleep(0.001)
        spans.append((began, time.perf_counter()))
        return batch

    def run(make):
        spans.clear()
        figures = drive(make, 256)
        began, ended = np.array(spans[len(spans) // 4 : -16]).T
        return figures | {"busy": (ended - began).sum() / (ended[-1] - began[0])}

    runs = {name: partial(run, make) for name, make in contenders(one_millisecond).items()}
    samples = harness.interleave(runs)
    harness.report("A 1 ms model, 256 callers", samples)
    for name in "@batched", "model.infer":
        harness.print_median(f"Share busy, {name}", [run["busy"] for run in samples[name]])


def scale():
    make = partial(engine_model, echo)
    samples = harness.interleave({f"{n}": partial(drive, make, n, 1.0) for n in (256, 4096)})
    harness.report("model.infer by callers", samples)
    costs = harness.ratios(samples, "256", "4096", RATE)
    harness.print_median("Cost of a request at 4,096 callers / at 256", costs)


def delay():
    async def waited(seconds):
        config = replace(CONFIG, dynamic_batching=gr.DynamicBatching(max_queue_delay=seconds))
        async with gr.Engine() as engine:
            model = await engine.load("echo", echo, config)
            waits = [(await model.infer(one_row(0))).timing.queue * 1e6 for _ in range(500)]
        return [min(waits), np.median(waits)]

    loops = {"asyncio": asyncio.run, "uvloop": uvloop.run}
    rows = [
        [f"{n}, {us} us", *run(waited(us / 1e6))] for n, run in loops.items() for us in (200, 500)
    ]
    harness.print_table("From arrival to the model, with a delay", ["", "least us", "p50 us"], rows)


def memory():
    async def main():
        async def caller(infer):
            inputs = one_row(0)
            for _ in range(400):
                await infer(inputs)

        rows = []
        async with engine_model(echo) as infer:
            for tenth in range(1, 11):
                await asyncio.gather(*(caller(infer) for _ in range(250)))
                rows.append([f"{tenth * 100_000:,}", f"{resident_megabytes():.1f}"])
        harness.print_table("Memory", ["requests", "resident MB"], [rows[0], rows[4], rows[9]])

    uvloop.run(main())


def idle():
    async def main():
        async with engine_model(echo) as infer:
            await infer(one_row(0), queue_timeout=0.1)
            await asyncio.sleep(0.5)
            before = time.process_time()
            await asyncio.sleep(2)
            print(f"\nCPU used by an idle engine in 2 s: {time.process_time() - before:.4f} s")

    uvloop.run(main())


if __name__ == "__main__":
    print(harness.machine())
    for part in throughput, lone, duty, scale, delay, memory, idle:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
