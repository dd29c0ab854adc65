"""What a queue can expect: its rate of arrivals, and what would follow a batch of each size."""

from bisect import bisect_left, bisect_right
from math import exp, inf, sqrt

_HORIZON_BATCHES = 8
_STEADY_WINDOWS = 8
_SIGMAS = 2


class Arrivals:
    """Two counts that fade with time: a long one is precise, and a short one sees a surge."""

    def __init__(self, window_ns: int) -> None:
        self.last_ns = 0
        self.last_gap_ns = 0
        self._window_ns = window_ns
        self._short = self._long = 0.0

    def note(self, at_ns: int) -> None:
        if (gap_ns := at_ns - self.last_ns) > 0:
            self._short *= exp(-gap_ns / self._window_ns)
            self._long *= exp(-gap_ns / self._window_ns / _STEADY_WINDOWS)
            self.last_ns, self.last_gap_ns = at_ns, gap_ns
        self._short += 1
        self._long += 1

    def gap_ns(self, now_ns: int) -> float:
        """The mean time between requests. There must have been one."""
        short = self._short * exp(min(self.last_ns - now_ns, 0) / self._window_ns)
        surge = short - _SIGMAS * sqrt(short / 2)  # What chance does not explain.
        return self._window_ns / max(self._long / _STEADY_WINDOWS, surge)


class QueueForecast:
    """Treats requests as alike, and those to come as evenly spaced. Times count from now.

    `times_ns[n - 1]` is the time of a batch of n, and `slacks_ns` the time that each waiting
    request has left, least first.
    """

    def __init__(
        self,
        times_ns: list[float],
        slacks_ns: list[float],
        *,
        gap_ns: float,
        target_ns: int,
        instances: int,
        free: int,
    ) -> None:
        self._times_ns = times_ns
        self._slacks_ns = slacks_ns
        self._gap_ns = gap_ns
        self._target_ns = target_ns
        self._instances = instances
        self._free = free
        self._best_up_to = [1, 1]  # For each limit, the count with the least time for a request.
        for count, time in enumerate(times_ns[1:], 2):
            best = self._best_up_to[-1]
            self._best_up_to.append(count if time * best <= times_ns[best - 1] * count else best)
        self._best = self._best_up_to[bisect_right(times_ns, target_ns)]

    def is_safe(self, first: int, *, arrivals: bool = True) -> bool:
        """Whether everyone left behind by a batch of `first` can still be served in time."""
        times, slacks, gap = self._times_ns, self._slacks_ns, self._gap_ns if arrivals else inf
        served, count, at = 0, first, 0.0
        for batch in range(1, _HORIZON_BATCHES + 1):
            served += count
            if batch >= self._free:
                at += times[count - 1] / self._instances
            ahead = served - len(slacks)
            if (waiting := int(at / gap) - ahead) < 1:
                return True
            due = slacks[served] if ahead < 0 else self._target_ns + (ahead + 1) * gap
            if (fit := bisect_right(times, due - at)) == 0:
                return False
            if ahead >= 0 and fit >= min(waiting, self._best):
                return True
            count = self._best_up_to[min(fit, waiting)]
        return True

    def relief_ns(self, fit: int, limit_ns: float, deep: bool) -> float:
        """The time of the least batch that keeps up, or else of the most efficient; 0 if `fit` is.

        Those with less slack than that must give way. In a `deep` queue there are more, and
        fresher, requests behind the ones given.
        """
        times, slacks = self._times_ns, self._slacks_ns
        chosen, pace = 0.0, times[fit - 1] / fit
        for count in range(fit + 1, self._best + 1):
            time = times[count - 1]
            if pace <= self._gap_ns * self._instances or time > limit_ns:
                break
            if not deep and len(slacks) - bisect_left(slacks, time) < count:
                break
            if time / count < pace:
                chosen, pace = time, time / count
        return chosen
