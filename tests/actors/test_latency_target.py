"""`latency_target`, through the engine on virtual time. Times in this file are milliseconds."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from math import ceil

import numpy as np
import pytest

import greenroom as gr
from greenroom_actors.schedulers.dynamic.curve import CostCurve

virtual_time = pytest.mark.looptime
DELAY = gr.QueuePolicy(timeout_action="DELAY")


def linear(size: int) -> float:
    return 5 + 0.5 * size


def stepped(size: int) -> float:
    return 2 + 6 * ceil(size / 8)


def superlinear(size: int) -> float:
    return 4 + 0.2 * size + 0.02 * size**2


def now() -> float:
    return round(asyncio.get_running_loop().time() * 1e3, 3)


async def sleep(ms: float) -> None:
    await asyncio.sleep(round(ms, 3) / 1e3)


async def timed(call: Awaitable[object]) -> tuple[bool, float]:
    """Whether it was served, and how long it took to end."""
    start = now()
    try:
        await call
    except gr.QueueTimeout:
        return False, round(now() - start, 3)
    return True, round(now() - start, 3)


def in_time(outcomes: list[tuple[bool, float]]) -> int:
    return sum(served and took <= 50 for served, took in outcomes)


class Service:
    """A batched function with a target of 50 ms. Its items are their own lengths."""

    def __init__(self, curve: Callable[[int], float], max_batch_size: int = 64, **options) -> None:
        self.curve = curve
        self.stalls: list[float] = []  # Added to the next batches' times.
        self.sizes: list[int] = []

        @gr.batched(max_batch_size=max_batch_size, latency_target=0.05, **options)
        async def run(items: list[int]) -> list[int]:
            self.sizes.append(len(items))
            stall = self.stalls.pop(0) if self.stalls else 0
            await sleep(self.curve(len(items) * max(items)) + stall)
            return items

        self.run = run

    def start(self, count: int = 1, length: int = 1, **options) -> asyncio.Future:
        run = self.run.with_options(**options)
        return asyncio.gather(*(timed(run(length)) for _ in range(count)))

    async def teach(self, *sizes: int, length: int = 1) -> None:
        for size in sizes:
            await self.start(size, length)
            await sleep(5000)
        self.sizes.clear()

    async def poisson(self, rate: float, count: int, **options) -> list[tuple[bool, float]]:
        gaps, calls = random.Random(7), []
        run = self.run.with_options(**options)
        for _ in range(count):
            await sleep(gaps.expovariate(rate) * 1e3)
            calls.append(asyncio.create_task(timed(run(1))))
        return await asyncio.gather(*calls)


@virtual_time
async def test_a_lone_request_leaves_at_once_even_after_heavy_traffic() -> None:
    service = Service(linear)
    assert await service.start() == [(True, 5.5)]
    await service.poisson(1400, 300)
    await sleep(30)
    assert await service.start() == [(True, 5.5)]


@virtual_time
@pytest.mark.parametrize("callers", [1, 4])
async def test_callers_that_wait_for_their_answers_are_never_held_back(callers: int) -> None:
    service = Service(lambda size: 10)
    for _ in range(60):
        assert await service.start(callers) == [(True, 10)] * callers


@virtual_time
@pytest.mark.parametrize(("draining", "size"), [(False, 2), (True, 1)])
async def test_it_waits_for_an_imminent_request_unless_draining(draining: bool, size: int) -> None:
    service = Service(lambda size: 10)
    async with gr.Engine() as engine:
        await engine.load("model", service.run)
        await service.teach(1, 1)
        for _ in range(20):
            await service.start(40)
        service.sizes.clear()
        first = service.start()
        await sleep(1)
        assert service.sizes == []
        await (engine.unload("model") if draining else service.start())
        assert await first == [(True, 11 if draining else 11.646)]
        assert service.sizes == [size]


@virtual_time
async def test_it_stops_waiting_when_the_expected_request_does_not_come() -> None:
    service = Service(lambda size: 10)
    await service.teach(1, 1)
    for _ in range(20):
        await service.start(40)
    assert await service.start() == [(True, 15)]


@virtual_time
@pytest.mark.parametrize(
    ("curve", "burst", "sizes"),
    [(linear, 40, [40]), (stepped, 17, [16, 1]), (superlinear, 40, [14, 14, 12])],
)
async def test_a_burst_is_cut_into_the_most_efficient_sizes(curve, burst, sizes) -> None:
    service = Service(curve)
    await service.teach(1, 1, 2, 4, 8, 12, 14, 16, *[burst] * 16)
    assert in_time(await service.start(burst)) == burst
    assert service.sizes == sizes


@virtual_time
async def test_a_less_efficient_size_wins_if_it_saves_a_request() -> None:
    service = Service(lambda size: 26 if size <= 8 else 36)
    await service.teach(8, 8, 1, 9, 9, 9)
    assert await service.start(9) == [(True, 36)] * 9


@virtual_time
async def test_a_batch_is_no_larger_than_the_target_allows() -> None:
    service = Service(lambda size: 10 + 2 * size)
    await service.teach(1, 2, 4, 8, 16, 20)
    assert await service.start(30) == [(True, 50)] * 20 + [(False, 38.001)] * 10


@virtual_time
@pytest.mark.parametrize(("curve", "rate"), [(linear, 1300), (stepped, 950), (superlinear, 1100)])
async def test_it_meets_the_target_near_capacity_from_a_cold_start(curve, rate) -> None:
    assert in_time(await Service(curve).poisson(rate, 1500)) >= 1485


@virtual_time
@pytest.mark.parametrize("rate", [3000, 12_000])
async def test_overload_does_not_shrink_the_batches(rate: int) -> None:
    service = Service(linear, max_batch_size=32)
    await service.teach(1, 2, 8, 32)
    start, outcomes = now(), await service.poisson(rate, rate // 4)
    assert in_time(outcomes) == sum(served for served, _ in outcomes)
    assert in_time(outcomes) >= 0.9 * (now() - start) * 32 / linear(32)


@virtual_time
async def test_instances_add_up() -> None:
    assert in_time(await Service(linear, instances=3).poisson(3900, 2000)) >= 1980


@virtual_time
async def test_a_request_is_shed_at_its_last_chance_while_the_instance_is_stuck() -> None:
    service = Service(lambda size: 10)
    await service.teach(1, 1)
    service.stalls = [1000]
    stuck = service.start()
    await sleep(1)
    start = now()
    with pytest.raises(gr.QueueTimeout, match=r"latency_target \(0.05 s\).*0.01 s.*add instances"):
        await service.run(1)
    assert now() - start == pytest.approx(40.001)
    assert await service.start(queue_timeout=0.02) == [(False, 20)]
    assert await stuck == [(True, 1010)]


@virtual_time
async def test_a_delay_policy_serves_late_requests_after_those_that_have_time() -> None:
    service = Service(lambda size: 10, max_batch_size=1, default_queue_policy=DELAY)
    await service.teach(1, 1)
    service.stalls = [90]
    stuck = service.start()
    await sleep(1)
    late = service.start()
    await sleep(89)
    assert await service.start() == [(True, 20)]
    assert await late == [(True, 119)]
    await stuck


@virtual_time
async def test_a_delay_policy_sheds_nothing_under_overload() -> None:
    outcomes = await Service(linear, default_queue_policy=DELAY).poisson(3000, 1000)
    assert all(served for served, _ in outcomes)
    assert in_time(outcomes) >= 400


@virtual_time
async def test_under_overload_only_the_lowest_priority_is_shed() -> None:
    service = Service(linear, priority_levels=2)
    await service.teach(1, 2, 8, 32)
    high, low = await asyncio.gather(
        service.poisson(300, 100, priority=1), service.poisson(3000, 1000, priority=2)
    )
    assert in_time(high) == 100
    assert 300 < in_time(low) < 600


@virtual_time
@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize("stall", [44.4, 2000])
async def test_a_slow_first_call_is_forgotten(instances: int, stall: float) -> None:
    service = Service(linear, instances=instances)
    service.stalls = [stall] * instances
    await service.poisson(500, 20)
    assert in_time(await service.poisson(1000, 300)) == 300


@virtual_time
async def test_one_outlier_changes_nothing() -> None:
    service = Service(linear)
    await service.teach(1, 1, 16, 32, 32, 32)
    service.stalls = [2000]
    await service.teach(32)
    assert await service.start(32) == [(True, 21)] * 32


@virtual_time
async def test_it_follows_a_model_that_slows_down_and_speeds_up_again() -> None:
    service = Service(linear)
    await service.poisson(1200, 400)
    service.curve = lambda size: 3 * linear(size)
    outcomes = (await service.poisson(1200, 1000))[500:]
    assert in_time(outcomes) == sum(served for served, _ in outcomes) > 100
    service.curve = linear
    assert in_time((await service.poisson(1200, 1000))[500:]) == 500


@virtual_time
async def test_a_target_below_the_models_time_bounds_only_the_wait() -> None:
    service = Service(lambda size: 80)
    await service.teach(1, 1, 8)
    first = service.start(8)
    await sleep(10)
    too_early = service.start()
    await sleep(30)
    assert await service.start(8) == [(True, 120)] * 8
    assert await too_early == [(False, 50.001)]
    assert await first == [(True, 80)] * 8


@virtual_time
async def test_times_are_learned_by_padded_cost() -> None:
    service = Service(lambda cost: 10 + cost / 50, cost=lambda length: length)
    await service.teach(1, 2, 4, 8, 16, 20, length=100)
    assert in_time(await service.start(60, length=10)) == 60
    assert in_time(await service.start(60, length=100)) == 20
    assert service.sizes == [60, 20]


@virtual_time
async def test_a_long_request_is_shed_from_behind_a_short_one() -> None:
    service = Service(lambda cost: cost / 10, cost=lambda length: length, max_padding=1)
    await service.teach(1, 1, length=10)
    await service.teach(1, 1, 1, length=300)
    running = service.start(length=300)
    await sleep(1)
    short, long = service.start(length=10), service.start(length=300)
    assert (await short, await long) == ([(True, 30)], [(False, 29)])
    await running


@virtual_time
async def test_sizes_count_rows_and_requests_are_never_split() -> None:
    sizes = []

    async def double(batch: gr.Batch) -> dict[str, np.ndarray]:
        sizes.append(batch.size)
        await sleep(10 + 2 * batch.size)
        return {"y": batch["x"] * 2}

    batching = gr.DynamicBatching(latency_target=0.05)
    async with gr.Engine() as engine:
        config = gr.ModelConfig(max_batch_size=64, dynamic_batching=batching)
        model = await engine.load("double", double, config)
        for rows in 1, 6, 12, 18, 24, 24:
            await model.infer({"x": np.ones((rows, 2))})
        calls = [timed(model.infer({"x": np.ones((6, 2))})) for _ in range(4)]
        assert await asyncio.gather(*calls) == [(True, 46)] * 3 + [(False, 28.001)]
    assert sizes[6:] == [18]


def test_the_curve_joins_its_points_and_extends_them() -> None:
    curve = CostCurve()
    assert curve.estimate_ns(8) == 0
    curve.learn(8, 900)
    curve.learn(16, 1300)
    assert [curve.estimate_ns(work) for work in (2, 8, 12, 32)] == [600, 900, 1100, 2100]
    assert curve.bounds_ns(12) == (900, 1300)


def test_the_curve_keeps_a_size_that_is_slow_again_after_it_was_forgotten() -> None:
    curve = CostCurve()
    curve.learn(8, 900)
    for _ in range(2):
        curve.learn(9, 1700)
        for _ in range(64):
            curve.learn(8, 900)
    assert curve.estimate_ns(9) == 1700


def test_the_curve_forgets_a_size_that_was_slow_once() -> None:
    curve = CostCurve()
    curve.learn(8, 900)
    curve.learn(16, 90_000)
    assert curve.estimate_ns(16) == 1800
    for _ in range(64):
        curve.learn(8, 900)
    assert curve.estimate_ns(16) == 900
