"""A latency target for some priority levels, beside background work at the others."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from math import inf

from greenroom_actors.batcher.policy import DynamicPolicy
from greenroom_actors.batcher.selection import Candidate
from greenroom_actors.config import DynamicBatching
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.policy import Decision, Dispatch, Policy, Reject
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import Request
from greenroom_actors.schedulers.dynamic.curve import CostCurve
from greenroom_actors.schedulers.dynamic.latency import LatencyPolicy

_SHARE_OF_SLACK = 0.7  # The rest is for noise, and for the way to and from the queue.
_NEARLY_FREE = 1.1  # A batch that takes this much longer than its first request alone.
_GROWTH = 1.25
_FORGETTING = 0.9


class ShortBatchPolicy(DynamicPolicy):
    """Sends the largest batch that it expects to end within `limit_ns`, and never waits."""

    def __init__(self, max_size: int, config: DynamicBatching, pads: bool) -> None:
        super().__init__(max_size, replace(config, latency_target=None), pads)
        self.limit_ns = 0.0
        self._curve = CostCurve()
        self._most_work = 0.0

    def decide(self, now_ns: int, draining: bool) -> Decision:
        if not self._max_size:
            return super().decide(now_ns, draining)
        if not isinstance(candidate := self._selector.select(self.queue), Candidate):
            return candidate
        requests, count = candidate.requests, self._count(self._selector.works(candidate.requests))
        if count == len(requests):
            return self._time(candidate, now_ns, draining)
        part = requests[:count]
        return self._dispatch(part, sum([request.spec.size for request in part]), "latency_target")

    def observe(self, batch: BatchRecord, now_ns: int) -> None:
        if batch.split_ns >= 0 and batch.retry_of is None and not batch.has_cancelled:
            work = batch.padded_cost if self._selector.weighs else batch.rows
            self._curve.learn(work, max(batch.split_ns, now_ns) - batch.formed_ns)
            self._most_work = max(self._most_work, work)

    def _count(self, works: list[float]) -> int:
        if not (known := self._most_work):
            return 1
        estimate_ns = self._curve.estimate_ns
        limit_ns = self.limit_ns / (1 + 3 * self._curve.jitter)
        limit_ns = max(limit_ns, _NEARLY_FREE * estimate_ns(works[0]))
        # Past the largest batch so far, the curve is a hope. Time grows at most as the work does.
        safe = known * limit_ns / (estimate_ns(known) or 1)
        reach = max(safe, _GROWTH * known, known + works[0])
        return max(
            bisect_right(works, False, key=lambda w: w > reach or estimate_ns(w) > limit_ns), 1
        )


class BackgroundPolicy(Policy):
    """Levels with a target go first. The others run when those are idle, and are never shed.

    A background batch cannot be interrupted, so it is kept short enough for an urgent request that
    arrives as it starts. If it is longer after all, that request is late, but is not shed.
    """

    sheds = True

    def __init__(self, max_size: int, config: DynamicBatching, pads: bool) -> None:
        assert isinstance(config.latency_target, Mapping)
        self._targets = config.latency_target
        self._target_ns = to_ns(min(self._targets.values()))
        self._urgent = LatencyPolicy(max_size, config, pads)
        self._background = ShortBatchPolicy(max_size, config, pads)
        self._urgent_ns = 0.0  # How long the slowest of the recent urgent batches took.
        self._running: set[BatchRecord] = set()  # Of background work.
        self.waiting, self.add, self.remove = self, self._add, self._remove

    def __len__(self) -> int:
        return len(self._urgent.waiting) + len(self._background.waiting)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._urgent.waiting, self._background.waiting)

    def __contains__(self, request: object) -> bool:
        return request in self._urgent.waiting or request in self._background.waiting

    def decide(self, now_ns: int, draining: bool) -> Decision:
        if self._urgent.waiting:
            self._urgent.fills = not self._background.waiting  # That would leave an instance idle.
            return self._urgent.decide(now_ns, draining)
        slack_ns = max(self._target_ns - self._urgent_ns, self._target_ns / 4)
        self._background.limit_ns = _SHARE_OF_SLACK * slack_ns
        return self._background.decide(now_ns, draining)

    def take(self, dispatch: Dispatch) -> None:
        first = dispatch.requests[0]
        self._part(first.level).take(dispatch)
        if first.level not in self._targets and first.batch is not None:
            self._running.add(first.batch)
            self._urgent.excused_ns = inf

    def observe(self, batch: BatchRecord, now_ns: int) -> None:
        if batch in self._running:
            self._background.observe(batch, now_ns)
            self._background_ended({batch}, now_ns)
        elif batch.retry_of is None:
            self._urgent.observe(batch, now_ns)
            self._urgent_ns = max(now_ns - batch.formed_ns, _FORGETTING * self._urgent_ns)

    def survey(self, instances: int, free: int) -> None:
        self._urgent.survey(instances, free)
        # A batch that fails is not observed.
        if ended := {batch for batch in self._running if batch.given_up_ns >= 0}:
            self._background_ended(ended, max([batch.given_up_ns for batch in ended]))

    def shed(self, now_ns: int) -> Reject | None:
        return self._urgent.shed(now_ns)

    def next_shed_ns(self) -> int | None:
        return self._urgent.next_shed_ns()

    def waiting_at(self, level: int) -> int:
        return self._part(level).waiting_at(level)

    def delay(self, request: Request) -> None:
        self._part(request.level).delay(request)

    def _background_ended(self, batches: set[BatchRecord], at_ns: int) -> None:
        self._running -= batches
        self._urgent.excused_ns = inf if self._running else at_ns

    def _part(self, level: int) -> Policy:
        return self._urgent if level in self._targets else self._background

    def _add(self, request: Request) -> None:
        self._part(request.level).add(request)

    def _remove(self, request: Request) -> bool:
        return self._part(request.level).remove(request)
