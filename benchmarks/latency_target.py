"""`latency_target` with no tuning, against the best fixed size and delay of a grid search.

For each cost curve: the highest Poisson rate at which 99% of all requests end within the target.
A shed request is a miss. Time is virtual and the policies are the engine's own, so the figures do
not depend on the machine.

    python benchmarks/latency_target.py [--seed 1] [--requests 20000] [--instances 1] [--noise 0]
"""

import argparse
import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, product
from math import ceil, inf

import looptime

import greenroom as gr
from greenroom_actors.core.policy import Dispatch, Reject
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request
from greenroom_actors.schedulers.dynamic.scheduler import make_policy
from harness import print_median, print_table

TARGET = 0.050
MAX_SIZE = 64
ALLOWED_MISSES = 0.01
PRECISION = 1.004
DELAYS = (0, 0.001, 0.002, 0.005, 0.010, 0.020)
SIZES = (*range(2, 33, 2), *range(36, MAX_SIZE + 1, 4))

Curve = Callable[[int], float]  # Milliseconds for a batch of this size.
CURVES: dict[str, Curve] = {
    "linear": lambda n: 5 + 0.5 * n,
    "stepped": lambda n: 2 + 6 * ceil(n / 8),
    "superlinear": lambda n: 4 + 0.2 * n + 0.02 * n * n,
}


@dataclass(frozen=True)
class Load:
    curve: Curve
    seed: int
    arrivals: list[float]  # At one request a second. Other rates scale the same times.
    instances: int
    noise: float

    def arrivals_ns(self, rate: float) -> list[int]:
        return [round(at / rate * 1e6) * 1000 for at in self.arrivals]

    def model(self) -> Callable[[int], int]:
        spread = random.Random(-self.seed).lognormvariate
        return lambda size: round(self.curve(size) * spread(0, self.noise) * 1e3) * 1000


def count_misses(config: gr.ModelConfig, load: Load, rate: float, stop_after: float = inf) -> int:
    """Drive a policy as the batcher does, without an event loop."""
    policy, model, spec = make_policy(config, pads=False), load.model(), InputSpec()
    arrivals = [*load.arrivals_ns(rate), inf]
    running: list[tuple[int, int, BatchRecord]] = []
    free = list(range(load.instances))
    policy.survey(load.instances, load.instances)
    misses = arrived = now = 0
    while now != inf and misses <= stop_after:
        while arrivals[arrived] <= now:
            at = arrivals[arrived]
            policy.add(Request(arrived, None, spec, None, "", at, at))
            arrived += 1
        while running and running[0][0] <= now:
            _, instance, record = heappop(running)
            heappush(free, instance)
            policy.observe(record, now)
        alarm = inf
        while free and policy.waiting and alarm == inf:
            decision = policy.decide(now, False)
            if isinstance(decision, Dispatch):
                policy.take(decision)
                size, instance = decision.rows, heappop(free)
                end = now + model(size)
                record = BatchRecord(0, "", decision.reason, size, size, 0, now, instance)
                record.split_ns = end
                heappush(running, (end, instance, record))
                cutoff = end - round(TARGET * 1e9)
                misses += sum([request.arrived_ns < cutoff for request in decision.requests])
            elif isinstance(decision, Reject):
                misses += sum(map(policy.remove, decision.requests))
            else:
                alarm = decision.until_ns
        now = min(alarm, running[0][0] if running else inf, arrivals[arrived] if free else inf)
    return misses


def sustains(config: gr.ModelConfig, load: Load, rate: float) -> bool:
    allowed = ALLOWED_MISSES * len(load.arrivals)
    return count_misses(config, load, rate, allowed) <= allowed


def highest_rate(config: gr.ModelConfig, load: Load, low: float) -> float:
    """By bisection, or 0 if it fails at `low`."""
    if not sustains(config, load, low):
        return 0
    high = 1.1 * capacity(load, config.max_batch_size)
    while high > low * PRECISION:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if sustains(config, load, middle) else (low, middle)
    return low


def capacity(load: Load, max_size: int) -> float:
    return load.instances * max(1e3 * size / load.curve(size) for size in range(1, max_size + 1))


def configure(max_size: int, **batching: float) -> gr.ModelConfig:
    return gr.ModelConfig(max_batch_size=max_size, dynamic_batching=gr.DynamicBatching(**batching))


def best_fixed(load: Load) -> tuple[float, str]:
    """The grid is searched afresh for each seed, which favours the fixed settings."""
    best, settings = capacity(load, MAX_SIZE) / 4, "none"
    for delay, size in product(DELAYS, reversed(SIZES)):
        config = configure(size, max_queue_delay=delay)
        if rate := highest_rate(config, load, best * PRECISION):
            best, settings = rate, f"size {size}, delay {delay * 1e3:g} ms"
    return best, settings


async def count_engine_misses(load: Load, rate: float) -> int:
    loop, model = asyncio.get_running_loop(), load.model()

    @gr.batched(max_batch_size=MAX_SIZE, latency_target=TARGET, instances=load.instances)
    async def run(items: list[None]) -> list[None]:
        await asyncio.sleep(model(len(items)) / 1e9)
        return items

    async def missed() -> bool:
        start = loop.time()
        try:
            await run(None)
        except gr.QueueTimeout:
            return True
        return round(loop.time() - start, 6) > TARGET

    async with gr.Engine() as engine:
        await engine.load("model", run)
        calls, start = [], loop.time()
        for at_ns in load.arrivals_ns(rate):
            await asyncio.sleep(start + at_ns / 1e9 - loop.time())
            calls.append(asyncio.create_task(missed()))
        return sum(await asyncio.gather(*calls))


def confirm(load: Load, rate: float) -> int:
    def virtual_loop() -> asyncio.AbstractEventLoop:
        return looptime.patch_event_loop(asyncio.SelectorEventLoop(), noop_cycles=0)

    with asyncio.Runner(loop_factory=virtual_loop) as runner:
        return runner.run(count_engine_misses(load, rate))


def make_load(curve: str, seed: int, requests: int, instances: int, noise: float) -> Load:
    draw = random.Random(seed).expovariate
    arrivals = list(accumulate(draw(1) for _ in range(requests)))
    return Load(CURVES[curve], seed, arrivals, instances, noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--noise", type=float, default=0, help="sigma of a log-normal factor")
    args = parser.parse_args()
    learned = configure(MAX_SIZE, latency_target=TARGET)
    rows: list[list[str | float]] = []
    ratios: dict[str, list[float]] = {curve: [] for curve in CURVES}
    for curve, seed in product(CURVES, args.seed):
        load = make_load(curve, seed, args.requests, args.instances, args.noise)
        fixed, settings = best_fixed(load)
        rate = highest_rate(learned, load, capacity(load, MAX_SIZE) / 4)
        ratios[curve].append(rate / fixed)
        rows.append([curve, seed, settings, fixed, rate, f"{rate / fixed:.3f}"])
    header = ["curve", "seed", "best fixed settings", "fixed", "latency_target", "ratio"]
    print_table(f"Requests a second with 99% within {TARGET * 1e3:g} ms", header, rows)
    print()
    for curve, values in ratios.items():
        print_median(f"latency_target over the best fixed, {curve}", values)
    if rate:
        print(
            f"\nMisses of {args.requests} at the last row's rate: {confirm(load, rate)} through "
            f"gr.Engine, {count_misses(learned, load, rate)} through the policy alone."
        )


if __name__ == "__main__":
    main()
