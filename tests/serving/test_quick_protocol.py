"""The HTTP protocol of `greenroom serve`: a repeated head skips ASGI, and nothing else changes."""

import asyncio
import gzip
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

import greenroom as gr
from greenroom.server.http import uvicorn_protocol
from greenroom.server.http.uvicorn_protocol import KnownHeads, QuickProtocol
from greenroom.server.run.protocol_check import http_protocol
from serving.live import listening
from serving.triton_clients import counts
from support import Gate, batching, serving, until

AS_IN_SERVE = {"date_header": False, "server_header": False}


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


class Server:
    """Counts the requests that come through ASGI."""

    def __init__(self, engine, **options):
        self.app = gr.inference_app(engine, **options)
        self.through_asgi = 0

    async def __call__(self, scope, receive, send):
        self.through_asgi += 1
        await self.app(scope, receive, send)

    def listening(self, **settings):
        protocol = partial(QuickProtocol, KnownHeads(self.app.shortcut))
        return listening(self, http=protocol, lifespan="off", **settings | AS_IN_SERVE)


@asynccontextmanager
async def connection(address):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    try:
        yield Connection(reader, writer)
    finally:
        writer.close()


async def teach(client, gate):
    gate.open(1)
    assert await client.ask(post(body(1))) == (200, 2)
    await gate.entered()


def double(batch):
    return {"y": batch["x"] * 2}


async def test_a_repeated_head_gets_the_same_replies_and_errors_without_asgi():
    async with serving(double) as (engine, _), (server := Server(engine)).listening() as address:
        async with connection(address) as client:
            assert await client.ask(post(body(1))) == (200, 2)
            first_head = client.head
            for value in 2, 3, 4:
                assert await client.ask(post(body(value))) == (200, 2 * value)
            assert (client.head, server.through_asgi) == (first_head, 1)
            status, error = await client.ask(post(body(1).replace(b"32", b"99")))
            assert status == 400 and "FP99" in error
            await engine.unload("m")
            assert (await client.ask(post(body(1))))[0] == 404
            assert server.through_asgi == 1


async def test_a_wrong_key_a_large_body_and_an_encoding_never_skip_their_checks():
    key, limits = "authorization: Bearer k", gr.ServerLimits(max_body_bytes=200)
    async with serving(double) as (engine, _):
        async with Server(engine, api_key="k", limits=limits).listening() as address:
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
    async with serving(gate, batching()) as (engine, _), Server(engine).listening() as address:
        async with connection(address) as client:
            await teach(client, gate)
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
    async with serving(double) as (engine, _), Server(engine).listening() as address:
        async with connection(address) as client:
            assert await client.ask(post(body(1).ljust(2**20))) == (200, 2)
            client.send(b"GET /v2 HTTP/1.1\r\ncookie: ".ljust(2**16 + 1, b"a"))
            assert (await client.reader.read()).endswith(b"more than 65,536 bytes.")


async def test_a_client_that_leaves_cancels_its_request_and_frees_its_place():
    gate, limits = Gate(), gr.ServerLimits(max_requests=1)
    async with serving(gate, batching()) as (engine, _):
        async with (server := Server(engine, limits=limits)).listening() as address:
            async with connection(address) as leaving, connection(address) as staying:
                await teach(leaving, gate)
                leaving.send(post(body(2)))
                await gate.entered()
                assert (await staying.ask(post(body(3))))[0] == 429
                assert b"retry-after: 1" in staying.head
                leaving.writer.close()
                await until(lambda: counts(engine).cancelled == 1)
                gate.open()
                assert await staying.ask(post(body(3))) == (200, 6)
    assert server.through_asgi == 1


async def test_slow_requests_keep_their_connections_and_stalled_clients_do_not(monkeypatch):
    monkeypatch.setattr(uvicorn_protocol, "_PATIENCE_SECONDS", 0.5)
    gate = Gate()
    async with serving(gate, batching()) as (engine, _), AsyncExitStack() as stack:
        address = await stack.enter_async_context(Server(engine).listening(timeout_keep_alive=0))

        async def having_sent(data):
            (client := await stack.enter_async_context(connection(address))).send(data)
            return client

        await teach(quick := await having_sent(b""), gate)
        quick.send(post(body(2)))
        through_asgi = await having_sent(post(body(3), "x: y"))
        refused = post(body(1), "content-encoding: br")[:-1]
        stalled = [await having_sent(data) for data in (b"", b"GET /v2 HT", refused)]
        heard = [await asyncio.wait_for(client.reader.read(), 20) for client in stalled]
        assert [said[9:12] for said in heard] == [b"", b"", b"415"]
        gate.open()
        assert [await quick.reply(), await through_asgi.reply()] == [(200, 4), (200, 6)]
        assert await asyncio.wait_for(quick.reader.read(), 20) == b""


