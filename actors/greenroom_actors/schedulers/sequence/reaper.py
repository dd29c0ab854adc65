"""The reaper: tells its scheduler of the sequences that have been idle for too long."""

from collections import OrderedDict

from greenroom_actors.messages import EndpointRef, Expired, GaveUp, Idle
from greenroom_actors.schedulers.sequence.record import Sequence
from greenroom_runtime.actor import Actor, Address
from greenroom_runtime.clock import Alarm


class Reaper(Actor[Idle[Sequence]]):
    """All share one limit, so they expire in the order they fell idle. It never scans."""

    kind = "Reaper"

    def __init__(
        self, endpoint: EndpointRef, scheduler: Address[Expired[Sequence]], limit_ns: int
    ) -> None:
        self._endpoint = endpoint
        self._scheduler = scheduler
        self._limit_ns = limit_ns
        self._since_ns: OrderedDict[Sequence, int] = OrderedDict()
        self._now = endpoint.supervisor.clock.now
        self._alarm = Alarm(endpoint.supervisor.clock, self.take_turn)
        super().__init__(f"{scheduler.name}/reaper", endpoint.supervisor)

    def receive(self, message: Idle[Sequence]) -> None:
        idle = self._since_ns
        for sequence, since_ns in message.since_ns.items():
            idle.pop(sequence, None)
            if since_ns is not None:
                idle[sequence] = since_ns

    def after_messages(self) -> None:
        idle, due_ns = self._since_ns, None
        while idle and (due_ns := next(iter(idle.values())) + self._limit_ns) <= self._now():
            self._scheduler.deliver(Expired(*idle.popitem(last=False)))
        self._alarm.set(due_ns if idle else None)

    def restart(self, error: BaseException) -> None:
        """Its one table is whole between any two statements."""

    def give_up(self, why: str) -> None:
        self._endpoint.deliver(GaveUp(why))

    def on_stop(self) -> None:
        self._alarm.set(None)
        self._since_ns.clear()
