"""What every kind of worker must do. A subclass gives the `placement` fixture."""

import asyncio
import os
import signal

import numpy as np
import pytest

import faulty
import greenroom as gr
from cluster.worker_models import (
    HANG,
    INVALID,
    RAISE,
    WAIT,
    Adder,
    Doubler,
    Picky,
    eventually,
    pid_of,
    running,
)
from support import engine_threads, rows, serving

TOTAL = gr.State("before", "after", "FP32", [1], initial_state=gr.InitialState([1]))


def placed(placement, count=1, max_batch_size=4, **options):
    group = gr.InstanceGroup(count, placement=placement)
    return gr.ModelConfig(max_batch_size=max_batch_size, instance_group=[group], **options)


def stateful(placement, count=1, state=(), **options):
    batching = gr.SequenceBatching(state=state, max_sequence_idle=600)
    return placed(placement, count, sequence_batching=batching, **options)


def send(model, *values):
    return [asyncio.ensure_future(model.infer(rows(value))) for value in values]


async def results(calls):
    """For each call, its `y` or its error."""
    ended = await asyncio.gather(*calls, return_exceptions=True)
    return [r if isinstance(r, BaseException) else r["y"].item() for r in ended]


async def kill(pid):
    os.kill(int(pid), signal.SIGKILL)
    await eventually(lambda: not running(pid))


