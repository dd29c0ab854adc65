"""How long any batch takes, fitted to the recorded ones: a curve, its noise, and thread hops."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from statistics import median

from msgspec import Struct

from greenroom.observe.tracefile.format import BatchEntry

SAME_WORK = 1.1
_NEAR = 1.5


class Curve:
    """Straight lines through points of (work, nanoseconds). Work is rows, or their cost."""

    def __init__(self, points: Mapping[float, float]) -> None:
        self.works = sorted(points)
        self.times_ns = [points[work] for work in self.works]

    def time_ns(self, work: float) -> float:
        """With one point, nothing says that batching gains anything, so it does not."""
        works, times = self.works, self.times_ns
        if len(works) == 1:
            return times[0] * max(work / works[0], 1) if works[0] else times[0]
        at = bisect_left(works, work)
        low, high = at - 1, at
        # Neighbouring points give no reliable slope to go on with.
        if at == 0:
            low, high = 0, min(max(bisect_left(works, 2 * works[0]), 1), len(works) - 1)
        elif at == len(works):
            low, high = max(bisect_right(works, works[-1] / 2) - 1, 0), at - 1
        slope = (times[high] - times[low]) / (works[high] - works[low])
        if at == 0:
            return max(times[0] - slope * (works[0] - work), times[0] * work / (works[0] or 1))
        return times[high] + slope * (work - works[high])

    def is_measured(self, work: float) -> bool:
        """Whether it lies among the points and near one, or just below a wide spread of them."""
        works = self.works
        if works[0] / 2 <= work <= works[0] <= works[-1] / 2:
            return True  # Less work is never slower, so going down is safer than going up.
        if not works[0] / SAME_WORK <= work <= works[-1] * SAME_WORK:
            return False
        at = bisect_left(works, work / _NEAR)
        return at < len(works) and works[at] <= work * _NEAR


class Noise:
    """How batches strayed from the curve, kept at the same place in the traffic for any settings.

    It is made from each batch's requests, the factor on its time, and how long its instance and
    then the event loop stalled. Each stall falls on one batch only.
    """

    def __init__(self, batches: Sequence[tuple[int, float, float, int]] = ((1, 1, 0, 0),)) -> None:
        counts, self._factors, stalls_ns, loop_stalls_ns = zip(*batches)
        self._firsts = [0, *accumulate(counts[:-1])]
        self._stalled_ns = [0, *accumulate(stalls_ns)]
        self._loop_stalled_ns = [0, *accumulate(loop_stalls_ns)]

    def applied(self, time_ns: float, first: int, requests: int) -> tuple[int, int]:
        """The time of a batch that comes after `first` requests, and the loop's stall after it."""
        factor = self._factors[bisect_right(self._firsts, first) - 1]
        start, stop = bisect_left(self._firsts, first), bisect_left(self._firsts, first + requests)
        took_ns = time_ns * factor + self._stalled_ns[stop] - self._stalled_ns[start]
        return round(took_ns), self._loop_stalled_ns[stop] - self._loop_stalled_ns[start]


class ServiceTimes(Struct, frozen=True):
    """Each sequence is used in order, over and over."""

    curve: Curve
    noise: Noise = Noise()
    stages: bool = True  # Whether an instance takes its next batch early, as a thread does.
    # How long a batch takes to start: on an idle instance, straight after another, or if staged.
    from_idle_ns: Sequence[int] = (0,)
    from_answer_ns: Sequence[int] = (0,)
    from_staged_ns: Sequence[int] = (0,)
    way_back_ns: Sequence[int] = (0,)


_ENOUGH_BATCHES = 9  # Batches of nearly the same work share a point, until it has this many.
_FEWEST_BATCHES = 3
_MOST_FACTOR = 1.5
_AT_ONCE_NS = 500_000


class MeasuredBatch(Struct, frozen=True):
    batch: BatchEntry
    work: float
    due_ns: int  # From when it waited only for an instance.
    answered_ns: int


