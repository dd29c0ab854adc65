"""gRPC's calls over HTTP/2: messages, deadlines, cancellation and statuses."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from struct import Struct
from time import monotonic
from urllib.parse import quote

from greenroom.server.errors import (
    BodyTimeout,
    ClientGone,
    TooLarge,
    error_reply,
)
from greenroom.server.http.compression import WINDOW_BITS, inflate
from greenroom.server.http.disconnect import Interruptible
from greenroom.server.limits import Capacity, ServerLimits
from greenroom.server.transport.connections import LINGER_SECONDS, PIECE_BYTES, Connection
from greenroom.server.transport.library import (
    HeaderMap,
    Http2Body,
    Http2Request,
    HTTPunkError,
    http2_server,
)
from greenroom.triton.errors import AlreadyExists, CancelledByModel, NotSupported, UnknownFailure
from greenroom_actors.core.errors import InvalidRequest, QueueFull, QueueTimeout, Unavailable

Method = Callable[["GrpcCall"], Awaitable[None]]
"""Reads a call's messages and writes its replies. What it raises becomes the status."""

_CODES = {
    400: "3",  # INVALID_ARGUMENT
    401: "16",  # UNAUTHENTICATED
    403: "7",  # PERMISSION_DENIED
    404: "5",  # NOT_FOUND
    408: "4",  # DEADLINE_EXCEEDED
    413: "8",  # RESOURCE_EXHAUSTED
    429: "8",
    501: "12",  # UNIMPLEMENTED
    503: "14",  # UNAVAILABLE
    504: "4",
}
_OWN_CODES: dict[type, str] = {CancelledByModel: "1", UnknownFailure: "2", AlreadyExists: "6"}
_INTERNAL = "13"
_CANCEL = 8  # HTTP/2's code, for a stream that is reset.
_HEAD = {"content-type": "application/grpc", "grpc-accept-encoding": "identity,deflate,gzip"}
_HEADERS, _OK = HeaderMap(_HEAD.items()), HeaderMap([("grpc-status", "0")])
_PREFIX = Struct(">BI")  # Before each message: whether it is compressed, and its length.
_TIMEOUT = re.compile(rb"(\d{1,12})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_DETAILS_BYTES = 2400  # Escaped, that stays within the 8 KiB of headers that clients take.
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class GrpcDispatcher:
    """Runs the calls of all of a server's connections, each with the method that its path names."""

    def __init__(self, methods: Mapping[str, Method], capacity: Capacity) -> None:
        self._methods = methods
        self._capacity = capacity
        self._open_calls = 0
        self.limits = capacity.limits
        self.max_calls = min(self.limits.max_requests + self.limits.max_connections, 2**30)

    async def answer(self, request: Http2Request) -> None:
        call = GrpcCall(request, self._capacity)
        self._open_calls += 1
        try:
            if not request.headers.get("content-type", b"").startswith(b"application/grpc"):
                await request.respond(415, body=b"This port serves only gRPC.")
                return
            if (method := self._methods.get(request.path or "")) is None:
                raise NotSupported(f"There is no method {request.path!r:.200}.")
            if self._open_calls > self.max_calls:
                raise QueueFull(
                    f"The server has {self.max_calls:,} calls open, which is max_requests and "
                    "max_connections together. Try again later, or raise the limits."
                )
            with _CallWatch(request, call, self.limits):
                if (timeout := request.headers.get("grpc-timeout")) is None:
                    await method(call)
                else:
                    await _by_deadline(timeout, method, call)
            await call.end(_OK)
        except (ClientGone, HTTPunkError):
            pass
        except asyncio.CancelledError:
            await call.fail(Unavailable("The server stopped before the call had finished."))
            raise
        except Exception as error:
            await call.fail(error)
        finally:
            self._open_calls -= 1


async def _by_deadline(timeout: bytes, method: Method, call: "GrpcCall") -> None:
    if not (found := _TIMEOUT.fullmatch(timeout)):
        raise InvalidRequest(f"grpc-timeout is {timeout!r:.80}, which is no number and unit.")
    try:
        async with asyncio.timeout(int(found[1]) * _SECONDS[found[2]]) as deadline:
            await method(call)
    except TimeoutError:
        if deadline.expired():
            raise QueueTimeout("Deadline Exceeded") from None  # The words of gRPC's own clients.
        raise


class _CallWatch(Interruptible):
    """Ends a call that its client resets, or keeps waiting. A timer for each wait costs more."""

    def __init__(self, request: Http2Request, call: "GrpcCall", limits: ServerLimits) -> None:
        self._request = request
        self._call = call
        self._limits = limits

    async def until(self) -> None:
        call, limits, self.error = self._call, self._limits, ClientGone
        while (now := monotonic()) - (call.writing_since or now) < limits.idle_timeout:
            left = min(
                (call.writing_since or now) + limits.idle_timeout - now,
                (call.reading_since or now) + limits.body_timeout - now,
            )
            if left <= 0:
                self.error = BodyTimeout(
                    f"The message did not come within {limits.body_timeout:g} s, which is "
                    "body_timeout. Send it faster, or raise the limit."
                )
                return
            try:
                async with asyncio.timeout(left) as waiting:
                    await self._request.reset_received()
            except (HTTPunkError, OSError):
                pass
            if not waiting.expired():
                return
        await self._request.reset(_CANCEL)


class GrpcSession:
    """Starts a task for each call of a connection, and closes it once it has been idle for long."""

    def __init__(self, dispatcher: GrpcDispatcher, connection: Connection) -> None:
        self._dispatcher = dispatcher
        self._connection = connection
        self._server = http2_server(connection, dispatcher.max_calls)
        self._loop = asyncio.get_running_loop()
        self._calls: set[asyncio.Task[None]] = set()
        self._last_active = self._loop.time()
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        create_task, answer, calls = self._loop.create_task, self._dispatcher.answer, self._calls
        with suppress(OSError):
            async with self._server as server:
                closing = create_task(self._close_when_idle())
                try:
                    while (request := await server.accept()) is not None:
                        calls.add(task := create_task(answer(request)))
                        task.add_done_callback(self._ended)
                finally:
                    for task in closing, *calls:
                        task.cancel()
                    await asyncio.wait([closing, *calls])

    async def stop(self) -> None:
        self._stopping.set()

    def _ended(self, call: asyncio.Task[None]) -> None:
        self._calls.remove(call)
        if not self._calls:
            self._last_active = self._loop.time()

    async def _close_when_idle(self) -> None:
        timeout = left = self._dispatcher.limits.idle_timeout
        while left > 0 and not self._stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), left)
            left = timeout if self._calls else self._last_active + timeout - self._loop.time()
        # A client that acknowledges this ends `run`, and opens a new connection when it needs one.
        await self._server.graceful_shutdown()
        await asyncio.sleep(LINGER_SECONDS)
        while self._calls:
            await asyncio.sleep(LINGER_SECONDS)
        self._connection.close()


