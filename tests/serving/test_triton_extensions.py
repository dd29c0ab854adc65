"""Classification, shared memory, raw bodies and a model.py's errors, through Triton's clients."""

import json
import os
import uuid

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import greenroom as gr
from repository.building import BATCHED, X_TO_Y, chain, python, scaling_onnx, write
from serving.live import direct
from serving.triton_clients import both_protocols, connected
from support import batching, rows, serving

LABELLED = BATCHED.replace('name: "y"', 'name: "y" label_filename: "labels.txt"')
X = np.array([[1, 2, 3, 4]], np.float32)


def double(batch):
    return {"y": batch["x"] * 2}


async def classes(client, name, x, count):
    wanted = [client.library.InferRequestedOutput("y", class_count=count)]
    return (await client.real.infer(name, client.inputs({"x": x}), outputs=wanted)).as_numpy("y")


@both_protocols
async def test_classes_have_the_labels_of_a_file_even_through_an_ensemble(protocol, tmp_path):
    files = {"m/1/model.onnx": scaling_onnx(1), "m/config.pbtxt": LABELLED}
    files |= {"m/labels.txt": "\ufeffant\r\n\r\ncrème brûlée\r\n", "e/config.pbtxt": chain("m")}
    x = np.array([[0.5, -1, 7, 0.5], [0, 3, np.nan, 4]], np.float32)
    async with gr.Engine() as engine, connected(protocol, engine) as client:
        await engine.load_repository(write(tmp_path, files))
        for name in "me":
            assert (await classes(client, name, x, 2)).tolist() == [
                ["7.000000:2:crème brûlée".encode(), b"0.500000:0:ant"],
                [b"4.000000:3", b"3.000000:1"],
            ]


async def test_classes_of_whole_numbers_with_no_rows_and_of_strings():
    async with serving(lambda batch: {"y": batch["x"]}) as (engine, _):
        async with connected("grpc", engine) as client:
            x = np.array([[-128, 127], [0, 127]], np.int8)
            expected = [b"127:1", b"127:3", b"0:2", b"-128:0"]
            assert (await classes(client, "m", x, 9)).tolist() == expected
            await client.refused(classes(client, "m", np.array([b"a"], object), 1), 400, "numbers")


@pytest.fixture
def memory():
    """64 bytes of shared memory, with X at offset 8."""
    with open(f"/dev/shm/greenroom-test-{uuid.uuid4().hex}", "x+b", buffering=0) as file:
        file.write(bytes(8) + X.tobytes() + bytes(40))
        file.key = file.name.removeprefix("/dev/shm")
        yield file
        os.unlink(file.name)


def through_memory(client, input_size=16, output_size=16):
    x, y = client.library.InferInput("x", X.shape, "FP32"), client.library.InferRequestedOutput("y")
    x.set_shared_memory("r", input_size)
    y.set_shared_memory("r", output_size, offset=32)
    return client.real.infer("m", [x], outputs=[y])


@both_protocols
async def test_tensors_cross_in_a_region_and_stay_inside_it(protocol, memory):
    async with serving(double, batching()) as (engine, _):
        async with connected(protocol, engine, shared_memory=True) as client:
            register = client.real.register_system_shared_memory
            await client.refused(register("r", memory.key, 57, 8), 400, "holds 64 bytes")
            await register("r", memory.key, 56, 8)
            assert memory.key in str(await client.document("get_system_shared_memory_status"))
            await through_memory(client)
            assert os.pread(memory.fileno(), 64, 40) == (2 * X).tobytes() + bytes(8)
            await client.refused(through_memory(client, output_size=15), 400, "at least 16 bytes")
            await client.refused(through_memory(client, output_size=25), 400, "Invalid offset")
            await client.refused(through_memory(client, input_size=12), 400, "takes 16 bytes")
            memory.truncate(9)
            await client.refused(through_memory(client), 400, "has shrunk")
            await client.real.unregister_system_shared_memory()
            await client.refused(through_memory(client), 400, "Unable to find")


