"""The reply of a request that is answered many times."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from greenroom_actors.core.job import NOTHING
from greenroom_actors.core.response import Response
from greenroom_runtime.tensors.host import byte_size

_RESPONSE_OVERHEAD_BYTES = 512


class Stream:
    """Responses that wait for their reader, then one end. An error comes after what was sent."""

    def __init__(self, loop: asyncio.AbstractEventLoop, window: int) -> None:
        self.window = window
        self.produced = 0  # Counted by the producer, which may be a thread.
        self.consumed = 0
        self.nbytes = 0
        self.held = False  # Unreadable until earlier requests have ended.
        self.on_read: Callable[[], None] | None = None
        self.on_room: Callable[[], None] | None = None  # Called once.
        self.on_first: Callable[[], None] | None = None
        self._loop = loop
        self._unread: deque[tuple[Response, int]] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def behind(self) -> bool:
        return self.produced - self.consumed >= self.window

    def push(self, response: Response) -> None:
        nbytes = _RESPONSE_OVERHEAD_BYTES + sum(map(byte_size, response.values()))
        self.nbytes += nbytes
        self._unread.append((response, nbytes))
        if self.on_first is not None:
            self.on_first()
            self.on_first = None
        self._wake_reader()

    def release(self) -> None:
        self.held = False
        self._wake_reader()
        if self.on_read is not None:
            self.on_read()

    def set_result(self, result: Any, /) -> None:
        if result is not NOTHING:
            self.push(result)
        self._end()

    def set_exception(self, error: BaseException, /) -> None:
        self._error = error
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        while self.held or not self._unread:
            if self._ended:
                error, self._error = self._error, None
                raise error or StopAsyncIteration
            if self._reader is not None:
                raise RuntimeError("Another task is already reading this stream.")
            self._reader = self._loop.create_future()
            try:
                await self._reader
            finally:
                self._reader = None
        response, nbytes = self._unread.popleft()
        self.nbytes -= nbytes
        self.consumed += 1
        if self.on_read is not None:
            self.on_read()
        if not self.behind:
            self._offer_room()
        return response

    def _end(self) -> None:
        self._ended = True
        self.on_read = self.on_first = None
        self.release()
        self._offer_room()

    def _offer_room(self) -> None:
        if (on_room := self.on_room) is not None:
            self.on_room = None
            on_room()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
