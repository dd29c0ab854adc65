"""The HTTP/1 server of `greenroom serve`, and its limits on a connection."""

import asyncio
import gzip
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import httpx
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import greenroom as gr
from greenroom.server.http.listener import bind
from greenroom.server.transport.asgi import AsgiSession
from greenroom.server.transport.connections import Listener
from serving.triton_clients import counts
from support import Gate, batching, serving, until


def body(value):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [value]}
    return json.dumps({"inputs": [tensor]}).encode()


def post(content, *headers):
    lines = ["POST /v2/models/m/infer HTTP/1.1", "host: t", f"content-length: {len(content)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode() + content


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.send = writer.write

    async def reply(self):
        """The status, and the output's value or the error. The head is kept."""
        self.head = await self.reader.readuntil(b"\r\n\r\n")
        length = int(self.head.split(b"content-length: ")[1].split()[0])
        reply = json.loads(await self.reader.readexactly(length))
        return int(self.head.split()[1]), reply.get("error") or reply["outputs"][0]["data"][0]

    async def ask(self, request):
        self.send(request)
        return await self.reply()


@asynccontextmanager
async def listening(app, limits=None):
    limits = limits or gr.ServerLimits()
    listener = Listener(partial(AsgiSession, app, limits), limits)
    await listener.start(bound := bind("127.0.0.1", 0), None)
    try:
        yield f"127.0.0.1:{bound.getsockname()[1]}"
    finally:
        await listener.close(20)


def served(engine, **options):
    return listening(gr.inference_app(engine, **options), options.get("limits"))


@asynccontextmanager
async def connection(address):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    try:
        yield Connection(reader, writer)
    finally:
        writer.close()


def double(batch):
    return {"y": batch["x"] * 2}


async def test_a_wrong_key_a_large_body_and_an_encoding_leave_the_connection_usable():
    key, limits = "authorization: Bearer k", gr.ServerLimits(max_body_bytes=200)
    async with serving(double) as (engine, _):
        async with served(engine, api_key="k", limits=limits) as address:
            async with connection(address) as client:
                for request, status in [
                    (post(body(1), key), 200),
                    (post(body(1), "authorization: Bearer j"), 401),
                    (post(body(1)), 401),
                    (post(body(1).ljust(201), key), 413),
                    (post(gzip.compress(body(1)), key, "content-encoding: gzip"), 200),
                    (post(body(1), key).replace(b"POST", b"PUT"), 405),
                ]:
                    assert [(await client.ask(request))[0] for _ in range(4)] == [status] * 4


async def test_requests_may_be_cut_anywhere_or_sent_without_waiting():
    gate = Gate()
    async with serving(gate, batching()) as (engine, _), served(engine) as address:
        async with connection(address) as client:
            client.send(post(body(2)))
            await gate.entered()
            client.send(post(body(3)) + post(body(4)))
            await asyncio.sleep(0.01)
            gate.open()
            assert [await client.reply() for _ in range(3)] == [(200, 4), (200, 6), (200, 8)]
            whole = post(body(5))
            for cut in range(1, len(whole), 7):
                client.send(whole[:cut])
                await asyncio.sleep(0.002)
                assert await client.ask(whole[cut:]) == (200, 10)
            # A body that looks like a known request is still a body.
            client.send(post(whole).removesuffix(whole))
            await asyncio.sleep(0.01)
            assert (await client.ask(whole))[0] == 400


async def test_headers_that_never_end_are_refused_but_a_long_body_is_not():
    async with serving(double) as (engine, _), served(engine) as address:
        async with connection(address) as client:
            assert await client.ask(post(body(1).ljust(2**20))) == (200, 2)
            client.send(b"GET /v2 HTTP/1.1\r\ncookie: ".ljust(2**16 + 1, b"a"))
            assert (await client.reader.read()).startswith(b"HTTP/1.1 431")


async def test_a_client_that_leaves_cancels_its_request_and_frees_its_place():
    gate, limits = Gate(), gr.ServerLimits(max_requests=1)
    async with serving(gate, batching()) as (engine, _):
        async with served(engine, limits=limits) as address:
            async with connection(address) as leaving, connection(address) as staying:
                leaving.send(post(body(2)))
                await gate.entered()
                assert (await staying.ask(post(body(3))))[0] == 429
                assert b"retry-after: 1" in staying.head
                leaving.writer.close()
                await until(lambda: counts(engine).cancelled == 1)
                gate.open()
                assert await staying.ask(post(body(3))) == (200, 6)


async def test_slow_requests_keep_their_connections_and_stalled_clients_do_not():
    gate, limits = Gate(), gr.ServerLimits(idle_timeout=0.5, body_timeout=0.5)
    async with serving(gate, batching()) as (engine, _), AsyncExitStack() as stack:
        address = await stack.enter_async_context(served(engine, limits=limits))

        async def having_sent(data):
            (client := await stack.enter_async_context(connection(address))).send(data)
            return client

        slow = await having_sent(post(body(2)))
        refused = post(body(1), "content-encoding: br")[:-1]
        stalled = [await having_sent(data) for data in (b"", b"GET /v2 HT", refused)]
        heard = [await asyncio.wait_for(client.reader.read(), 20) for client in stalled]
        assert [said[9:12] for said in heard] == [b"", b"", b"415"]
        gate.open()
        assert await slow.reply() == (200, 4)
        assert await asyncio.wait_for(slow.reader.read(), 20) == b""


async def test_a_client_that_stops_reading_is_dropped():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        try:
            while True:
                await send({"type": "http.response.body", "body": bytes(2**20), "more_body": True})
        except OSError:
            freed.set()

    freed = asyncio.Event()
    async with listening(app, gr.ServerLimits(idle_timeout=0.3)) as address:
        async with connection(address) as client:
            client.send(post(b""))
            await asyncio.wait_for(freed.wait(), 20)


async def test_an_offer_of_http2_is_declined_and_its_body_is_kept():
    offer = "Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AAMAAABk", "Upgrade: h2c"
    async with serving(double) as (engine, _), served(engine) as address:
        async with connection(address) as client:
            client.send(post(body(1), *offer).removesuffix(body(1)))
            await asyncio.sleep(0.01)
            assert await client.ask(body(1)) == (200, 2)
            for value in 2, 3:
                assert await client.ask(post(body(value), *offer)) == (200, 2 * value)


async def test_a_request_joins_its_callers_trace_and_no_other():
    (provider := TracerProvider()).add_span_processor(
        SimpleSpanProcessor(spans := InMemorySpanExporter())
    )
    parents = [f"traceparent: 00-{trace:032x}-{9:016x}-01" for trace in (1, 1, 2, 2)]
    async with serving(double) as (engine, _), served(engine) as address:
        with gr.record_spans(provider):
            async with connection(address) as client:
                for parent in parents:
                    assert await client.ask(post(body(1), parent)) == (200, 2)
    joined = [s.context.trace_id for s in spans.get_finished_spans() if s.context.trace_id < 3]
    assert (sorted(set(joined)), joined.count(1)) == ([1, 2], joined.count(2))


async def test_connections_past_the_limit_are_closed_until_one_is_free(caplog):
    limits = gr.ServerLimits(max_connections=1)
    async with serving(double) as (engine, _), served(engine, limits=limits) as address:
        async with connection(address) as first, connection(address) as second:
            assert await second.reader.read() == b"" and "max_connections" in caplog.text
            assert await first.ask(post(body(1), "connection: close")) == (200, 2)
            assert await first.reader.read() == b""
        await asyncio.sleep(0.05)
        async with connection(address) as third:
            assert await third.ask(post(body(2))) == (200, 4)


async def test_a_chunked_body_and_one_that_waits_for_leave_are_read():
    chunked = post(b"").replace(b"content-length: 0", b"transfer-encoding: chunked")
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in (body(1)[:9], body(1)[9:], b""))
    async with serving(double) as (engine, _), served(engine) as address:
        async with connection(address) as client:
            assert await client.ask(chunked + chunks) == (200, 2)
            client.send(post(body(2), "expect: 100-continue").removesuffix(body(2)))
            assert (await client.reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
            assert await client.ask(body(2)) == (200, 4)


async def test_stopping_answers_the_request_in_hand_and_then_closes():
    gate = Gate()
    async with serving(gate, batching()) as (engine, _):
        running = served(engine)
        address = await running.__aenter__()
        async with connection(address) as client, connection(address) as idle:
            client.send(post(body(2)))
            await gate.entered()
            stopping = asyncio.create_task(running.__aexit__(None, None, None))
            assert await idle.reader.read() == b""
            gate.open()
            assert await client.reply() == (200, 4)
            assert b"connection: close" in client.head and await client.reader.read() == b""
            await stopping


async def test_a_reply_may_come_in_pieces_and_one_to_head_has_no_body():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] == "/late":
            await send({"type": "http.response.body", "more_body": True})
            await head_seen.wait()
        await send({"type": "http.response.body", "body": b"HTTP/1.1 200 "})

    head_seen = asyncio.Event()
    async with listening(app) as address:
        async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as client:
            assert (await client.get("/")).text == "HTTP/1.1 200 "
            assert (await client.head("/", headers={"connection": "close"})).status_code == 200
            async with client.stream("GET", "/late") as response:
                head_seen.set()
                assert await response.aread() == b"HTTP/1.1 200 "
