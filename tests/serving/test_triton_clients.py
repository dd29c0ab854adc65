"""Each call of the real tritonclient, over both protocols."""

import asyncio
import json

import ml_dtypes
import numpy as np
import pytest

import greenroom as gr
from serving.triton_clients import TENSORS, both_protocols, connected, count_down, counts, text
from support import Gate, batching, rows, serving, until

pytestmark = both_protocols

NUMBER_TYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]


def double(batch):
    return {"y": batch["x"] * 2}


async def test_health_metadata_config_and_statistics(protocol):
    config = batching(8, config=TENSORS, preferred_batch_size=[2], max_queue_delay=0.000_25)
    async with serving(double, config) as (engine, _), connected(protocol, engine) as client:
        await engine.load("m", double, config, version=3)
        assert await client.real.is_server_live()
        assert await client.real.is_server_ready()
        ready = [await client.real.is_model_ready("m", v) for v in ("", "1", "2", "3", "x")]
        assert ready == [True, True, False, True, False]
        assert not await client.real.is_model_ready("other")
        server = await client.document("get_server_metadata")
        assert server["name"] == "greenroom" and "statistics" in server["extensions"]

        metadata = await client.document("get_model_metadata", "m")
        shape = ["-1", "1"] if client.is_grpc else [-1, 1]
        assert metadata["versions"] == ["1", "3"]
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": shape}]
        given = await client.document("get_model_config", "m")
        given = given["config"] if client.is_grpc else given
        assert (given["name"], given["max_batch_size"]) == ("m", 8)
        assert int(given["dynamic_batching"]["max_queue_delay_microseconds"]) == 250
        assert "sequence_batching" not in given

        await client.infer("m", rows(1, 2, 3), model_version="1")
        first, third = (await client.document("get_inference_statistics"))["model_stats"]
        assert [int(first[key]) for key in ("inference_count", "execution_count")] == [3, 1]
        assert int(first["inference_stats"]["success"]["count"]) == 1
        assert (third["version"], int(third.get("inference_count", 0))) == ("3", 0)
        one = await client.document("get_inference_statistics", "m", "3")
        assert one["model_stats"] == [third]
        await client.refused(client.document("get_inference_statistics", "no"), 404, "'no'")

        await engine.aclose()
        assert await client.real.is_server_live()
        assert not await client.real.is_server_ready()
        await client.refused(client.infer("m", rows(1)), 503, "stopping")


async def test_every_type_comes_back_as_it_went_from_a_model_that_names_no_tensors(protocol):
    arrays = {name: np.arange(6).astype(name).reshape(2, 3) for name in NUMBER_TYPES}
    arrays |= {
        "largest": np.array([2**64 - 1], np.uint64),
        "flags": np.array([True, False]),
        "bytes": np.array([[b"", b"\xff\x00"], ["é".encode(), b"x" * 300]], object),
        "empty": np.zeros((0, 4), np.float32),
        "brain": np.array([1.5, -2], ml_dtypes.bfloat16),
    }
    async with serving(lambda batch: dict(batch)) as (engine, _):
        async with connected(protocol, engine) as client:
            result = await client.infer("m", arrays)
            for name, array in arrays.items():
                np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
            some = await client.infer("m", arrays, ["flags"])
            assert (some.as_numpy("flags").tolist(), some.as_numpy("u1")) == ([True, False], None)
            assert not (await client.document("get_model_metadata", "m")).get("inputs")


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
async def test_compression(protocol, algorithm):
    names = (
        ["compression"] if protocol == "grpc" else ["request_compression", "response_compression"]
    )
    options = {f"{name}_algorithm": algorithm for name in names}
    x = np.arange(200_000, dtype=np.float32) % 7
    limits = gr.ServerLimits(max_body_bytes=2**20)
    async with serving(double) as (engine, _), connected(protocol, engine, limits=limits) as client:
        assert np.array_equal((await client.infer("m", {"x": x}, **options)).as_numpy("y"), 2 * x)
        bomb = client.infer("m", {"x": np.zeros(2**19, np.float32)}, **options)
        await client.refused(bomb, 413, "Decompressed")


async def test_requests_share_batches_in_order_of_priority_and_may_share_an_id(protocol):
    gate = Gate()
    async with serving(gate, batching(2, priority_levels=2)) as (engine, _):
        async with connected(protocol, engine) as client:
            calls = [client.send("m", rows(1), request_id="same")]
            await gate.entered()
            for value, priority in (2, 0), (3, 2), (4, 1):
                calls.append(client.send("m", rows(value), priority=priority, request_id="same"))
                await until(lambda: counts(engine).pending == len(calls) - 1)
            gate.open()
            results = await asyncio.gather(*calls)
        assert engine.explain("same").outcome == "succeeded"
    assert gate.members == [[1], [4, 2], [3]]
    assert [result.as_numpy("y").item() for result in results] == [2, 4, 6, 8]
    replies = [result.get_response() for result in results]
    assert {reply.id if client.is_grpc else reply["id"] for reply in replies} == {"same"}


