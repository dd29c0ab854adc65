"""`map`: lazy, ordered and bounded."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Any

from greenroom_actors.batcher.admission import Admission, batching_of
from greenroom_actors.collector.items import ITEM
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import Error, Unavailable
from greenroom_actors.core.request import Options, Request
from greenroom_actors.endpoint.actor import Endpoint

_BATCHES_IN_FLIGHT = 4  # For each instance: one running, one staged, and some to choose from.
_CALLS_PER_TURN = 512  # Then the loop gets a turn, however large the batches are.


class TaskRequest:
    """Stands for a request that has no endpoint on this loop: forwarded, or refused."""

    spec = ITEM

    def __init__(self, call: Awaitable[Any]) -> None:
        self.reply = asyncio.ensure_future(call)
        self.arrived_ns = self.ended_ns = monotonic_ns()
        self.reply.add_done_callback(self._ended)

    def cancel(self) -> None:
        self.reply.cancel()

    def _ended(self, _: object) -> None:
        self.ended_ns = monotonic_ns()


# A request, and the function that cancels it.
Submitted = tuple[Request | TaskRequest, Callable[[Any], None]]


class Window:
    """The requests that one `map` has in flight.

    So that a map does not time itself out, under a timeout it starts with one batch for each
    instance, under a latency target with one row, and grows only while results are well in time.
    """

    def __init__(
        self,
        submit: Callable[[Any], Submitted],
        config: ModelConfig,
        instances: int,
        options: Options | None,
        return_exceptions: bool,
    ) -> None:
        batching = batching_of(config)
        admission = Admission(batching)
        target = batching.target_of(level := admission.level(options))
        one_round = max(config.max_batch_size, 1) * max(instances, 1)
        limits_ns = admission.timeout_ns(level, options), to_ns(target or 0)
        self._limit_ns = min(filter(None, limits_ns), default=0)
        self._least_rows = 1 if target else one_round
        self._most_rows = _BATCHES_IN_FLIGHT * one_round
        self._max_rows = self._least_rows if self._limit_ns else self._most_rows
        self._max_calls = admission.most_at_once(level, config.max_pending_requests)
        self._bytes_left = config.max_pending_bytes // 4
        self._rows = 0
        self._submit = submit
        self._until_turn = _CALLS_PER_TURN
        self.returned = (Error,) if return_exceptions else ()  # The errors that count as results.
        self.calls: deque[tuple[asyncio.Future[Any], Submitted]] = deque()
        self.failure: Exception | None = None  # Raised once the results before it are out.

    @property
    def has_room(self) -> bool:
        return not self.calls or (
            self._rows < self._max_rows
            and len(self.calls) < self._max_calls
            and self._bytes_left > 0
        )

    def turn_due(self) -> bool:
        """Count a call sent or a result given, and say whether to let the loop run."""
        self._until_turn = (self._until_turn or _CALLS_PER_TURN) - 1
        return not self._until_turn

    def next_reply(self) -> asyncio.Future[Any]:
        if not (reply := self.calls[0][0]).done():
            self._until_turn = _CALLS_PER_TURN  # Awaiting it gives the loop a turn.
        return reply

    def submit(self, item: Any) -> None:
        try:
            submitted = self._submit(item)
        except Unavailable:  # No later item would fare better.
            raise
        except self.returned as error:
            submitted = TaskRequest(asyncio.sleep(0, error)), TaskRequest.cancel
        request = submitted[0]
        self._bytes_left -= request.spec.nbytes
        self._rows += request.spec.size
        self.calls.append((request.reply, submitted))  # type: ignore[arg-type]

    def pop(self) -> None:
        request = self.calls.popleft()[1][0]
        self._bytes_left += request.spec.nbytes
        self._rows -= (size := request.spec.size)
        if self._limit_ns:
            pressed = 2 * (request.ended_ns - request.arrived_ns) > self._limit_ns
            wanted = self._max_rows + (-size if pressed else size)
            self._max_rows = min(max(wanted, self._least_rows), self._most_rows)

    def abandon(self) -> None:
        for reply, (request, cancel) in self.calls:
            cancel(request)
            if reply.done() and not reply.cancelled():
                reply.exception()  # Keeps asyncio from logging an error that no one wanted.


def ordered_map(
    endpoint: Endpoint,
    items: Iterable[Any] | AsyncIterable[Any],
    options: Options | None,
    return_exceptions: bool = False,
) -> AsyncGenerator[Any, None]:
    """Send each item to the endpoint as a request of its own."""

    def submit(item: Any) -> Submitted:
        return endpoint.scheduler.submit(item, options), endpoint.cancel

    config, instances = endpoint.scheduler.config, endpoint.scheduler.instance_count
    return map_through(
        partial(Window, submit, config, instances, options, return_exceptions), items
    )


def map_through(
    open_window: Callable[[], Window], items: Iterable[Any] | AsyncIterable[Any]
) -> AsyncGenerator[Any, None]:
    if isinstance(items, AsyncIterable):
        return _map_async(open_window, items)
    return _map_plain(open_window, iter(items))


async def _map_plain(
    open_window: Callable[[], Window], items: Iterator[Any]
) -> AsyncGenerator[Any, None]:
    window = open_window()
    try:
        while True:
            if window.failure is None and window.has_room:
                try:
                    for item in items:
                        window.submit(item)
                        if not window.has_room:
                            break
                        if window.turn_due():
                            await asyncio.sleep(0)
                except Exception as error:
                    window.failure = error
            if not window.calls:
                break
            if window.turn_due():
                await asyncio.sleep(0)
            try:
                result = await window.next_reply()
            except window.returned as error:
                result = error
            window.pop()
            yield result
    finally:
        window.abandon()
    if window.failure is not None:
        raise window.failure


async def _map_async(
    open_window: Callable[[], Window], items: AsyncIterable[Any]
) -> AsyncGenerator[Any, None]:
    window = open_window()
    room, news = asyncio.Event(), asyncio.Event()

    async def feed() -> None:
        # In a task of its own, so that results still come out while the source is waiting.
        try:
            async for item in items:
                window.submit(item)
                news.set()
                if window.turn_due():
                    await asyncio.sleep(0)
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
            if window.turn_due():
                await asyncio.sleep(0)
            try:
                result = await window.next_reply()
            except window.returned as error:
                result = error
            window.pop()
            room.set()
            yield result
        feeder.result()  # A source that was cancelled has not simply ended.
    finally:
        feeder.cancel()
        window.abandon()
    if window.failure is not None:
        raise window.failure
