"""What only HTTP has: JSON tensors, mounting, headers, bodies and the generate routes."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager

import httpx
import numpy as np
import pytest
import tritonclient.http as blocking
from fastapi import FastAPI
from starlette.middleware.base import BaseHTTPMiddleware

import greenroom as gr
from generation import scripted
from serving.live import direct, listening
from serving.triton_clients import TENSORS, connected, count_down, counts, text
from support import Gate, batching, serving, until

INFER = "/v2/models/m/infer"


def echo(batch):
    return dict(batch)


def body(data, datatype="FP32", shape=(1, 1), **more):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}]} | more


def assert_refused(response, status, words):
    assert (response.status_code, words in response.json()["error"]) == (status, True), (
        response.text
    )


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


def behind_middleware(engine):
    host = FastAPI()
    host.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    host.mount("/ml/triton", gr.inference_app(engine))
    return host


@asynccontextmanager
async def posting(address, path, content, length=None):
    """A connection that has sent a request, and that closes at the end of the block."""
    reader, writer = await asyncio.open_connection(*address.split(":"))
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {length or len(content)}\r\n\r\n"
    writer.write(head.encode() + content)
    try:
        yield reader
    finally:
        writer.close()


async def test_the_blocking_client_mixes_json_and_binary_under_a_prefix():
    arrays = {
        "plain": np.array([[0.5, np.inf], [np.nan, -np.inf]], np.float32),
        "odd": np.array([1, 2, 3], np.uint8),
        "aligned": np.array([1.25, 2], np.float64),
        "words": np.array(["é\n", '"]'], object),
    }
    datatypes = "FP32", "UINT8", "FP64", "BYTES"

    def talk(address):
        inputs, outputs = [], []
        for (name, array), datatype, binary in zip(arrays.items(), datatypes, [0, 1, 1, 0]):
            inputs.append(blocking.InferInput(name, array.shape, datatype))
            inputs[-1].set_data_from_numpy(array, binary_data=bool(binary))
            outputs.append(blocking.InferRequestedOutput(name, binary_data=name == "aligned"))
        with blocking.InferenceServerClient(f"{address}/ml/triton") as client:
            assert client.is_server_ready() and client.is_model_ready("org/echo", "1")
            return client.infer("org/echo", inputs, "1", outputs)

    async with gr.Engine() as engine, listening(behind_middleware(engine)) as address:
        await engine.load("org/echo", echo)
        result = await asyncio.to_thread(talk, address)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
    assert "data" in result.get_output("odd") and "data" not in result.get_output("aligned")


async def test_json_may_be_nested_and_saved_with_a_byte_order_mark():
    content = b"\xef\xbb\xbf" + json.dumps(body([[1, 2], [3, 4]], "INT16", [2, 2], id="7")).encode()
    async with serving(echo) as (engine, _), direct(engine) as client:
        assert (await client.post(INFER, content=content)).json() == {
            "id": "7",
            "model_name": "m",
            "model_version": "1",
            "outputs": [{"name": "x", "datatype": "INT16", "shape": [2, 2], "data": [1, 2, 3, 4]}],
        }


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (body([1, 2]), 400, "takes 1 values, but 2 came"),
        (body([1.5], "INT32"), 400, "whole numbers, not 1.5"),
        (body(["1"]), 400, "numbers, not '1'"),
        (body([None]), 400, "numbers, not None"),
        (body([1], "BOOL"), 400, "true or false"),
        (body([-1], "UINT8"), 400, "UINT8 cannot hold"),
        (body([1e39]), 400, "FP32 cannot hold"),
        (body([1], "float32"), 400, "not one of BOOL"),
        (body([1], shape=[-1]), 400, "each 0 or more"),
        (body([], shape=[0, 2**40]), 413, "max_tensor_bytes"),
        (body([], "BYTES", [101]), 413, "max_values"),
        (body([0] * 101, shape=[101]), 413, "max_values"),
        (body([[[[[[1]]]]]]), 400, "max_nesting"),
        (body(None), 400, "data or binary_data_size"),
        (body([1], id="x" * 2000), 413, "max_body_bytes"),
        (body([1], parameters={"priority": "high"}), 400, "priority must be a whole number"),
        (body([1], parameters={"timeout": -1}), 400, "timeout must be a whole number"),
        ({"inputs": body([1])["inputs"] * 2}, 400, "twice"),
        ({"input": []}, 400, "missing required field `inputs`"),
    ],
)
async def test_a_bad_body_is_refused_before_the_model_sees_it(sent, status, words):
    limits = gr.ServerLimits(max_body_bytes=2000, max_values=100, max_nesting=8)
    async with serving(echo) as (engine, _), direct(engine, limits=limits) as client:
        assert_refused(await client.post(INFER, json=sent), status, words)
        assert not counts(engine).batches


async def test_bodies_that_disagree_with_their_headers():
    async def endless():
        while True:
            yield b" " * 1000

    plain = json.dumps(body([1])).encode()
    packed, length = gzip.compress(plain), "inference-header-content-length"
    limits = gr.ServerLimits(max_body_bytes=10_000)
    async with serving(echo) as (engine, _), direct(engine, limits=limits) as client:
        for content, headers, status, words in [
            (endless(), {}, 413, "max_body_bytes"),
            (plain, {"content-encoding": "br"}, 415, "gzip, deflate or none"),
            (plain, {"content-encoding": "gzip"}, 400, "not the gzip data"),
            (packed[:-4], {"content-encoding": "gzip"}, 400, "ends early"),
            (packed + b"!", {"content-encoding": "gzip"}, 400, "more bytes follow"),
            (plain, {length: "9999"}, 400, "length of the JSON"),
            (plain + b"!!", {length: str(len(plain))}, 400, "2 bytes belong to no input"),
        ]:
            response = await client.post(INFER, content=content, headers=headers)
            assert_refused(response, status, words)


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [("gzip, deflate", "gzip"), ("gzip;q=0.2, DEFLATE", "deflate"), ("br, gzip;q=0", None)],
)
async def test_a_reply_is_compressed_as_the_client_prefers(accepted, chosen):
    async with serving(echo) as (engine, _), direct(engine) as client:
        sent, headers = body([1] * 999, shape=[999]), {"accept-encoding": accepted}
        response = await client.post(INFER, json=sent, headers=headers)
    assert response.headers.get("content-encoding") == chosen
    assert response.json()["outputs"][0]["data"] == [1] * 999


async def test_a_body_that_stalls_or_is_declared_too_large_is_not_waited_for():
    limits = gr.ServerLimits(body_timeout=0.05)
    async with serving(echo) as (engine, _):
        async with listening(gr.inference_app(engine, limits=limits)) as address:
            for length, status in (100, b"408"), (2**40, b"413"):
                async with posting(address, INFER, b"{", length) as reader:
                    assert status in await reader.readline()


async def test_errors_keep_their_shape_and_headers_inside_a_host_app():
    gate = Gate()
    async with serving(gate, batching(config={"max_pending_requests": 1})) as (engine, _):
        transport = httpx.ASGITransport(behind_middleware(engine))
        async with httpx.AsyncClient(transport=transport, base_url="http://t/ml/triton") as client:
            running = asyncio.create_task(client.post(INFER, json=body([1])))
            await gate.entered()
            assert_refused(full := await client.post(INFER, json=body([2])), 429, "max_pending")
            assert full.headers["retry-after"] == "1"
            gate.open()
            assert (await running).status_code == 200
            assert_refused(await client.get("/v3"), 404, "no route '/v3'")
            for path in INFER, "/v2/repository/index":
                assert_refused(wrong := await client.get(path), 405, "Not Allowed")
                assert wrong.headers["allow"] == "POST"
            foreign = {"sec-fetch-site": "cross-site"}
            response = await client.post("/v2/repository/models/m/unload", headers=foreign)
            assert_refused(response, 403, "another site")


async def test_the_key_also_guards_metrics_and_the_openai_routes():
    async with serving(echo) as (engine, _), direct(engine, api_key="k") as client:
        assert (await client.get("/metrics")).headers["www-authenticate"] == "Bearer"
        assert (await client.get("/v1/models")).json()["error"]["code"] == "invalid_api_key"
        client.headers["authorization"] = "bearer k"
        assert "nv_inference_count" in (await client.get("/metrics")).text
        assert (await client.get("/v1/models")).json()["data"] == []


async def test_a_stopped_engine_is_a_503_on_the_openai_routes_too():
    async with gr.Engine() as engine:
        await engine.load("m", gr.batched(lambda texts: [[1.0]] * len(texts)))
    async with direct(engine) as client:
        asked = await client.post("/v1/embeddings", json={"model": "m", "input": "a"})
        assert [asked.status_code, (await client.get("/v1/models")).status_code] == [503, 503]


@pytest.mark.parametrize(
    "options", [{"api_key": ""}, {"api_key": "k\n"}, {"model_control": "no"}, {"limits": {}}]
)
def test_a_doubtful_option_is_refused(options):
    with pytest.raises(gr.ConfigError, match=next(iter(options))):
        gr.inference_app(gr.Engine(), **options)


async def test_generate_fills_a_models_inputs_from_plain_json():
    inputs = [gr.Input("ids", "INT32", [-1, 2]), gr.Input("word", "BYTES", [1], optional=True)]
    async with serving(echo, gr.ModelConfig(max_batch_size=2, inputs=inputs)) as (engine, _):
        await engine.load("unnamed", echo)
        async with direct(engine) as client:
            sent = {"id": "a", "ids": [[1, 2], [3, 4]], "parameters": {"word": "é"}}
            assert (await client.post("/v2/models/m/generate", json=sent)).json() == {
                "id": "a",
                "model_name": "m",
                "model_version": "1",
                "ids": [1, 2, 3, 4],
                "word": "é",
            }
            response = await client.post("/v2/models/m/generate", json={"word": "a"})
            assert_refused(response, 400, "'ids' is missing")
            response = await client.post("/v2/models/unnamed/generate", json=sent)
            assert_refused(response, 400, "names no inputs")


async def test_generate_with_a_decoupled_model():
    async with serving(count_down, gr.ModelConfig(**TENSORS)) as (engine, _):
        async with direct(engine) as client:

            def post(route, x):
                return client.post(f"/v2/models/m/versions/1/{route}", json={"x": x})

            assert [event["y"] for event in events(await post("generate_stream", 3))] == [3, 2, 1]
            assert events(await post("generate_stream", 0)) == []
            sent, failure = events(await post("generate_stream", 14))
            assert sent["y"] == 14 and "unlucky" in failure["error"]
            assert_refused(await post("generate_stream", 13), 500, "unlucky")
            assert (await post("generate", 1)).json()["y"] == 1
            assert_refused(await post("generate", 2), 400, "more than once")


async def test_generate_with_a_language_model():
    script = scripted.Script(scripted.says("héllo".encode(), after=2))
    async with scripted.serving(script) as (engine, _, _):
        async with direct(engine, limits=gr.ServerLimits(max_prompt_length=9)) as client:

            def post(route="generate", text_input="hi", **parameters):
                sent = {"text_input": text_input, "parameters": parameters}
                return client.post(f"/v2/models/m/{route}", json=sent)

            whole = (await post(temperature=0, stream=False, bad_words="")).json()
            assert (whole["text_output"], whole["finish_reason"]) == ("hihéllo", "stop")
            short = (await post(max_tokens=1, exclude_input_in_output=True)).json()
            assert (short["text_output"], short["finish_reason"]) == ("h", "length")
            biased = await post(sampling_parameters={"max_tokens": 2, "logit_bias": {"33": 99}})
            assert biased.json()["text_output"] == "hi!!"
            as_text = await post(max_tokens="2", temperature="0.0", pad_id=2, stop="1")
            assert as_text.json()["text_output"].startswith("hih")
            assert_refused(await post(num_return_sequences=2), 400, "may only be 1")
            chunks = events(await post("generate_stream", stop="o"))
            assert len(chunks) > 3 and "".join(c["text_output"] for c in chunks) == "héll"
            assert [chunk["finish_reason"] for chunk in chunks[-2:]] == ["", "stop"]
            assert_refused(await post(stream=True), 400, "generate_stream")
            assert_refused(await post(top_q=1), 400, "no parameter 'top_q'")
            for route in "generate", "generate_stream":  # Errors use the client's own names.
                assert_refused(await post(route, max_tokens=9999), 400, "lower max_tokens")
                crossed = await post(route, min_tokens=3, max_new_tokens=2)
                assert crossed.json()["error"].startswith("min_tokens is 3, which is above max_new")
            assert_refused(await post(text_input="x" * 10), 413, "max_prompt_length")


async def test_a_language_model_over_grpc_streams_when_asked():
    async def requests(client):
        settings = text('{"max_tokens": 3}')
        for stream in False, True:
            arrays = {"text_input": text("hi"), "stream": np.array([stream])}
            inputs = client.inputs(arrays | {"sampling_parameters": settings})
            yield {"model_name": "m", "inputs": inputs, "request_id": str(stream)}

    async with scripted.serving(scripted.Script(scripted.says(b"abcd", 2))) as (engine, _, _):
        async with connected("grpc", engine) as client:
            whole = await client.infer("m", {"text_input": text("hi")})
            assert whole.as_numpy("text_output").item() == b"hiabcd"
            settings = {"max_tokens": np.int32([[3]]), "num_return_sequences": np.int32([[1]])}
            settings |= {"stop_words": np.array([["z", "c"]], object), "text_input": text(["hi"])}
            assert (await client.infer("m", settings)).as_numpy("text_output").item() == b"hiab"
            heard = {"False": [], "True": []}
            async for result, _ in client.real.stream_infer(requests(client)):
                reply = result.get_response()
                last = reply.parameters["triton_final_response"].bool_param
                heard[reply.id].append((result.as_numpy("text_output").item(), last))
    assert heard == {
        "False": [(b"hiabc", True)],
        "True": [(b"a", False), (b"b", False), (b"c", True)],
    }


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
async def test_a_disconnect_stops_generation_behind_a_middleware(route, caplog):
    script = scripted.Script()
    script.faults = dict.fromkeys(range(5, 1000), 0.1)
    sent = json.dumps({"text_input": "hi", "max_tokens": 200, "temperature": 0}).encode()
    async with scripted.serving(script) as (engine, _, _):
        async with listening(behind_middleware(engine)) as address:
            async with posting(address, f"/ml/triton/v2/models/m/{route}", sent):
                await until(lambda: len(script.steps) > 5)
            await until(lambda: counts(engine).cancelled)
            steps = len(script.steps)
            await until(lambda: not scripted.report(engine).blocks_in_use)
    assert len(script.steps) <= steps + 1
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
