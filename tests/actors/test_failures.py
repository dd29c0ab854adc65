import asyncio
import signal
import threading
import time

import numpy as np
import pytest
import uvloop

import greenroom as gr
import probes
from support import Gate, Recorder, at, batching, outcomes, rows, serving, until, waits


async def kinds(model, values):
    return [kind for _, kind in await outcomes(*(at(0, model.infer, rows(v)) for v in values))]


@pytest.mark.looptime
@pytest.mark.parametrize("guilty", [0, 13, 31])
async def test_one_bad_request_in_32_fails_alone_in_ten_more_runs(guilty):
    recorder = Recorder(poison=[guilty])
    async with serving(recorder, batching(32)) as (_, model):
        ended = await asyncio.gather(*(at(0, model.infer, rows(i)) for i in range(32)))
    for value, (_, result) in enumerate(ended):
        if value == guilty:
            assert type(result) is gr.ModelError and type(result.__cause__) is ValueError
        else:
            assert result["y"].item() == 2 * value
    assert len(recorder.batches) == 11


@pytest.mark.looptime
async def test_several_bad_requests_are_all_found():
    async with serving(Recorder(poison=range(0, 32, 3)), batching(32)) as (_, model):
        assert await kinds(model, range(32)) == [
            "ok" if i % 3 else gr.ModelError for i in range(32)
        ]


@pytest.mark.looptime
async def test_a_model_that_always_fails_causes_no_storm_and_recovers():
    recorder = Recorder(poison=range(32))
    async with serving(recorder, batching(32)) as (_, model):
        for _ in range(100):
            assert set(await kinds(model, range(32))) == {gr.ModelError}
        assert len(recorder.batches) <= 100 + 28 + 50
        recorder.poison -= set(range(1, 32))
        for _ in range(4):
            last = await kinds(model, range(32))
        assert last == [gr.ModelError] + ["ok"] * 31


@pytest.mark.looptime
async def test_a_model_with_side_effects_runs_each_request_once():
    recorder = Recorder(poison=[1])
    async with serving(recorder, batching(config={"isolate_failures": False})) as (_, model):
        assert await kinds(model, range(3)) == [gr.ModelError] * 3
    assert recorder.members == [[0, 1, 2]]


@pytest.mark.looptime
async def test_isolation_is_explained():
    async with serving(Recorder(poison=[0]), batching()) as (engine, model):
        await outcomes(at(0, model.infer, rows(0)), at(0, model.infer, rows(1), request_id="b"))
        assert waits(engine, "b") == [("isolation", 100)]
        runs = engine.explain("b").batches
        assert [(run.requests, run.failure) for run in runs] == [(2, "ModelError"), (1, None)]


async def test_a_retry_starts_from_the_original_inputs():
    def model(batch):
        batch["x"] += 100
        if 101 in batch["x"]:
            raise gr.InvalidRequest("one is not allowed")
        return {"y": batch["x"]}

    async with serving(model, batching()) as (_, handle):
        calls = (handle.infer(rows(i)) for i in range(3))
        first, second, third = await asyncio.gather(*calls, return_exceptions=True)
    assert (first["y"].item(), third["y"].item()) == (100, 102)
    assert type(second) is gr.InvalidRequest and str(second) == "one is not allowed"


async def test_a_model_that_cancels_its_own_task_fails_only_that_batch():
    async def model(batch):
        if batch["x"].item() == 0:
            asyncio.current_task().cancel()
        await asyncio.sleep(0)
        return {"y": batch["x"]}

    async with serving(model, batching(1)) as (_, handle):
        assert await kinds(handle, [0, 1]) == [gr.ModelError, "ok"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"y": np.zeros((1, 4), "f")}, r"shape \[1, 4\] for a batch of 4 rows"),
        ({"y": np.float32(1)}, r"shape \[\] for a batch of 4 rows"),
        ({"y": [1, 2, 3, 4]}, "it is a list"),
        ({"y": np.zeros(4, complex)}, "not a data type"),
        ({}, "no outputs"),
        (None, "returned a NoneType"),
        (np.zeros(4), "returned a ndarray"),
        ([{}], "list of 1"),
    ],
)
async def test_a_wrong_return_fails_every_request_and_is_not_retried(returned, message):
    calls = []
    async with serving(lambda batch: calls.append(1) or returned, batching()) as (_, model):
        requests = rows(0), rows(1, 2), rows(3)
        errors = await asyncio.gather(*map(model.infer, requests), return_exceptions=True)
    assert len(calls) == 1 and len({id(error) for error in errors}) == 3
    for error in errors:
        with pytest.raises(gr.ModelError, match=message):
            raise error


async def test_a_plain_function_that_returns_a_coroutine_is_told_so():
    async with serving(lambda batch: asyncio.sleep(0), batching()) as (_, model):
        with pytest.raises(gr.ModelError, match="async def"):
            await model.infer(rows(0))


async def test_an_error_in_one_requests_place_fails_only_that_request():
    def model(batch):
        own = [{"y": batch["x"][request.rows]} for request in batch.requests]
        return [own[0], KeyError("bad"), None, own[3]]

    async with serving(model, batching()) as (_, handle):
        assert await kinds(handle, range(4)) == ["ok", gr.ModelError, gr.ModelError, "ok"]


