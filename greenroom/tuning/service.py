"""How long a batch takes: a curve fitted to the recorded ones, and how they strayed from it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from msgspec import Struct

_SAME_WORK = 1.1  # Batches this close in work share a point, until it has enough of them.
_ENOUGH_BATCHES = 9
_FEWEST_BATCHES = 3
_NEAR = 1.5
_MOST_NOISE = 1.5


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
        """Whether it lies among the points, and near one."""
        works = self.works
        if not works[0] / _SAME_WORK <= work <= works[-1] * _SAME_WORK:
            return False
        at = bisect_left(works, work / _NEAR)
        return at < len(works) and works[at] <= work * _NEAR


class Service(Struct, frozen=True):
    """Each sequence is used in order, over and over, so slow spells stay together."""

    curve: Curve
    noise: Sequence[tuple[float, float]] = ((1, 0),)  # A factor, and a stall in nanoseconds.
    stages: bool = True  # Whether an instance takes its next batch early, as a thread does.
    # How long a batch takes to start: on an idle instance, straight after another, or if staged.
    from_idle_ns: Sequence[int] = (0,)
    from_answer_ns: Sequence[int] = (0,)
    from_staged_ns: Sequence[int] = (0,)
    way_back_ns: Sequence[int] = (0,)


def fit_curve(batches: Iterable[tuple[float, int]]) -> Curve:
    """Medians of (work, nanoseconds), levelled so that more work is never quicker."""
    groups: list[list[tuple[float, int]]] = []
    for batch in sorted(batches):
        last = groups[-1] if groups else None
        if last and (
            batch[0] == last[-1][0]
            or (len(last) < _ENOUGH_BATCHES and batch[0] <= last[0][0] * _SAME_WORK)
        ):
            last.append(batch)
        else:
            groups.append([batch])
    groups = [group for group in groups if len(group) >= _FEWEST_BATCHES] or groups
    works = [median(work for work, _ in group) for group in groups]
    times = _levelled([(median(ns for _, ns in group), len(group)) for group in groups])
    return Curve(dict(zip(works, times)))


def noise_of(curve: Curve, work: float, took_ns: int) -> tuple[float, float]:
    """A stall is as long whatever the batch, so it must not grow with a larger one."""
    expected_ns = curve.time_ns(work)
    factor = min(took_ns / expected_ns, _MOST_NOISE) if expected_ns else 1
    return factor, took_ns - factor * expected_ns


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
