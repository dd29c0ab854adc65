"""What only the stand-in can stage: a device that is slow, full, failing or lost."""

import asyncio

import numpy as np
import pytest
from foreign import increment, on_gpu
from standin import OUT_OF_MEMORY

import greenroom as gr
from serving import config, outcomes, serve, together, until

pytestmark = pytest.mark.usefixtures("foreign_models")


def row(value, width=4):
    return np.full((1, width), value, np.uint8)


def add_one(batch):
    return {"y": increment(batch["x"])}


async def add_one_on_the_loop(batch):
    return add_one(batch)


async def test_the_next_batch_arrives_while_this_one_computes(standin):
    gates = []

    def execute(batch):
        if not gates:
            gates.append(standin.hold(batch["x"].stream.handle))
        return add_one(batch)

    before = standin.run_ready()
    async with serve(execute, **together(2)) as model:
        calls = asyncio.ensure_future(outcomes(model, [row(n, 500) for n in range(4)]))
        await until(lambda: gates and standin.run_ready() - before == 2000)
        assert standin.count("cuLaunchKernel") <= 1
        assert not calls.done()
        standin.open(gates[0])
        assert [response["y"][0, 0] for response in await calls] == [1, 2, 3, 4]


@pytest.mark.parametrize("execute", [add_one, add_one_on_the_loop])
async def test_the_loop_never_waits_for_the_device(standin, execute):
    given = [row(n) if n % 2 else on_gpu(row(n)) for n in range(20)]
    async with serve(execute) as model:
        before = standin.count("blocked_main_thread")
        assert all(isinstance(r, gr.Response) for r in await outcomes(model, given))
        assert standin.count("blocked_main_thread") == before


async def test_each_instance_has_its_own_stream(standin):
    streams, gates = {}, []

    def execute(batch):
        streams[batch.instance] = batch["x"].stream.handle
        if not gates:
            gates.append(standin.hold(streams[batch.instance]))
        return add_one(batch)

    async with serve(execute, instance_group=[gr.InstanceGroup(2, "cuda")]) as model:
        slow = asyncio.ensure_future(model.infer({"x": row(1)}))
        await until(lambda: gates)
        assert (await model.infer({"x": row(2)}))["y"][0, 0] == 3
        standin.open(gates[0])
        assert (await slow)["y"][0, 0] == 2
    assert len(set(streams.values())) == 2


async def test_a_warm_instance_allocates_nothing_and_copies_once_each_way(standin):
    names = ("cuMemAlloc", "cuMemHostAlloc", "cuMemcpyAsync", "pageable_copies")
    async with serve(add_one, **together(8)) as model:
        for _ in range(3):
            before = [standin.count(name) for name in names]
            await outcomes(model, [row(n) for n in range(8)])
        assert [standin.count(name) - was for name, was in zip(names, before)] == [0, 0, 2, 0]


@pytest.mark.parametrize("memory", ["device", "host"])
async def test_a_request_whose_copy_fails_fails_alone_and_leaves_zeros(standin, memory):
    seen = []

    class Looks(gr.Model):
        input_memory = (memory,)

        def execute(self, batch):
            x = batch["x"]
            seen.append((x if memory == "host" else x.numpy())[:, 0].tolist())
            return {"y": x}

    given = [on_gpu(row(n)) for n in (1, 2, 3)]
    standin.fail_copies_from(given[1].address, 1)
    async with serve(Looks(), **together(3)) as model:
        first, second, third = await outcomes(model, given)
    assert seen == [[1, 0, 3]]
    assert isinstance(second, gr.ModelError)
    assert "could not be copied" in str(second)
    assert [response["y"].numpy()[0, 0] for response in (first, third)] == [1, 3]


async def test_a_request_whose_output_cannot_be_copied_fails_alone(standin):
    def execute(batch):
        standin.fail_copies_from(batch["x"].address + 4, 1)
        return add_one(batch)

    async with serve(execute, **together(3)) as model:
        first, second, third = await outcomes(model, [row(1), row(2), row(3)])
    assert "Output 'y' could not be copied" in str(second)
    assert (first["y"][0, 0], third["y"][0, 0]) == (2, 4)


async def test_a_request_whose_output_cannot_be_allocated_fails_alone(standin):
    standin.fail("cuMemAllocFromPoolAsync", OUT_OF_MEMORY, times=1)
    async with serve(add_one, **together(2)) as model:
        first, second = await outcomes(model, [on_gpu(row(1)), on_gpu(row(2))])
    assert "Could not allocate 4 bytes" in str(first)
    assert second["y"].numpy()[0, 0] == 3


async def test_a_batch_too_large_for_the_device_is_split_until_it_fits(standin):
    standin.limit_memory(pinned=False, more_bytes=2500)
    async with serve(add_one, **together(4)) as model:
        responses = await outcomes(model, [row(n, 1024) for n in range(4)])
    assert [response["y"][0, 0] for response in responses] == [1, 2, 3, 4]


async def test_a_model_that_raises_with_work_queued_harms_no_one_else(standin):
    def execute(batch):
        bad = 13 in batch["x"].numpy()
        result = add_one(batch)
        if bad:
            raise ValueError("unlucky")
        return result

    async with serve(execute, **together(4)) as model:
        results = await outcomes(model, [row(n) for n in range(10, 18)])
    assert isinstance(results.pop(3).__cause__, ValueError)
    assert [response["y"][0, 0] for response in results] == [11, 12, 13, 15, 16, 17, 18]


@pytest.mark.parametrize("notices", [False, True], ids=["seen by us", "seen by the model"])
async def test_a_sticky_error_is_not_retried_and_takes_out_that_device_only(standin, notices):
    calls = []

    def crash(batch):
        calls.append(batch.size)
        standin.crash(batch["x"].stream.handle)
        if notices:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return {"y": batch["x"]}

    def echo(batch):
        return {"y": batch["x"]}

    async with gr.Engine() as engine:
        guilty = await engine.load("guilty", crash, config(**together(4)))
        neighbour = await engine.load("neighbour", echo, config())
        far = await engine.load("far", echo, config(instance_group=[gr.InstanceGroup(1, "cuda:1")]))

        errors = await outcomes(guilty, [row(n) for n in range(4)])

        assert calls == [4]
        assert all(isinstance(error, gr.ModelError) for error in errors)
        assert all("cuda:0 was lost" in str(error) for error in errors)
        await until(lambda: sum(model.ready for model in engine.stats().models.values()) == 1)
        with pytest.raises(gr.Unavailable):
            await neighbour.infer({"x": row(1)})
        assert (await far.infer({"x": row(1)}))["y"][0, 0] == 1
        with pytest.raises(gr.ConfigError, match="was lost"):
            await engine.load("again", echo, config())
