"""No caller sees another's data, and no model outlasts its engine."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

import greenroom as gr
import probes

SECRET = "4111\n1111"
STATEFUL = gr.ModelConfig(max_batch_size=4, sequence_batching=gr.SequenceBatching())


def row(value):
    return {"x": np.array([[value]])}


async def quotes_an_input(batch):
    raise ValueError(f"cannot read {SECRET}")


def everything_in(error):
    return repr([error, error.__cause__, error.__context__])


@pytest.mark.parametrize(
    "config", [STATEFUL, gr.ModelConfig(max_batch_size=4, isolate_failures=False)]
)
async def test_only_the_log_has_the_message_of_a_batch_that_failed_as_a_whole(config, caplog):
    async with gr.Engine() as engine:
        model = await engine.load("m", quotes_an_input, config)
        options = [{"sequence_id": n, "start": True} if config is STATEFUL else {} for n in (1, 2)]
        calls = [model.infer(row(1), **each) for each in options]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [gr.ModelError] * 2
    assert not any("4111" in everything_in(error) for error in errors)
    assert "4111\\n1111" in caplog.text and SECRET not in caplog.text


async def test_a_request_that_fails_alone_is_told_why():
    async with gr.Engine() as engine:
        model = await engine.load("m", quotes_an_input, gr.ModelConfig(max_batch_size=4))
        errors = await asyncio.gather(*map(model.infer, [row(1), row(2)]), return_exceptions=True)
    assert all(SECRET in str(error) for error in errors)


@pytest.mark.crashes
async def test_the_trace_has_no_message_of_a_crash(caplog):
    async with gr.Engine() as engine:
        model = await engine.load("m", lambda batch: batch, gr.ModelConfig(max_batch_size=4))
        probes.actors(model, "Batcher")[0].crashed(KeyError(SECRET))
        await model.infer(row(1))
        assert "KeyError" in repr(engine.stats()) and "4111" not in repr(engine.stats())
        assert "4111" not in repr(probes.trace(engine))
    assert "4111" in caplog.text


async def running_sum(batch):
    sums = np.zeros_like(batch["x"])
    for step in filter(None, batch.requests):
        step.state["sum"] = sums[step.rows] = step.state.get("sum", 0) + batch["x"][step.rows]
    return {"sum": sums}


async def test_a_held_sequence_cannot_be_reached_by_its_id():
    async with gr.Engine() as engine:
        model = await engine.load("m", running_sum, STATEFUL)
        async with model.sequence() as held:
            await held.infer(row(5))
            for flags in {}, {"start": True}, {"end": True}:
                with pytest.raises(gr.InvalidRequest):
                    await model.infer(row(100), sequence_id=held.id, **flags)
            with pytest.raises(gr.InvalidRequest):
                await model.snapshot(held.id)
            with pytest.raises(gr.InvalidRequest):
                model.cancel_sequence(held.id)
            assert (await held.infer(row(1)))["sum"].item() == 6


class OnAThread(gr.Model):
    def __init__(self, copies):
        self.copies = copies

    def load(self, instance):
        self.weights = np.ones(8)
        self.copies.append(weakref.ref(self.weights))

    def execute(self, batch):
        if (batch["x"] < 0).any():
            raise ValueError("Its traceback holds this model.")
        return batch


class OnTheLoop(OnAThread):
    async def execute(self, batch):
        return super().execute(batch)


@pytest.mark.parametrize("config", [STATEFUL, gr.ModelConfig(max_batch_size=4)])
@pytest.mark.parametrize("kind", [OnAThread, OnTheLoop])
async def test_retired_weights_are_freed_with_no_cycle_collector(kind, config):
    copies, options = (
        [],
        {"sequence_id": 1, "start": True, "end": True} if config is STATEFUL else {},
    )

    async def alive(count):
        async with asyncio.timeout(5):
            while sum(copy() is not None for copy in copies) != count:
                await asyncio.sleep(0.01)

    gc.disable()
    try:
        async with gr.Engine() as engine:
            for _ in range(3):
                model = await engine.load("m", kind(copies), config)
                await model.infer(row(1), **options)
                with pytest.raises(gr.ModelError):
                    await model.infer(row(-1), **options)
                await alive(1)
            await engine.unload("m")
            await alive(0)
    finally:
        gc.enable()
    assert len(copies) == 3


@pytest.mark.parametrize("hook", ["execute", "unload"])
@pytest.mark.parametrize("on_the_loop", [False, True])
async def test_closing_does_not_wait_for_a_call_that_never_returns(hook, on_the_loop, monkeypatch):
    monkeypatch.setattr("greenroom_runtime.supervisor.CLEAN_UP_SECONDS", 0.2)
    over = threading.Event()

    async def waits(*_):
        while not over.is_set():
            await asyncio.wait([asyncio.ensure_future(asyncio.sleep(0.01))])

    async def echo(self, batch):
        return batch

    methods = {"execute": echo if on_the_loop else lambda self, batch: batch}
    methods[hook] = waits if on_the_loop else lambda *_: over.wait()
    engine = gr.Engine()
    await engine.start()
    model = await engine.load("m", type("Stuck", (gr.Model,), methods)())
    call = asyncio.ensure_future(model.infer(row(1)))
    await asyncio.sleep(0.05)
    try:
        done, _ = await asyncio.wait([asyncio.ensure_future(engine.aclose(0.05))], timeout=4)
        assert done and isinstance(call.exception(), gr.Unavailable) == (hook == "execute")
    finally:
        over.set()
        await asyncio.sleep(0.1)
