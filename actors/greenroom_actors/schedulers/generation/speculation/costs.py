"""What a step of so many tokens costs, learnt from the steps that have run.

A step costs the same up to some size, while reading the weights takes longest, and from there on in
proportion to its tokens. Only where that knee lies, and how sharp it is, has to be learnt.
"""

import math

import numpy as np
from numpy.typing import NDArray

_KNEES = np.log(2) * np.arange(-3, 28).repeat(3)[:, None] / 3
_SHARPNESS = np.tile([1, 2, 4], len(_KNEES) // 3)[:, None]
_SIZES = np.log([1, 2, 3, *(size << shift for shift in range(14) for size in (4, 5, 6, 7))])

_RECENT = 5  # Steps. Their median is the machine's present pace.
_NOISE = 0.12
_DECAY = 0.99  # As the evidence fades, sizes that seemed too dear are tried again.
_IDLE_DECAY = 0.999  # A step of the same size as the last says little of the curve.
_STEPS_AT_ONCE = 8  # A step leaves the CPU's caches cold, so learning from each alone costs 1%.


def _shapes(sizes: NDArray[np.float64] | float) -> NDArray[np.float64]:
    return np.asarray(np.logaddexp(0, _SHARPNESS * (sizes - _KNEES)) / _SHARPNESS)


class StepCosts:
    """Weighs every candidate curve by how well it foretold each step. All are in logarithms."""

    def __init__(self) -> None:
        self._candidates = _shapes(_SIZES)
        self._faults = np.zeros(len(_KNEES))
        self._paces: list[NDArray[np.float64]] = []  # For each recent step, by each candidate.
        self._pace = np.zeros(len(_KNEES))
        self._curve = self._candidates.mean(0)
        self._unread: list[tuple[int, float]] = []
        self._steps = self._size = 0

    def seconds(self, tokens: NDArray[np.int64] | int) -> NDArray[np.float64]:
        return np.asarray(np.exp(np.interp(np.log(tokens), _SIZES, self._curve)))

    def observe(self, tokens: int, seconds: float) -> bool:
        """Says whether the curve has changed. The first few steps each change it at once."""
        self._unread.append((tokens, seconds))
        self._steps += 1
        if len(self._unread) < min(self._steps // _STEPS_AT_ONCE, _STEPS_AT_ONCE):
            return False
        for step in self._unread:
            self._weigh(*step)
        self._unread.clear()
        weights = np.exp(self._faults.min() - self._faults)
        self._curve = (weights @ self._candidates + weights @ self._pace) / weights.sum()
        return True

    def _weigh(self, tokens: int, seconds: float) -> None:
        pace = math.log(max(seconds, 1e-9)) - _shapes(math.log(tokens))[:, 0]
        if self._paces:  # A fault grows slowly with the error, since any one step can be held up.
            decay = _IDLE_DECAY if tokens == self._size else _DECAY
            self._faults = decay * self._faults + np.log1p(((pace - self._pace) / _NOISE) ** 2)
        self._size = tokens
        self._paces = [*self._paces[1 - _RECENT :], pace]
        self._pace = np.sort(self._paces, 0)[(len(self._paces) - 1) // 2]
