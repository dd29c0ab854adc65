"""Models on a GPU, through the public API. Their work is a real kernel that no one waits for."""

import asyncio
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from foreign import Foreign, increment, incremented, on_gpu
from raw_memory import host_view

import greenroom as gr
import greenroom_kernels as gk
from greenroom_actors.collector.gpu import collector as device_collector
from greenroom_runtime.tensors.gpu import upload
from serving import GPU, config, outcomes, serve, together

pytestmark = pytest.mark.usefixtures("foreign_models")

PLACES = {
    "host": lambda array, index: array,
    "gpu": lambda array, index: on_gpu(array),
    "mixed": lambda array, index: (
        array if index % 3 == 0 else on_gpu(array, index % 3 % min(gk.device_count(), 2))
    ),
}


@pytest.fixture(autouse=True, params=["pooled", "exact"])
def pooling(request, monkeypatch):
    """Reuse shows races between batches; exact allocations show overruns."""
    if request.param == "exact":
        monkeypatch.setattr(device_collector, "PINNED_POOL_BYTES", 0)
        monkeypatch.setattr(device_collector, "DEVICE_POOL_BYTES", 0)


def add_one(batch):
    return {"y": increment(batch["x"])}


async def add_one_on_the_loop(batch):
    return add_one(batch)


def value(tensor):
    return tensor.numpy() if isinstance(tensor, Foreign) else tensor


def equal(tensor, expected):
    np.testing.assert_array_equal(value(tensor), expected, strict=True)


@pytest.mark.parametrize("execute", [add_one, add_one_on_the_loop])
@pytest.mark.parametrize("place", PLACES)
async def test_each_caller_gets_its_own_rows_where_its_input_was(rng, place, execute):
    arrays = [rng.integers(0, 99, (rng.integers(1, 3), 5), np.int16) for _ in range(60)]
    given = [PLACES[place](array, index) for index, array in enumerate(arrays)]
    groups = [gr.InstanceGroup(count=2, device="cuda")]
    async with serve(execute, max_batch_size=16, instance_group=groups) as model:
        responses = await asyncio.gather(*(model.infer({"x": tensor}) for tensor in given))
    for array, tensor, response in zip(arrays, given, responses):
        assert type(response["y"]) is type(tensor)
        assert response["y"].__dlpack_device__() == tensor.__dlpack_device__()
        equal(response["y"], incremented(array))
        equal(tensor, array)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("data_type", ["INT64", "BF16"])
async def test_padding_is_added_and_trimmed(rng, place, data_type):
    dtype = np.int64 if data_type == "INT64" else ml_dtypes.bfloat16
    arrays = [rng.integers(0, 99, (1, 3, length)).astype(dtype) for length in (9, 8, 7, 9)]
    seen = []

    def execute(batch):
        seen.append(batch["x"].numpy())
        return add_one(batch)

    tensors = {
        "inputs": [gr.Input("x", data_type, [3, -1], pad_value=7)],
        "outputs": [gr.Output("y", data_type, [3, -1])],
    }
    async with serve(execute, **together(4), **tensors) as model:
        responses = await outcomes(model, [PLACES[place](a, i) for i, a in enumerate(arrays)])
    padded = np.full((4, 3, 9), 7, dtype)
    for row, array, response in zip(padded, arrays, responses):
        row[:, : array.shape[2]] = array[0]
        equal(response["y"], incremented(array))
    assert sorted(row.tobytes() for row in seen[0]) == sorted(row.tobytes() for row in padded)


@pytest.mark.parametrize("place", PLACES)
async def test_ragged_and_empty_inputs_with_a_batch_input(place):
    arrays = [np.arange(length, dtype=np.int32)[None] for length in (3, 0, 5)]
    seen = {}

    def execute(batch):
        seen.update({name: tensor.numpy().tolist() for name, tensor in batch.items()})
        return add_one(batch)

    tensors = {
        "inputs": [gr.Input("x", "INT32", [-1], allow_ragged_batch=True)],
        "outputs": [gr.Output("y", "INT32", [-1])],
        "batch_input": [gr.BatchInput("BATCH_ACCUMULATED_ELEMENT_COUNT", "ends", "INT32", "x")],
        "batch_output": [gr.BatchOutput("y", "x")],
    }
    async with serve(execute, **together(3), **tensors) as model:
        responses = await outcomes(model, [PLACES[place](a, i) for i, a in enumerate(arrays)])
    assert seen == {"x": [0, 1, 2, 0, 1, 2, 3, 4], "ends": [3, 3, 8]}
    for array, response in zip(arrays, responses):
        equal(response["y"], incremented(array))


