"""The dynamic batching policy: Triton's rule for when a batch leaves."""

from operator import attrgetter

from greenroom_actors.batcher.queue import PlainQueue, RequestQueue
from greenroom_actors.batcher.selection import Candidate, Selector, padding_costs
from greenroom_actors.config import DynamicBatching
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.policy import Decision, Dispatch, Policy, Reject, Wait
from greenroom_actors.core.records import DispatchReason
from greenroom_actors.core.request import Request


class DynamicPolicy(Policy):
    """A `max_size` of 0 runs requests singly. `stateful` steps may have no rows."""

    def __init__(
        self, max_size: int, config: DynamicBatching, pads: bool, *, stateful: bool = False
    ) -> None:
        limits = config.default_queue_policy
        plain = not config.priority_levels and limits.timeout_action == "REJECT"
        self.queue = PlainQueue() if plain else RequestQueue(to_ns(config.priority_aging or 0))
        self.waiting, self.add, self.remove = self.queue.view, self.queue.add, self.queue.remove
        self._selector = Selector(max_size, config, pads)
        self._max_size = max_size
        self._stateful = stateful
        self._preferred = frozenset(config.preferred_batch_size)
        self._target = max(self._preferred, default=max_size)
        self._delay_ns = to_ns(config.max_queue_delay)
        self._eager = not (self._preferred or self._delay_ns or pads)
        self._stages = not (
            stateful
            or config.priority_levels > 1
            or config.priority_queue_policy
            or config.hooks
            or limits.max_queue_size
            or limits.default_timeout
        )

    def decide(self, now_ns: int, draining: bool) -> Decision:
        if not self._max_size:
            first = next(iter(self.waiting))
            return Dispatch([first], first.spec.rows, "unbatched")
        candidate = self._selector.select(self.waiting)
        if isinstance(candidate, Reject):
            return candidate
        if self._eager and candidate.spec is not None and candidate.spec.rows:  # Nothing to weigh.
            reason = "full" if candidate.size == self._max_size else candidate.closed or "no_delay"
            return Dispatch(candidate.requests, candidate.size, reason, 0, 0, candidate.spec)
        return self._time(candidate, now_ns, draining)

    def decide_early(self, now_ns: int) -> Dispatch | None:
        if (
            not self._stages
            or len(self.waiting) * next(iter(self.waiting)).spec.size < self._target
        ):
            return None
        decision = self.decide(now_ns, False)
        # Once its delay has passed, a batch may grow past the largest preferred size.
        final_size = self._max_size if self._delay_ns else self._target
        return decision if type(decision) is Dispatch and decision.rows >= final_size else None

    def take(self, dispatch: Dispatch) -> None:
        self.queue.remove_all(dispatch.requests)

    def waiting_at(self, level: int) -> int:
        return self.queue.count_at(level)

    def delay(self, request: Request) -> None:
        self.queue.delay(request)

    def _time(self, candidate: Candidate, now_ns: int, draining: bool) -> Decision:
        requests, size = candidate.requests, candidate.size
        whole: DispatchReason | None = "full" if size == self._max_size else None
        due_ns = None
        if self._delay_ns:
            due_ns = self._oldest_ns(requests) + self._delay_ns
            if now_ns >= due_ns:
                return self._dispatch(requests, size, whole or "delay_expired")
        if self._preferred and (part := self._preferred_part(requests)):
            return self._dispatch(*part, (part[1] == size and whole) or "preferred_size")
        if reason := whole or candidate.closed:
            return self._dispatch(requests, size, reason)
        if due_ns is None or draining:
            return self._dispatch(requests, size, "no_delay" if due_ns is None else "draining")
        return Wait("filling", due_ns)

    def _oldest_ns(self, requests: list[Request]) -> int:
        if self.queue.in_arrival_order:
            return requests[0].queued_ns
        return min(request.queued_ns for request in requests)

    def _preferred_part(self, requests: list[Request]) -> tuple[list[Request], int] | None:
        """The largest front part of a preferred size, or else the most that stays in the target."""
        best, size = None, 0
        for count, request in enumerate(requests):
            if size + request.spec.size > self._target:
                best = best or ((count, size) if count else (1, request.spec.size))
                break
            size += request.spec.size
            if size in self._preferred:
                best = count + 1, size
        return best and (requests[: best[0]], best[1])

    def _dispatch(self, requests: list[Request], size: int, reason: DispatchReason) -> Dispatch:
        rows = sum([request.spec.rows for request in requests]) if self._stateful else size
        if self._selector.groups:
            requests = sorted(requests, key=attrgetter("level", "number"))
        if self._selector.pads:
            return Dispatch(requests, rows, reason, *padding_costs(requests))
        if self._selector.weighs:
            cost = sum([request.spec.cost for request in requests])
            return Dispatch(requests, rows, reason, cost, cost)
        return Dispatch(requests, rows, reason)
