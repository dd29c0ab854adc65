"""uvicorn's HTTP protocol, with a reply's head and body sent in one system call."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_OK = b"HTTP/1.1 200 "


class OneWriteProtocol(HttpToolsProtocol):
    """A second write costs a small request a tenth of its time, and wakes the client twice."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _JoiningTransport(transport, self.loop))


class _JoiningTransport:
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
