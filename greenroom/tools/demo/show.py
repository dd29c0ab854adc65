"""Runs the demo and prints what happened."""

import asyncio
import sys
from collections.abc import Iterator
from textwrap import shorten
from typing import Any

import numpy as np
from msgspec import Struct

import greenroom as gr
from greenroom.tools.demo import workload
from greenroom.tools.demo.workload import BY_LENGTH, FIRST_COME, NO_BATCHING, Measured, Tokens
from greenroom_runtime.threads import usable_cores

TOLERANCE = 1e-4  # Embeddings have unit length. Rounding moves them by about 1e-7.
_MOST_INSTANCES = 4
_BATCHES_SHOWN = 8
_NAME = "minilm"


class Seen(Struct, frozen=True):
    lengths: list[int]
    instance: int
    reason: str


class WatchedModel(gr.OnnxModel):
    """Notes each batch that it runs. Instances are shallow copies, so they share the list."""

    def __init__(self, path: str, threads: int) -> None:
        super().__init__(path, threads=threads)
        self.seen: list[Seen] = []

    def execute(self, batch: gr.Batch) -> Any:
        if batch.reason != "warmup":
            lengths = batch["attention_mask"].sum(axis=1).tolist()
            self.seen.append(Seen(lengths, batch.instance, batch.reason))
        return super().execute(batch)


def demo(count: int, callers: int) -> int:
    """Return the exit status: 1 if the model cannot be had, or the embeddings disagree."""
    print(f"Fetching {workload.REPOSITORY} (90 MB, on the first run only).", flush=True)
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
        f"{max(lengths)} tokens (median {np.median(lengths):.0f}).\nEach way runs on the CPU, as "
        f"{instances} x {threads} (instances x threads).\n\n"
        f"{'':20}{'sentences/s':>12}{'p50 ms':>9}{'p99 ms':>9}{'mean batch':>12}{'padding':>9}",
        flush=True,
    )
    runs: dict[str, Measured] = {}
    for scheduler in NO_BATCHING, FIRST_COME, BY_LENGTH:
        async with gr.Engine(trace_capacity=8 * len(requests) + 64) as engine:
            model = WatchedModel(path, threads)
            handle = await engine.load(_NAME, model, workload.config(scheduler, instances))
            runs[scheduler] = run = await workload.embed_all(engine, handle, requests, callers)
            typical = int(np.argsort(run.latencies)[len(requests) // 2])
            explanation = engine.explain(workload.request_id(_NAME, typical))
        print(
            f"{scheduler:20}{run.per_second:12.0f}{run.latency_ms(50):9.0f}"
            f"{run.latency_ms(99):9.0f}{run.stats.rows / run.stats.batches:12.1f}"
            f"{run.stats.padding_share:9.0%}",
            flush=True,
        )
    ours = runs[BY_LENGTH]
    print(
        f"\nGrouped by length, greenroom ran at "
        f"{ours.per_second / runs[FIRST_COME].per_second:.2f}x the speed of {FIRST_COME} and "
        f"{ours.per_second / runs[NO_BATCHING].per_second:.2f}x that of {NO_BATCHING}.\n"
    )
    print(*_batch_lines(model.seen, ours), sep="\n")
    print(f'\nengine.explain, for "{shorten(texts[typical], 70, placeholder="...")}"')
    print(explanation)
    return check_agreement({name: run.embeddings for name, run in runs.items()})


def _batch_lines(seen: list[Seen], run: Measured) -> Iterator[str]:
    reasons = ", ".join(f"{reason} {count}" for reason, count in run.stats.reasons.items())
    yield f"Why its {run.stats.batches} batches left: {reasons}. The first few:"
    yield f"{'sentences':>11}{'tokens':>12}{'padding':>9}{'instance':>10}  reason"
    for batch in seen[:_BATCHES_SHOWN]:
        rows, shortest, longest = len(batch.lengths), min(batch.lengths), max(batch.lengths)
        span = f"{shortest} to {longest}" if shortest < longest else str(longest)
        padding = 1 - sum(batch.lengths) / (rows * longest)
        yield f"{rows:11}{span:>12}{padding:9.0%}{batch.instance:10}  {batch.reason}"


def check_agreement(embeddings: dict[str, Any]) -> int:
    """Compare every way's embeddings with those made with no batching."""
    gap = float(np.abs(np.stack(list(embeddings.values())) - embeddings[NO_BATCHING]).max())
    if gap <= TOLERANCE:
        print(f"\nAll three ways gave the same embeddings (largest difference {gap:.1e}).")
        return 0
    print(
        f"\nThe embeddings differ by up to {gap:.1e}, where rounding explains {TOLERANCE:.0e}. "
        "Batching must not change a result, so this is a bug in greenroom.",
        file=sys.stderr,
    )
    return 1
