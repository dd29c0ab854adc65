"""Tries QuickProtocol before use, since it builds on parts of uvicorn that may change."""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

_REQUEST = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 1\r\n\r\n."
_HEADER = b"content-length", b"4"
_TIMEOUT_SECONDS = 10

log = logging.getLogger("greenroom")


async def http_protocol(shortcut_for: Callable[[Scope], Any]) -> Any:
    """What to give uvicorn as `http`: the quick protocol if it works, or else uvicorn's own."""
    try:
        from greenroom.server.http.uvicorn_protocol import KnownHeads, QuickProtocol

        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await _try_out(partial(QuickProtocol, KnownHeads(lambda scope: _shortcut)))
    except Exception as error:
        log.warning(
            "uvicorn %s does not fit greenroom's HTTP protocol (%r), so it runs its own. That is "
            "slower, and has no limits on headers or stalled clients. uvicorn 0.58 fits.",
            uvicorn.__version__,
            error,
        )
        return "auto"
    return partial(QuickProtocol, KnownHeads(shortcut_for))


async def _try_out(make: Callable[..., Any]) -> None:
    """A request each way, across uvicorn's idle timer, and then a shutdown."""
    from uvicorn.server import ServerState

    config = uvicorn.Config(_app, ws="none", log_config=None, timeout_keep_alive=0)
    protocol = make(config=config, server_state=ServerState(), app_state={})
    near, far = socket.socketpair()
    loop = asyncio.get_running_loop()
    with near:
        near.setblocking(False)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, far)
        try:
            for expected in b"asgi", b"fast":
                await loop.sock_sendall(near, _REQUEST)
                reply = b""
                while not reply.partition(b"\r\n\r\n")[2] and (
                    piece := await loop.sock_recv(near, 1024)
                ):
                    reply += piece
                if not reply.endswith(expected):
                    raise RuntimeError(f"it answered {reply!r}")
                await asyncio.sleep(0.002)
            protocol.shutdown()
            await loop.sock_recv(near, 1)
        finally:
            transport.abort()


async def _app(scope: Scope, receive: Receive, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [_HEADER]})
    await send({"type": "http.response.body", "body": b"asgi"})


async def _shortcut(body: bytes) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
    return 200, [_HEADER], b"fast"
