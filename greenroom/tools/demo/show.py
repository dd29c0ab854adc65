"""Runs the demo and prints what happened."""

import asyncio
import sys
from textwrap import shorten
from typing import Any

import numpy as np

import greenroom as gr
from greenroom.tools.demo import workload
from greenroom.tools.demo.workload import BY_LENGTH, FIRST_COME, NO_BATCHING, Measured, Tokens
from greenroom_runtime.threads import usable_cores

EMBEDDER = "gr.Embedder"
LEAST_COSINE = 0.9999
_MOST_INSTANCES = 4


def demo(count: int, callers: int) -> int:
    """Return the exit status: 1 if the model cannot be had, or the embeddings disagree."""
    print("Fetching all-MiniLM-L6-v2 in two formats (180 MB, on the first run only).", flush=True)
    try:
        path = workload.fetch("onnx/model.onnx")
        texts = workload.sentences(count)
        requests = workload.tokenize(texts)
    except workload.DownloadError as error:
        print(error, file=sys.stderr)
        return 1
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(_compare(path, texts, requests, callers))


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


async def _compare(path: str, texts: list[str], requests: list[Tokens], callers: int) -> int:
    lengths = [request["input_ids"].shape[1] for request in requests]
    instances = min(usable_cores(), _MOST_INSTANCES)
    threads = min(usable_cores() // instances, 2)
    print(
        f"\n{callers} concurrent callers embed {len(texts)} sentences of {min(lengths)} to "
        f"{max(lengths)} tokens (median {np.median(lengths):.0f}), on {instances * threads} cores."
    )
    runs: dict[str, Measured] = {}
    async with gr.Engine(trace_capacity=32 * len(requests) + 64) as engine:
        embedder = await _load_embedder(engine, instances * threads)
        print(f"\n{'sentences/s':>46}{'p50 ms':>9}{'p99 ms':>9}{'mean batch':>12}{'padding':>9}")
        for scheduler in FIRST_COME, NO_BATCHING, BY_LENGTH:
            graph = gr.OnnxModel(path, threads=threads)
            handle = await engine.load(scheduler, graph, workload.config(scheduler, instances))
            runs[scheduler] = await workload.embed_all(engine, handle, requests, callers)
            _print_row(f"ONNX Runtime, {scheduler}", runs[scheduler])
        name, best = BY_LENGTH, max(run.per_second for run in runs.values())
        if embedder is not None:
            runs[name := EMBEDDER] = await workload.embed_all(engine, embedder, texts, callers)
            _print_row(name, runs[name])
            ratio = runs[name].per_second / best
            print(f"\n{name} ran at {ratio:.2f}x the speed of ONNX Runtime's best.")
        typical = int(np.argsort(runs[name].latencies)[len(texts) // 2])
        print(f'\nengine.explain, for "{shorten(texts[typical], 70, placeholder="...")}"')
        print(engine.explain(workload.request_id(name, typical)))
    return check_agreement({name: run.embeddings for name, run in runs.items()})


async def _load_embedder(engine: gr.Engine, threads: int) -> gr.EmbedderHandle | None:
    """None where there is neither a C compiler nor PyTorch."""
    try:
        return await engine.load(EMBEDDER, gr.Embedder(workload.CHECKPOINT, threads=threads))
    except (gr.ConfigError, ImportError) as error:
        print(f"{EMBEDDER} is left out. {error}", file=sys.stderr)
        return None


def _print_row(name: str, run: Measured) -> None:
    print(
        f"{name:34}{run.per_second:12.0f}{run.latency_ms(50):9.0f}{run.latency_ms(99):9.0f}"
        f"{run.stats.rows / run.stats.batches:12.1f}{run.stats.padding_share:9.0%}",
        flush=True,
    )


def check_agreement(embeddings: dict[str, Any]) -> int:
    """Compare every way's embeddings, which have unit length, with those made with no batching."""
    gaps = np.stack(list(embeddings.values())) - embeddings[NO_BATCHING]
    cosine = 1 - float(np.square(gaps).sum(axis=-1).max()) / 2
    if cosine >= LEAST_COSINE:
        print(f"\nEvery way gave the same embeddings (lowest cosine {cosine:.6f}).")
        return 0
    print(
        f"\nThe embeddings differ: one cosine is {cosine:.6f}, and rounding explains no less than "
        f"{LEAST_COSINE}. This is a bug in greenroom.",
        file=sys.stderr,
    )
    return 1
