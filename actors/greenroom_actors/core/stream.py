"""The reply of a request that is answered many times."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

from greenroom_actors.core.errors import QueueFull
from greenroom_actors.core.job import NOTHING, Job
from greenroom_actors.core.response import Response
from greenroom_runtime.tensors.host import byte_size

_RESPONSE_OVERHEAD_BYTES = 512


class StreamBudget:
    """Bounds the bytes that wait in all of a model's streams, those that have ended included.

    Past the limit, the streams that are furthest behind are dropped, so a reader that keeps up
    loses nothing. A reader may leave without a word, so reads are not reported: writes raise an
    estimate, and the streams are measured only when it passes the limit.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._at_most = 0
        self._streams: WeakKeyDictionary[Stream, None] = WeakKeyDictionary()  # Oldest first.

    def watch(self, stream: "Stream") -> None:
        self._streams[stream] = None

    def add(self, nbytes: int) -> None:
        self._at_most += nbytes
        if self._at_most > self._max_bytes:
            asyncio.get_running_loop().call_soon(self._trim)  # Once the response is in its stream.

    def _trim(self) -> None:
        if self._at_most <= self._max_bytes:
            return
        streams = sorted(self._streams, key=lambda stream: -stream.nbytes)
        self._at_most = sum(stream.nbytes for stream in streams)
        for stream in streams:
            if 8 * self._at_most <= 7 * self._max_bytes:  # The slack keeps measuring rare.
                return
            if not stream.keeps_up:
                self._at_most -= stream.nbytes
                problem = (
                    f"The stream's reader was {stream.nbytes} bytes behind when the model's unread "
                    f"responses neared max_pending_bytes ({self._max_bytes}), so they were "
                    "dropped. Read faster, or raise the limit."
                )
                stream.drop(QueueFull(problem))


class Stream:
    """Responses that wait for their reader, then one end. An error comes after what was sent."""

    def __init__(self, loop: asyncio.AbstractEventLoop, window: int, budget: StreamBudget) -> None:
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
        self._dropped = False
        self._budget = budget
        budget.watch(self)

    @property
    def behind(self) -> bool:
        return self.produced - self.consumed >= self.window

    @property
    def keeps_up(self) -> bool:
        """Whether nothing waits, apart from one response that its reader is about to take."""
        return len(self._unread) <= (self._reader is not None and not self.held)

    def push(self, response: Any) -> None:
        """A `Response`, or any other result that has `nbytes`."""
        if self._dropped:
            return
        parts = response.values() if isinstance(response, dict) else [response]
        nbytes = _RESPONSE_OVERHEAD_BYTES + sum(map(byte_size, parts))
        if self.on_first is not None:
            self.on_first()
            self.on_first = None
        self._wake_reader()
        self._budget.add(nbytes)
        # Last, since a call that crashes is tried again, and must not repeat a response.
        self.nbytes += nbytes
        self._unread.append((response, nbytes))

    def drop(self, error: BaseException) -> None:
        """Free what waits. The reader gets `error` next, and leaving ends the request."""
        self._unread.clear()
        self.nbytes, self._error = 0, error
        self._dropped = self._ended = True
        self._wake_reader()

    def release(self) -> None:
        self.held = False
        self._wake_reader()
        if self.on_read is not None:
            self.on_read()

    def set_result(self, result: Any, /) -> None:
        if result is not NOTHING and not self._ended:
            self.push(result)
        self._ended, self.on_first = True, None  # At once, so that a second try pushes nothing.
        self._end()

    def set_exception(self, error: BaseException, /) -> None:
        self._error = self._error or error
        self.on_first = None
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
        self.on_read = None
        self.release()
        self._offer_room()

    def _offer_room(self) -> None:
        if (on_room := self.on_room) is not None:
            self.on_room = None
            on_room()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


def readers_gone(job: Job) -> bool:
    return job.record.reason != "warmup" and all(r.reply is None for r in job.requests)


def readers_behind(job: Job) -> bool:
    """Whether a streaming batch has readers, and all of them have a full window to read."""
    replies = [reply for request in job.requests if (reply := request.reply) is not None]
    return bool(replies) and all(isinstance(reply, Stream) and reply.behind for reply in replies)
