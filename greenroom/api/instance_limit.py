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


class InstanceLimit:
    """A fair semaphore for threads and for tasks of any loop. A batch is known by its list."""

    def __init__(self, count: int, execution_timeout: float | None) -> None:
        self._count = count
        self._timeout = execution_timeout or inf
        self._poll_seconds = min(_POLL_SECONDS, self._timeout / 10)
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[int, tuple[float, AbstractEventLoop | None]] = {}
        self._waiting: dict[int, tuple[Future[None], AbstractEventLoop | None]] = {}

    def acquire(self, batch: object) -> None:
        if (turn := self._enter(batch, None)) is not None:
            while not turn.done():
                self._drop_abandoned()
                wait([turn], self._poll_seconds)

    def around(self, function: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
        """An `async def` that acquires first."""

        async def limited(batch: Any) -> Any:
            if (turn := self._enter(batch, asyncio.get_running_loop())) is not None:
                granted = asyncio.wrap_future(turn)
                while not turn.done():
                    self._drop_abandoned()
                    await asyncio.wait([granted], timeout=self._poll_seconds)
            return await function(batch)

        return limited

    def release(self, key: int) -> None:
        """The batch with this `id` has ended, whether it ran, waited or never came."""
        with self._lock:
            if self._running.pop(key, None) is None:
                self._waiting.pop(key, None)
            elif self._waiting:
                turn, loop = self._waiting.pop(first := next(iter(self._waiting)))
                self._running[first] = monotonic(), loop
                turn.set_result(None)

    def _enter(self, batch: object, loop: AbstractEventLoop | None) -> Future[None] | None:
        with self._lock:
            if len(self._running) < self._count:
                self._running[id(batch)] = monotonic(), loop
                return None
            turn: Future[None] = Future()
            self._waiting[id(batch)] = turn, loop
            return turn

    def _drop_abandoned(self) -> None:
        for key, (since, loop) in self._running.copy().items():
            if monotonic() - since >= self._timeout or (loop and not loop.is_running()):
                self.release(key)


class LimitedCollector(ItemCollector):
    """Releases only once the results are copied, since the next batch may reuse their buffer."""

    def __init__(self, name: str, limit: InstanceLimit) -> None:
        super().__init__(name)
        self._limit = limit

    def call(self, execute: Callable[[Any], Any], collected: Collected) -> Any:
        self._limit.acquire(collected.batch)
        return execute(collected.batch)

    def release(self, collected: Collected) -> None:
        self._limit.release(id(collected.batch))