@pytest.mark.parametrize("place", ["host", "gpu"])
async def test_a_wholly_empty_batch_still_has_an_address(place):
    def execute(batch):
        assert batch["x"].address
        return {"y": batch["x"]}

    empty = np.zeros((1, 0), np.float32)
    async with serve(execute, read_only=True) as model:
        equal((await model.infer({"x": PLACES[place](empty, 0)}))["y"], empty)


async def test_bytes_and_shape_tensors_stay_on_the_host():
    def execute(batch):
        assert type(batch["text"]) is type(batch["size"]) is np.ndarray
        return {
            "y": batch["x"],
            "text": batch["text"] + b"!",
            "size": np.tile(batch["size"], (2, 1)),
        }

    inputs = [
        gr.Input("x", "INT8", [1]),
        gr.Input("text", "BYTES", [1]),
        gr.Input("size", "INT32", [2], is_shape_tensor=True),
    ]
    async with serve(execute, **together(2), inputs=inputs) as model:
        size = np.array([4, 5], np.int32)
        responses = await asyncio.gather(
            *(
                model.infer(
                    {"x": on_gpu(np.int8([[1]])), "text": np.array([[t]], object), "size": size}
                )
                for t in (b"a", b"bc")
            )
        )
    assert [response["text"].tolist() for response in responses] == [[[b"a!"]], [[b"bc!"]]]
    assert isinstance(responses[1]["size"], Foreign)
    equal(responses[1]["size"], size[None])


async def test_an_input_in_several_buffers_and_one_of_the_wrong_size():
    array = np.arange(10, dtype=np.int32)[None]
    raw = array.view(np.uint8)[0]
    parts = [raw[:3].tobytes(), on_gpu(raw[3:22]), b"", raw[22:]]
    given = [gr.Buffers(chosen, "INT32", [1, 10]) for chosen in (parts, parts[:2], [raw])]
    async with serve(add_one, **together(2)) as model:
        mixed, short, whole = await outcomes(model, given)
    assert isinstance(short, gr.InvalidRequest)
    equal(mixed["y"], incremented(array))
    equal(whole["y"], incremented(array))


async def test_a_model_with_no_batching_reshapes_and_returns_a_strided_output():
    array = np.arange(6, dtype=np.int32)
    square = array.reshape(2, 3)

    def execute(batch):
        assert batch["x"].shape == (2, 3)
        return {"y": batch["x"].view(square, np.transpose)}

    tensors = {
        "inputs": [gr.Input("x", "INT32", [6], reshape=[2, 3])],
        "outputs": [gr.Output("y", "INT32", [6], reshape=[3, 2])],
    }
    async with serve(execute, max_batch_size=0, **tensors) as model:
        equal((await model.infer({"x": on_gpu(array)}))["y"], square.T.ravel())


async def test_a_model_may_answer_each_request_itself():
    like = np.zeros((3, 2), np.uint8)

    def execute(batch):
        y = increment(batch["x"])
        first, _, third = ({"y": y.view(like, lambda a, r=r: a[r.rows])} for r in batch.requests)
        return [first, gr.InvalidRequest("no"), third]

    async with serve(execute, **together(3)) as model:
        first, second, third = await outcomes(model, [np.full((1, 2), n, "u1") for n in (1, 2, 3)])
    assert (first["y"].tolist(), str(second), third["y"].tolist()) == ([[2, 2]], "no", [[4, 4]])


async def test_a_streaming_model_gives_a_snapshot_each_time():
    def execute(batch):
        for _ in range(3):
            yield add_one(batch)

    async with serve(execute) as model, model.stream({"x": np.uint8([[0]])}) as responses:
        assert [response["y"].item() async for response in responses] == [1, 2, 3]


async def test_sequence_state_stays_on_the_device(loaded_standin):
    def execute(batch):
        return {"y": increment(batch["count"]), "next": batch["count"]}

    async def count_to(model, steps):
        async with model.sequence() as sequence:
            x = np.zeros((1, 1), np.float32)
            return [(await sequence.infer({"x": x}))["y"].item() for _ in range(steps)]

    state = gr.State("count", "next", "UINT8", [1], initial_state=gr.InitialState([1]))
    async with serve(execute, sequence_batching=gr.SequenceBatching(state=[state])) as model:
        counted = await asyncio.gather(count_to(model, 4), count_to(model, 2))
    assert counted == [[1, 2, 3, 4], [1, 2]]
    if loaded_standin:  # The callers are on the host, so only state takes such memory.
        assert loaded_standin.count("cuMemAllocFromPoolAsync") >= 6


