import asyncio
import contextvars
import signal
import subprocess
import sys
import threading

import anyio
import numpy as np
import pytest
import uvloop

import greenroom as gr
import probes
from support import (
    Gate,
    Recorder,
    at,
    batching,
    engine_threads,
    now_ms,
    outcomes,
    rows,
    serving,
    until,
)


def double(batch):
    return {"y": batch["x"] * 2}


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_rows_go_to_their_callers_and_nothing_is_left_behind(run):
    async def main():
        threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        async with serving(double, batching(instances=2, max_queue_delay=0.0002)) as (_, model):
            responses = await asyncio.gather(*map(model.infer, [rows(1), rows(2, 3), rows(4)]))
            assert handlers == [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
        assert [r["y"].ravel().tolist() for r in responses] == [[2], [4, 6], [8]]
        assert responses[0].timing.queue >= 0.0002
        assert set(threading.enumerate()) <= threads and asyncio.all_tasks() == tasks

    run(main())


async def test_each_instance_runs_its_own_copy_on_its_own_thread():
    events, barrier = [], threading.Barrier(2, timeout=20)

    class Model(gr.Model):
        def load(self, instance):
            self.index, self.thread = instance.index, threading.get_ident()
            events.append(("load", instance.index, instance.device, instance.config.parameters))

        def execute(self, batch):
            barrier.wait()
            assert (self.index, self.thread) == (batch.instance, threading.get_ident())
            return {"y": np.array([[self.thread]])}

        def unload(self):
            events.append(("unload", self.index))

    original, config = Model(), batching(1, instances=2, config={"parameters": {"a": "b"}})
    async with serving(original, config) as (_, model):
        responses = await asyncio.gather(model.infer(rows(0)), model.infer(rows(1)))
    assert len({response["y"].item() for response in responses} - {threading.get_ident()}) == 2
    loads = [("load", index, "cpu", {"a": "b"}) for index in (0, 1)]
    assert sorted(events) == [*loads, ("unload", 0), ("unload", 1)] and not vars(original)


@pytest.mark.looptime
async def test_a_response_has_its_id_and_timing_and_a_live_id_is_refused():
    async with serving(Recorder(100), batching(max_queue_delay=0.05)) as (engine, model):
        first = at(0, model.infer, rows(1), request_id="a")
        assert await outcomes(at(1, model.infer, rows(1), request_id="a")) == [
            (1, gr.InvalidRequest)
        ]
        assert engine.explain("a").outcome == "waiting"
        _, response = await first
        timing = response.timing
        assert (response.id, timing.queue, timing.compute, timing.total) == ("a", 0.05, 0.1, 0.15)
        unnamed = await model.infer(rows(1))
        assert str(engine.explain(unnamed.id)) == (
            f"Request {unnamed.id!r} to 'm': succeeded after 150.00 ms.\n"
            "  Waited 50.00 ms for the batch to fill.\n"
            "  Ran 100.00 ms on instance 0 in a batch of 1, which left because its delay expired, "
            "with nothing else queued."
        )


@pytest.mark.looptime
async def test_the_trace_is_bounded_holds_refusals_and_every_table_empties():
    async with serving(Recorder(), batching(), trace_capacity=100) as (engine, model):
        for index in range(3000):
            call = at(0, model.infer, rows(1), request_id=index, queue_timeout=1e6)
            await asyncio.sleep(0 if index % 500 else 1)
            await asyncio.sleep(0)
            call.cancel()
        await outcomes(at(0, model.infer, rows(), request_id="empty"))
        await asyncio.sleep(1)
        assert engine.explain("empty").outcome == "refused"
        with pytest.raises(KeyError, match="latest 100 records"):
            engine.explain(1200)
        endpoint = probes.endpoint(model)
        table = endpoint.requests
        assert not (table.live or table.deadlines or any(map(table.has_id, range(3000))))
        assert len(endpoint.supervisor.trace.records()) == 100


class Versioned(Recorder):
    def __init__(self, version, load_seconds=0):
        super().__init__(250)
        self.version, self.load_seconds, self.unloaded = version, load_seconds, []

    async def load(self, instance):
        await asyncio.sleep(self.load_seconds)
        if self.version is None:
            raise OSError("no weights")

    async def execute(self, batch):
        return await super().execute(batch) | {"v": np.full((batch.size, 1), self.version)}

    async def unload(self):
        self.unloaded.append(now_ms())


@pytest.mark.looptime
@pytest.mark.parametrize("version", [2, None])
async def test_a_swap_under_load_loses_nothing_and_a_failed_load_changes_nothing(version):
    old, new = Versioned(1), Versioned(version, load_seconds=3)
    async with serving(old, batching()) as (engine, model):
        calls = [at(10 + 100 * i, model.infer, rows(i)) for i in range(60)]
        _, loaded = await at(1000, engine.load, "m", new, batching())
        served = [response["v"].item() for _, response in await asyncio.gather(*calls)]
        if version:
            assert loaded is model is engine["m"]
            assert served == [1] * 40 + [2] * 20 and old.unloaded == [4260]
        else:
            assert isinstance(loaded.__cause__, OSError) and "no weights" in str(loaded)
            assert served == [1] * 60 and old.unloaded == new.unloaded == []


@pytest.mark.looptime
async def test_a_cancelled_load_leaves_the_old_model_serving():
    async with serving(Versioned(1), batching()) as (engine, model):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.load("m", Versioned(2, 3), batching()), 1)
        await asyncio.sleep(5)
        assert (await model.infer(rows(0)))["v"].item() == 1
        assert len(engine.stats().models["m"].instances) == 1


