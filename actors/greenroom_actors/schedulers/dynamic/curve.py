"""How long a model takes for each amount of work, learned from the batches it has run."""

from bisect import bisect_left, bisect_right
from collections import deque
from math import ceil, frexp, inf, ldexp
from statistics import median_low

_SAMPLES = 5
_SIGNIFICANT_BITS = 6  # Every size up to 64 has a point of its own, and then 32 to a doubling.
_SURPRISE = 1.2
_SURPRISES_TO_RESCALE = 3
_SPEED_UP = 1.5
_DOUBTED_BATCHES = 16
_TRUSTED_BATCHES = 1024


class _Point:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=_SAMPLES)
        self.expires_at = 0


class CostCurve:
    """A median for each amount of work, joined by straight lines. More work is never quicker.

    A size that looks slow is not run again, so only forgetting can correct it. A point therefore
    expires, and soon if it rests on a sample or two that were slower than expected.
    """

    def __init__(self) -> None:
        self.jitter = 0.0  # The mean error of an estimate, as a share of it.
        self.cold = True  # No run that can be trusted has ended yet.
        self._works: list[float] = []
        self._times_ns: list[float] = []
        self._points: dict[float, _Point] = {}
        self._forgotten_ns: dict[float, float] = {}
        self._surprises: list[float] = []
        self._batches = 0

    def estimate_ns(self, work: float) -> float:
        """Zero until a batch has run."""
        works, times = self._works, self._times_ns
        at = bisect_left(works, work)
        if at == len(works):
            return self._above(work) if works else 0
        if works[at] == work:
            return times[at]
        if at == 0:
            return self._below(work)
        return times[at] - self._slope(at - 1, at) * (works[at] - work)

    def bounds_ns(self, work: float) -> tuple[float, float]:
        """The times of the nearest batches on either side. They are equal if it has been run."""
        works, times = self._works, self._times_ns
        at = bisect_left(works, work := _round_up(work))
        if at < len(works) and works[at] == work:
            return times[at], times[at]
        return times[at - 1] if at else 0, times[at] if at < len(works) else inf

    def learn(self, work: float, took_ns: float, *, cold: bool = False) -> None:
        """A `cold` run may have compiled or loaded something, so any later run replaces it."""
        if work <= 0 or (cold and not self.cold):
            return
        if self.cold:
            self._works, self._times_ns, self._points, self.cold = [], [], {}, cold
        work = _round_up(work)
        expected_ns = self.estimate_ns(work)
        if took_ns * _SPEED_UP < expected_ns:  # Accidents make a run slower, never quicker.
            self._doubt_all()
        at = bisect_left(self._works, work)
        if (point := self._points.get(work)) is not None:
            if expected_ns and took_ns:
                self._compare(took_ns / expected_ns)
            point.samples.append(took_ns)
            time_ns = median_low(point.samples)
        else:
            point = self._points[work] = _Point()
            # A size that is as slow as before it was forgotten is a step, and no accident.
            expected_ns = max(expected_ns, self._forgotten_ns.pop(work, 0))
            point.samples.append(took_ns)
            # One sample may be an outlier, so it cannot move the curve far.
            larger_ns = self._times_ns[at] if at < len(self._works) else inf
            time_ns = min(took_ns, 2 * expected_ns or inf, larger_ns)
            self._works.insert(at, work)
            self._times_ns.insert(at, time_ns)
        self._set(at, time_ns)
        self._batches += 1
        trusted = len(point.samples) > 2 or took_ns <= _SURPRISE * expected_ns
        point.expires_at = self._batches + (_TRUSTED_BATCHES if trusted else _DOUBTED_BATCHES)
        if self._batches % _DOUBTED_BATCHES == 0:
            self._forget_stale()

    def _slope(self, low: int, high: int) -> float:
        return (self._times_ns[high] - self._times_ns[low]) / (self._works[high] - self._works[low])

    def _above(self, work: float) -> float:
        works, last, top_ns = self._works, len(self._works) - 1, self._times_ns[-1]
        if (half := bisect_right(works, works[-1] / 2)) > 0:
            return top_ns + self._slope(half - 1, last) * (work - works[-1])
        # Points this close give no reliable slope. Be hopeful nearby, so that more is tried.
        near = min(work, 2 * works[-1])
        slope = min(self._slope(0, last), top_ns / works[-1]) if last else 0
        return (top_ns + slope * (near - works[-1])) * work / near

    def _below(self, work: float) -> float:
        works, last = self._works, len(self._works) - 1
        slope = self._times_ns[0] / works[0]
        if last:
            slope = min(slope, self._slope(0, min(bisect_left(works, 2 * works[0]), last)))
        return self._times_ns[0] - slope * (works[0] - work)

    def _set(self, at: int, time_ns: float) -> None:
        """The newest point wins over neighbours that contradict it."""
        times = self._times_ns
        times[at] = time_ns
        low, high = at - 1, at + 1
        while low >= 0 and times[low] > time_ns:
            times[low], low = time_ns, low - 1
        while high < len(times) and times[high] < time_ns:
            times[high], high = time_ns, high + 1

    def _compare(self, ratio: float) -> None:
        """Track the noise, and move the whole curve when the model's speed has changed."""
        self.jitter += (min(abs(ratio - 1), _SURPRISE - 1) - self.jitter) / 16
        surprises = self._surprises
        if 1 / _SURPRISE < ratio < _SURPRISE:
            surprises.clear()
            return
        if surprises and (surprises[0] > 1) != (ratio > 1):
            surprises.clear()
        surprises.append(ratio)
        if len(surprises) == _SURPRISES_TO_RESCALE:
            scale = median_low(surprises)
            surprises.clear()
            self._times_ns = [time_ns * scale for time_ns in self._times_ns]
            for point in self._points.values():
                point.samples.clear()
            self._doubt_all()

    def _doubt_all(self) -> None:
        for point in self._points.values():
            point.expires_at = min(point.expires_at, self._batches + _DOUBTED_BATCHES)

    def _forget_stale(self) -> None:
        for at in reversed(range(len(self._works))):
            if self._points[self._works[at]].expires_at <= self._batches:
                self._forgotten_ns[self._works[at]] = self._times_ns[at]
                del self._points[self._works[at]], self._works[at], self._times_ns[at]


def _round_up(work: float) -> float:
    # Up, because a stepped curve rises just after a round number.
    fraction, exponent = frexp(work)
    return ldexp(ceil(ldexp(fraction, _SIGNIFICANT_BITS)), exponent - _SIGNIFICANT_BITS)
