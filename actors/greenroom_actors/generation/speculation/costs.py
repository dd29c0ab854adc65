"""What a step of so many tokens costs, learnt from the steps that have run."""

import math

import numpy as np
from numpy.typing import NDArray

_SIZES = np.array([1, 2, 3, *(size << shift for shift in range(14) for size in (4, 5, 6, 7))])
_LOG_SIZES = np.log(_SIZES)

_SETTLED = 3  # Measurements. Until then the least counts, since noise only ever adds time.
_LARGEST_SURPRISE = 0.3
# Each step makes an old figure look this much cheaper, so that in the end it is measured again.
_DOUBT, _EARLY_DOUBT = 0.0005, 0.01
_FORGOTTEN = 0.7


class StepCosts:
    """A curve through the sizes that were measured, times the machine's present pace.

    All figures are logarithms of seconds.
    """

    def __init__(self) -> None:
        self._measured = np.zeros(len(_SIZES))
        self._counts = np.zeros(len(_SIZES), np.int64)
        self._doubts = np.full(len(_SIZES), np.inf)
        self._pace = 0.0
        self._last = -1
        self._curve = np.zeros(len(_SIZES))

    def seconds(self, tokens: NDArray[np.int64] | int) -> NDArray[np.float64]:
        logs = np.interp(np.log(tokens), _LOG_SIZES, self._curve)
        return np.asarray(np.exp(logs + self._pace))

    def observe(self, tokens: int, seconds: float) -> None:
        size = math.log(tokens)
        at = int(np.abs(_LOG_SIZES - size).argmin())
        along = self._curve[at] - np.interp(size, _LOG_SIZES, self._curve)
        found = math.log(max(seconds, 1e-9)) - self._pace + along
        if self._doubts[at] > _FORGOTTEN:
            self._measured[at], self._counts[at] = found, 0
        elif self._counts[at] < _SETTLED:
            self._measured[at] = min(self._measured[at], found)
        else:
            surprise = min(max(found - self._measured[at], -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
            # Steps of one size in a row can tell only of the machine, and not of the curve.
            self._pace += 0.25 * surprise
            if at != self._last:
                self._measured[at] += min(0.1 + 5 * self._doubts[at], 0.7) * surprise
        self._doubts += np.where(self._counts < _SETTLED, _EARLY_DOUBT, _DOUBT)
        self._doubts[at], self._last = 0, at
        self._counts[at] += 1
        self._curve = self._fill()

    def _fill(self) -> NDArray[np.float64]:
        """Hope for the best at a size not measured: a square root from the size below, but no less
        for each token than at the size above.
        """
        known = np.flatnonzero(self._doubts <= _FORGOTTEN)
        costs, sizes = (self._measured - self._doubts)[known], _LOG_SIZES[known]
        above = np.searchsorted(sizes, _LOG_SIZES, "right")
        left, right = np.maximum(above - 1, 0), np.minimum(above, len(known) - 1)
        growth = _LOG_SIZES - sizes[left]
        least = np.where(above < len(known), costs[right] + _LOG_SIZES - sizes[right], -np.inf)
        curve = np.minimum(np.maximum(costs[left] + growth / 2, least), costs[left] + growth)
        return np.asarray(curve)
