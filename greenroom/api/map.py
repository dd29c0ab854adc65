"""`map`: lazy, ordered and bounded."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

from greenroom_actors.batcher.admission import Admission
from greenroom_actors.core.errors import Unavailable
from greenroom_actors.core.request import Options, Request
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.dynamic.scheduler import batching_of
from greenroom_runtime.clock import to_ns

_BATCHES_IN_FLIGHT = 4  # For each instance: one running, one staged, and some to choose from.


class _Window:
    """The requests that one `map` has in flight.

    So that a map does not time itself out, under a timeout it starts with one batch for each
    instance, under a latency target with one row, and grows only while results are well in time.
    """

    def __init__(self, find_endpoint: Callable[[], Endpoint], options: Options | None) -> None:
        self._find_endpoint = find_endpoint
        self._endpoint = find_endpoint()
        config = self._endpoint.scheduler.config
        batching = batching_of(config)
        admission = Admission(batching)
        level = admission.level(options)
        one_round = max(config.max_batch_size, 1) * max(len(self._endpoint.scheduler.instances), 1)
        limits_ns = admission.timeout_ns(level, options), to_ns(batching.latency_target or 0)
        self._limit_ns = min(filter(None, limits_ns), default=0)
        self._least_rows = 1 if batching.latency_target else one_round
        self._most_rows = _BATCHES_IN_FLIGHT * one_round
        self._max_rows = self._least_rows if self._limit_ns else self._most_rows
        queue_size = admission.limits(level).max_queue_size or config.max_pending_requests
        self._max_calls = min(queue_size, config.max_pending_requests)
        self._bytes_left = config.max_pending_bytes // 4
        self._rows = 0
        self._options = options
        self.calls: deque[tuple[Request, asyncio.Future[Any], Endpoint]] = deque()
        self.failure: Exception | None = None  # Raised once the results before it are out.

    @property
    def has_room(self) -> bool:
        return not self.calls or (
            self._rows < self._max_rows
            and len(self.calls) < self._max_calls
            and self._bytes_left > 0
        )

    def submit(self, item: Any) -> None:
        try:
            request = self._endpoint.scheduler.submit(item, self._options)
        except Unavailable:  # An engine may have adopted the function meanwhile.
            self._endpoint = self._find_endpoint()
            request = self._endpoint.scheduler.submit(item, self._options)
        self._bytes_left -= request.spec.nbytes
        self._rows += request.spec.size
        self.calls.append((request, request.reply, self._endpoint))  # type: ignore[arg-type]

    def pop(self) -> None:
        request = self.calls.popleft()[0]
        self._bytes_left += request.spec.nbytes
        self._rows -= (size := request.spec.size)
        if self._limit_ns:
            pressed = 2 * (request.ended_ns - request.arrived_ns) > self._limit_ns
            wanted = self._max_rows + (-size if pressed else size)
            self._max_rows = min(max(wanted, self._least_rows), self._most_rows)

    def abandon(self) -> None:
        for request, reply, endpoint in self.calls:
            endpoint.cancel(request)
            if reply.done() and not reply.cancelled():
                reply.exception()  # Keeps asyncio from logging an error that no one wanted.


def ordered_map(
    find_endpoint: Callable[[], Endpoint],
    items: Iterable[Any] | AsyncIterable[Any],
    options: Options | None,
) -> AsyncIterator[Any]:
    if isinstance(items, AsyncIterable):
        return _map_async(find_endpoint, items, options)
    return _map_plain(find_endpoint, iter(items), options)


async def _map_plain(
    find_endpoint: Callable[[], Endpoint], items: Iterable[Any], options: Options | None
) -> AsyncIterator[Any]:
    window = _Window(find_endpoint, options)
    try:
        while True:
            if window.failure is None and window.has_room:
                try:
                    for item in items:
                        window.submit(item)
                        if not window.has_room:
                            break
                except Exception as error:
                    window.failure = error
            if not window.calls:
                break
            result = await window.calls[0][1]
            window.pop()
            yield result
    finally:
        window.abandon()
    if window.failure is not None:
        raise window.failure


async def _map_async(
    find_endpoint: Callable[[], Endpoint], items: AsyncIterable[Any], options: Options | None
) -> AsyncIterator[Any]:
    window = _Window(find_endpoint, options)
    room, news = asyncio.Event(), asyncio.Event()

    async def feed() -> None:
        # In a task of its own, so that results still come out while the source is waiting.
        try:
            async for item in items:
                window.submit(item)
                news.set()
                while not window.has_room:
                    room.clear()
                    await room.wait()
        except Exception as error:
            window.failure = error

    feeder = asyncio.create_task(feed())
    feeder.add_done_callback(lambda _: news.set())
    try:
        while window.calls or not feeder.done():
            if not window.calls:
                news.clear()
                await news.wait()
                continue
            result = await window.calls[0][1]
            window.pop()
            room.set()
            yield result
        feeder.result()  # A source that was cancelled has not simply ended.
    finally:
        feeder.cancel()
        window.abandon()
    if window.failure is not None:
        raise window.failure