async def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for _ in range(2):  # The second waits until the first has gone.
            await send({"type": "http.response.body", "body": bytes(2**25), "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        freed.set()

    monkeypatch.setattr(uvicorn_protocol, "_PATIENCE_SECONDS", 0.3)
    freed, protocol = asyncio.Event(), partial(QuickProtocol, KnownHeads(lambda scope: None))
    async with listening(app, http=protocol, lifespan="off") as address:
        async with connection(address) as client:
            client.send(post(b""))
            await asyncio.wait_for(freed.wait(), 20)


async def test_an_offer_of_http2_is_declined_and_its_body_is_kept():
    offer = "Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AAMAAABk", "Upgrade: h2c"
    async with serving(double) as (engine, _), Server(engine).listening() as address:
        async with connection(address) as client:
            client.send(post(body(1), *offer).removesuffix(body(1)))
            await asyncio.sleep(0.01)
            assert await client.ask(body(1)) == (200, 2)
            for value in 2, 3:
                assert await client.ask(post(body(value), *offer)) == (200, 2 * value)


async def test_both_ways_join_the_callers_trace_and_no_other():
    (provider := TracerProvider()).add_span_processor(
        SimpleSpanProcessor(spans := InMemorySpanExporter())
    )
    parents = [f"traceparent: 00-{trace:032x}-{9:016x}-01" for trace in (1, 1, 2, 2)]
    async with serving(double) as (engine, _), (server := Server(engine)).listening() as address:
        with gr.record_spans(provider):
            async with connection(address) as client:
                for parent in parents:
                    assert await client.ask(post(body(1), parent)) == (200, 2)
    joined = [s.context.trace_id for s in spans.get_finished_spans() if s.context.trace_id < 3]
    assert (sorted(set(joined)), joined.count(1), server.through_asgi) == (
        [1, 2],
        joined.count(2),
        2,
    )


@pytest.mark.parametrize("change", [None, "a part has gone", "its idle timer has a new name"])
async def test_a_uvicorn_that_does_not_fit_runs_its_own_protocol(change, monkeypatch, caplog):
    if change == "a part has gone":
        monkeypatch.delattr(HttpToolsProtocol, "shutdown")
    elif change:
        monkeypatch.delattr(QuickProtocol, "timeout_keep_alive_handler")
    chosen = await http_protocol(lambda scope: None)
    assert (chosen == "auto") == ("does not fit" in caplog.text) == bool(change)


async def test_stopping_answers_the_request_in_hand_and_then_closes():
    gate = Gate()
    async with serving(gate, batching()) as (engine, _):
        running = Server(engine).listening()
        address = await running.__aenter__()
        async with connection(address) as client, connection(address) as idle:
            await teach(client, gate)
            client.send(post(body(2)))
            await gate.entered()
            stopping = asyncio.create_task(running.__aexit__(None, None, None))
            assert await idle.reader.read() == b""
            gate.open()
            assert await client.reply() == (200, 4)
            assert b"connection: close" in client.head and await client.reader.read() == b""
            await stopping


async def test_a_head_that_is_held_for_its_body_is_sent_without_one():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] == "/late":
            await head_seen.wait()
        await send({"type": "http.response.body", "body": b"HTTP/1.1 200 "})

    head_seen = asyncio.Event()
    protocol = partial(QuickProtocol, KnownHeads(lambda scope: None))
    async with listening(app, http=protocol, lifespan="off") as address:
        async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as client:
            assert (await client.get("/")).text == "HTTP/1.1 200 "
            assert (await client.head("/", headers={"connection": "close"})).status_code == 200
            async with client.stream("GET", "/late") as response:
                head_seen.set()
                assert await response.aread() == b"HTTP/1.1 200 "
