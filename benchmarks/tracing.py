"""What the trace costs, against an engine with `trace_capacity=0`. Then spans, and a scrape.

Usage: tracing.py [noop] [real] [memory] [spans] [scrape]
"""

import asyncio
import gc
import os
import sys
import time
import tracemalloc
from contextlib import nullcontext
from functools import partial
from statistics import median

import uvloop

import greenroom as gr
import harness
from greenroom.tools.demo import workload
from load import CONFIG, one_row

TIME, CPU, OUTSIDE = "us", "CPU us", "us outside the model"
ENGINES = {"trace off": {"options": {"trace_capacity": 0}}, "trace on": {}}


def echo(batch):
    return batch


def take_turns(engines, model, config, requests, callers, turns):
    """Every engine stays loaded, and they take short turns with the same requests."""

    async def load(engine):
        await engine.start()
        return await engine.load("model", model, config)

    async def turn(name):
        def in_model():
            return started[name].stats().models["model"].compute_seconds

        async def caller(infer=handles[name].infer):
            for inputs in unsent:
                await infer(inputs)

        unsent, before = iter(requests), in_model()
        with engines[name].get("during", nullcontext)():
            began, cpu_began = time.perf_counter(), time.process_time()
            await asyncio.gather(*(caller() for _ in range(callers)))
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
        times = {TIME: seconds, CPU: cpu, OUTSIDE: seconds - (in_model() - before)}
        return {figure: 1e6 * value / len(requests) for figure, value in times.items()}

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        started = {name: gr.Engine(**each.get("options", {})) for name, each in engines.items()}
        handles = {name: runner.run(load(engine)) for name, engine in started.items()}
        gc.collect()
        gc.freeze()
        samples = {name: [] for name in engines}
        for number in range(turns):
            for name in list(engines)[:: 1 if number % 2 else -1]:
                samples[name].append(runner.run(turn(name)))
        for engine in started.values():
            runner.run(engine.aclose())
    return samples


def print_cost(samples):
    costs = [100 * (ratio - 1) for ratio in harness.ratios(samples, "trace on", "trace off", TIME)]
    harness.print_median("Cost in %", costs)


def noop():
    for callers, count in (1, 100), (32, 2048), (256, 4096):
        samples = take_turns(ENGINES, echo, CONFIG, [one_row(0)] * count, callers, 150)
        harness.report(f"No-op model, {callers} callers, for each request", samples)
        print_cost(samples)


def real():
    import onnxruntime

    # One session serves both engines, since two differ in speed by a few percent.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(workload.fetch("onnx/model.onnx"), options)
    requests = workload.tokenize(workload.sentences(8))
    inputs = [gr.Input(name, "INT64", [-1], pad_value=0) for name in requests[0]]
    outputs = [gr.Output("hidden", "FP32", [-1, 384], trim="input_ids")]
    config = gr.ModelConfig(max_batch_size=32, inputs=inputs, outputs=outputs)

    def model(batch):
        return {"hidden": session.run(None, dict(batch))[0]}

    samples = take_turns(ENGINES, model, config, requests, 8, 150)
    harness.report("MiniLM on one thread, 8 callers, for each request", samples)
    print_cost(samples)
    # The model's own time varies by more than the trace could cost, so also leave it out.
    pairs = zip(samples["trace on"], samples["trace off"])
    added = [100 * (on[OUTSIDE] - off[OUTSIDE]) / off[TIME] for on, off in pairs]
    harness.print_median("Cost in %, from the time outside the model", added)


def memory():
    async def held_megabytes(options):
        async def caller(infer):
            inputs = one_row(0)
            for _ in range(200):
                await infer(inputs)

        held = []
        async with gr.Engine(**options) as engine:
            infer = (await engine.load("echo", echo, CONFIG)).infer
            tracemalloc.start()
            for _ in range(10):
                await asyncio.gather(*(caller(infer) for _ in range(250)))
                held.append(tracemalloc.get_traced_memory()[0] / 2**20)
            tracemalloc.stop()
        return held

    held = {name: uvloop.run(held_megabytes(e.get("options", {}))) for name, e in ENGINES.items()}
    rows = [[name, each[0], each[4], each[9]] for name, each in held.items()]
    harness.print_table(
        "MB held after so many requests", ["", "50,000", "250,000", "500,000"], rows
    )
    growth = [held["trace on"][9] / held["trace on"][0]]
    harness.print_median("Memory at 500,000 / at 50,000", growth)


def spans():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

    def sampling(share):
        provider = TracerProvider(sampler=TraceIdRatioBased(share))
        return {"during": partial(gr.record_spans, provider)}

    engines = {"no spans": {}, "1% sampled": sampling(0.01), "all sampled": sampling(1)}
    samples = take_turns(engines, echo, CONFIG, [one_row(0)] * 1024, 256, 20)
    harness.report("Spans on a no-op model with no exporter, for each request", samples)


def scrape():
    async def main():
        async with gr.Engine() as engine:
            model = await engine.load("echo", echo, CONFIG)
            async for _ in model.map([one_row(0)] * 20_000):
                pass
            took = []
            for _ in range(21):
                began = time.perf_counter()
                gr.prometheus_collector(engine).exposition()
                took.append(time.perf_counter() - began)
        print(f"\nOne scrape of /metrics, with a full trace: {median(took) * 1e3:.1f} ms")

    uvloop.run(main())


if __name__ == "__main__":
    print(harness.machine())
    if hasattr(os, "sched_setaffinity"):
        # Whether an engine's thread shares the loop's core is chance, and outweighs the trace.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for part in noop, real, memory, spans, scrape:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
