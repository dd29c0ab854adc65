"""Instances in worker processes and Ray actors: what they gain, and what the crossing costs.

python benchmarks/workers.py [gil] [crossing] [ray]

The last two start a private Ray cluster, so they need Linux; see examples/local_ray.py.
"""

import multiprocessing
import os
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

import greenroom as gr
from harness import interleave, machine, print_median, ratio, ratios, report
from load import BATCH, CONFIG, drive

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import local_ray

PROCESS = gr.WorkerProcess()


def nothing(batch):
    return {"x": batch["x"]}


def pure_python(batch):
    """About 0.3 ms for each row, all of it with the GIL held."""
    for row in batch["x"].tolist():
        sum(value * turn for turn in range(300) for value in row)
    return {"x": batch["x"]}


@asynccontextmanager
async def served(model, count, placement, config=CONFIG):
    config = replace(config, instance_group=[gr.InstanceGroup(count, placement=placement)])
    async with gr.Engine() as engine:
        yield (await engine.load("model", model, config)).infer


def under_load(contender, callers, seconds=0.8):
    """With the CPU time that this process, all its threads together, spends on a request."""
    spent = {}

    @asynccontextmanager
    async def watched():
        async with contender() as call:
            wall, cpu = time.perf_counter(), time.process_time()
            yield call
            spent["share"] = (time.process_time() - cpu) / (time.perf_counter() - wall)

    figures = drive(watched, callers, seconds)
    return figures | {"CPU us": 1e6 * spent["share"] / figures["requests/s"]}


def spin(seconds):
    batch, rows, ends = {"x": np.ones((BATCH, 16), np.float32)}, 0, time.perf_counter() + seconds
    while time.perf_counter() < ends:
        rows += len(pure_python(batch)["x"])
    return rows / seconds


def bare(count):
    """The ceiling: processes that call the model in a loop, with no requests to carry."""
    with multiprocessing.get_context("fork").Pool(count) as pool:
        return {"requests/s": sum(pool.map(spin, [1.0] * count, chunksize=1))}


def gil():
    contenders = {
        name: partial(under_load, partial(served, pure_python, count, placement), 256, 1.5)
        for name, count, placement in [
            ("1 thread", 1, None),
            ("2 threads", 2, None),
            ("1 process", 1, PROCESS),
            ("2 processes", 2, PROCESS),
        ]
    }
    samples = interleave(contenders | {f"{n} bare": partial(bare, n) for n in (1, 2)}, rounds=7)
    report("A model that holds the GIL, 256 callers", samples, "requests/s", ["1 process"])
    print_median("2 processes over 1", ratios(samples, "2 processes", "1 process", "requests/s"))
    print(f"2 bare over 1: {ratio(samples, '2 bare', '1 bare', 'requests/s'):.2f}")


def round_trips(placement, nbytes):
    """The median time of one, and this process's mean CPU time for one, in microseconds."""

    async def main():
        inputs, marks = {"x": np.ones((1, nbytes), np.uint8)}, []
        async with served(nothing, 1, placement, gr.ModelConfig(max_batch_size=1)) as call:
            for _ in range(40):
                await call(inputs)
                marks.append((time.perf_counter(), time.process_time()))
        wall, cpu = 1e6 * np.diff(marks[5:], axis=0).T
        return np.median(wall), np.mean(cpu)

    return uvloop.run(main())


def costs(placement):
    contender = partial(served, nothing, 1, placement)
    batched = under_load(contender, 256)
    singly = under_load(partial(contender, replace(CONFIG, max_batch_size=1)), 16, 0.4)
    large_us, large_cpu_us = round_trips(placement, 4 * 2**20)
    return {
        "requests/s": batched["requests/s"],
        "CPU us": batched["CPU us"],
        "CPU us, 1 row a batch": singly["CPU us"],
        "CPU us, 4 MiB": large_cpu_us,
        "alone us": drive(contender, 1, 0.2)["p50 us"],
        "alone us, 4 MiB": large_us,
    }


def crossing():
    placements = {"thread": None, "process": PROCESS, "Ray actor": gr.RayActor()}
    samples = interleave({name: partial(costs, at) for name, at in placements.items()})
    report("A model that does nothing", samples, "requests/s", ["thread"])


def ray():
    from ray import serve
    from ray.serve.handle import DeploymentHandle

    @serve.deployment(max_ongoing_requests=1024)
    class Nothing:
        @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0)
        async def __call__(self, requests):
            return requests

    quiet = {"log_level": "ERROR", "enable_access_log": False}
    serve.start(proxy_location="Disabled", logging_config=quiet)
    serve.run(Nothing.bind(), route_prefix=None, logging_config=quiet)

    @asynccontextmanager
    async def through_serve():
        handle = DeploymentHandle("Nothing", "default")  # A new one, for this loop.
        yield handle.remote
        await handle.shutdown_async()

    def ours(depth):
        return partial(served, nothing, 1, gr.RayActor(batches_in_flight=depth))

    samples = interleave(
        {
            "Ray Serve": partial(under_load, through_serve, 256, 2),
            "RayActor": partial(under_load, ours(4), 256, 1),
            "RayActor, 1 in flight": partial(under_load, ours(1), 256, 1),
        }
    )
    report("A model that does nothing, 256 callers", samples, "requests/s", ["Ray Serve"])
    print_median("RayActor over Serve", ratios(samples, "RayActor", "Ray Serve", "requests/s"))


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["gil", "crossing", "ray"]
    if unknown := set(chosen) - {"gil", "crossing", "ray"}:
        sys.exit(f"There is no section {min(unknown)!r}.\n\n{__doc__}")
    if on_ray := [section for section in (crossing, ray) if section.__name__ in chosen]:
        local_ray.seal()
    print(machine())
    if "gil" in chosen:
        gil()
    if on_ray:
        # Serve's own switch for speed: no access log, no thread hops, and gRPC to its replicas.
        os.environ.setdefault("RAY_SERVE_THROUGHPUT_OPTIMIZED", "1")
        with local_ray.cluster(num_cpus=4):
            for section in on_ray:
                section()
