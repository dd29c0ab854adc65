"""Time in whole nanoseconds, and alarms that keep sub-millisecond deadlines."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from greenroom_runtime.timers import LoopTimer, SwitchingTimer, Timer, precise_timer


class Clock:
    """The time of one event loop. All its alarms share one timer, armed for the earliest."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.now: Callable[[], int]
        self._timer: Timer

        def loop_ns() -> int:
            return round(loop.time() * 1e6) * 1000

        if hasattr(loop, "looptime_on"):
            # It is off while a fixture makes the engine, and on while the test uses it.
            def virtual() -> bool:
                return bool(loop.looptime_on)

            self.now = lambda: loop_ns() if virtual() else time.monotonic_ns()
            self._timer = SwitchingTimer(loop, self._ring, virtual)
        elif _keeps_its_own_time(loop):
            self.now = loop_ns
            self._timer = LoopTimer(loop, self._ring)
        else:
            self.now = time.monotonic_ns
            self._timer = precise_timer(loop, self._ring)
        self._due: dict[Alarm, int] = {}
        self._armed_ns: int | None = None
        self._closed = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._due.clear()
            self._timer.close()

    def move_alarm(self, alarm: "Alarm", at_ns: int | None) -> None:
        if at_ns is None:
            self._due.pop(alarm, None)
        else:
            self._due[alarm] = at_ns
            self._arm(at_ns)

    def _arm(self, at_ns: int) -> None:
        # A timer left armed too early costs one idle wake-up; moving it costs a system call.
        if not self._closed and (self._armed_ns is None or at_ns < self._armed_ns):
            self._armed_ns = at_ns
            self._timer.arm(at_ns)

    def _ring(self) -> None:
        self._armed_ns = None
        now = self.now()
        for alarm in sorted(self._due, key=self._due.__getitem__):
            # An earlier callback may have moved or cleared this alarm.
            if self._due.get(alarm, now + 1) <= now:
                del self._due[alarm]
                alarm.callback()
        if self._due:
            self._arm(min(self._due.values()))


class Alarm:
    """Calls `callback` on the loop, once, no earlier than the time it was last set to."""

    __slots__ = ("callback", "set")

    def __init__(self, clock: Clock, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.set: Callable[[int | None], None] = partial(clock.move_alarm, self)  # None clears it.


def _keeps_its_own_time(loop: asyncio.AbstractEventLoop) -> bool:
    # uvloop reads another system clock than time.monotonic on macOS, but it is real time.
    if type(loop).__module__.startswith("uvloop"):
        return False
    return type(loop).time is not asyncio.BaseEventLoop.time