async def test_a_key_names_only_shared_memory_and_both_servers_know_a_region(memory, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(8))
    os.symlink(file, link := f"{memory.name}-link")
    try:
        async with gr.Engine() as engine, connected("grpc", engine, shared_memory=True) as client:
            for key in f"/../..{file}", f"{memory.key}-link", f"{memory.key}-absent", "/", "..":
                call = client.real.register_system_shared_memory("r", key, 8)
                await client.refused(call, 400, "Unable to open")
            await client.real.register_system_shared_memory("r", memory.key, 8)
            async with direct(engine, shared_memory=True) as http:
                status = await http.get("/v2/systemsharedmemory/region/r/status")
            assert status.json() == [{"name": "r", "key": memory.key, "offset": 0, "byte_size": 8}]
    finally:
        os.unlink(link)


@both_protocols
async def test_shared_memory_is_off_by_default(protocol, memory):
    async with serving(double) as (engine, _), connected(protocol, engine) as client:
        await client.real.unregister_system_shared_memory()  # As every sample client does first.
        await client.real.unregister_cuda_shared_memory()
        call = client.real.register_system_shared_memory("r", memory.key, 64)
        await client.refused(call, 403, "--allow-client-shm")
        await client.refused(through_memory(client), 403, "--allow-client-shm")


async def test_a_body_with_no_json_is_the_only_input():
    def config(*dims):
        return gr.ModelConfig(max_batch_size=4, inputs=[gr.Input("x", "FP32", dims)])

    async with serving(double, config(2, -1)) as (engine, _), direct(engine) as client:

        def post(name, body):
            raw = {"Inference-Header-Content-Length": "0"}
            return client.post(f"/v2/models/{name}/infer", content=body, headers=raw)

        reply = await post("m", X.tobytes())
        assert json.loads(reply.content[:-16])["outputs"][0]["shape"] == [1, 2, 2]
        assert reply.content[-16:] == (2 * X).tobytes()
        assert "but 12 came" in (await post("m", bytes(12))).text
        await engine.load("vague", double, config(-1, -1))
        assert "one variable dimension" in (await post("vague", X.tobytes())).text


async def test_a_models_error_codes_and_response_parameters_reach_its_clients(tmp_path):
    source = """
    def execute(self, requests):
        code = int(x_of(requests[0]).item())
        error = pb_utils.TritonError("as asked", code) if code >= 0 else None
        return [pb_utils.InferenceResponse(error=error, parameters={"a": True, "b": -1, "c": "é"})]
    """
    files = {"m/1/model.py": python(source), "m/config.pbtxt": BATCHED}
    codes = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARGUMENT UNAVAILABLE UNIMPLEMENTED ALREADY_EXISTS"
    async with gr.Engine() as engine, connected("grpc", engine) as grpc:
        await engine.load_repository(write(tmp_path, files))
        for number, code in enumerate([*codes.split(), "CANCELLED"]):
            with pytest.raises(InferenceServerException) as raised:
                await grpc.infer("m", rows(number))
            assert str(raised.value) == f"[StatusCode.{code}] as asked"
        assert (await grpc.infer("m", rows(-1))).get_response(as_json=True)["parameters"] == {
            "a": {"bool_param": True},
            "b": {"int64_param": "-1"},
            "c": {"string_param": "é"},
        }
        async with connected("http", engine) as http:
            reply = (await http.infer("m", rows(-1))).get_response()
            assert reply["parameters"] == {"a": True, "b": -1, "c": "é"}
            words = await http.refused(http.infer("absent", rows(1)), 404, "No model named")
            assert words.startswith("Request for unknown model: 'absent' is not found")
            await http.refused(http.infer("m", {}), 400, "expected 1 inputs but got 0")


@both_protocols
async def test_a_load_may_bring_a_config_which_is_served_with_its_format(protocol, tmp_path):
    files = {"m/1/model.onnx": scaling_onnx(1, ("n", 3, 2, 2)), "m/config.pbtxt": X_TO_Y}
    given = {"max_batch_size": 3, "input": [{"name": "x", "format": "FORMAT_NCHW"}]}
    async with gr.Engine() as engine, connected(protocol, engine, model_control=True) as client:
        await engine.load_repository(write(tmp_path, files), models=[])
        await client.refused(client.real.load_model("m", config="{"), 400, "failed to load 'm'")
        await client.real.load_model("m", config=json.dumps(given))
        config = await client.document("get_model_config", "m")
        (x,) = (config := config.get("config", config))["input"]
        assert (config["max_batch_size"], x["format"]) == (3, "FORMAT_NCHW")
        assert list(map(int, x["dims"])) == [3, 2, 2]