class GrpcCall:
    """The messages of one call. It has one reader and one writer at a time."""

    reading_since = writing_since = 0.0  # While it waits for its client, and otherwise 0.
    _body: Http2Body | None = None
    _buffer, _offset = b"", 0  # What has come, and how much of that has been read.

    def __init__(self, request: Http2Request, capacity: Capacity) -> None:
        self.metadata = request.headers
        self._request = request
        self._capacity = capacity
        self._limits = capacity.limits
        self._chunks = request.aiter_bytes()

    async def read_only(self, max_bytes: int | None = None) -> bytes:
        """The one message of a call that is no stream."""
        self.reading_since = monotonic()
        message = await self.read(max_bytes)
        more: bytes | None = self._buffer[self._offset :]
        while more == b"":
            more = await anext(self._chunks, None)
        self.reading_since = 0
        if message is None or more:
            raise InvalidRequest("This method takes exactly one message.")
        return message

    async def read(self, max_bytes: int | None = None) -> bytes | None:
        """The next message, or None once the client has sent its last."""
        buffer, start = self._buffer, self._offset + _PREFIX.size
        while len(buffer) < start:
            buffer, start = buffer[start - _PREFIX.size :], _PREFIX.size
            self._buffer, self._offset = b"", 0
            if (chunk := await anext(self._chunks, None)) is None:
                if buffer:
                    raise InvalidRequest("The call ended in the middle of a message.")
                return None
            buffer += chunk
        compressed, size = _PREFIX.unpack_from(buffer, start - _PREFIX.size)
        if size > (limit := max_bytes or self._limits.max_body_bytes):
            remedy = "" if max_bytes else ", which is max_body_bytes. Send less, or raise the limit"
            raise TooLarge(f"The message holds {size:,} bytes, and the most is {limit:,}{remedy}.")
        self._buffer, self._offset = buffer, start + size
        message = buffer[start : start + size]
        if len(message) < size or compressed:
            return await self._complete(message, size, compressed, limit)
        return message

    async def _complete(self, first: bytes, size: int, compressed: int, limit: int) -> bytes:
        """Read the rest of a message and decompress it. Its bytes count as held meanwhile."""
        capacity, pieces, missing, held = self._capacity, [first], size - len(first), 0
        began = self.reading_since

        def hold(nbytes: int) -> None:
            nonlocal held
            capacity.hold(nbytes)
            held += nbytes

        try:
            hold(len(first))
            self.reading_since = began or monotonic()
            while missing:
                if (chunk := await anext(self._chunks, None)) is None:
                    raise InvalidRequest("The call ended in the middle of a message.")
                pieces.append(piece := chunk[:missing])
                hold(len(piece))
                missing -= len(piece)
                self._buffer, self._offset = chunk[len(piece) :], 0
            self.reading_since = began
            if compressed:
                if (encoding := self.metadata.get("grpc-encoding", b"")) not in WINDOW_BITS:
                    raise NotSupported(
                        f"grpc-encoding is {encoding.decode('latin-1')!r}. Use gzip or deflate."
                    )
                pieces = await inflate(b"".join(pieces), encoding, limit, hold)
            return b"".join(pieces)
        finally:
            capacity.nbytes -= held

    async def write(self, message: bytes) -> None:
        """It waits while the client is behind, but only for idle_timeout."""
        if (body := self._body) is None:
            body = self._body = await self._request.send_response(200, headers=_HEADERS)
        piece, sent = _PREFIX.pack(0, len(message)) + message[:PIECE_BYTES], 0
        while piece:
            self.writing_since = monotonic()
            await body.send_data(piece)
            sent += PIECE_BYTES
            piece = message[sent : sent + PIECE_BYTES]
        self.writing_since = 0

    async def fail(self, error: Exception) -> None:
        failure = error_reply(error)
        details = failure.message.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore").strip()
        code = _OWN_CODES.get(type(error)) or _CODES.get(failure.status, _INTERNAL)
        status = {"grpc-status": code, "grpc-message": quote(details, _UNESCAPED)} | failure.headers
        with suppress(HTTPunkError, RuntimeError):  # The client has gone, or the call has ended.
            await self.end(HeaderMap(list(status.items())))

    async def end(self, trailers: HeaderMap) -> None:
        if self._body is None:
            headers = HeaderMap([*_HEAD.items(), *trailers.items()])
            await self._request.send_response(200, headers=headers, end_stream=True)
        else:
            await self._body.send_trailers(trailers)
