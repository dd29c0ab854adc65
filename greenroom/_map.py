"""`map`: lazy, ordered and bounded."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

from greenroom_actors.dynamic.scheduler import batching_of
from greenroom_actors.request import Options, Request
from greenroom_actors.shell import Shell

_BATCHES_IN_FLIGHT = 4  # For each instance: one running, one staged, and some to choose from.


class _Window:
    """The requests that one `map` has in flight."""

    def __init__(self, shell: Shell, options: Options | None) -> None:
        config = shell.scheduler.config
        batching = batching_of(config)
        policies = batching.default_queue_policy, *batching.priority_queue_policy.values()
        self.limit = min(
            _BATCHES_IN_FLIGHT * max(config.max_batch_size, 1) * len(shell.scheduler.instances),
            config.max_pending_requests,
            *(policy.max_queue_size for policy in policies if policy.max_queue_size),
        )
        self.calls: deque[tuple[Request, asyncio.Future[Any]]] = deque()
        self.failure: Exception | None = None  # Raised once the results before it are out.
        self._shell = shell
        self._options = options
        self._bytes_left = config.max_pending_bytes // 4

    @property
    def has_room(self) -> bool:
        return not self.calls or (len(self.calls) < self.limit and self._bytes_left > 0)

    def submit(self, item: Any) -> None:
        request = self._shell.scheduler.submit(item, self._options)
        self._bytes_left -= request.form.nbytes
        self.calls.append((request, request.reply))  # type: ignore[arg-type]

    def pop(self) -> None:
        self._bytes_left += self.calls.popleft()[0].form.nbytes

    def abandon(self) -> None:
        for request, reply in self.calls:
            self._shell.cancel(request)
            if reply.done() and not reply.cancelled():
                reply.exception()  # Keeps asyncio from logging an error that no one wanted.


def ordered_map(
    find_shell: Callable[[], Shell],
    items: Iterable[Any] | AsyncIterable[Any],
    options: Options | None,
) -> AsyncIterator[Any]:
    if isinstance(items, AsyncIterable):
        return _map_async(find_shell, items, options)
    return _map_plain(find_shell, iter(items), options)


async def _map_plain(
    find_shell: Callable[[], Shell], items: Iterable[Any], options: Options | None
) -> AsyncIterator[Any]:
    window = _Window(find_shell(), options)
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
    find_shell: Callable[[], Shell], items: AsyncIterable[Any], options: Options | None
) -> AsyncIterator[Any]:
    window = _Window(find_shell(), options)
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
    finally:
        feeder.cancel()
        window.abandon()
    if window.failure is not None:
        raise window.failure