def fit_service(measured: list[MeasuredBatch], *, stages: bool) -> tuple[ServiceTimes, float]:
    """Also how far a typical batch lies from the curve, as a share of its time."""
    measured = sorted(measured, key=lambda each: each.batch.started_ns)
    timed = [(each.work, each.batch.split_ns - each.batch.started_ns) for each in measured]
    curve = fit_curve(timed)
    factors, stalls_ns, errors = [], [], []
    for work, took_ns in timed:
        # A stall is as long whatever the batch, so it must not grow with a larger one.
        expected_ns = curve.time_ns(work)
        factor = took_ns / expected_ns if expected_ns else 1
        errors.append(abs(factor - 1))
        factors.append(min(factor, _MOST_FACTOR))
        stalls_ns.append(took_ns - factors[-1] * expected_ns)
    usual, excesses = zip(*map(_usual_and_excess, _hops(measured)))
    idle, answer, staged, back = usual
    *late_starts, late_answers = excesses
    for late in late_starts:
        for at, late_ns in late.items():
            stalls_ns[at] += late_ns
    counts = [each.batch.requests for each in measured]
    noise = Noise(list(zip(counts, factors, stalls_ns, _loop_stalls(measured, late_answers))))
    service = ServiceTimes(
        curve,
        noise,
        stages,
        idle or answer or [0],
        answer or idle or [0],
        staged or [0],
        back or [0],
    )
    return service, median(errors)


def fit_curve(batches: Iterable[tuple[float, int]]) -> Curve:
    """Medians of (work, nanoseconds), levelled so that more work is never quicker."""
    groups: list[list[tuple[float, int]]] = []
    for batch in sorted(batches):
        last = groups[-1] if groups else None
        if last and (
            batch[0] == last[-1][0]
            or (len(last) < _ENOUGH_BATCHES and batch[0] <= last[0][0] * SAME_WORK)
        ):
            last.append(batch)
        else:
            groups.append([batch])
    groups = [group for group in groups if len(group) >= _FEWEST_BATCHES] or groups
    works = [median(work for work, _ in group) for group in groups]
    times = _levelled([(median(ns for _, ns in group), len(group)) for group in groups])
    return Curve(dict(zip(works, times)))


def _levelled(weighted: list[tuple[float, int]]) -> list[float]:
    """Isotonic regression: values that fall are replaced by their weighted mean."""
    pools: list[tuple[float, int, int]] = []
    for value, weight in weighted:
        count = 1
        while pools and pools[-1][0] > value:
            before, its_weight, its_count = pools.pop()
            value = (before * its_weight + value * weight) / (its_weight + weight)
            weight, count = weight + its_weight, count + its_count
        pools.append((value, weight, count))
    return [value for value, _, count in pools for _ in range(count)]


def _usual_and_excess(hops: dict[int, int]) -> tuple[list[int], dict[int, int]]:
    most_ns = round(3 * median(hops.values() or [0])) + _AT_ONCE_NS
    excess = {at: hop_ns - most_ns for at, hop_ns in hops.items() if hop_ns > most_ns}
    return [min(hop_ns, most_ns) for hop_ns in hops.values()], excess


def _loop_stalls(measured: list[MeasuredBatch], late_answers: dict[int, int]) -> list[int]:
    """One stall of the loop makes every batch that ends during it late, and counts only once."""
    stalls_ns, until_ns = [0] * len(measured), 0
    began = {at: measured[at].answered_ns - late_ns for at, late_ns in late_answers.items()}
    for at in sorted(began, key=began.__getitem__):
        stalls_ns[at] = max(measured[at].answered_ns - max(began[at], until_ns), 0)
        until_ns = max(until_ns, measured[at].answered_ns)
    return stalls_ns


def _hops(measured: list[MeasuredBatch]) -> list[dict[int, int]]:
    """For each of the last four fields of ServiceTimes, the time of each batch that has one."""
    from_idle, from_answer, from_staged, way_back = (dict[int, int]() for _ in range(4))
    before: dict[int, MeasuredBatch] = {}
    for at, each in enumerate(measured):
        batch = each.batch
        last, before[batch.instance] = before.get(batch.instance), each
        if each.answered_ns >= batch.split_ns:
            way_back[at] = each.answered_ns - batch.split_ns
        if last is None or batch.retry_of is not None:
            continue
        if batch.formed_ns < last.batch.split_ns:
            from_staged[at] = max(batch.started_ns - last.batch.split_ns, 0)
        elif each.due_ns <= last.answered_ns <= batch.formed_ns < last.answered_ns + _AT_ONCE_NS:
            from_answer[at] = batch.started_ns - last.answered_ns
        else:
            from_idle[at] = batch.started_ns - batch.formed_ns
    return [from_idle, from_answer, from_staged, way_back]
