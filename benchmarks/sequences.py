"""What a sequence step costs, against a stateless request, with a model that does nothing."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle

import uvloop

import greenroom as gr
import harness
from load import BATCH, CONFIG, drive, one_row, resident_megabytes

RATE = "requests/s"
CALLERS = 100
CONTROLS = [gr.Control(kind, kind) for kind in ("START", "END", "READY", "CORRID")]
STATE = [gr.State("before", "after", "FP32", [16])]


def echo(batch):
    return {"x": batch["x"], "after": batch["before"]} if "before" in batch else {"x": batch["x"]}


@asynccontextmanager
async def stateless():
    async with gr.Engine() as engine:
        yield (await engine.load("echo", echo, CONFIG)).infer


@asynccontextmanager
async def stateful(live, callers=CALLERS, **settings):
    """Each caller steps its share of the live sequences in turn."""
    config = replace(CONFIG, sequence_batching=gr.SequenceBatching(**settings))
    async with gr.Engine() as engine, AsyncExitStack() as stack:
        model = await engine.load("echo", echo, config)
        sequences = [await stack.enter_async_context(model.sequence()) for _ in range(live)]
        await asyncio.gather(*(sequence.infer(one_row(0)) for sequence in sequences))
        turns = [cycle([s.infer for s in sequences[index::callers]]) for index in range(callers)]
        yield [partial(lambda turn, inputs: next(turn)(inputs), turn) for turn in turns]


def cost():
    made = {
        "stateless": stateless,
        "Oldest": partial(stateful, 100),
        "Oldest, idle limit": partial(stateful, 100, max_sequence_idle=60),
        "Oldest, 4 controls and state": partial(stateful, 100, control_input=CONTROLS, state=STATE),
        "Oldest, idle limit, 10,000 live": partial(stateful, 10_000, max_sequence_idle=60),
    }
    runs = {name: partial(drive, make, CALLERS) for name, make in made.items()}
    runs[f"stateless, {BATCH} callers"] = partial(drive, stateless, BATCH)
    direct = partial(stateful, BATCH, BATCH, direct=gr.Direct())
    runs[f"Direct, {BATCH} callers"] = partial(drive, direct, BATCH)
    samples = harness.interleave(runs, 9)
    harness.report(f"Steps, {CALLERS} callers", samples, RATE, ["stateless"])
    for ours, base in [
        ("Oldest", "stateless"),
        ("Oldest, 4 controls and state", "stateless"),
        (f"Direct, {BATCH} callers", f"stateless, {BATCH} callers"),
        ("Oldest, idle limit, 10,000 live", "Oldest, idle limit"),
    ]:
        costs = harness.ratios(samples, base, ours, RATE)
        harness.print_median(f"Cost of [{ours}] / [{base}]", costs)


async def memory():
    async def caller(model):
        for _ in range(100):
            async with model.sequence() as sequence:
                await sequence.infer(one_row(0))
                await sequence.infer(one_row(1), end=True)

    config = replace(CONFIG, sequence_batching=gr.SequenceBatching(state=STATE))
    rows = []
    async with gr.Engine() as engine:
        model = await engine.load("echo", echo, config)
        for tenth in range(1, 11):
            await asyncio.gather(*(caller(model) for _ in range(CALLERS)))
            rows.append([f"{tenth * 10_000:,}", f"{resident_megabytes():.1f}"])
    harness.print_table("Memory", ["sequences", "resident MB"], [rows[2], rows[5], rows[9]])


if __name__ == "__main__":
    print(harness.machine())
    uvloop.run(memory())  # First, so that memory freed by the other runs hides nothing.
    cost()
