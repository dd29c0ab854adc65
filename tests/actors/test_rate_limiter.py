import asyncio

import pytest

import greenroom as gr
from support import Recorder, at, outcomes, rows, waits

pytestmark = pytest.mark.looptime


def limited(count=1, **limiter):
    group = gr.InstanceGroup(count, rate_limiter=gr.RateLimiter(**limiter))
    return gr.ModelConfig(max_batch_size=1, instance_group=[group])


@pytest.mark.parametrize(("totals", "starts"), [({}, [0, 100, 200]), ({"memory": 8}, [0, 0, 100])])
async def test_instances_run_only_while_they_hold_their_resources(totals, starts):
    recorder = Recorder()
    async with gr.Engine(resources=totals) as engine:
        model = await engine.load("m", recorder, limited(3, resources={"memory": 4}))
        await outcomes(*(at(0, model.infer, rows(i), request_id=i) for i in range(3)))
        assert waits(engine, 2) == [("rate_limited", starts[2])]
    assert [ms for ms, _ in recorder.batches] == starts


async def test_priority_two_gets_half_the_turns_across_models():
    recorder = Recorder()
    async with gr.Engine() as engine:
        calls = []
        for priority in 1, 2:
            config = limited(global_resources={"bus": 1}, priority=priority)
            model = await engine.load(f"m{priority}", recorder, config)
            calls += [at(0, model.infer, rows(priority)) for _ in range(30)]
        await outcomes(*calls)
    assert [ms for ms, _ in recorder.batches] == list(range(0, 6000, 100))
    assert recorder.members[:30].count([1]) == 20


async def test_small_needs_do_not_starve_a_large_one():
    async with gr.Engine(resources={"memory": 2}) as engine:
        small = await engine.load("small", Recorder(), limited(2, resources={"memory": 1}))
        large = await engine.load("large", Recorder(), limited(resources={"memory": 2}))
        load = [at(50 * i, small.infer, rows(i)) for i in range(40)]
        ((ended_ms, _),) = await outcomes(at(120, large.infer, rows(0)))
        await outcomes(*load)
    assert ended_ms <= 450


async def test_resources_come_back_after_cancellation_failure_and_unload():
    async with gr.Engine() as engine:
        config = limited(resources={"memory": 1})
        first = await engine.load("first", Recorder(poison=[0]), config)
        second = await engine.load("second", Recorder(), config)
        failing, waiting = at(0, first.infer, rows(0)), at(10, second.infer, rows(1))
        await asyncio.sleep(0.05)
        waiting.cancel()
        assert await outcomes(failing, at(200, first.infer, rows(1))) == [
            (100, gr.ModelError),
            (300, "ok"),
        ]
        running = at(300, first.infer, rows(1))
        await asyncio.sleep(0.01)
        await engine.unload("first", grace=0)
        ended = await outcomes(running, at(400, second.infer, rows(1)))
        assert [kind for _, kind in ended] == [gr.Unavailable, "ok"]


async def test_an_impossible_or_conflicting_need_fails_the_load():
    async with gr.Engine(resources={"memory": 2}) as engine:
        with pytest.raises(gr.ConfigError, match=r"needs 3 .* has 2"):
            await engine.load("m", Recorder(), limited(resources={"memory": 3}))
        await engine.load("m", Recorder(), limited(resources={"memory": 1}))
        with pytest.raises(gr.ConfigError, match="global for one"):
            await engine.load("n", Recorder(), limited(global_resources={"memory": 1}))
        assert "n" not in engine