async def test_a_full_queue_and_a_timeout_have_their_own_statuses(protocol):
    gate = Gate()
    config = batching(1, default_queue_policy=gr.QueuePolicy(max_queue_size=1))
    async with serving(gate, config) as (engine, _), connected(protocol, engine) as client:
        running = client.send("m", rows(1))
        await gate.entered()
        await client.refused(client.infer("m", rows(2), timeout=1000), 504, "waited")
        waiting = client.send("m", rows(3))
        await until(lambda: counts(engine).pending)
        await client.refused(client.infer("m", rows(4)), 429, "max_queue_size")
        gate.open()
        await asyncio.gather(running, waiting)
    assert gate.members == [[1], [3]]


async def test_the_servers_own_capacity_refuses_and_comes_back(protocol):
    gate, limits = Gate(), gr.ServerLimits(max_requests=2, max_body_bytes=900, max_held_bytes=900)
    large = {"x": np.ones((1, 120), np.float32)}
    async with serving(gate, batching(1)) as (engine, _):
        async with connected(protocol, engine, limits=limits) as client:
            calls = [client.send("m", large)]
            await gate.entered()
            await client.refused(client.infer("m", large), 429, "max_held_bytes")
            calls.append(client.send("m", rows(2)))
            await until(lambda: counts(engine).pending + counts(engine).running == 2)
            await client.refused(client.infer("m", rows(3)), 429, "max_requests")
            assert await client.real.is_server_ready()
            gate.open()
            await asyncio.gather(*calls)
            await asyncio.gather(client.infer("m", large), client.infer("m", rows(4)))


async def test_a_client_that_leaves_takes_its_request_out_of_the_queue(protocol):
    gate = Gate()
    async with serving(gate, batching(4)) as (engine, _), connected(protocol, engine) as client:
        running = client.send("m", rows(1))
        await gate.entered()
        leaving, staying = client.send("m", rows(2)), client.send("m", rows(3))
        await until(lambda: counts(engine).pending == 2)
        leaving.cancel()
        await until(lambda: counts(engine).cancelled == 1)
        gate.open()
        await asyncio.gather(running, staying)
    assert gate.members == [[1], [3]]


@pytest.mark.parametrize("ids", [(7, 2**63 - 1), ("left", "right")])
async def test_sequences_keep_their_own_state(protocol, ids):
    def running_sum(batch):
        for request in batch.requests:
            request.state["sum"] = request.state.get("sum", 0) + batch["x"][request.rows]
        return {"y": np.concatenate([request.state["sum"] for request in batch.requests])}

    sequences = gr.SequenceBatching(max_sequence_idle=600)
    config = gr.ModelConfig(max_batch_size=4, sequence_batching=sequences, **TENSORS)
    async with serving(running_sum, config) as (engine, _), connected(protocol, engine) as client:
        sums = []
        for step in range(3):
            for scale, own in zip((1, 10), ids):
                flags = {"sequence_start": step == 0, "sequence_end": step == 2}
                result = await client.infer("m", rows(scale), sequence_id=own, **flags)
                sums.append(result.as_numpy("y").item())
        assert sums == [1, 10, 2, 20, 3, 30]
        await client.refused(client.infer("m", rows(1), sequence_id=ids[0]), 400, str(ids[0]))
        await client.refused(client.infer("m", rows(1)), 400, "sequence_id")


async def test_mistakes_are_named(protocol):
    async with serving(double, batching(2, config=TENSORS)) as (engine, _):
        await engine.load("many", count_down)
        async with connected(protocol, engine) as client:
            for call, status, words in [
                (client.infer("other", rows(1)), 404, "No model named 'other'"),
                (client.infer("m", rows(1), model_version="2"), 404, "no version 2"),
                (client.infer("m", rows(1), model_version="0"), 404, "no version 0"),
                (client.infer("m", rows(1, dtype=np.int32)), 400, "must be FP32"),
                (client.infer("m", rows(1, 2, 3)), 400, "3 rows"),
                (client.infer("m", rows(1), ["z"]), 400, "no output 'z'"),
                (client.infer("many", rows(1)), 400, "ModelStreamInfer"),
            ]:
                await client.refused(call, status, words)
            (short,) = client.inputs(rows(1))
            short.set_shape([2, 1])
            await client.refused(client.real.infer("m", [short]), 400, "8 bytes, but 4 came")
            short.set_shape([2**40, 2**40])
            await client.refused(client.real.infer("m", [short]), 413, "max_tensor_bytes")


