"""The Direct policy: row n of a batch is slot n."""

from collections.abc import Callable

from greenroom_actors.config import Direct
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.policy import Decision, Dispatch, Policy, Wait
from greenroom_actors.core.records import DispatchReason
from greenroom_actors.core.request import Request


class DirectPolicy(Policy):
    """Holds each slot's next step. `filler_like` makes a row for a slot that has none."""

    def __init__(
        self, slots: int, config: Direct, filler_like: Callable[[Request], Request]
    ) -> None:
        self._slot_count = slots
        self._filler_like = filler_like
        self._share = config.minimum_slot_utilization
        self._delay_ns = to_ns(config.max_queue_delay) if self._share else 0
        self._slots: dict[Request, int] = {}
        self.waiting, self.add, self.remove = self._slots, self._add, self._remove

    def decide(self, now_ns: int, draining: bool) -> Decision:
        ready = self._slots
        reason: DispatchReason = "slots_ready" if self._delay_ns else "no_delay"
        if self._delay_ns and len(ready) / self._slot_count < self._share - 1e-6:
            due_ns = min(request.arrived_ns for request in ready) + self._delay_ns
            if now_ns < due_ns and not draining:
                return Wait("slot_utilization", due_ns)
            reason = "delay_expired" if now_ns >= due_ns else "draining"
        first = min(ready, key=ready.__getitem__)
        key = first.spec.key
        taken = {slot: request for request, slot in ready.items() if request.spec.key == key}
        rows = max(taken) + 1
        if len(taken) == self._slot_count:
            reason = "full"
        filler = self._filler_like(first) if len(taken) < rows else first
        return Dispatch([taken.get(slot, filler) for slot in range(rows)], rows, reason)

    def take(self, dispatch: Dispatch) -> None:
        for request in dispatch.requests:
            self._slots.pop(request, None)

    def _add(self, request: Request) -> None:
        assert request.step is not None
        self._slots[request] = request.step.sequence.slot

    def _remove(self, request: Request) -> bool:
        return self._slots.pop(request, None) is not None
