"""One request, one model or one reload does not harm the other clients of a server."""

import asyncio
import json

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import greenroom as gr
from generation import scripted
from serving.live import direct
from serving.triton_clients import connected
from support import batching, serving, until


def echo(batch):
    return dict(batch)


def admitted(engine):
    stats = engine.stats().models["m"]
    return stats.pending + stats.running + stats.succeeded


def body(data=(1,), datatype="FP32", **more):
    tensor = {"name": "x", "datatype": datatype, "shape": [1, len(data)], "data": data}
    return {"inputs": [tensor]} | more


@pytest.mark.parametrize(
    "limits", [{"max_requests": 20}, {"max_body_bytes": 1000, "max_held_bytes": 20_000}]
)
async def test_an_overloaded_model_leaves_room_for_an_idle_one(limits):
    go, sent = asyncio.Event(), json.dumps(body()).ljust(1000)

    async def slow(batch):
        await go.wait()
        return dict(batch)

    async with serving(slow, batching()) as (engine, _):
        await engine.load("idle", echo)
        async with direct(engine, limits=gr.ServerLimits(**limits)) as client:
            for _ in range(2):  # The second time shows that the share came back.
                go.clear()
                posts = [client.post("/v2/models/m/infer", content=sent) for _ in range(30)]
                flood = asyncio.gather(*posts)
                await until(lambda: admitted(engine) % 15 == 0 < engine.stats().models["m"].pending)
                idle = await client.post("/v2/models/idle/infer", content=sent)
                go.set()
                assert [reply.status_code for reply in await flood] == [200] * 15 + [429] * 15
                assert idle.status_code == 200


async def test_a_model_alone_may_use_the_whole_server():
    async with serving(echo, batching(max_queue_delay=0.05)) as (engine, _):
        async with direct(engine, limits=gr.ServerLimits(max_requests=4)) as client:
            posts = [client.post("/v2/models/m/infer", json=body()) for _ in range(5)]
            assert [reply.status_code for reply in await asyncio.gather(*posts)] == [200] * 4 + [
                429
            ]


async def test_a_reload_during_a_list_of_texts_leaves_one_models_vectors():
    def constant(value, then=None):
        async def embed(texts):
            if then is not None and texts[0] == "200":
                await engine.load("m", then)
            return [[value]] * len(texts)

        return gr.batched(embed, max_batch_size=4)

    async with gr.Engine() as engine, direct(engine) as client:
        await engine.load("m", constant(1.0, then=constant(2.0)))
        sent = {"model": "m", "input": list(map(str, range(400)))}
        reply = await client.post("/v1/embeddings", json=sent)
    assert [row["embedding"] for row in reply.json()["data"]] == [[2.0]] * 400


@pytest.mark.parametrize("stream", [False, True])
async def test_all_choices_are_admitted_before_anything_else_can_happen(stream):
    """So a reload, which is something else, cannot come between them."""
    async with scripted.serving(scripted.Script()) as (engine, _, _), direct(engine) as client:
        sent = {"model": "m", "prompt": ["a", "b", "c"], "n": 2, "max_tokens": 3, "stream": stream}
        post, seen = asyncio.create_task(client.post("/v1/completions", json=sent)), set()
        while not post.done():
            seen.add(admitted(engine))
            await asyncio.sleep(0)
    assert (post.result().status_code, seen) == (200, {0, 6})


@pytest.mark.parametrize("datatype", ["FP32", "BYTES"])
async def test_a_large_json_tensor_comes_back_whole(datatype):
    data = [n / 2 if datatype == "FP32" else f'"{n}' for n in range(50_000)]
    config = gr.ModelConfig(max_batch_size=1, inputs=[gr.Input("x", datatype, [-1])])
    async with serving(echo, config) as (engine, _), direct(engine) as client:
        reply = await client.post("/v2/models/m/infer", json=body(data, datatype))
        assert reply.json()["outputs"][0]["data"] == data
        assert (await client.post("/v2/models/m/generate", json={"x": data})).json()["x"] == data
        reply = await client.post("/v2/models/m/infer", json=body([*data, None], datatype))
        assert (reply.status_code, "not None" in reply.text) == (400, True)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("odd", [0.5, np.inf])
async def test_a_large_nested_tensor_is_read_in_order_beside_a_small_one(indent, odd):
    x = np.arange(60_000.0).reshape(100, 200, 3)
    x[-1, -1, -1] = odd
    tensors = [
        {"name": "x", "datatype": "FP64", "shape": x.shape, "data": x.tolist()},
        {"name": "y", "datatype": "BOOL", "shape": [1], "data": [True]},
    ]
    async with serving(echo) as (engine, _), direct(engine) as client:
        sent = json.dumps({"inputs": tensors}, indent=indent)
        outputs = (await client.post("/v2/models/m/infer", content=sent)).json()["outputs"]
        assert [each["data"] for each in outputs] == [x.ravel().tolist(), [True]]
        reply = await client.post("/v2/models/m/infer", content=sent.replace("100,", "99,", 1))
        assert (reply.status_code, "but 60,000 came" in reply.text) == (400, True)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_many_binary_strings_come_back_whole(protocol):
    words = np.array([b"%d" % n for n in range(50_000)], object)
    async with serving(echo) as (engine, _), connected(protocol, engine) as client:
        assert (await client.infer("m", {"x": words})).as_numpy("x").tolist() == words.tolist()


async def test_a_large_request_keeps_its_place_in_a_grpc_stream():
    def request(size):
        contents = {"fp32_contents": range(size)}
        tensor = {"name": "x", "datatype": "FP32", "shape": [size], "contents": contents}
        return service_pb2.ModelInferRequest(model_name="m", inputs=[tensor])

    sizes = [50_000, 1, 40_000, 2]
    async with serving(echo) as (engine, _), gr.grpc_server(engine, port=0) as server:
        async with grpc.aio.insecure_channel(f"{server.host}:{server.port}") as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            replies = stub.ModelStreamInfer(iter(map(request, sizes)))
            raws = [reply.infer_response.raw_output_contents[0] async for reply in replies]
    assert raws == [np.arange(size, dtype=np.float32).tobytes() for size in sizes]


@pytest.mark.parametrize(
    ("path", "part", "count"),
    [("/v1/chat/completions", "{}", 2**16), ("/v1/embeddings", '""', 2**18)],
)
async def test_a_body_of_too_many_parts_is_refused_unparsed(path, part, count):
    async with gr.Engine() as engine, direct(engine) as client:
        reply = await client.post(path, content='{"not json": [' + f"{part}," * count)
    assert (reply.status_code, f"{count:,}" in reply.text) == (413, True)
