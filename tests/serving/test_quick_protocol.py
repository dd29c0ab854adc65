"""The HTTP protocol of `greenroom serve`: a repeated head skips ASGI, and nothing else changes."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager
from functools import partial

import httpx

import greenroom as gr
from greenroom.serving.uvicorn_protocol import KnownHeads, QuickProtocol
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
    """A connection's first request is always uvicorn's, and the second is learned."""
    gate.open(2)
    for _ in range(2):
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
            assert (client.head, server.through_asgi) == (first_head, 2)
            status, error = await client.ask(post(body(1).replace(b"32", b"99")))
            assert status == 400 and "FP99" in error
            await engine.unload("m")
            assert (await client.ask(post(body(1))))[0] == 404
            assert server.through_asgi == 2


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
                await teach(staying, gate)
                leaving.send(post(body(2)))
                await gate.entered()
                assert (await staying.ask(post(body(3))))[0] == 429
                assert b"retry-after: 1" in staying.head
                leaving.writer.close()
                await until(lambda: counts(engine).cancelled == 1)
                gate.open()
                assert await staying.ask(post(body(3))) == (200, 6)
    assert server.through_asgi == 3


async def test_a_request_outlasts_the_idle_timer_and_an_idle_connection_does_not():
    gate = Gate()
    async with serving(gate, batching()) as (engine, _):
        async with Server(engine).listening(timeout_keep_alive=0.5) as address:
            async with connection(address) as client:
                await teach(client, gate)
                client.send(post(body(2)))
                await asyncio.sleep(0.7)
                gate.open()
                assert await client.reply() == (200, 4)
                assert await asyncio.wait_for(client.reader.read(), 20) == b""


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
