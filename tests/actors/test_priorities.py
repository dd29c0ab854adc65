"""Priorities with no setting, and a latency target for some levels beside background work."""

import asyncio
import random

import pytest

import greenroom as gr
from support import Recorder, at, batching, now_ms, outcomes, rows, serving

pytestmark = pytest.mark.looptime


async def order_of(config):
    async with serving(model := Recorder(), config) as (_, handle):
        plain = [at(n, handle.infer, rows(n)) for n in range(3)]
        marked = [at(10 + n, handle.infer, rows(10 + n), priority=2 - n) for n in range(2)]
        await asyncio.gather(*plain, *marked, at(20, handle.infer, rows(20)))
    return [value for (value,) in model.members]


@pytest.mark.parametrize(
    "config",
    [
        None,
        gr.ModelConfig(max_batch_size=1),
        batching(1, latency_target=5),
        batching(1, config={"response_cache": gr.ResponseCache()}),
    ],
)
async def test_a_priority_needs_no_setting(config):
    assert await order_of(config) == [0, 11, 10, 1, 2, 20]


async def test_under_a_triton_config_a_priority_needs_levels(tmp_path):
    (path := tmp_path / "config.pbtxt").write_text("max_batch_size: 1 dynamic_batching {}")
    assert await order_of(gr.ModelConfig.from_pbtxt(path)) == [0, 1, 2, 10, 11, 20]


class Timed(Recorder):
    def __init__(self, fixed_ms, row_ms):
        super().__init__()
        self.fixed_ms, self.row_ms = fixed_ms, row_ms

    async def execute(self, batch):
        self.ms = self.fixed_ms + self.row_ms * batch.size
        return await super().execute(batch)


async def gathered(handle, count):
    await asyncio.gather(*(handle.infer(rows(n)) for n in range(count)))


async def mapped(handle, count):
    assert len([response async for response in handle.map(map(rows, range(count)))]) == count


@pytest.mark.parametrize("submit", [gathered, mapped])
@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize(("fixed_ms", "row_ms"), [(2, 10), (5, 1), (30, 0.1)])
async def test_urgent_work_keeps_its_target_and_bulk_work_its_rate(
    fixed_ms, row_ms, instances, submit
):
    config, count = batching(64, instances, latency_target={1: 0.1}), int(6000 / row_ms**0.5)
    async with serving(Timed(fixed_ms, row_ms), config) as (_, handle):
        bulk, dice, latencies = asyncio.create_task(submit(handle, count)), random.Random(1), []
        while not bulk.done():
            await asyncio.wait([bulk], timeout=dice.uniform(0.2, 0.8))
            ended_ms = now_ms()
            await handle.infer(rows(-1), priority=1)
            latencies.append(now_ms() - ended_ms)
        await bulk
    assert len(latencies) > 3 and max(latencies) <= 100
    alone_ms = count / 64 * (fixed_ms + 64 * row_ms) / instances
    assert alone_ms / ended_ms >= 0.85


async def test_background_batches_grow_to_what_the_target_allows():
    async with serving(model := Timed(0, 10), batching(64, latency_target={1: 0.1})) as (_, handle):
        await gathered(handle, 25)
    assert list(map(len, model.members)) == [1, 7, 7, 7, 3]
    assert model.reasons == ["latency_target"] * 4 + ["no_delay"]


@pytest.mark.parametrize("poison", [(), (0,)])
async def test_a_background_request_that_is_too_long_makes_urgent_ones_late_but_sheds_none(poison):
    config = batching(64, latency_target={2: 0.1})
    async with serving(model := Timed(0, 10), config) as (_, handle):
        model.poison = set(poison)
        long = at(0, handle.infer, rows(*range(50)), priority=1)
        urgent = [at(1, handle.infer, rows(n), priority=2) for n in (100, 101)]
        assert await outcomes(*urgent) == [(520, "ok")] * 2
        await long


async def test_urgent_work_that_overloads_the_model_is_shed_by_its_own_levels_target():
    config = batching(1, latency_target={1: 0.25, 2: 0.45})
    async with serving(Recorder(100), config) as (_, handle):
        await handle.infer(rows(0), priority=1)
        await handle.infer(rows(0), priority=1)
        calls = [at(1000 + n, handle.infer, rows(n), priority=1 + n // 3) for n in range(7)]
        ended = [outcome for _, outcome in await outcomes(*calls)]
    assert ended == ["ok", "ok", gr.QueueTimeout, "ok", "ok", gr.QueueTimeout, "ok"]


async def test_background_work_leaves_room_for_urgent_work():
    config = batching(latency_target={1: 1}, config={"max_pending_requests": 16})
    async with serving(Recorder(10), config) as (_, handle):
        bulk = [at(0, handle.infer, rows(n)) for n in range(16)]
        assert await outcomes(at(1, handle.infer, rows(99), priority=1)) == [(20, "ok")]
        assert [outcome for _, outcome in await outcomes(*bulk)].count(gr.QueueFull) == 2


@pytest.mark.parametrize("target", [{}, {0: 1}, {17: 1}, {1: 0}, {"1": 1}, {1: None}])
def test_a_wrong_target_is_refused(target):
    with pytest.raises(gr.ConfigError, match="latency_target"):
        gr.DynamicBatching(latency_target=target)
