"""The reaper: ends sequences that have been idle for too long."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.sequence.record import Sequence
from greenroom_runtime.actor import Actor
from greenroom_runtime.clock import Alarm


class ExpiryDue(Struct, frozen=True):
    pass


class Reaper(Actor[ExpiryDue]):
    """All share one limit, so they expire in the order they fell idle. It never scans."""

    def __init__(
        self, scheduler: Scheduler, limit_ns: int, expire: Callable[[Sequence], None]
    ) -> None:
        super().__init__(f"{scheduler.name}/reaper", scheduler.supervisor)
        self.idle: OrderedDict[Sequence, int] = OrderedDict()
        self._limit_ns = limit_ns
        self._expire = expire
        self._scheduler = scheduler
        self._alarm = Alarm(self.supervisor.clock, partial(self.deliver, ExpiryDue()))

    def watch(self, sequence: Sequence, now_ns: int) -> None:
        if not self.idle:
            self._alarm.set(now_ns + self._limit_ns)
        self.idle[sequence] = now_ns + self._limit_ns

    def receive(self, message: ExpiryDue) -> None:
        now = self.supervisor.clock.now()
        while self.idle and next(iter(self.idle.values())) <= now:
            self._expire(self.idle.popitem(last=False)[0])

    def settle(self) -> None:
        self._alarm.set(next(iter(self.idle.values()), None))

    def give_up(self, error: Exception) -> None:
        self._scheduler.give_up(error)

    def stop(self) -> None:
        self._alarm.set(None)
        self.idle.clear()
        super().stop()
