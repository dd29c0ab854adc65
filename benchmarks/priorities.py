"""Queries beside a bulk job on one embedder: how late the first are, and how slow the second."""

import asyncio
import random
import time
from functools import partial

import numpy as np
import uvloop

import encoders_texts as texts
import greenroom as gr
import harness

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGES = texts.passages(600) * 2
QUERIES = texts.queries(512)
QUERIES_A_SECOND = 10
TARGET = 0.05


async def mixed(embedder: gr.EmbedderHandle, priority: int | None) -> harness.Figures:
    """With no `priority`, the bulk job runs alone."""
    dice, latencies = random.Random(), []

    async def query() -> None:
        sent = time.perf_counter()
        await embedder.embed(dice.choice(QUERIES), priority=priority)
        latencies.append(time.perf_counter() - sent)

    began, bulk = time.perf_counter(), asyncio.create_task(embedder.embed(PASSAGES))
    async with asyncio.TaskGroup() as queries:
        while not (await asyncio.wait([bulk], timeout=dice.expovariate(QUERIES_A_SECOND)))[0]:
            if priority is not None:
                queries.create_task(query())
        figures = {"passages/s": len(bulk.result()) / (time.perf_counter() - began)}
    p50, p99 = 1e3 * np.percentile(latencies or [0], [50, 99])
    return figures | {"query p50, ms": p50, "query p99, ms": p99}


def main() -> None:
    config = gr.ModelConfig(dynamic_batching=gr.DynamicBatching(latency_target={1: TARGET}))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run((engine := gr.Engine()).start())
        plain = runner.run(engine.load("plain", gr.Embedder(MODEL)))
        timed = runner.run(engine.load("timed", gr.Embedder(MODEL), config))
        ways = {
            "bulk alone": (plain, None),
            "no priority": (plain, 0),
            "priority=1": (plain, 1),
            f"and latency_target={{1: {TARGET}}}": (timed, 1),
        }
        samples = harness.interleave(
            {name: partial(lambda way: runner.run(mixed(*way)), way) for name, way in ways.items()}
        )
        runner.run(engine.aclose())
    print(harness.machine())
    harness.report(f"{MODEL}: queries beside a bulk job", samples, "passages/s", ["bulk alone"])


if __name__ == "__main__":
    main()