async def test_a_models_traceback_goes_to_the_log_and_not_to_the_client(protocol, caplog):
    def broken(batch):
        raise RuntimeError(
            'no luck \udc80\nTraceback (most recent call last):\n  File "/secret.py"'
        )

    async with serving(broken) as (engine, _), connected(protocol, engine) as client:
        message = await client.refused(client.infer("m", rows(1)), 500, "RuntimeError: no luck")
    assert "Traceback" not in message and "secret" not in message
    assert "in broken" in caplog.text


async def test_the_key_guards_all_but_the_health_checks(protocol):
    async with serving(double) as (engine, _), connected(protocol, engine, api_key="s3") as client:
        assert await client.real.is_server_live() and await client.real.is_server_ready()
        await client.refused(client.infer("m", rows(1)), 401, "missing")
        await client.refused(client.real.get_model_repository_index(), 401, "missing")
        await client.refused(client.real.get_model_config("m"), 401, "missing")
        wrong, right = ({"authorization": f"Bearer {key}"} for key in ("s", "s3"))
        await client.refused(client.infer("m", rows(1), headers=wrong), 401, "wrong")
        assert (await client.infer("m", rows(1), headers=right)).as_numpy("y").item() == 2


async def test_a_batched_function_takes_text(protocol):
    results = {
        "text": "TEXT",
        "vector": [0.5, 2],
        "record": {"label": np.int64(1)},
        "odd": object(),
    }
    function = gr.batched(lambda texts: [results[each] for each in texts])
    async with serving(function) as (engine, _), connected(protocol, engine) as client:

        async def call(item, output):
            return (await client.infer("m", {"text_input": text(item)})).as_numpy(output).tolist()

        assert await call("text", "text_output") == [b"TEXT"]
        assert await call("vector", "output") == [0.5, 2]
        assert await call("record", "text_output") == [b'{"label":1}']
        await client.refused(call("odd", "output"), 500, "cannot be sent")
        await client.refused(client.infer("m", rows(1)), 400, "text_input")
        await client.refused(call(b"\xff", "output"), 400, "UTF-8")
        metadata = await client.document("get_model_metadata", "m")
        assert [spec["name"] for spec in metadata["inputs"]] == ["text_input"]


MODEL_PY = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        texts = [np.array([one.request_id() or one.parameters()], object) for one in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", text)]) for text in texts]
"""
CONFIG_PBTXT = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [1, 1] }
output { name: "y" data_type: TYPE_STRING dims: [1] }
response_cache { enable: true }
"""


@pytest.fixture
def repository(tmp_path):
    for folder in tmp_path / "models" / "echo", tmp_path / "outside":
        (folder / "1").mkdir(parents=True)
        (folder / "1" / "model.py").write_text(MODEL_PY)
        (folder / "config.pbtxt").write_text(CONFIG_PBTXT)
    return tmp_path / "models"


async def states(client):
    index = await client.document("get_model_repository_index")
    entries = index["models"] if client.is_grpc else index
    return {entry["name"]: entry["state"] for entry in entries}


async def test_loading_and_unloading_stay_inside_the_repository(protocol, repository):
    async with gr.Engine() as engine:
        await engine.load_repository(repository)
        async with connected(protocol, engine) as client:
            assert await states(client) == {"echo": "READY"}
            await client.refused(client.real.unload_model("echo"), 403, "model_control")
            await client.refused(client.real.load_model("echo"), 403, "model_control")
        async with connected(protocol, engine, model_control=True) as client:
            await client.real.unload_model("echo")
            assert await states(client) == {"echo": "UNAVAILABLE"}
            await client.refused(client.infer("echo", rows(1)), 404, "echo")
            for name in "../outside", str(repository.parent / "outside"), "echo/1", "echo\0":
                await client.refused(client.real.load_model(name), 404, "")
            upload = client.real.load_model("echo", config="{}", files={"file:1/model.py": b""})
            await client.refused(upload, 400, "only from the repository")
            assert not engine.stats().models
            await client.real.load_model("echo")
            assert await states(client) == {"echo": "READY"}


async def test_custom_parameters_reach_a_python_model_past_its_cache(protocol, repository):
    async with gr.Engine() as engine, connected(protocol, engine) as client:
        await engine.load_repository(repository)
        for parameters in {"tone": "é", "loud": True}, {"n": 2}, {}:
            result = await client.infer("echo", rows(1), parameters=parameters, priority=1)
            assert json.loads(result.as_numpy("y").item()) == parameters
        # The trace cannot name a request so, but its model still sees the id.
        for number, options in enumerate([{}, {"priority": 1}], 2):
            result = await client.infer("echo", rows(number), request_id="#1", **options)
            assert result.as_numpy("y").item() == b"#1"
        large = client.infer("echo", rows(1), parameters={"tone": "x" * 20_000})
        await client.refused(large, 413, "custom parameters")
