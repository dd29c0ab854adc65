"""gRPC itself, as grpcio's client sees it: deadlines, flow control, limits and health."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import grpc
import numpy as np
import pytest
import trustme
from grpc import StatusCode
from tritonclient.grpc import service_pb2, service_pb2_grpc

import greenroom as gr
from serving.triton_clients import counts
from support import Gate, batching, serving, until

INFER = "/inference.GRPCInferenceService/ModelInfer"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"  # Each a whole HealthCheckResponse.


def request(x=(1,), name="m"):
    x = np.array(x, np.float32).reshape(-1, 1)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    return service_pb2.ModelInferRequest(
        model_name=name, inputs=[tensor], raw_input_contents=[x.tobytes()]
    )


def echo(batch):
    return dict(batch)


@asynccontextmanager
async def channel_to(engine, *channel_options, **limits):
    async with gr.grpc_server(engine, port=0, limits=gr.ServerLimits(**limits)) as server:
        options = [("grpc.max_receive_message_length", -1), *channel_options]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{server.port}", options) as channel:
            yield channel, service_pb2_grpc.GRPCInferenceServiceStub(channel)


async def test_a_deadline_and_a_cancellation_each_end_their_request():
    gate = Gate()
    async with serving(gate, batching(1)) as (engine, _), channel_to(engine) as (_, stub):
        running = stub.ModelInfer(request())
        await gate.entered()
        assert await stub.ModelInfer(request(), timeout=0.2).code() == StatusCode.DEADLINE_EXCEEDED
        await until(lambda: counts(engine).cancelled == 1)
        running.cancel()
        await until(lambda: counts(engine).cancelled == 2)
        gate.open()
        assert (await stub.ModelInfer(request([3]))).raw_output_contents == [
            np.float32(6).tobytes()
        ]
    assert gate.members == [[1], [3]]


@pytest.mark.parametrize("compression", list(grpc.Compression))
async def test_a_large_message_crosses_whole_and_a_larger_one_fails_alone(compression):
    x = np.arange(2**21, dtype=np.float32) % 1000
    async with serving(echo) as (engine, _):
        async with channel_to(engine, max_body_bytes=2**23 + 100) as (_, stub):
            fits = stub.ModelInfer(request(x), compression=compression)
            too_large = stub.ModelInfer(request([*x, *x[:100]]), compression=compression)
            assert await too_large.code() == StatusCode.RESOURCE_EXHAUSTED
            assert "max_body_bytes" in await too_large.details()
            assert (await fits).raw_output_contents == [x.tobytes()]


async def test_a_status_keeps_its_text_and_an_unknown_method_is_unimplemented():
    async with gr.Engine() as engine, channel_to(engine) as (channel, stub):
        assert "'100% é\\n'" in await stub.ModelInfer(request(name="100% é\n")).details()
        assert await stub.ModelInfer(request(name="é" * 5000)).code() == StatusCode.NOT_FOUND
        assert await channel.unary_unary("/a.B/C")(b"").code() == StatusCode.UNIMPLEMENTED
        for messages in [], [b"", b""]:
            call = channel.stream_unary(INFER)(iter(messages))
            assert "exactly one message" in await call.details()


async def test_metadata_is_bounded():
    async with serving(echo) as (engine, _), channel_to(engine) as (_, stub):
        for size, accepted in (60_000, True), (500_000, False):
            call = stub.ModelInfer(request(), metadata=[("a", "x" * size), ("b-bin", b"\0\xff")])
            assert (await call.code() == StatusCode.OK) is accepted


@pytest.mark.parametrize(
    "message",
    [
        b"\x2a\x00" * 100_000,  # Empty inputs.
        service_pb2.ModelInferRequest(inputs=[{"shape": [1] * 200_000}]).SerializeToString(),
        b"\x3a\x00" * 100_000,  # Empty raw contents.
    ],
    ids=["messages", "numbers", "strings"],
)
async def test_a_message_of_many_tiny_fields_is_refused_unparsed(message):
    async with gr.Engine() as engine, channel_to(engine, max_values=1000) as (channel, _):
        call = channel.unary_unary(INFER)(message)
        assert await call.code() == StatusCode.RESOURCE_EXHAUSTED
        assert "1,000 values" in await call.details()


async def test_a_reader_that_stalls_holds_its_model_back_and_is_then_dropped():
    made = []

    async def endless(batch):
        while True:
            made.append(1)
            yield {"y": np.zeros(2**16, np.float32)}

    fixed_window = "grpc.http2.bdp_probe", 0
    async with serving(endless) as (engine, _):
        async with channel_to(engine, fixed_window, idle_timeout=0.5) as (_, stub):
            await (call := stub.ModelStreamInfer()).write(request())
            await until(lambda: counts(engine).cancelled == 1)
            assert len(made) < 200
            call.cancel()


async def test_a_call_that_sends_nothing_times_out():
    async with gr.Engine() as engine, channel_to(engine, body_timeout=0.2) as (channel, _):
        call = channel.stream_unary(INFER)()
        assert await call.code() == StatusCode.DEADLINE_EXCEEDED
        assert "body_timeout" in await call.details()


async def test_an_idle_connection_is_closed_but_not_one_with_a_call_or_for_its_pings():
    gate = Gate()
    pings = ("grpc.keepalive_time_ms", 50), ("grpc.http2.max_pings_without_data", 0)
    async with serving(gate, batching()) as (engine, _):
        async with channel_to(engine, *pings, idle_timeout=0.2) as (channel, stub):
            call = stub.ModelInfer(request())
            await gate.entered()
            await asyncio.sleep(0.5)
            gate.open()
            assert await call.code() == StatusCode.OK
            await until(lambda: channel.get_state() == grpc.ChannelConnectivity.IDLE)
            assert await stub.ModelInfer(request()).code() == StatusCode.OK


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"])
async def test_a_client_that_does_not_speak_http2_is_dropped(sent):
    limits = gr.ServerLimits(idle_timeout=0.1)
    async with gr.Engine() as engine, gr.grpc_server(engine, port=0, limits=limits) as server:
        reader, writer = await asyncio.open_connection(server.host, server.port)
        writer.write(sent)
        await asyncio.wait_for(reader.read(), 20)
        assert reader.at_eof()
        writer.close()


async def test_health_needs_no_key_and_a_watcher_hears_of_the_stop():
    async with gr.Engine() as engine:
        async with gr.grpc_server(engine, port=0, api_key="k") as server:
            channel = grpc.aio.insecure_channel(f"127.0.0.1:{server.port}")
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            assert await check(b"") == SERVING
            assert await check(b"\n\x1einference.GRPCInferenceService") == SERVING
            assert await check(b"\n\x05other").code() == StatusCode.NOT_FOUND
            watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            assert await watch.read() == SERVING
        assert await watch.read() == NOT_SERVING
        await channel.close()


async def test_triton_grpc_error_makes_a_requests_error_the_streams_status():
    async with serving(echo) as (engine, _), channel_to(engine) as (_, stub):
        sent = iter([request(), request(name="absent")])
        call = stub.ModelStreamInfer(sent, metadata=[("triton_grpc_error", "true")])
        assert (await call.read()).infer_response.model_name == "m"
        assert await call.code() == StatusCode.NOT_FOUND


async def test_a_call_that_outlasts_the_grace_is_told_so():
    gate = Gate()
    async with serving(gate, batching()) as (engine, _):
        async with gr.grpc_server(engine, port=0, grace=0.05) as server:
            channel = grpc.aio.insecure_channel(f"127.0.0.1:{server.port}")
            call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request())
            await gate.entered()
        gate.open()
        assert await call.code() == StatusCode.UNAVAILABLE
        assert "The server stopped" in await call.details()
        await channel.close()


async def test_tls():
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    trust, x = grpc.ssl_channel_credentials(authority.cert_pem.bytes()), np.ones(2**19, np.float32)
    async with serving(echo) as (engine, _), gr.grpc_server(engine, port=0, ssl=context) as server:
        async with grpc.aio.secure_channel(address := f"127.0.0.1:{server.port}", trust) as channel:
            reply = await service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request(x))
            assert reply.raw_output_contents == [x.tobytes()]
        async with grpc.aio.insecure_channel(address) as channel:
            assert await channel.unary_unary(INFER)(b"").code() == StatusCode.UNAVAILABLE
