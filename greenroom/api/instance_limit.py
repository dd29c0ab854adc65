"""Holds a `@batched` function to its `instances`, however many loads of it there are.

One load never runs more batches than that. But a function has two while it is reloaded, while its
queue moves to another loop, or if it is loaded under two names, and they share its weights.
"""

import asyncio
import threading
from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from math import inf
from time import monotonic
from typing import Any

from greenroom_actors.collector.base import Collected
from greenroom_actors.collector.items import ItemCollector

_POLL_SECONDS = 0.1  # How soon a waiting batch notices that a running one was abandoned.


# When a batch began, if there is a timeout, and the loop that it runs on, if it is a task.
_Holder = tuple[float, AbstractEventLoop | None]


class InstanceLimit:
    """A fair semaphore for threads and for tasks of any loop. A batch is known by its list's id.

    A batch enters itself in `_running` and then looks for rivals, so that one with none, as nearly
    all are, takes no lock.
    """

    def __init__(self, count: int, execution_timeout: float | None) -> None:
        self._count = count
        self._timeout = execution_timeout or 0.0
        self._poll_seconds = min(_POLL_SECONDS, (execution_timeout or inf) / 10)
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[int, _Holder] = {}
        self._waiting: dict[int, tuple[Future[None], AbstractEventLoop | None]] = {}

    def acquire(self, key: int) -> None:
        self._running[key] = self._timeout and monotonic(), None
        if self._waiting or len(self._running) > self._count:
            turn = self._queue_up(key, None)
            while not turn.done():
                self._drop_abandoned()
                wait([turn], self._poll_seconds)

    def around(self, function: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
        """An `async def` that acquires first."""

        async def limited(batch: Any) -> Any:
            self._running[id(batch)] = self._timeout and monotonic(), asyncio.get_running_loop()
            if self._waiting or len(self._running) > self._count:
                await self._await_turn(id(batch))
            return await function(batch)

        return limited

    def release(self, key: int) -> None:
        """The batch has ended, whether it ran, waited or never came."""
        if self._running.pop(key, None) is None or self._waiting:
            with self._lock:
                self._waiting.pop(key, None)
                self._running.pop(key, None)  # Its turn may have come just now.
                self._grant()

    async def _await_turn(self, key: int) -> None:
        turn = self._queue_up(key, asyncio.get_running_loop())
        granted = asyncio.wrap_future(turn)
        while not turn.done():
            self._drop_abandoned()
            await asyncio.wait([granted], timeout=self._poll_seconds)

    def _queue_up(self, key: int, loop: AbstractEventLoop | None) -> Future[None]:
        turn: Future[None] = Future()
        with self._lock:
            self._waiting[key] = turn, loop
            self._running.pop(key, None)
            self._grant()
        return turn

    def _grant(self) -> None:
        while self._waiting and len(self._running) < self._count:
            key, (turn, loop) = next(iter(self._waiting.items()))
            self._running[key] = monotonic(), loop  # First, so that a newcomer sees one of the two.
            del self._waiting[key]
            turn.set_result(None)

    def _drop_abandoned(self) -> None:
        for key, (since, loop) in self._running.copy().items():
            if 0 < self._timeout <= monotonic() - since or (loop and not loop.is_running()):
                self.release(key)


class LimitedCollector(ItemCollector):
    """Releases only once the results are copied, since the next batch may reuse their buffer."""

    def __init__(self, name: str, limit: InstanceLimit) -> None:
        super().__init__(name)
        self._limit = limit

    def call(self, execute: Callable[[Any], Any], collected: Collected) -> Any:
        self._limit.acquire(id(collected.batch))
        return execute(collected.batch)

    def release(self, collected: Collected) -> None:
        self._limit.release(id(collected.batch))
