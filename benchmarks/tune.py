"""`greenroom tune`'s predictions against real runs.

Each round records a run, predicts runs with other settings or another load from that trace alone,
and then makes those runs on the real clock.

Usage: tune.py [random] [callers] [minilm]
"""

import asyncio
import gc
import os
import sys
import time
from dataclasses import replace
from statistics import median

import uvloop

import greenroom as gr
import harness
from greenroom.observe import tracefile
from greenroom.tools.demo import workload as minilm_workload
from greenroom.tools.tune.recording import read_recording
from greenroom.tools.tune.search import MOST_GUESSED
from greenroom.tools.tune.simulator import simulate
from load import CONFIG, one_row, poisson

TOLERANCE = 15
UNITS = {"throughput": 1, "p50": 1e3, "p99": 1e3}


def accelerator(batch):
    """Takes time but no CPU, as a device does: 4 ms, and 0.25 ms for each row."""
    time.sleep(0.004 + 0.00025 * batch.size)
    return batch


def changed(config, size, instances=1, **batching):
    return replace(
        config,
        max_batch_size=size,
        dynamic_batching=gr.DynamicBatching(**batching),
        instance_group=[gr.InstanceGroup(instances)],
    )


def at_random(rate, requests):
    async def send(model, load):
        began, calls = time.monotonic_ns(), []
        for arrival, inputs in zip(poisson(rate * load, len(requests)).arrivals, requests):
            if (early_ns := began + arrival.at_ns - time.monotonic_ns()) > 0:
                await asyncio.sleep(early_ns / 1e9)
            calls.append(asyncio.create_task(model.infer(inputs)))
        await asyncio.gather(*calls, return_exceptions=True)  # A latency target may shed.

    return send


def from_callers(callers, requests):
    async def send(model, load):
        unsent = iter(requests)

        async def caller():
            for inputs in unsent:
                await model.infer(inputs)

        await asyncio.gather(*(caller() for _ in range(round(callers * load))))

    return send


def record(model, config, send, load=1):
    async def main():
        async with gr.Engine() as engine:
            await send(await engine.load("model", model, config), load)
            return tracefile.capture(engine.running())

    gc.collect()
    gc.freeze()  # Or a scan of all that was imported would stall one run in a few.
    return read_recording(uvloop.run(main()))


def agree(predicted, real):
    return all(100 * abs(getattr(predicted, f) / getattr(real, f) - 1) <= TOLERANCE for f in UNITS)


def check(title, model, config, send, others, rounds=7):
    """`others` has a config and a load for each name."""
    runs = {name: [] for name in others}
    for _ in range(int(os.environ.get("ROUNDS", rounds))):
        recording = record(model, config, send)
        for name, (other, load) in others.items():
            workload, pads = recording.workload.scaled(load), recording.settings.pads
            predicted = simulate(other, workload, recording.service, pads=pads)
            runs[name].append((predicted, record(model, other, send, load).observed))
    rows, errors = [], []
    for name, pairs in runs.items():
        row = [name]
        guessed = median(predicted.guessed for predicted, _ in pairs)
        for figure, unit in UNITS.items():
            # Each run has stalls of its own, so a round's two runs are no pair.
            ours, real = (median(getattr(run, figure) for run in side) for side in zip(*pairs))
            error = 100 * (ours / real - 1)
            row += [real * unit, f"{error:+.1f}%"]
            errors += [abs(error)] if guessed <= MOST_GUESSED else []
        close = sum(agree(*pair) for pair in pairs)
        rows.append([*row, f"{guessed:.0%}", f"{close} of {len(pairs)}"])
    header = ["", "real per s", "error", "real p50 ms", "error", "real p99 ms", "error"]
    header += ["guessed", f"single runs within {TOLERANCE}%"]
    harness.print_table(f"{title} (medians of {len(pairs)} rounds)", header, rows)
    what = "\nThe largest error in %, of the rows that are not guesses"
    harness.print_median(what, [max(errors)])


def random():
    others = {
        "no delay": (changed(CONFIG, 32), 1),
        "size 8, no delay": (changed(CONFIG, 8), 1),
        "latency_target 25 ms": (changed(CONFIG, 32, latency_target=0.025), 1),
        "2 instances, no delay": (changed(CONFIG, 32, 2), 1),
        "no delay, 1.5 x the load": (changed(CONFIG, 32), 1.5),
    }
    send = at_random(1000, [one_row(0)] * 2500)
    config = changed(CONFIG, 32, max_queue_delay=0.008)
    title = "A timed model at 1,000 a second, recorded with size 32 and a delay of 8 ms"
    check(title, accelerator, config, send, others)


def callers():
    others = {
        "size 16": (changed(CONFIG, 16), 1),
        "size 32, 2 instances": (changed(CONFIG, 32, 2), 1),
        "size 32, delay 2 ms": (changed(CONFIG, 32, max_queue_delay=0.002), 1),
        "size 32, 96 callers": (changed(CONFIG, 32), 2),
    }
    send = from_callers(48, [one_row(0)] * 2400)
    title = "A timed model with 48 callers, recorded with size 32"
    check(title, accelerator, changed(CONFIG, 32), send, others)


def minilm():
    config = minilm_workload.config(minilm_workload.BY_LENGTH, 1)
    model = gr.OnnxModel(minilm_workload.fetch("onnx/model.onnx"), threads=1)
    others = {
        "as recorded": (changed(config, 32), 1),
        "size 4": (changed(config, 4), 1),
        "max_padding 0.5": (changed(config, 32, max_padding=0.5), 1),
        "16 callers": (changed(config, 32), 0.5),
    }
    send = from_callers(32, minilm_workload.tokenize(minilm_workload.sentences(500)))
    title = "MiniLM on one thread with 32 callers, recorded with size 32 and max_padding 0.1"
    check(title, model, changed(config, 32), send, others, rounds=3)


if __name__ == "__main__":
    print(harness.machine())
    for part in random, callers, minilm:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
