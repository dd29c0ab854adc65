"""The batcher for `latency_target`, whose policy must be heard even while no instance is free."""

from collections.abc import Callable
from typing import cast

from greenroom_actors.batcher.actor import Batcher, Message
from greenroom_actors.core.policy import Policy
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.dynamic.latency import LatencyPolicy
from greenroom_runtime.clock import Alarm


class SheddingBatcher(Batcher):
    """It has an alarm of its own: the time to shed moves with each estimate, unlike a deadline."""

    def __init__(
        self, name: str, scheduler: Scheduler, make_policy: Callable[[], Policy], *, ordered: bool
    ) -> None:
        super().__init__(name, scheduler, make_policy, ordered=ordered)
        self._shed_alarm = Alarm(self.supervisor.clock, self.wake)

    def receive(self, message: Message) -> None:
        cast(LatencyPolicy, self.policy).returned(self._now())
        super().receive(message)

    def settle(self) -> None:
        policy = cast(LatencyPolicy, self.policy)
        serving = [i for i in self.instances if i.ready and not i.retiring]
        policy.survey(len(serving), sum([not instance.jobs for instance in serving]))
        super().settle()
        while reject := policy.shed(self._now()):
            self._endpoint.abort(reject.requests, reject.error)
        self._shed_alarm.set(policy.next_shed_ns())

    def stop(self) -> None:
        self._shed_alarm.set(None)
        super().stop()