async def test_a_model_that_keeps_its_input_keeps_its_contents():
    kept = []

    def execute(batch):
        kept.append(batch["x"])
        return {"y": batch["x"]}

    async with serve(execute) as model:
        for number in range(4):
            await model.infer({"x": np.uint8([[number]])})
        assert [tensor.numpy().item() for tensor in kept] == [0, 1, 2, 3]


async def test_a_cancelled_request_is_held_until_the_device_is_done():
    started, resume = threading.Event(), threading.Event()

    def execute(batch):
        started.set()
        resume.wait(30)
        return {"y": batch["x"]}

    async with serve(execute, read_only=True) as model:
        doomed = asyncio.ensure_future(model.infer({"x": on_gpu(np.uint8([[1]]))}))
        await asyncio.to_thread(started.wait, 30)
        doomed.cancel()
        await asyncio.wait([doomed])
        del doomed
        resume.set()
        assert (await model.infer({"x": np.uint8([[2]])}))["y"].item() == 2


async def test_a_cpu_model_serves_a_caller_on_a_gpu():
    array = np.arange(4, dtype=np.float32)[None]
    async with serve(lambda batch: {"y": batch["x"] * 2}, instance_group=[]) as model:
        response = await model.infer({"x": on_gpu(array)})
    assert isinstance(response["y"], Foreign)
    equal(response["y"], array * 2)


@pytest.mark.parametrize("device", ["cuda:all", "auto"])
async def test_an_instance_goes_on_every_gpu(device):
    class Placed(gr.Model):
        def load(self, instance):
            devices.append(instance.device)

        execute = staticmethod(add_one)

    devices = []
    async with serve(Placed(), instance_group=[gr.InstanceGroup(device=device)]) as model:
        responses = await outcomes(model, [np.uint8([[n]]) for n in range(40)])
    assert sorted(devices) == [f"cuda:{index}" for index in range(gk.device_count())]
    assert [response["y"].item() for response in responses] == list(range(1, 41))


async def test_a_gpu_that_is_not_there_is_a_config_error():
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=r"no cuda:99.*device='cpu'"):
            await engine.load("m", add_one, config(instance_group=[gr.InstanceGroup(1, "cuda:99")]))


async def test_a_framework_that_cannot_use_the_gpu_is_a_config_error(monkeypatch):
    monkeypatch.setattr(device_collector.framework, "problem", lambda: "it is a CPU build.")
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="CPU build"):
            await engine.load("m", add_one, config(instance_group=GPU))
    assert device_collector.resolve_devices("auto") == ["cpu"]


async def test_work_queued_after_the_last_yield_still_has_its_input():
    def execute(batch):
        yield {"y": batch["x"]}
        increment(batch["x"])

    async with serve(execute) as model:
        for number in range(3):
            async with model.stream({"x": np.uint8([[number]])}) as responses:
                assert [response["y"].item() async for response in responses] == [number]


async def test_the_first_batch_waits_for_what_load_queued():
    class Weighted(gr.Model):
        def load(self, instance):
            weights = device_collector.framework.wrap(upload(np.uint8([[4]]), 0))
            self.weights = increment(weights)  # On the default stream.

        def execute(self, batch):
            return {"y": self.weights}

    async with serve(Weighted()) as model:
        assert (await model.infer({"x": np.uint8([[0]])}))["y"].item() == 5


async def test_a_host_output_is_read_only_after_the_models_own_copy(device):
    pinned = gk.allocate_pinned(device, 1)

    def execute(batch):
        batch["x"].stream.copy(pinned.address, batch["x"].address, 1)
        return {"y": host_view(pinned)[None]}

    async with serve(execute) as model:
        assert (await model.infer({"x": np.uint8([[7]])}))["y"].item() == 7


async def test_an_input_read_in_place_waits_for_its_producer():
    async with serve(lambda batch: {"y": batch["x"]}, read_only=True) as model:
        for number in range(3):
            equal(
                (await model.infer({"x": on_gpu(np.uint8([[number]]))}))["y"], np.uint8([[number]])
            )


async def test_loads_on_one_gpu_take_turns(foreign_models):
    loading, most = [], []

    class Capturing(gr.Model):
        def load(self, instance):
            loading.append(instance.index)
            time.sleep(0.02)
            most.append(len(loading))
            loading.remove(instance.index)

        def execute(self, batch):
            return batch

    async with serve(Capturing(), instance_group=[gr.InstanceGroup(3, device="cuda:0")]):
        assert most == [1, 1, 1]
