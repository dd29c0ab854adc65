"""The `latency_target` policy: sizes, waits and sheds by what it has learned of the model."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import nlargest
from itertools import accumulate, islice
from math import inf

from greenroom_actors.batcher.admission import Admission
from greenroom_actors.batcher.policy import DynamicPolicy
from greenroom_actors.batcher.selection import Candidate
from greenroom_actors.config import DynamicBatching
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import QueueTimeout, past_limit
from greenroom_actors.core.policy import Decision, Dispatch, Reject, Wait
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import Request
from greenroom_actors.schedulers.dynamic.curve import CostCurve
from greenroom_actors.schedulers.dynamic.forecast import Arrivals, QueueForecast

_LOOK_AHEAD_BATCHES = 4
_JITTERS_OF_MARGIN = 3
_GAPS_TO_WAIT = 2
_UNTRIED_MARGIN = 1.3
_TRIAL_GAIN = 1.03


class LatencyPolicy(DynamicPolicy):
    """Each request is due at its arrival plus its level's target.

    Where a level's timeout action is DELAY, a request that would be shed moves behind the others
    of its level instead, and is no longer due. That is the one change `decide` makes to the queue.
    """

    sheds = True

    def __init__(self, max_size: int, config: DynamicBatching, pads: bool) -> None:
        super().__init__(max_size, config, pads)
        self.add = self._add
        self.curve = CostCurve()
        self.fills = True  # Whether it may wait for a batch to fill.
        self.excused_ns: float = 0  # Waiting before this time is no reason to shed a request.
        target = config.latency_target or 0
        by_level = target if isinstance(target, Mapping) else {0: target}
        self._target_ns = least_ns = max(to_ns(min(by_level.values())), 1)
        self._targets_ns = defaultdict[int, int](lambda: least_ns)
        self._targets_ns.update({level: max(to_ns(own), 1) for level, own in by_level.items()})
        self._arrivals = Arrivals(self._target_ns)
        self._limits = Admission(config).limits
        self._instances = self._free = 1
        self._warm: set[int] = set()
        self._ended_ns = 0

    def survey(self, instances: int, free: int) -> None:
        self._instances, self._free = max(instances, 1), free

    def decide(self, now_ns: int, draining: bool) -> Decision:
        while True:
            if reject := self.shed(now_ns):
                return reject
            if not self._max_size:
                return super().decide(now_ns, draining)
            candidate = self._selector.select(self.queue)
            if isinstance(candidate, Reject):
                return candidate
            if decision := self._plan(candidate, now_ns, draining):
                return decision

    def decide_early(self, now_ns: int) -> None:
        """The right size depends on when the batch starts, so none is staged."""

    def take(self, dispatch: Dispatch) -> None:
        super().take(dispatch)
        self._free = max(self._free - 1, 0)

    def observe(self, batch: BatchRecord, now_ns: int) -> None:
        self._free = min(self._free + 1, self._instances)
        self._ended_ns = max(batch.split_ns, now_ns)  # Its way back counts as its time.
        weighs = self._selector.weighs
        # A retry has waited since it was formed, and a cancellation makes a cost out of date.
        if batch.split_ns < 0 or batch.retry_of is not None or (weighs and batch.has_cancelled):
            return
        work = batch.padded_cost if weighs else batch.rows
        cold = batch.instance not in self._warm
        self._warm.add(batch.instance)
        self.curve.learn(work, self._ended_ns - batch.formed_ns, cold=cold)

    def shed(self, now_ns: int) -> Reject | None:
        """Requests that would be late even if they ran alone, now."""
        for level, line in self.queue.fresh_lines().items():
            late = []
            for request in line:
                if now_ns <= self._last_start_ns(request):
                    break
                late.append(request)
            if late and (reject := self._give_up(late, level, now_ns, self._alone_ns(late[0]))):
                return reject
        return None

    def next_shed_ns(self) -> int | None:
        heads = [next(iter(line)) for line in self.queue.fresh_lines().values()]
        soonest_ns = min(map(self._last_start_ns, heads), default=inf)
        return None if soonest_ns == inf else int(soonest_ns) + 1

    def _add(self, request: Request) -> None:
        self._arrivals.note(request.queued_ns)
        self.queue.add(request)

    def _alone_ns(self, request: Request) -> float:
        spec = request.spec
        return self.curve.estimate_ns(spec.cost if self._selector.weighs else spec.rows)

    def _last_start_ns(self, request: Request) -> float:
        target_ns, alone_ns = self._targets_ns[request.level], self._alone_ns(request)
        due_ns = max(request.arrived_ns, self.excused_ns) + target_ns
        # Only running can correct an estimate, so none may keep an unused model from running.
        unused = self._free == self._instances and self._ended_ns < request.arrived_ns
        if unused or self.curve.cold or alone_ns > target_ns:
            return due_ns
        return due_ns - round(alone_ns)

    def _slacks_ns(self, requests: Sequence[Request], now_ns: int) -> list[float]:
        """The time that each has left. One that is served though it will be late has no limit."""
        targets_ns = self._targets_ns
        slacks: list[float] = [r.arrived_ns + targets_ns[r.level] - now_ns for r in requests]
        plain = self.queue.in_arrival_order
        spec, alone_ns = None, 0.0
        for at, request in enumerate(requests):
            if request.spec is not spec:
                spec, alone_ns = request.spec, self._alone_ns(request)
            if slacks[at] < alone_ns - 1 or not (plain or self.queue.is_fresh(request)):
                slacks[at] = inf
        return slacks

    def _times_ns(self, works: list[float]) -> list[float]:
        margin = 1 + _JITTERS_OF_MARGIN * self.curve.jitter
        return [margin * time for time in map(self.curve.estimate_ns, works)]

    def _plan(self, candidate: Candidate, now_ns: int, draining: bool) -> Decision | None:
        """None if it has delayed some requests, so that the candidate is out of date."""
        requests = candidate.requests
        slacks = self._slacks_ns(requests, now_ns)
        # `shed` stops at the first that has time, and one behind it may need longer.
        for request in requests if inf in slacks else ():
            if self.queue.is_fresh(request) and now_ns > self._last_start_ns(request):
                return self._give_up([request], request.level, now_ns, self._alone_ns(request))
        works = self._selector.works(requests)
        choice = self._choose(candidate, works, list(accumulate(slacks, min)), now_ns)
        if isinstance(choice, list):
            return self._give_up(choice, choice[0].level, now_ns, None)
        if choice < len(requests):
            part = requests[:choice]
            return self._dispatch(part, sum([r.spec.size for r in part]), "latency_target")
        reason = "full" if candidate.size == self._max_size else candidate.closed
        if reason or draining:
            return self._dispatch(requests, candidate.size, reason or "draining")
        if (until_ns := self._wait_until_ns(works, min(slacks), now_ns)) > now_ns:
            return Wait("filling", until_ns)
        return self._dispatch(requests, candidate.size, "latency_target")

    def _choose(
        self, candidate: Candidate, works: list[float], slacks: list[float], now_ns: int
    ) -> int | list[Request]:
        """How many to run, or who must go first. The lists describe each front part."""
        requests, weighs = candidate.requests, self._selector.weighs
        times = self._times_ns(works)
        costs = list(accumulate([r.spec.cost if weighs else r.spec.rows for r in requests]))
        fit = max(bisect_right(range(len(times)), 0.0, key=lambda at: times[at] - slacks[at]), 1)
        sure = fit
        while sure > 1 and self._worst_ns(works[sure - 1], times[sure - 1]) > slacks[sure - 1]:
            sure -= 1
        count = self._efficient_count(times[:sure], costs)
        if count == len(requests):
            return count
        line = self._line(candidate, now_ns)
        forecast = self._forecast(candidate, works, times, sorted(line.values()), now_ns)
        trial = self._trial(works[:sure], costs, times[count - 1] / (costs[count - 1] or 1))
        counts = [count, *range(sure, count, -1)]
        return (
            next(filter(forecast.is_safe, trial + counts), 0)
            or self._victims(forecast, count, line, spared=len(requests))
            or next((n for n in counts if forecast.is_safe(n, arrivals=False)), 0)
            or self._efficient_count(times[:fit], costs)
        )

    def _worst_ns(self, work: float, time_ns: float) -> float:
        """A size that has not been run may lie just past a step."""
        return min(self.curve.bounds_ns(work)[1], _UNTRIED_MARGIN * time_ns)

    def _efficient_count(self, times_ns: list[float], costs: list[float]) -> int:
        """All of them, unless fewer are quicker for their cost by more than noise explains."""
        paces = [time / cost if cost else inf for time, cost in zip(times_ns, costs)]
        enough = min(paces) * (1.001 + self.curve.jitter)
        return next(count for count in range(len(paces), 0, -1) if paces[count - 1] <= enough)

    def _trial(self, works: list[float], costs: list[float], pace_ns: float) -> list[int]:
        """At most one untried count that may beat this pace."""
        hopeful = []
        for count in range(2, len(works) + 1, 2):
            low_ns, high_ns = self.curve.bounds_ns(works[count - 1])
            if 0 < low_ns < high_ns and low_ns * _TRIAL_GAIN < pace_ns * costs[count - 1]:
                hopeful.append(count)
        # Steps tend to end at round numbers, and the roundest also halves what is unknown.
        return nlargest(1, hopeful, key=lambda count: count & -count)

    def _wait_until_ns(self, works: list[float], slack_ns: float, now_ns: int) -> int:
        """Wait if the next request would gain more by joining than those in hand would lose."""
        if self._free > 1 or slack_ns == inf or not self.fills:
            return now_ns
        arrivals, count, unit = self._arrivals, len(works), works[-1] / len(works)
        # The mean is slow to notice that a burst is over, and the last gap is not.
        gap_ns = max(arrivals.gap_ns(now_ns), arrivals.last_gap_ns / 4)
        alone, these, grown = self._times_ns([unit, works[-1], works[-1] + unit])
        gain_ns = these / self._instances - gap_ns + alone - grown
        if gain_ns <= count * (gap_ns + grown - these):
            return now_ns
        give_up_ns = max(arrivals.last_ns, self._ended_ns) + _GAPS_TO_WAIT * gap_ns
        # A timer may ring late, so waiting stops well short of the deadline.
        return int(min(give_up_ns, now_ns + slack_ns - grown - self._target_ns / 4))

    def _line(self, candidate: Candidate, now_ns: int) -> dict[Request, float]:
        """The slack of those that are due: in the candidate, or near enough to take a place."""
        requests = candidate.requests
        if len(requests) < len(self.queue):
            key, level = requests[0].spec.key, max([request.level for request in requests])
            front = islice(self.queue, _LOOK_AHEAD_BATCHES * self._max_size)
            requests = requests + [r for r in front if r.spec.key == key and r.level <= level]
        slacks = self._slacks_ns(requests, now_ns)
        return {request: slack for request, slack in zip(requests, slacks) if slack != inf}

    def _forecast(
        self,
        candidate: Candidate,
        works: list[float],
        times: list[float],
        slacks: list[float],
        now_ns: int,
    ) -> QueueForecast:
        if candidate.closed is None:
            count, unit = len(works), works[-1] / len(works)
            most = count * self._max_size // candidate.size
            times = times + self._times_ns([unit * more for more in range(count + 1, most + 1)])
        return QueueForecast(
            times,
            slacks,
            gap_ns=self._arrivals.gap_ns(now_ns),
            target_ns=self._target_ns,
            instances=self._instances,
            free=self._free,
        )

    def _victims(
        self, forecast: QueueForecast, count: int, line: dict[Request, float], spared: int
    ) -> list[Request]:
        """Those whose deadlines force batches too small to keep up. Only the lowest level pays."""
        lowest = max([request.level for request in line], default=0)
        limit = min([slack for r, slack in line.items() if r.level < lowest], default=inf)
        unseen = (
            len(self.queue.fresh_lines().get(lowest, ())) > _LOOK_AHEAD_BATCHES * self._max_size
        )
        deep = unseen and len(line) > spared
        needed_ns = forecast.relief_ns(count, limit, deep)
        victims = [
            r for r, slack in line.items() if slack < needed_ns and r.arrived_ns >= self.excused_ns
        ]
        return victims[: len(line) - spared] if deep else victims

    def _give_up(
        self, requests: list[Request], level: int, now_ns: int, alone_ns: float | None
    ) -> Reject | None:
        if self._limits(level).timeout_action == "DELAY":
            for request in requests:
                self.queue.delay(request)
            return None
        if alone_ns is None:
            cause = "only a batch too small to keep up with arrivals would have been in time"
        elif alone_ns:
            cause = f"the model takes about {alone_ns / 1e9:.3g} s"
        else:
            cause = "the model's time is not known yet"
        waited_ns = now_ns - max(request.arrived_ns for request in requests)
        problem = (
            f"The request was shed, since it could not meet latency_target "
            f"({self._targets_ns[level] / 1e9:g} s): it had waited at least "
            f"{waited_ns / 1e9:.3g} s in a queue of {len(self.queue)}, and {cause}. Send less, add "
            "instances, or raise latency_target."
        )
        return Reject(requests, past_limit("latency_target", QueueTimeout(problem)))
