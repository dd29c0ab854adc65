"""Implicit state on a GPU: it stays there between steps, and follows its sequence elsewhere."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest
from foreign import increment

import greenroom as gr
from greenroom_actors.collector.gpu import collector as device_collector
from greenroom_runtime.tensors.gpu import Transfer
from serving import config, serve

pytestmark = pytest.mark.usefixtures("foreign_models")

WIDTH = 24
STATE = [gr.State("state", "next", "UINT8", [WIDTH])]
CONTROLS = [
    gr.Control("start", "START"),
    gr.Control("end", "END", "BOOL"),
    gr.Control("ready", "READY", "FP32", false_true=(-1, 1)),
    gr.Control("id", "CORRID"),
]
STRATEGIES = {"oldest": {}, "direct": {"direct": gr.Direct()}}
CPU = [gr.InstanceGroup(device="cpu")]
STEP = {"x": np.zeros((1, 1), np.float32)}


@pytest.fixture(autouse=True, params=["pooled", "exact"])
def pooling(request, monkeypatch):
    """Reuse shows races between batches; exact allocations show overruns."""
    if request.param == "exact":
        monkeypatch.setattr(device_collector, "PINNED_POOL_BYTES", 0)
        monkeypatch.setattr(device_collector, "DEVICE_POOL_BYTES", 0)


def stateful(strategy, **options):
    return gr.SequenceBatching(state=STATE, **STRATEGIES[strategy], **options)


def count(batch):
    state = increment(batch["state"])
    return {"y": state, "next": state}


async def count_on_the_loop(batch):
    return count(batch)


def count_in_tens_on_the_cpu(batch):
    state = batch["state"] + 10
    return {"y": state, "next": state}


async def step(sequence, **options):
    (value,) = np.unique((await sequence.infer(STEP, **options))["y"])
    return value


def recording(batches):
    def execute(batch):
        names = ("id", "start", "end", "ready", "state")
        batches.append({name: batch[name].numpy()[:, 0].tolist() for name in names})
        return count(batch)

    return execute


@pytest.mark.parametrize("execute", [count, count_on_the_loop])
@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_interleaved_sequences_each_meet_their_own_state(rng, strategy, execute):
    async def count_to(model, steps):
        async with model.sequence() as sequence:
            return [await step(sequence) for _ in range(steps)]

    lengths = rng.integers(1, 7, 20).tolist()
    groups = [gr.InstanceGroup(count=2, device="cuda")]
    batching = stateful(strategy, control_input=CONTROLS)
    async with serve(execute, sequence_batching=batching, instance_group=groups) as model:
        counted = await asyncio.gather(*(count_to(model, steps) for steps in lengths))
    assert counted == [list(range(1, steps + 1)) for steps in lengths]


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_state_is_gathered_by_the_kernel_and_never_visits_the_host(
    standin, monkeypatch, strategy
):
    def execute(batch):
        sizes.append(batch.size)
        before_the_model.append(standin.count("cuLaunchKernel"))
        return {"y": batch["x"], "next": batch["state"]}

    def plan(transfer, destination, offset, source, request):
        if isinstance(destination, np.ndarray) or isinstance(source, np.ndarray):
            crossed.append(source.dtype)
        original(transfer, destination, offset, source, request)

    sizes, before_the_model, crossed, original = [], [], [], Transfer._plan
    options = {"max_batch_size": 16, "sequence_batching": stateful(strategy)}
    async with serve(execute, **options) as model, AsyncExitStack() as stack:
        sequences = [await stack.enter_async_context(model.sequence()) for _ in range(16)]
        await asyncio.gather(*map(step, sequences))
        monkeypatch.setattr(Transfer, "_plan", plan)
        launches = standin.count("cuLaunchKernel")
        await asyncio.gather(*map(step, sequences))
    assert sizes == [16, 16]
    assert before_the_model[-1] == launches + 1
    assert set(crossed) == {STEP["x"].dtype}


async def test_a_filler_has_false_controls_and_leaves_its_slots_state_alone():
    batches = []
    batching = stateful("direct", control_input=CONTROLS)
    async with (
        serve(recording(batches), sequence_batching=batching) as model,
        model.sequence(7) as first,
        model.sequence(8) as second,
    ):
        counted = [await step(sequence) for sequence in (first, second, second, first)]
        last = await asyncio.gather(step(first), step(second, end=True))
    assert (counted, last) == ([1, 1, 2, 2], [3, 3])
    assert batches == [
        {"id": [7], "start": [1], "end": [False], "ready": [1], "state": [0]},
        {"id": [0, 8], "start": [0, 1], "end": [False] * 2, "ready": [-1, 1], "state": [0, 0]},
        {"id": [0, 8], "start": [0, 0], "end": [False] * 2, "ready": [-1, 1], "state": [0, 1]},
        {"id": [7], "start": [0], "end": [False], "ready": [1], "state": [1]},
        {"id": [7, 8], "start": [0, 0], "end": [False, True], "ready": [1, 1], "state": [2, 2]},
    ]


async def test_oldest_batches_a_new_sequence_with_one_whose_state_is_on_the_device():
    batches = []
    batching = stateful("oldest", control_input=CONTROLS)
    async with (
        serve(recording(batches), sequence_batching=batching) as model,
        model.sequence(7) as first,
        model.sequence(8) as second,
    ):
        await step(first)
        assert await asyncio.gather(step(second), step(first, end=True)) == [1, 2]
    assert batches[1:] == [
        {"id": [8, 7], "start": [1, 0], "end": [False, True], "ready": [1, 1], "state": [0, 1]}
    ]


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_a_failed_step_that_wrote_into_its_batch_leaves_the_state(strategy):
    def execute(batch):
        outputs = count(batch)
        if batch.requests[0].id == "bad":
            raise ValueError("no")
        return outputs

    async with (
        serve(execute, sequence_batching=stateful(strategy)) as model,
        model.sequence() as sequence,
    ):
        assert await step(sequence) == 1
        with pytest.raises(gr.ModelError):
            await step(sequence, request_id="bad")
        assert await step(sequence) == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_a_last_step_with_no_rows_runs_alone_or_beside_another(strategy):
    batching = stateful(strategy, control_input=CONTROLS)
    async with (
        serve(count, sequence_batching=batching) as model,
        model.sequence() as first,
        model.sequence() as second,
    ):
        assert await asyncio.gather(step(first), step(second), step(second)) == [1, 1, 2]
        beside, counted = await asyncio.gather(first.end(), step(second))
        alone = await second.end()
    assert counted == 3
    assert list(beside) == list(alone) == ["y"]


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_a_snapshot_resumes_on_a_gpu_or_the_cpu(loaded_standin, strategy):
    batching = stateful(strategy)
    async with serve(count, sequence_batching=batching) as model, model.sequence() as sequence:
        assert [await step(sequence), await step(sequence)] == [1, 2]
        blocked = loaded_standin and loaded_standin.count("blocked_main_thread")
        saved = await sequence.snapshot()
        assert not loaded_standin or loaded_standin.count("blocked_main_thread") == blocked
        assert await step(sequence) == 3
    async with (
        serve(count, sequence_batching=batching) as model,
        model.sequence(resume=saved) as sequence,
    ):
        assert [await step(sequence), await step(sequence)] == [3, 4]
    async with (
        serve(count_in_tens_on_the_cpu, sequence_batching=batching, instance_group=CPU) as model,
        model.sequence(resume=saved) as sequence,
    ):
        assert await step(sequence) == 12


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_a_swap_moves_state_from_a_gpu_to_the_cpu_and_back(strategy):
    on_gpu = config(sequence_batching=stateful(strategy))
    on_cpu = config(sequence_batching=stateful(strategy), instance_group=CPU)
    async with gr.Engine() as engine:
        model = await engine.load("model", count, on_gpu)
        async with model.sequence() as busy, model.sequence() as idle:
            assert await asyncio.gather(step(busy), step(idle)) == [1, 1]
            await engine.load("model", count_in_tens_on_the_cpu, on_cpu)
            assert await step(busy) == 11
            await engine.load("model", count, on_gpu)
            assert await asyncio.gather(step(busy), step(idle)) == [12, 2]
