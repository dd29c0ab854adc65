"""all-MiniLM-L6-v2 on mixed lengths: no batching, first-come batches of 32, and grouping.

All three run on the engine, each in every split of the cores into instances and threads, and each
is judged at its best split. Name a workload to run only that one:

- sentences: the demo's English sentences.
- lognormal: random tokens, with log-normal lengths (median 24, sigma 0.8, 5 to 200).
"""

import sys
from functools import partial

import numpy as np
import uvloop

import greenroom as gr
import harness
from greenroom.tools.demo import workload
from greenroom.tools.demo.workload import BY_LENGTH, FIRST_COME, NO_BATCHING, Tokens
from greenroom_runtime.tensors.host import Array
from greenroom_runtime.threads import usable_cores

CALLERS, REQUESTS, ROUNDS = 64, 768, 3


def sentences() -> list[Tokens]:
    return workload.tokenize(workload.sentences(REQUESTS))


def lognormal() -> list[Tokens]:
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(24), 0.8, REQUESTS).round(), 5, 200).astype(int)
    return [workload.as_request(random.integers(1000, 30000, n).tolist()) for n in lengths]


def splits() -> list[tuple[int, int]]:
    cores = usable_cores()
    return [(n, cores // n) for n in (1, 2, 4, 8) if n <= cores]


def measure(
    requests: list[Tokens], reference: list[Array], scheduler: str, instances: int, threads: int
) -> harness.Figures:
    async def serve() -> workload.Measured:
        async with gr.Engine() as engine:
            model = gr.OnnxModel(workload.fetch("onnx/model.onnx"), threads=threads)
            handle = await engine.load("minilm", model, workload.config(scheduler, instances))
            return await workload.embed_all(engine, handle, requests, CALLERS)

    run = uvloop.run(serve())
    if not reference:
        reference.append(run.embeddings)
    np.testing.assert_allclose(run.embeddings, reference[0], atol=1e-4)
    return {
        "per s": run.per_second,
        "per CPU s": len(requests) / run.cpu_seconds,
        "p50 ms": run.latency_ms(50),
        "p99 ms": run.latency_ms(99),
        "batch": run.stats.rows / run.stats.batches,
        "padding %": 100 * run.stats.padding_share,
        "in model %": 100 * run.stats.compute_seconds / (instances * run.seconds),
        "cores": run.cpu_seconds / run.seconds,  # Fewer than there are: something else was running.
    }


def compare(title: str, requests: list[Tokens]) -> None:
    reference: list[Array] = []
    contenders = {
        f"{scheduler}, {n} x {threads}": partial(
            measure, requests, reference, scheduler, n, threads
        )
        for scheduler in workload.SCHEDULERS
        for n, threads in splits()
    }
    samples = harness.interleave(contenders, ROUNDS)
    lengths = [request["input_ids"].size for request in requests]
    harness.report(
        f"MiniLM, {title}: {CALLERS} callers, {REQUESTS} requests of {min(lengths)} to "
        f"{max(lengths)} tokens, mean {np.mean(lengths):.0f}; instances x threads",
        samples,
    )
    best = {
        scheduler: harness.best(samples, (n for n in samples if n.startswith(scheduler)), "per s")
        for scheduler in workload.SCHEDULERS
    }
    print()
    for base in FIRST_COME, NO_BATCHING:
        ratios = harness.ratios(samples, best[BY_LENGTH], best[base], "per s")
        harness.print_median(f"{best[BY_LENGTH]} over {best[base]}", ratios)
        per_cpu = harness.ratio(samples, best[BY_LENGTH], best[base], "per CPU s")
        print(f"  {per_cpu:.2f} for each second of CPU time, which other processes disturb less")


def main() -> None:
    workloads = {"sentences": sentences, "lognormal": lognormal}
    if unknown := set(sys.argv[1:]) - set(workloads):
        sys.exit(f"There is no workload {unknown.pop()!r}. The workloads are {list(workloads)}.")
    print(harness.machine())
    for name in sys.argv[1:] or workloads:
        compare(name, workloads[name]())


if __name__ == "__main__":
    main()
