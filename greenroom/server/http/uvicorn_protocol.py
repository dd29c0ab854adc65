"""uvicorn's HTTP protocol, made quicker for small requests, and with limits on a connection."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from greenroom.server.app import Shortcut

_OK = b"HTTP/1.1 200 "
_BLANK_LINE = b"\r\n\r\n"
_MAX_HEADS = 1024
_MAX_KNOWN_HEAD_BYTES = 2048
_MAX_HEAD_BYTES = 2**16  # uvicorn has no limit of its own.
_NOT_PLAIN = {b"transfer-encoding", b"expect", b"upgrade"}
_H2C_OFFER = re.compile(rb"\r\nupgrade:[ \t]*h2c(?=\r\n)", re.IGNORECASE)
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_PATIENCE_SECONDS = 75
_LOOKS = 5  # In that time. A timer for each request would cost too much.


class KnownHeads(dict[bytes, tuple[int, Shortcut]]):
    """Request heads that uvicorn has parsed, each with its body's length and what answers it."""

    def __init__(self, shortcut_for: Callable[[Scope], Shortcut | None]) -> None:
        self._shortcut_for = shortcut_for

    def learn(self, head: bytes, body_length: int, scope: Scope) -> None:
        given = dict(scope["headers"])
        if (
            given.get(b"content-length") == b"%d" % body_length
            and _NOT_PLAIN.isdisjoint(given)
            and (shortcut := self._shortcut_for(scope))
        ):
            if len(self) >= _MAX_HEADS:
                self.clear()
            self[head] = body_length, shortcut


class QuickProtocol(HttpToolsProtocol):
    """Clients repeat their request heads, and parsing and ASGI are much of a small request's cost.

    So a read that is exactly a known head and its body, on an idle connection, goes straight to
    its route. All else is uvicorn's.
    """

    def __init__(self, heads: KnownHeads, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._heads = heads
        self._messages = 0
        self._mid_message = False
        self._unparsed = 0  # The bytes of the reads since one that ended a head or held body.
        self._answering: asyncio.Task[None] | None = None
        self._pipelined = b""
        self._stalled_looks = 0
        self._unsent = 0  # At the last look.
        self._stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self.transport = cast(asyncio.Transport, _JoiningTransport(transport, self.loop))
        self._next_look = self.loop.call_later(_PATIENCE_SECONDS / _LOOKS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._next_look.cancel()
        if self._answering is not None:
            self._answering.cancel()

    def data_received(self, data: bytes) -> None:
        if self._answering is not None:
            self._pipelined += data
            self.flow.pause_reading()
            return
        idle = (not self.cycle or self.cycle.response_complete) and not self._mid_message
        end = data.find(_BLANK_LINE, 0, _MAX_KNOWN_HEAD_BYTES) if idle else -1
        if end < 0 or self.flow.write_paused:
            self._parse(data)
            return
        head, body = data[:end], data[end + len(_BLANK_LINE) :]
        if (known := self._heads.get(head)) and known[0] == len(body):
            self._answering = self.loop.create_task(self._answer(known[1], body))
            return
        self._messages = 0
        self._parse(data)
        whole = self._messages == 1 and not self._mid_message
        if whole and self.cycle.keep_alive and not self._socket.is_closing():
            self._heads.learn(head, len(body), cast(Scope, self.scope))

    def on_message_begin(self) -> None:
        self._mid_message = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._unparsed = self._stalled_looks = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._mid_message = False
        self._messages += 1
        super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        """`_look` does its job. uvicorn's timer sees no shortcut, and any byte stops it."""

    def shutdown(self) -> None:
        self._stopping = True
        if self._answering is None:
            super().shutdown()

    def _look(self) -> None:
        """Drops a client that keeps the server waiting: for a whole head, or to read its reply."""
        unsent, before = self._socket.get_write_buffer_size(), self._unsent
        working = self._answering or (self.cycle and not self.cycle.response_complete)
        stalled = unsent == before and (unsent or not working)
        self._unsent, self._stalled_looks = unsent, self._stalled_looks + 1 if stalled else 0
        if self._stalled_looks > _LOOKS:
            self._socket.abort()
        else:
            self._next_look = self.loop.call_later(_PATIENCE_SECONDS / _LOOKS, self._look)

    def _parse(self, data: bytes) -> None:
        # Java's client and `curl --http2` offer HTTP/2, and httptools would then drop the body.
        if not self._mid_message and data.find(b"h2c", 0, end := data.find(_BLANK_LINE) + 2) > 0:
            data = _H2C_OFFER.sub(b"", data[:end]) + data[end:]
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _MAX_HEAD_BYTES and not self._socket.is_closing():
            self.send_400_response(f"The headers hold more than {_MAX_HEAD_BYTES:,} bytes.")

    async def _answer(self, shortcut: Shortcut, body: bytes) -> None:
        status, headers, body = await shortcut(body)
        self._answering, self._stalled_looks = None, 0
        if self._socket.is_closing():
            return
        if self._stopping:
            headers.append((b"connection", b"close"))
        lines = b"\r\n".join(map(b": ".join, headers))
        self._socket.write(b"".join((STATUS_LINE[status], lines, _BLANK_LINE, body)))
        if self._stopping:
            self._socket.close()
        elif data := self._pipelined:
            self._pipelined = b""
            self.flow.resume_reading()
            self.data_received(data)


class _JoiningTransport:
    """Sends a head with its body. A second write costs a small request a tenth of its time."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._head: bytes | None = None
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if (head := self._head) is not None:
            self._head = None
            self._transport.writelines((head, data))
        elif data[: len(_OK)] == _OK:
            self._head = data
            self._loop.call_soon(self._flush)  # In case no body follows.
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        if self._head is not None:
            head, self._head = self._head, None
            if not self.is_closing():
                self._transport.write(head)
