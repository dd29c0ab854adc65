"""An event loop that never waits: its clock jumps to the next timer."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any


class _Jumps(selectors.SelectSelector):
    now_us = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("The simulation waits for something that can never happen.")
        if timeout > 0:
            self.now_us += max(round(timeout * 1e6), 1)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time moves in whole microseconds. It does no I/O, and must not be given threads."""

    def __init__(self) -> None:
        self._jumps = _Jumps()
        super().__init__(self._jumps)

    def time(self) -> float:
        return self._jumps.now_us / 1e6

    def now_ns(self) -> int:
        return self._jumps.now_us * 1000

    def busy_for(self, time_ns: int) -> None:
        """Let time pass inside a callback."""
        self._jumps.now_us += round(time_ns / 1000)

    def call_at_ns(self, at_ns: float, callback: Callable[..., object], *args: Any) -> None:
        self.call_at(round(at_ns / 1000) / 1e6, callback, *args)
