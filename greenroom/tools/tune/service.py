"""How long a batch takes: a curve, the noise around it, and the way to an instance and back."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from msgspec import Struct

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


class Service(Struct, frozen=True):
    """Each sequence is used in order, over and over."""

    curve: Curve
    noise: Noise = Noise()
    stages: bool = True  # Whether an instance takes its next batch early, as a thread does.
    # How long a batch takes to start: on an idle instance, straight after another, or if staged.
    from_idle_ns: Sequence[int] = (0,)
    from_answer_ns: Sequence[int] = (0,)
    from_staged_ns: Sequence[int] = (0,)
    way_back_ns: Sequence[int] = (0,)