class Contract:
    async def test_a_model_lives_and_fails_as_on_a_thread(self, placement, notes):
        before = set(engine_threads())
        config = placed(placement, model_warmup=[gr.Warmup(rows(1))])
        async with serving(Doubler(notes), config) as (_, model):
            one, raised, invalid, four = await results(send(model, 1, RAISE, INVALID, 4))
            assert await results(send(model, *range(100))) == list(range(0, 200, 2))
            large = np.arange(2**18, dtype=np.float32).reshape(1, -1)
            assert np.array_equal((await model.infer({"x": large}))["y"], large * 2)
        assert (one, four) == (2, 8)
        assert type(invalid) is gr.InvalidRequest and str(invalid) == "Not that one."
        assert str(raised) == "Model 'm' raised Picky: no good (7)"
        assert type(raised.__cause__) is Picky and raised.__cause__.code == 7
        assert "worker_models.py" in raised.__cause__.__notes__[0]
        (pid,) = notes.read("loaded")
        assert notes.read("unloaded") == [pid] and int(pid) != os.getpid()
        await eventually(lambda: not running(pid) and set(engine_threads()) <= before)

    @pytest.mark.parametrize("name", ["plain", "coroutine", "generator", "async_generator"])
    async def test_whatever_a_model_raises_fails_only_its_request(self, placement, name):
        async with serving(getattr(faulty, name), placed(placement)) as (_, model):
            await faulty.assert_each_fails_alone(model, streams="generator" in name)

    async def test_a_killed_workers_batches_run_elsewhere(self, placement, notes):
        async with serving(Doubler(notes), placed(placement, 2)) as (engine, model):
            held = asyncio.ensure_future(model.infer(rows(WAIT), request_id="held"))
            (victim,) = await notes.lines("waiting")
            others = send(model, *range(40))
            await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
            await kill(victim)
            notes.write("go")
            assert await results([held, *others]) == [2 * WAIT, *range(0, 80, 2)]
            assert pid_of(held.result()) != int(victim)
            assert "worker that had it was lost" in str(engine.explain("held"))
            assert len(set(await notes.lines("loaded", 3))) == 3

    async def test_a_hung_worker_is_killed_and_the_batches_behind_it_run(self, placement, notes):
        config = placed(placement, max_batch_size=1, execution_timeout=3)
        async with serving(Doubler(notes), config) as (_, model):
            hung, *rest = await results(send(model, HANG, 1, 2, 3))
            assert isinstance(hung, gr.ModelError) and "its worker was killed" in str(hung)
            assert rest == [2, 4, 6]
            (pid,) = notes.read("hanging")
            await eventually(lambda: not running(pid))

    async def test_a_stream_is_paused_for_its_reader_and_closed_after_it(self, placement, notes):
        def count(batch):
            try:
                for step in range(int(batch["x"][0, 0])):
                    notes.write(f"made {batch.requests[0].id}", os.getpid())
                    yield {"y": np.full((1, 1), step)}
            finally:
                notes.write("closed", batch.requests[0].id)

        config = placed(placement, max_batch_size=1, stream_window=2)
        async with serving(count, config) as (_, model):
            async with model.stream(rows(1000), request_id="slow") as slow:
                await notes.lines("made slow", 2)
                async with model.stream(rows(3), request_id="quick") as quick:
                    assert [response["y"].item() async for response in quick] == [0, 1, 2]
                assert len(notes.read("made slow")) == 2
                assert [(await anext(slow))["y"].item() for _ in range(3)] == [0, 1, 2]
            assert await notes.lines("closed", 2) == ["quick", "slow"]
            async with model.stream(rows(1000), request_id="cut") as cut:
                await anext(cut)
                await kill(notes.read("made cut")[0])
                with pytest.raises(gr.ModelError, match="lost its worker"):
                    assert [response async for response in cut] == "never repeated"

    async def test_a_running_model_sees_a_cancellation(self, placement, notes):
        async def patient(batch):
            (request,) = batch.requests
            notes.write("began", (request.id, request.priority, request.cancelled, batch.reason))
            while not request.cancelled:
                await asyncio.sleep(0.002)
            notes.write("noticed")
            return dict(batch)

        config = placed(placement, dynamic_batching=gr.DynamicBatching(priority_levels=2))
        async with serving(patient, config) as (_, model):
            call = asyncio.ensure_future(model.infer(rows(1), request_id="a", priority=2))
            assert await notes.lines("began") == ["('a', 2, False, 'no_delay')"]
            call.cancel()
            await notes.lines("noticed")

    async def test_sequences_stay_put_and_resume_from_implicit_state(self, placement, notes):
        config = stateful(placement, 2, [TOTAL])
        async with serving(Adder(notes, "implicit"), config) as (_, model):
            async with model.sequence("a") as a, model.sequence("b") as b, model.sequence("c") as c:
                homes = [[pid_of(await s.infer(rows(1))) for s in (a, b, c)] for _ in range(3)]
                assert homes == [[homes[0][0], homes[0][1], homes[0][0]]] * 3
                assert homes[0][0] != homes[0][1]
                cut_short, behind = send(a, WAIT, 100)
                await kill(*await notes.lines("waiting"))
                notes.write("go")
                assert await results([cut_short, behind, *send(c, 10)]) == [8, 108, 13]
                assert pid_of(await b.infer(rows(1))) == homes[0][1]
            assert sorted(await notes.lines("released", 3)) == ["a closed", "b closed", "c closed"]

    async def test_a_sequence_whose_state_died_with_its_worker_says_so(self, placement, notes):
        async with serving(Adder(notes, "model"), stateful(placement)) as (_, model):
            async with model.sequence("busy") as busy, model.sequence("idle") as idle:
                assert await results(send(busy, 1, 2) + send(idle, 5)) == [1, 3, 5]
                calls = send(busy, WAIT, 1)
                await kill(*await notes.lines("waiting"))
                cut_short, behind = await results(calls)
                assert isinstance(cut_short, gr.ModelError) and "lost its worker" in str(cut_short)
                for error in behind, *await results(send(idle, 1)):
                    assert isinstance(error, gr.InvalidRequest) and "lost its state" in str(error)
            async with model.sequence("new") as new:
                assert await results(send(new, 1, 2)) == [1, 3]
            assert sorted(await notes.lines("released", 3)) == [
                "busy lost",
                "idle lost",
                "new closed",
            ]
