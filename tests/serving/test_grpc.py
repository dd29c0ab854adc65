"""The streaming call, typed contents, and the gRPC server's own life."""

import asyncio
import subprocess
import sys
import threading
import time

import grpc
import numpy as np
import pytest
import tritonclient.grpc as blocking
import tritonclient.grpc.aio as grpc_client
from tritonclient.grpc import service_pb2, service_pb2_grpc

import greenroom as gr
from serving.triton_clients import Client, connected, count_down, counts
from support import Gate, batching, rows, serving, until


def request(client, name, value, **options):
    return {"model_name": name, "inputs": client.inputs(rows(value))} | options


async def each(requests):
    for one in requests:
        yield one


def told(result, error):
    """A reply's (id, value, whether it is the last), or its error's message."""
    if error is not None:
        return error.message()
    reply, y = result.get_response(), result.as_numpy("y")
    last = reply.parameters["triton_final_response"].bool_param
    return reply.id, None if y is None else y.item(), last


async def replies(client, *requests, **options):
    return [told(*reply) async for reply in client.real.stream_infer(each(requests), **options)]


def talk(client, *requests):
    """As `replies`, through the blocking client."""
    heard = []
    with blocking.InferenceServerClient(client.address) as real:
        real.start_stream(lambda result, error: heard.append(told(result, error)))
        for one in requests:
            real.async_stream_infer(**one)
    return heard


async def test_a_stream_keeps_its_order_and_outlives_a_bad_request():
    async def slow_for_one(batch):
        await asyncio.sleep(0.05 * (batch["x"].item() == 1))
        return {"y": batch["x"]}

    async with serving(slow_for_one, batching(1, instances=2)) as (engine, _):
        async with connected("grpc", engine) as client:
            names = "m", "m", "other", "m"
            sent = [request(client, name, n, request_id=str(n)) for n, name in enumerate(names, 1)]
            first, second, error, last = await replies(client, *sent)
    assert [first, second, last] == [("1", 1, True), ("2", 2, True), ("4", 4, True)]
    assert "No model named 'other'" in error


async def test_a_decoupled_model_marks_its_end_when_asked():
    async with serving(count_down) as (engine, _), connected("grpc", engine) as client:
        assert await replies(client, request(client, "m", 2)) == [("", 2, False), ("", 1, False)]

        def marked(value):
            options = {"request_id": "a", "enable_empty_final_response": True}
            return asyncio.to_thread(talk, client, request(client, "m", value, **options))

        assert await marked(1) == [("a", 1, False), ("a", None, True)]
        assert await marked(0) == [("a", None, True)]
        sent, error = await marked(14)
        assert sent == ("a", 14, False) and "unlucky" in error
        config = (await client.real.get_model_config("m")).config
        assert config.model_transaction_policy.decoupled


async def test_cancelling_a_stream_cancels_its_requests_and_frees_the_server():
    limits = gr.ServerLimits(max_requests=2)
    async with serving(count_down) as (engine, _):
        async with connected("grpc", engine, limits=limits) as client:
            stream = client.real.stream_infer(each([request(client, "m", 101)] * 3))
            first_two = [told(*await anext(stream)) for _ in range(2)]
            assert ("", 101, False) in first_two and "max_requests" in str(first_two)
            await until(lambda: counts(engine).pending + counts(engine).running == 2)
            stream.cancel()
            await until(lambda: counts(engine).cancelled == 2)
            await engine.unload("m", grace=0)
            await engine.load("other", count_down)
            assert await replies(client, *[request(client, "other", 1)] * 2) == [("", 1, False)] * 2


async def test_a_stream_needs_the_key():
    async with serving(count_down) as (engine, _), connected("grpc", engine, api_key="k") as client:
        # It sends nothing, since a client that is refused as it writes tells of that instead.
        (error,) = await asyncio.to_thread(talk, client)
        assert "The API key is missing" in error
        key = {"authorization": "Bearer k"}
        assert await replies(client, request(client, "m", 1), headers=key) == [("", 1, False)]


