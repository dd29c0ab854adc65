"""HTTP/1 for an ASGI app."""

import asyncio
import logging
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp, Message, Scope

from greenroom.server.limits import ServerLimits
from greenroom.server.transport.connections import Connection
from greenroom.server.transport.library import Http1Body, Http1Request, HTTPunkError, http1_server

_ASGI = {"version": "3.0", "spec_version": "2.4"}
_DISCONNECT = {"type": "http.disconnect"}
_REQUESTS_IN_A_TURN = 32

log = logging.getLogger("greenroom")


class AsgiSession:
    """Answers a connection's requests one after another."""

    def __init__(self, app: ASGIApp, limits: ServerLimits, connection: Connection) -> None:
        self._app = app
        self._limits = limits
        self._connection = connection
        self._server = http1_server(connection, limits.idle_timeout)

    async def run(self) -> None:
        answered = 0
        async with self._server as server:
            while (request := await server.accept()) is not None:
                exchange = Exchange(request, self._connection)
                try:
                    await self._app(self._scope(request), exchange.receive, exchange.send)
                except Exception:
                    if not self._connection.closed.is_set():
                        log.exception("A request failed unexpectedly")
                    if not exchange.has_started:
                        with suppress(HTTPunkError):
                            await request.respond(500)
                    return
                if not exchange.has_ended:
                    return
                if exchange.has_body_left and not await exchange.skip_body(self._limits):
                    return
                del exchange, request  # An idle connection keeps no reply.
                # A client that sends without waiting would otherwise keep the loop.
                if not (answered := answered + 1) % _REQUESTS_IN_A_TURN:
                    await asyncio.sleep(0)

    async def stop(self) -> None:
        await self._server.graceful_shutdown()

    def _scope(self, request: Http1Request) -> Scope:
        path, _, query = request.target.partition("?")
        if not path.startswith("/"):  # The form that is sent to a proxy.
            path = urlsplit(path).path
        return {
            "type": "http",
            "asgi": _ASGI,
            "http_version": "1.1",
            "method": request.method,
            "scheme": "https" if self._connection.is_tls else "http",
            "path": unquote(path) if "%" in path else path,
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "root_path": "",
            "headers": request.headers.raw_items(),
            "client": self._connection.client,
            "server": self._connection.server,
        }


class Exchange:
    """ASGI's `receive` and `send` for one request."""

    has_started = has_ended = False
    has_body_left = True
    _is_reading = False
    _stream: Http1Body | None = None
    _start: Message

    def __init__(self, request: Http1Request, connection: Connection) -> None:
        self._request = request
        self._connection = connection
        self._chunks = request.aiter_bytes()
        self._unread = request.content_length or -1  # Below zero, only the end shows the length.

    async def receive(self) -> Message:
        if not self.has_body_left:
            await self._connection.closed.wait()
            return _DISCONNECT
        self._is_reading = True
        try:
            chunk = await anext(self._chunks, None)
            self._unread -= len(chunk or b"")
            if chunk is not None and self._unread:
                return {"type": "http.request", "body": chunk, "more_body": True}
            await anext(self._chunks, None)
        except (HTTPunkError, OSError):
            self._connection.close()
            return _DISCONNECT
        self.has_body_left = False
        return {"type": "http.request", "body": chunk or b""}

    async def send(self, message: Message) -> None:
        """The head waits for the first piece of the body, so that a small reply is one write."""
        if message["type"] == "http.response.start":
            if self.has_started:
                raise ConnectionAbortedError("The reply has already begun.")
            self._start = message
            return
        request, body, more = self._request, message.get("body", b""), message.get("more_body")
        try:
            if self._stream is None:
                status, headers = self._start["status"], self._start.get("headers")
                self.has_started = True
                if not more:
                    await request.respond(status, headers=headers, body=body)
                    self.has_ended = True
                    return
                self._stream = await request.send_response(
                    status, headers=headers, detect_eof=False
                )
            if body or not more:
                await self._stream.send_data(body, end_stream=not more)
            self.has_ended = not more
        except HTTPunkError as error:
            raise ConnectionResetError from error

    async def skip_body(self, limits: ServerLimits) -> bool:
        """After an early reply, such as a refusal. True if the connection can serve another."""
        if not self._is_reading and "expect" in self._request.headers:
            return False  # The client may or may not go on to send it.
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.body_timeout):
                while (await self.receive()).get("more_body"):
                    pass
        return not self.has_body_left
