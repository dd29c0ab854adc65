"""One-shot timers. asyncio and uvloop round theirs to milliseconds, so real time has its own."""

import asyncio
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Protocol

_TIMER_ABSTIME = 1


class Timer(Protocol):
    def arm(self, at_ns: int) -> None:
        """Ring on the loop at this time, instead of any time set before."""

    def close(self) -> None: ...


def precise_timer(loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> Timer:
    if sys.platform == "linux":
        try:
            return FdTimer(loop, ring)
        except (OSError, AttributeError, NotImplementedError):
            pass
    return ThreadTimer(loop, ring)


class LoopTimer:
    """The loop's own timer, which is exact on virtual time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._handle: asyncio.TimerHandle | None = None

    def arm(self, at_ns: int) -> None:
        self.close()
        # Virtual time moves in microseconds; rounding down would ring early, for ever.
        self._handle = self._loop.call_at(-(-at_ns // 1000) / 1e6, self._ring, context=Context())

    def close(self) -> None:
        if self._handle is not None:
            self._handle.cancel()


class SwitchingTimer:
    """For a loop whose virtual time can be turned on and off."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None], virtual: Callable[[], bool]
    ) -> None:
        self._virtual = virtual
        self._loops = LoopTimer(loop, ring)
        self._real = precise_timer(loop, ring)

    def arm(self, at_ns: int) -> None:
        (self._loops if self._virtual() else self._real).arm(at_ns)

    def close(self) -> None:
        self._loops.close()
        self._real.close()


class FdTimer:
    """A Linux timerfd that the loop watches."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL: these calls never block.
        self._loop = loop
        self._ring = ring
        self._set_time = libc.timerfd_settime
        self._setting = (ctypes.c_long * 4)()
        self._fd: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        Context().run(loop.add_reader, self._fd, self._readable)

    def arm(self, at_ns: int) -> None:
        self._setting[2], self._setting[3] = divmod(max(at_ns, 1), 1_000_000_000)
        self._set_time(self._fd, _TIMER_ABSTIME, self._setting, None)

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.remove_reader(self._fd)
        os.close(self._fd)

    def _readable(self) -> None:
        try:
            os.read(self._fd, 8)
        except BlockingIOError:  # Armed again since the loop polled.
            return
        self._ring()


class ThreadTimer:
    """A sleeping thread, started on first use, for systems without timerfd."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._times: SimpleQueue[int | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def arm(self, at_ns: int) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._sleep, name="greenroom-timer", daemon=True)
            self._thread.start()
        self._times.put(at_ns)

    def close(self) -> None:
        if self._thread is not None:
            self._times.put(None)
            self._thread.join()

    def _sleep(self) -> None:
        seconds: float | None = None
        while True:
            try:
                at_ns = self._times.get(timeout=seconds)
            except Empty:
                seconds = None
                try:
                    self._loop.call_soon_threadsafe(self._ring)
                except RuntimeError:  # The loop is closed.
                    return
                continue
            if at_ns is None:
                return
            seconds = min(max(at_ns - time.monotonic_ns(), 0) / 1e9, threading.TIMEOUT_MAX)
