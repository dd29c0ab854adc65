"""gr.Embedder beside ONNX Runtime, CTranslate2 and sentence-transformers, on the same cores.

greenroom has its defaults, and gets one awaited call for each text. Each peer gets its best case:
the whole job at once, sorted by length, in batches of the size that suits it. In the workload
"lone", every contender gets one query at a time.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import uvloop

import encoders_peers as peers
import encoders_texts as texts
import greenroom as gr
import harness
from greenroom_runtime.threads import usable_cores

CALLERS = 64
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 1),
    "base": ("google-bert/bert-base-uncased", 4),  # The shape of bge-base and e5-base.
}
"""Each with how many times fewer texts it gets."""
WORKLOADS = {
    "queries": (texts.queries, 512),
    "passages": (texts.passages, 192),
    "lone": (texts.queries, 64),
}
OURS = {"greenroom": "auto", "greenroom float32": "float32"}


def greenroom(engine: gr.Engine, runner: asyncio.Runner, name: str, dtype: str, callers: int):
    embedder = runner.run(engine.load(dtype, gr.Embedder(name, dtype=dtype)))

    async def run(items: list[str]) -> np.ndarray:
        vectors, unsent = {}, iter(enumerate(items))

        async def caller() -> None:
            for index, item in unsent:
                vectors[index] = await embedder.embed(item)

        await asyncio.gather(*(caller() for _ in range(callers)))
        return np.stack([vectors[index] for index in range(len(items))])

    return lambda items: runner.run(run(items))


def measure(embed: Callable, items: list[str], expected: np.ndarray) -> harness.Figures:
    time.sleep(0.1)  # The last contender's threads spin for a moment.
    began = time.perf_counter()
    vectors = embed(items).astype(float)
    seconds = time.perf_counter() - began
    cosines = (vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1)
    return {"texts/s": len(items) / seconds, "1 - worst cosine": 1 - cosines.min()}


def compare(model: str, workload: str, names: list[str]) -> None:
    (name, fewer), (draw, count) = MODELS[model], WORKLOADS[workload]
    items, lone = draw(count // fewer), workload == "lone"
    expected = peers.reference(name, items)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        engine = runner.run(gr.Engine().__aenter__())
        embedders = {
            own: greenroom(engine, runner, name, OURS[own], 1 if lone else CALLERS)
            if own in OURS
            else peers.PEERS[own](name, usable_cores(), lone)
            for own in names
        }
        for embed in embedders.values():
            embed(items[:16])
        samples = harness.interleave(
            {own: partial(measure, embed, items, expected) for own, embed in embedders.items()}
        )
        runner.run(engine.__aexit__(None, None, None))
    tokens = np.mean([len(ids) for ids in peers.tokenize(name, items)])
    harness.report(f"{name}, {workload}: {len(items)} texts, mean {tokens:.0f} tokens", samples)
    print()
    for ours in filter(names.__contains__, OURS):
        for kind in "float32", "int8", "sentence-transformers":
            if rivals := [own for own in names if own.endswith(kind) and own not in OURS]:
                best = harness.best(samples, rivals, "texts/s")
                ratios = harness.ratios(samples, ours, best, "texts/s")
                harness.print_median(f"{ours} over {best}", ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everyone = [*OURS, *peers.PEERS]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    arguments = parser.parse_args()
    print(harness.machine())
    for model in arguments.models:
        for workload in arguments.workloads:
            compare(model, workload, arguments.contenders)


if __name__ == "__main__":
    main()