@pytest.mark.looptime
async def test_closing_during_a_load_ends_it():
    async with gr.Engine() as engine:
        loading = at(0, engine.load, "m", Versioned(1, 100))
        await asyncio.sleep(1)
    assert await outcomes(loading) == [(1000, gr.Unavailable)]


@pytest.mark.looptime
async def test_every_instance_warms_up_and_a_failed_warm_up_fails_the_load():
    recorder = Recorder(poison=[2])
    config = batching(instances=2, config={"model_warmup": [gr.Warmup(rows(1), count=2)]})
    async with serving(recorder, config) as (engine, _):
        assert (sorted(recorder.instances), set(recorder.reasons)) == ([0, 0, 1, 1], {"warmup"})
        with pytest.raises(gr.ModelError, match="warm-up failed"):
            await engine.load(
                "m", recorder, batching(config={"model_warmup": [gr.Warmup(rows(2))]})
            )
        with pytest.raises(gr.ConfigError, match="warm-up request is wrong"):
            await engine.load("m", recorder, batching(config={"model_warmup": [gr.Warmup(rows())]}))


@pytest.mark.looptime
async def test_the_instance_count_changes_under_load():
    model = Versioned(1)
    async with serving(model, batching(1)) as (_, handle):
        calls = [at(0, handle.infer, rows(i)) for i in range(6)]
        await at(100, handle.update, instance_group=[gr.InstanceGroup(3)])
        await at(300, handle.update, instance_group=[gr.InstanceGroup(1)])
        assert [ms for ms, _ in await outcomes(*calls)] == [250, 350, 350, 500, 750, 1000]
        assert model.unloaded == [350, 350] and handle.config.instance_group[0].count == 1


@pytest.mark.looptime
async def test_versions_are_loaded_found_and_unloaded():
    async with gr.Engine() as engine:
        first = await engine.load("m", Versioned(1), batching())
        second = await engine.load("m", Versioned(2), batching(), version=2)
        assert (engine["m"], engine["m", 1]) == (second, first)
        assert list(engine.stats().models) == ["m", "m/1"]
        running = at(0, second.infer, rows(0))
        await asyncio.sleep(0.01)
        await engine.unload("m", 2)
        assert await outcomes(running) == [(250, "ok")] and engine["m"] is first
        with pytest.raises(gr.Unavailable, match="unloaded"):
            await second.infer(rows(0))
        with pytest.raises(KeyError, match=r"no version 2; it has \[1\]"):
            engine["m", 2]
        with pytest.raises(gr.Unavailable, match=r"The models are \['m'\]"):
            await engine.unload("other")


@pytest.mark.looptime
async def test_closing_drains_for_the_grace_period():
    async def model(batch):
        await asyncio.sleep(batch["x"].item())
        return {"y": batch["x"]}

    tasks = asyncio.all_tasks()
    async with serving(model, batching(1, instances=2)) as (engine, handle):
        calls = [at(ms, handle.infer, rows(s)) for ms, s in [(0, 1), (0, 60), (20, 1)]]
        await asyncio.sleep(0.01)
        await engine.aclose(grace=5)
        assert await outcomes(*calls) == [
            (1000, "ok"),
            (5010, gr.Unavailable),
            (20, gr.Unavailable),
        ]
    assert now_ms() == 5010 and asyncio.all_tasks() == tasks


