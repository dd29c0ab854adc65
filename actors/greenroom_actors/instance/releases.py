"""The calls of a model's `release` hook that an instance has yet to make or finish."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from greenroom_actors.core.request import SequenceId

Call = Callable[[SequenceId, str], asyncio.Future[Any]]


class Releases:
    """A call is made between batches, so if a batch hangs, the next copy of the model gets it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._call: Call | None = None
        self.owed: list[tuple[SequenceId, str, asyncio.Future[None]]] = []
        self._made: set[asyncio.Future[None]] = set()

    def add(self, sequence_id: SequenceId, why: str) -> asyncio.Future[None]:
        done: asyncio.Future[None] = self._loop.create_future()
        self.owed.append((sequence_id, why, done))
        return done

    @property
    def pending(self) -> bool:
        return bool(self.owed or self._made)

    def connect(self, call: Call) -> None:
        self._call = call
        self.make_calls()

    def disconnect(self, *, for_good: bool) -> None:
        """No one should wait any longer for a copy that may never return."""
        self._call = None
        if for_good:
            self._made.update(done for *_, done in self.owed)
            self.owed.clear()
        for done in list(self._made):
            self._settle(done)

    def make_calls(self) -> None:
        while self._call is not None and self.owed:
            sequence_id, why, done = self.owed.pop(0)
            self._made.add(done)
            self._call(sequence_id, why).add_done_callback(partial(self._settle, done))

    def _settle(self, done: asyncio.Future[None], _: object = None) -> None:
        if done in self._made and not self._loop.is_closed():
            self._made.remove(done)
            done.set_result(None)