class Hanging(gr.Model):
    def __init__(self):
        self.events = []

    async def load(self, instance):
        self.events.append("load")
        await asyncio.sleep(0.5)

    async def execute(self, batch):
        await asyncio.sleep(1e6 if batch["x"].item() == 0 else 0.1)
        return {"y": batch["x"]}

    async def unload(self):
        self.events.append("unload")


@pytest.mark.looptime
async def test_a_hung_model_releases_its_callers_and_is_replaced():
    hanging = Hanging()
    async with serving(hanging, batching(1, config={"execution_timeout": 2})) as (engine, model):
        calls = at(500, model.infer, rows(0)), at(600, model.infer, rows(1), request_id="next")
        assert await outcomes(*calls) == [(2500, gr.ModelError), (3100, "ok")]
        assert waits(engine, "next") == [("instance_busy", 1900), ("instance_loading", 500)]
        assert engine.stats().models["m"].abandoned == 1
    assert sorted(hanging.events) == ["load", "load", "unload", "unload"]


async def test_hung_threads_are_replaced_up_to_a_limit():
    gate = Gate()
    async with serving(gate, batching(1, config={"execution_timeout": 0.05})) as (engine, model):
        assert await kinds(model, range(6)) == [gr.ModelError] * 4 + [gr.Unavailable] * 2
        assert gate.members == [[0], [1], [2], [3]]
        assert not engine.stats().models["m"].ready
        with pytest.raises(gr.Unavailable, match="4 of its calls have never returned"):
            await model.infer(rows(0))
        gate.open()
        await model.update(instance_group=[gr.InstanceGroup()])
        assert (await model.infer(rows(4)))["y"].item() == 8
    await until(lambda: not [t for t in threading.enumerate() if "greenroom m/" in t.name])


@pytest.mark.crashes
@pytest.mark.looptime
async def test_the_queue_outlives_a_crash_of_its_batcher():
    recorder = Recorder()
    async with serving(recorder, batching(2)) as (engine, model):
        calls = [at(0, model.infer, rows(i)) for i in range(5)]
        await asyncio.sleep(0.05)
        probes.policy(*probes.actors(model, "Batcher")).decide = None
        assert [kind for _, kind in await outcomes(*calls)] == ["ok"] * 5
        (actor,) = [actor for actor in engine.stats().actors if actor.restarts]
        assert "batcher" in actor.name and "TypeError" in actor.last_error
    assert recorder.batches == [(0, [0, 1]), (100, [2, 3]), (200, [4])]


@pytest.mark.crashes
@pytest.mark.looptime
async def test_past_the_restart_limit_every_request_ends():
    async with serving(Recorder(), batching()) as (_, model):
        probes.break_feeding(*probes.actors(model, "Batcher"))
        assert await kinds(model, range(3)) == [gr.Unavailable] * 3
        with pytest.raises(gr.Unavailable, match="repeated crashes"):
            await model.infer(rows(0))


@pytest.mark.looptime
@pytest.mark.parametrize(("raised", "pause"), [(gr.InvalidRequest, 0), (ValueError, 1)])
async def test_a_run_of_bad_requests_does_not_stop_the_next_from_failing_alone(raised, pause):
    async def model(batch):
        if (batch["x"] < 0).any():
            raise raised("negative")
        return {"y": batch["x"]}

    async with serving(model, batching(32)) as (_, handle):
        await kinds(handle, [-1] * 32)
        await asyncio.sleep(pause)
        assert (await kinds(handle, range(-1, 31))).count("ok") == 31


async def test_an_instance_comes_back_once_its_hung_calls_return():
    gate = Gate()
    async with serving(gate, batching(1, config={"execution_timeout": 0.05})) as (engine, model):
        await kinds(model, range(4))
        assert not engine.stats().models["m"].ready
        gate.open()
        await until(lambda: engine.stats().models["m"].ready)
        assert (await model.infer(rows(4)))["y"].item() == 8


async def test_no_batch_is_staged_behind_a_replacements_warm_up():
    gate = Gate()
    config = batching(1, config={"model_warmup": [gr.Warmup(rows(9))]})
    gate.open(1)
    async with serving(gate, config) as (_, model):
        probes.actors(model, "Instance")[0].restart(RuntimeError())
        await until(lambda: len(gate.members) == 2)
        call = asyncio.create_task(model.infer(rows(1)))
        await asyncio.sleep(0.01)
        gate.open()
        assert (await asyncio.wait_for(call, 20))["y"].item() == 2


def test_a_stalled_loop_is_not_taken_for_a_hung_model():
    async def main():
        gate = Gate()
        async with serving(gate, batching(config={"execution_timeout": 0.5})) as (engine, model):
            call = asyncio.create_task(model.infer(rows(1)))
            await gate.entered()
            gate.open()
            time.sleep(0.6)
            assert (await call)["y"].item() == 2 and not engine.stats().models["m"].abandoned

    uvloop.run(main())


def test_ctrl_c_inside_a_model_on_the_loop_stops_the_program():
    async def model(batch):
        signal.raise_signal(signal.SIGINT)

    loop, engine = asyncio.new_event_loop(), gr.Engine()
    loop.run_until_complete(engine.start())
    call = loop.create_task(loop.run_until_complete(engine.load("m", model)).infer(rows(0)))
    loop.set_exception_handler(lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(call)
    loop.run_until_complete(engine.aclose())
    loop.close()
    assert isinstance(call.exception(), gr.Unavailable)
