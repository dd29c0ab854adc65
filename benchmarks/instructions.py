"""The instructions that one request costs on each path, counted with valgrind.

Unlike a time, a count does not depend on what else the machine does. Each path runs a no-op
`async def` model twice, with few requests and with more, and the difference is what they cost.
"""

import asyncio
import os
import re
import subprocess
import sys

import numpy as np
import uvloop

import greenroom as gr

FEW, MORE = 1280, 5120
CALLERS = 1, 32
ROW = {"x": np.zeros((1, 8), np.float32)}


async def echo(batch):
    return {"y": batch["x"]}


async def batched(engine):
    @gr.batched(max_batch_size=32)
    async def same(items):
        return items

    async def caller(count):
        for _ in range(count):
            await same(1)

    return caller


async def infer(engine):
    model = await engine.load("m", echo, gr.ModelConfig(max_batch_size=32))

    async def caller(count):
        for _ in range(count):
            await model.infer(ROW)

    return caller


async def sequence(engine):
    config = gr.ModelConfig(max_batch_size=32, sequence_batching=gr.SequenceBatching())
    model = await engine.load("m", echo, config)

    async def caller(count):
        async with model.sequence() as held:
            for _ in range(count):
                await held.infer(ROW)

    return caller


PATHS = {path.__name__: path for path in (batched, infer, sequence)}


async def run(path, callers, requests):
    async with gr.Engine() as engine:
        caller = await PATHS[path](engine)
        await asyncio.gather(*(caller(requests // callers) for _ in range(callers)))


def count(*arguments):
    valgrind = [
        "valgrind",
        "--tool=cachegrind",
        "--cache-sim=no",
        "--cachegrind-out-file=/dev/null",
    ]
    environment = os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
    command = [*valgrind, sys.executable, __file__, "--run", *map(str, arguments)]
    report = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return int(re.search(r"I +refs: +([\d,]+)", report.stderr)[1].replace(",", ""))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        uvloop.run(run(sys.argv[2], *map(int, sys.argv[3:])))
    else:
        for path in sys.argv[1:] or PATHS:
            uvloop.run(run(path, 1, 1))  # Leaves every module compiled.
            for callers in CALLERS:
                each = (count(path, callers, MORE) - count(path, callers, FEW)) / (MORE - FEW)
                print(f"{path:9} {callers:3} callers {each:9,.0f} instructions", flush=True)
