"""The recent rate of requests."""

from math import exp, sqrt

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
