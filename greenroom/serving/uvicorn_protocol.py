"""uvicorn's HTTP protocol, made quicker for small requests."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from greenroom.serving.app import Shortcut

_OK = b"HTTP/1.1 200 "
_BLANK_LINE = b"\r\n\r\n"
_MAX_HEADS = 1024
_MAX_KNOWN_HEAD_BYTES = 2048
_MAX_HEAD_BYTES = 2**16  # uvicorn has no limit of its own.
_NOT_PLAIN = {b"transfer-encoding", b"expect", b"upgrade"}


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
        self._used = False  # By a shortcut, since uvicorn's idle timer was set.
        self._stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self.transport = cast(asyncio.Transport, _JoiningTransport(transport, self.loop))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._answering is not None:
            self._answering.cancel()

    def data_received(self, data: bytes) -> None:
        if self._answering is not None:
            self._pipelined += data
            self.flow.pause_reading()
            return
        # With no cycle, the connection is new, and has no idle timer yet.
        idle = self.cycle and self.cycle.response_complete and not self._mid_message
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
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._mid_message = False
        self._messages += 1
        super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        if self._socket.is_closing() or not (self._used or self._answering):
            super().timeout_keep_alive_handler()
            return
        self._used = False
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def shutdown(self) -> None:
        self._stopping = True
        if self._answering is None:
            super().shutdown()

    def _parse(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _MAX_HEAD_BYTES and not self._socket.is_closing():
            self.send_400_response(f"The headers hold more than {_MAX_HEAD_BYTES:,} bytes.")

    async def _answer(self, shortcut: Shortcut, body: bytes) -> None:
        status, headers, body = await shortcut(body)
        self._answering, self._used = None, True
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
