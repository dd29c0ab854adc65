"""Accepts connections within a limit, moves their bytes, and drains them at the end."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from ssl import SSLContext
from typing import Protocol, cast

from greenroom.server.limits import ServerLimits

PIECE_BYTES = 2**18  # A client must take this much of a reply within idle_timeout.
LINGER_SECONDS = 1

_HANDSHAKE_SECONDS = 10
_KEEPALIVE_SECONDS = 60
_POLL_SECONDS = 0.01

log = logging.getLogger("greenroom")


class ConnectionSession(Protocol):
    """What speaks a protocol on one connection."""

    async def run(self) -> None:
        """Until the connection ends. Cancelling fails the requests in hand."""

    async def stop(self) -> None:
        """Take no more requests, so that `run` ends once those in hand are answered."""


class Listener:
    """Serves the connections of one socket."""

    def __init__(
        self, make_session: Callable[["Connection"], ConnectionSession], limits: ServerLimits
    ) -> None:
        self._make_session = make_session
        self._limits = limits
        self._connections: set[Connection] = set()
        self._sessions: dict[asyncio.Task[None], ConnectionSession] = {}
        self._closing = self._has_warned = False

    async def start(self, bound: socket.socket, ssl: SSLContext | None) -> None:
        # Connections inherit these, and so the system finds a client whose machine has gone.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._accept, self._connections.discard, self._limits.idle_timeout),
            sock=bound,
            backlog=socket.SOMAXCONN,
            ssl=ssl,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if ssl else None,
        )

    async def close(self, grace: float) -> None:
        """Refuse connections at once, and cancel the requests that outlast `grace` seconds."""
        self._closing = True
        self._server.close()
        try:
            for session in list(self._sessions.values()):
                await session.stop()
            await self._emptied(grace)
            for task in self._sessions:
                task.cancel()
            await self._emptied(LINGER_SECONDS)  # For the errors of what was cut short to be sent.
        finally:
            for connection in list(self._connections):
                connection.abort()
            for task in self._sessions:
                task.cancel()

    async def _emptied(self, seconds: float) -> None:
        deadline = (loop := asyncio.get_running_loop()).time() + seconds
        while (self._connections or self._sessions) and loop.time() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def _accept(self, connection: "Connection") -> None:
        if self._closing or len(self._connections) >= self._limits.max_connections:
            connection.abort()
            if not (self._closing or self._has_warned):
                self._has_warned = True
                log.warning(
                    "The server has %d connections, which is max_connections, and closes any more.",
                    len(self._connections),
                )
            return
        self._connections.add(connection)
        session = self._make_session(connection)
        self._sessions[task := asyncio.create_task(_run(session, connection))] = session
        task.add_done_callback(self._sessions.pop)


async def _run(session: ConnectionSession, connection: "Connection") -> None:
    try:
        await session.run()
    except Exception:
        log.exception("A connection failed unexpectedly")
    finally:
        connection.close()


class Connection(asyncio.Protocol):
    """A socket, with the methods that httpunk asks of a transport. It has one reader at a time."""

    def __init__(
        self,
        on_open: Callable[["Connection"], None],
        on_lost: Callable[["Connection"], None],
        idle_timeout: float,
    ) -> None:
        self._on_open, self._on_lost = on_open, on_lost
        self._idle_timeout = idle_timeout
        self._loop = asyncio.get_running_loop()
        self._chunks: deque[bytes] = deque()
        self._buffered = 0
        self._reader: asyncio.Future[None] | None = None
        self._writable: asyncio.Event | None = None  # While the socket's buffer is full.
        self._closer: asyncio.TimerHandle | None = None
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_tls = transport.get_extra_info("ssl_object") is not None
        self.client = (transport.get_extra_info("peername") or ())[:2] or None
        self.server = (transport.get_extra_info("sockname") or ())[:2] or None
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._mark_closed()
        if self._closer is not None:
            self._closer.cancel()
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        if self._closer is not None:
            return
        self._chunks.append(data)
        self._buffered += len(data)
        if self._buffered > PIECE_BYTES:
            self._transport.pause_reading()
        if (reader := self._reader) is not None and not reader.done():
            reader.set_result(None)

    def eof_received(self) -> None:
        self.close()

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set()
            self._writable = None

    async def receive_some(self, max_bytes: int) -> bytes:
        """Empty at the end."""
        if self._writable is not None:  # Or answers pile up for a client that does not read.
            await self._writable.wait()
        if not (self._chunks or self.closed.is_set()):
            self._reader = self._loop.create_future()
            await self._reader
        return self.read_nowait(max_bytes) or b""

    def read_nowait(self, max_bytes: int) -> bytes | None:
        if not self._chunks:
            return None
        if len(data := self._chunks.popleft()) > max_bytes:
            self._chunks.appendleft(data[max_bytes:])
            data = data[:max_bytes]
        before = self._buffered
        self._buffered -= len(data)
        if self._buffered <= PIECE_BYTES < before:
            self._transport.resume_reading()
        return data

    async def send_all(self, data: bytes | memoryview) -> None:
        """Raises OSError if the client has gone, or has stopped reading."""
        for start in range(0, len(data), PIECE_BYTES):
            if self.closed.is_set() or self._transport.is_closing():
                raise ConnectionResetError
            # A copy, since httpunk reuses the buffer of a memoryview.
            self._transport.write(bytes(data[start : start + PIECE_BYTES]))
            if self._writable is not None:
                try:
                    async with asyncio.timeout(self._idle_timeout):
                        await self._writable.wait()
                except TimeoutError:
                    self.abort()
                    raise

    def close(self) -> None:
        """Send what is left, and then wait a little for the client to close first.

        Closing with input still on its way resets the connection, which can lose the last reply.
        """
        if self.closed.is_set():
            return
        self._mark_closed()
        self._closer = self._loop.call_later(LINGER_SECONDS, self._close_now)
        if not self._transport.is_closing():
            self._transport.resume_reading()
            try:
                self._transport.close() if self.is_tls else self._transport.write_eof()
            except OSError:
                self.abort()

    def abort(self) -> None:
        self._mark_closed()
        self._transport.abort()

    def _close_now(self) -> None:
        self._closer = self._loop.call_later(self._idle_timeout, self.abort)
        if not self._transport.is_closing():
            self._transport.close()

    def _mark_closed(self) -> None:
        self.closed.set()
        self._chunks.clear()
        self.resume_writing()
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