async def test_the_blocking_client_streams_a_sequence_without_waiting_for_its_steps():
    def running_sum(batch):
        (step,) = batch.requests
        step.state["sum"] = step.state.get("sum", 0) + batch["x"]
        return {"y": step.state["sum"]}

    def step(client, n):
        return request(client, "m", n, sequence_id=5, sequence_start=n == 1, sequence_end=n == 50)

    sequences = gr.SequenceBatching(max_sequence_idle=600)
    config = gr.ModelConfig(max_batch_size=4, sequence_batching=sequences)
    async with serving(running_sum, config) as (engine, _), connected("grpc", engine) as client:
        heard = await asyncio.to_thread(talk, client, *(step(client, n) for n in range(1, 51)))
    assert [value for _, value, _ in heard] == np.arange(1, 51).cumsum().tolist()


async def test_typed_contents_and_bytes_that_are_no_message():
    def typed(datatype, **contents):
        tensor = {"name": "x", "datatype": datatype, "shape": [2], "contents": contents}
        return service_pb2.ModelInferRequest(model_name="m", inputs=[tensor])

    async with serving(lambda batch: dict(batch)) as (engine, _):
        async with gr.grpc_server(engine, port=0) as server:
            async with grpc.aio.insecure_channel(f"{server.host}:{server.port}") as channel:
                infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
                reply = await infer(typed("INT8", int_contents=[-1, 2]))
                assert reply.raw_output_contents == [b"\xff\x02"]
                reply = await infer(typed("BYTES", bytes_contents=[b"a", b""]))
                assert reply.raw_output_contents == [b"\1\0\0\0a\0\0\0\0"]
                raw = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
                for call, words in [
                    (infer(typed("INT8", int_contents=[1, 300])), "INT8 cannot hold"),
                    (infer(typed("FP32", int_contents=[1, 2])), "fp32_contents has 0"),
                    (infer(typed("FP16")), "raw_input_contents"),
                    (raw(b"\xff\xff\xff"), "not a ModelInferRequest"),
                ]:
                    assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
                    assert words in await call.details()


async def test_calls_that_wait_for_a_busy_loop_are_not_cancelled():
    def burst(port):
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            live = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
            calls = [live.future(b"") for _ in range(1500)]
            time.sleep(0.3)
            sent.set()
            return {call.code() for call in calls}

    sent = threading.Event()
    async with gr.Engine() as engine, gr.grpc_server(engine, port=0) as server:
        codes = asyncio.get_running_loop().run_in_executor(None, burst, server.port)
        assert sent.wait(60)  # The loop is busy meanwhile.
        assert await codes == {grpc.StatusCode.OK}


async def test_leaving_the_block_lets_open_calls_finish_and_a_taken_port_is_an_error():
    gate = Gate()
    async with serving(gate, batching()) as (engine, _):
        running = gr.grpc_server(engine, port=0)
        server = await running.__aenter__()
        with pytest.raises(OSError, match=f"127.0.0.1:{server.port}"):
            await gr.grpc_server(engine, port=server.port).__aenter__()
        client = Client(grpc_client, f"127.0.0.1:{server.port}")
        async with client.real:
            call = client.send("m", rows(1))
            await gate.entered()
            leaving = asyncio.create_task(running.__aexit__(None, None, None))
            assert not (await asyncio.wait([leaving, call], timeout=0.1))[0]
            gate.open()
            assert (await call).as_numpy("y").item() == 2
            await leaving


async def test_an_open_stream_is_answered_and_then_ended_when_the_server_stops():
    async def one_then_silence(client):
        yield request(client, "m", 1)
        await asyncio.Event().wait()

    gate = Gate()
    async with serving(gate, batching()) as (engine, _):
        async with gr.grpc_server(engine, port=0, grace=600) as server:
            client = Client(grpc_client, f"127.0.0.1:{server.port}")
            stream = client.real.stream_infer(one_then_silence(client))
            await gate.entered()
            asyncio.get_running_loop().call_later(0.05, gate.open)
        async with client.real:
            assert told(*await anext(stream)) == ("", 2, True)
            with pytest.raises(grpc.RpcError, match="The server is stopping"):
                await anext(stream)


def test_tritonclient_can_be_imported_after_the_server_has_started():
    program = """
import asyncio, sys
import greenroom as gr

async def main():
    assert not {"grpc", "starlette"} & sys.modules.keys()
    async with gr.Engine() as engine, gr.grpc_server(engine, port=0) as server:
        from tritonclient.grpc.aio import InferenceServerClient
        async with InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            print((await client.get_server_metadata()).name)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "greenroom\n"
