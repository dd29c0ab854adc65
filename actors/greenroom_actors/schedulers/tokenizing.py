"""The tokenizer stage: turns admitted requests into tokens, off the loop and the model's thread.

Small inputs share one thread, which takes them in groups and keeps their order. Each large input
runs alone on one of a few other threads, smallest first, so that it holds up no small one.

The stage belongs to one scheduler, and all its methods run on the loop. The scheduler `add`s a
request, is sent `Tokenized`, reads that with `results_of`, and then `remove`s the request.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from msgspec import Struct

from greenroom_actors.batcher.queue import RequestQueue
from greenroom_actors.core.errors import Error, blame
from greenroom_actors.core.request import Request
from greenroom_runtime.threads import WorkerThread

Input = TypeVar("Input")

LARGE_BYTES = 16 * 2**10
"""An input of this size or more is large. A group of small ones ends at this size too."""

MAX_LARGE_THREADS = 4


class Tokenized(Struct, frozen=True):
    """A result or an error for each request, from one of the stage's threads."""

    requests: list[Request]
    results: Sequence[Any]
    thread: WorkerThread
    small: bool


class TokenizerStage(Generic[Input]):
    """`tokenize` gives a result for each input, and must be safe on several threads at once.

    If it raises for a group, each input is tried alone, so a bad one fails no other.
    """

    def __init__(
        self,
        name: str,
        tokenize: Callable[[list[Input]], Sequence[Any]],
        send: Callable[[Tokenized], None],
    ) -> None:
        self._name = name
        self._tokenize = tokenize
        self._send = send
        self._held: dict[Request, bool] = {}  # Whether each is small.
        self._held_at: Counter[int] = Counter()  # By priority level.
        self._held_small = 0
        self._waiters: dict[Request, asyncio.Future[Error | None]] = {}
        self._small = RequestQueue()
        self._inputs: dict[Request, tuple[Input, int]] = {}  # Of those that wait, and their work.
        self._large = RequestQueue()
        self._running_small = self._running_large = 0
        self._threads: list[WorkerThread] = []
        self._idle_threads: list[WorkerThread] = []

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, request: Request) -> bool:
        return request in self._held

    @property
    def has_small(self) -> bool:
        """Whether a new request that skipped the stage would overtake a small one."""
        return self._held_small > 0

    def count_at(self, level: int) -> int:
        return self._held_at[level]

    def add(self, request: Request, given: Input, nbytes: int) -> None:
        """`nbytes` stands for the work. Set the request's `level` first."""
        small = self._held[request] = nbytes < LARGE_BYTES
        self._held_at[request.level] += 1
        self._held_small += small
        self._inputs[request] = given, nbytes
        (self._small if small else self._large).add(request)
        self._dispatch()

    def results_of(self, message: Tokenized) -> list[tuple[Request, Any]]:
        """For the requests that the stage still holds. The message's thread takes more work."""
        if message.thread not in self._threads:  # The stage was cleared.
            return []
        self._idle_threads.append(message.thread)
        self._running_small -= message.small
        self._running_large -= not message.small
        self._dispatch()
        return [pair for pair in zip(message.requests, message.results) if pair[0] in self._held]

    def remove(self, request: Request, error: Error | None = None) -> bool:
        """Says whether the stage held the request. `wait` raises the error."""
        if (small := self._held.pop(request, None)) is None:
            return False
        self._held_at[request.level] -= 1
        self._held_small -= small
        (self._small if small else self._large).remove(request)
        self._inputs.pop(request, None)
        if (waiter := self._waiters.pop(request, None)) is not None and not waiter.done():
            with suppress(RuntimeError):  # The loop is closed, so no one is waiting.
                waiter.set_result(error)
        return True

    async def wait(self, request: Request) -> None:
        """Wait until the request has left the stage, and raise if that is as far as it got."""
        if request in self._held:
            waiter = self._waiters[request] = asyncio.get_running_loop().create_future()
            if error := await waiter:
                raise error

    def clear(self, error: Error) -> list[Request]:
        """Remove every request and end the threads. A later `add` starts new ones."""
        requests = list(self._held)
        for request in requests:
            self.remove(request, error)
        for thread in self._threads:
            thread.stop()
        self._threads, self._idle_threads = [], []
        self._running_small = self._running_large = 0
        return requests

    def _dispatch(self) -> None:
        if self._small and not self._running_small:
            group: dict[Request, Input] = {}
            room = LARGE_BYTES
            while self._small and room > 0:
                self._small.remove(request := next(iter(self._small)))
                group[request], nbytes = self._inputs.pop(request)
                room -= max(nbytes, 64)  # Even an empty input takes some work.
            self._running_small += 1
            self._start(group, small=True)
        while self._large and self._running_large < MAX_LARGE_THREADS:
            request = min(self._large, key=lambda each: (each.level, self._inputs[each][1]))
            self._large.remove(request)
            self._running_large += 1
            self._start({request: self._inputs.pop(request)[0]}, small=False)

    def _start(self, group: dict[Request, Input], *, small: bool) -> None:
        if not self._idle_threads:
            self._threads.append(WorkerThread(f"greenroom {self._name} tokenizer"))
            self._idle_threads.append(self._threads[-1])
        thread, loop = self._idle_threads.pop(), asyncio.get_running_loop()

        def run() -> None:
            message = Tokenized(list(group), self._results(list(group.values())), thread, small)
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self._send, message)

        thread.submit(run)

    def _results(self, inputs: list[Input]) -> Sequence[Any]:
        try:
            return self._tokenize(inputs)
        except BaseException as raised:
            if len(inputs) == 1:
                return [blame("Reading the request", raised)]
        return [self._results([given])[0] for given in inputs]
