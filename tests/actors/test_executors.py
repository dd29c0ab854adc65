"""What every executor in this process promises. tests/cluster checks the same of workers."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

import faulty
import greenroom as gr
from greenroom_actors.collector.host import HostCollector
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request
from greenroom_actors.instance.executors import loop, thread
from greenroom_actors.instance.runner import Runner
from support import batching, rows, serving

EXECUTORS = [thread.ThreadExecutor, loop.LoopExecutor]


@pytest.fixture
async def make_executor():
    async with gr.Engine() as engine:
        (owner,) = engine.registry.supervisor.actors
        more = {thread.ThreadExecutor: [], loop.LoopExecutor: [owner]}
        yield lambda kind, deliver: kind("m", asyncio.get_running_loop(), deliver, *more[kind])


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["plain", "coroutine", "generator", "async_generator"])
async def test_whatever_a_model_raises_fails_only_its_request(name):
    async with serving(getattr(faulty, name), batching()) as (_, model):
        await faulty.assert_each_fails_alone(model, streams="generator" in name)


@pytest.mark.parametrize("execute", [faulty.plain, faulty.coroutine])
@pytest.mark.parametrize("awaited", [False, True])
async def test_whatever_a_hook_raises_fails_only_that_call(execute, awaited):
    def hook(index):
        async def on_loop(*_):
            faulty.raise_kind(index)

        return on_loop if awaited else lambda *_: faulty.raise_kind(index)

    def model(**hooks):
        return type("Faulty", (gr.Model,), {"execute": staticmethod(execute), **hooks})()

    config = gr.ModelConfig(max_batch_size=1, sequence_batching=gr.SequenceBatching())
    async with gr.Engine() as engine, asyncio.timeout(60):
        for index in range(faulty.HARMLESS):
            with pytest.raises(gr.ModelError, match="while loading"):
                await engine.load("m", model(load=hook(index)))
            if not awaited:
                with pytest.raises(gr.ModelError, match="in configure"):
                    await engine.load("m", model(configure=hook(index)))
            loaded = await engine.load("m", model(release=hook(index), unload=hook(index)), config)
            for _ in range(2):
                async with loaded.sequence() as sequence:
                    assert (await sequence.infer(rows(99)))["y"].item() == 99
            await engine.unload("m")


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize("kind", EXECUTORS)
@pytest.mark.parametrize("raises", [False, True])
async def test_a_stopped_executor_keeps_no_model_alive(make_executor, kind, raises):
    class Weights(gr.Model):
        def execute(self, batch):
            return dict(self.hook() or batch)

        def hook(self):
            if raises:
                raise ValueError

        async def async_hook(self):
            self.hook()

    class AsyncWeights(Weights):
        async def execute(self, batch):
            return super().execute(batch)

    model, outcomes = Weights() if kind is thread.ThreadExecutor else AsyncWeights(), []
    executor = make_executor(kind, lambda end, _=model: outcomes.append(end))
    collector = HostCollector(BatchLayout(batching()))
    executor.runner = Runner("m", model, collector, lambda: 0, False)
    request = Request(1, None, InputSpec(), None, "", 0, 0)
    executor.submit(Job([request], [rows(1)], BatchRecord(1, "", "full", 1, 1, 0, 0, 0)))
    calls = [executor.call("load", "It", hook) for hook in (model.hook, model.async_hook)]
    await asyncio.wait(calls)
    assert [call.exception() is not None for call in calls] == [raises] * 2
    assert hasattr(outcomes.pop(), "error") == raises
    executor.stop()
    await executor.stopped()
    alive = weakref.ref(model)
    del model, calls
    await asyncio.sleep(0.01)
    assert alive() is None


@pytest.mark.parametrize("kind", EXECUTORS)
@pytest.mark.parametrize("awaited", [False, True])
async def test_stopping_does_not_wait_for_a_hung_hook(make_executor, kind, awaited, monkeypatch):
    for module in loop, thread:
        monkeypatch.setattr(module, "STOP_SECONDS", 0.05)
    event = asyncio.Event() if awaited else threading.Event()
    executor = make_executor(kind, print)
    hung = executor.call("unload", "It", event.wait)
    executor.stop()
    with pytest.raises(TimeoutError):
        await executor.stopped()
    event.set()
    await asyncio.gather(hung, return_exceptions=True)


@pytest.mark.parametrize("width", [1, 2**15])
@pytest.mark.parametrize("how", ["whole", "torch", "by request", "on the loop", "padded"])
async def test_a_response_shares_no_memory_with_the_model_or_another_response(how, width):
    buffer = np.zeros((8, width), np.float32)

    def reuse(batch):
        buffer[: batch.size] = batch["x"]
        if how == "by request":
            return [{"y": buffer[request.rows]} for request in batch.requests]
        if how == "torch":
            import torch

            return {"y": torch.from_numpy(buffer)[: batch.size]}
        return {"y": buffer[: batch.size]}

    async def on_loop(batch):
        return reuse(batch)

    padded = {
        "inputs": [gr.Input("x", "FP32", [-1], pad_value=0)],
        "outputs": [gr.Output("y", "FP32", [width])],
    }
    config = batching(config=padded if how == "padded" else None)
    async with serving(on_loop if how == "on the loop" else reuse, config) as (_, model):
        responses = await asyncio.gather(*(model.infer(rows(value)) for value in range(34)))
    buffer[...] = -1
    for value, response in enumerate(responses):
        assert (response["y"] == value).all()
        response["y"][...] = -2
    assert (buffer == -1).all()