@pytest.mark.looptime
async def test_draining_does_not_wait_out_the_delay():
    recorder = Recorder()
    async with serving(recorder, batching(max_queue_delay=60)) as (_, model):
        call = at(0, model.infer, rows(0))
        await asyncio.sleep(1)
    assert await outcomes(call) == [(1100, "ok")] and recorder.reasons == ["draining"]


async def test_a_thread_that_outlasts_the_grace_period_ends_when_its_call_returns():
    gate, before = Gate(), set(engine_threads())
    async with serving(gate, batching(1)) as (engine, model):
        calls = [at(0, model.infer, rows(i)) for i in range(3)]
        await gate.entered()
        await engine.aclose(grace=0)
    assert [kind for _, kind in await outcomes(*calls)] == [gr.Unavailable] * 3
    gate.open()
    await until(lambda: set(engine_threads()) <= before)
    assert gate.members == [[0]]


@pytest.mark.looptime
async def test_cancelling_the_close_stops_at_once():
    async with serving(Recorder(60_000), batching()) as (engine, model):
        call = at(0, model.infer, rows(0))
        await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.aclose(), 1)
        assert await outcomes(call) == [(1010, gr.Unavailable)]


async def test_an_engine_starts_in_one_task_closes_in_another_and_leaks_no_context():
    variable, engine = contextvars.ContextVar("variable", default="empty"), gr.Engine()

    async def model(batch):
        return {"y": np.array([[variable.get()]])}

    with pytest.raises(gr.Unavailable, match="has not started"):
        await engine.load("m", model)
    variable.set("caller")
    for _ in range(2):
        await asyncio.create_task(engine.start())
        handle = await engine.load("m", model, batching())
        assert (await handle.infer(rows(0)))["y"].item() == b"empty"
        await asyncio.create_task(engine.aclose())
        with pytest.raises(gr.Unavailable):
            await handle.infer(rows(0))


async def test_use_from_another_loop_raises():
    async with serving(double, batching()) as (engine, model):
        for call in lambda: model.infer(rows(1)), lambda: engine.load("n", double), engine.aclose:
            with pytest.raises(RuntimeError, match="another event loop"):
                await asyncio.to_thread(lambda call=call: asyncio.run(call()))
        assert (await model.infer(rows(1)))["y"].item() == 2


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        (Recorder, None, "not a class"),
        ("model.onnx", None, "OnnxModel"),
        (gr.Model(), None, "must define execute"),
        (double, {"max_batch_size": 8}, "gr.ModelConfig"),
    ],
)
async def test_loading_the_wrong_thing_names_the_remedy(model, config, message):
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=message):
            await engine.load("m", model, config)


def test_a_program_that_never_closes_its_engine_exits_cleanly():
    program = """
import asyncio, time, numpy as np, greenroom as gr
async def main():
    await (engine := gr.Engine()).start()
    model = await engine.load("m", lambda batch: time.sleep(0.2) or dict(batch))
    asyncio.create_task(model.infer({"x": np.ones(1)}))
    await asyncio.sleep(0.05)
asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", program], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
async def started():
    async with gr.Engine() as engine:
        yield engine


@pytest.mark.looptime
async def test_an_engine_from_a_fixture_runs_on_virtual_time(started):
    model = await started.load("m", Recorder(), batching(max_queue_delay=600))
    assert await outcomes(at(0, model.infer, rows(0))) == [(600_100, "ok")]


@pytest.mark.looptime
async def test_leaving_by_cancellation_does_not_wait_for_work():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), serving(Recorder(9000), batching()) as (_, model):
            await model.infer(rows(0))
    assert now_ms() == 1000


@pytest.mark.parametrize("on_loop", [False, True])
@pytest.mark.parametrize("closed", [False, True])
def test_an_async_unload_runs_under_a_cancel_scope_and_at_the_loops_end(closed, on_loop):
    unloaded = []

    class Plain(gr.Model):
        execute = Recorder.execute if on_loop else staticmethod(double)

        async def unload(self):
            await asyncio.sleep(0.01)
            unloaded.append(True)

    async def main():
        await (engine := gr.Engine()).start()
        await engine.load("m", Plain())
        with anyio.CancelScope() as scope:
            scope.cancel()
            if closed:
                await engine.aclose()

    asyncio.run(main())
    assert unloaded == [True]


async def test_a_misspelt_option_lists_the_right_ones():
    async with serving(double) as (_, model):
        with pytest.raises(TypeError, match="queue_timeout"):
            await model.infer(rows(0), timeout=1)
