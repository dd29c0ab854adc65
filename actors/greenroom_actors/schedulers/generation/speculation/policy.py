"""How deep to draft, and which nodes to check, for the most tokens a second.

Measurements go in and choices come out. `load` is always the tokens that the next step has anyway.
"""

import math
from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from greenroom_actors.schedulers.generation.speculation.costs import StepCosts
from greenroom_actors.schedulers.generation.speculation.tree import Tree

_MARGIN = 1.02  # The figures are rough, so drafts must promise this much more than no drafts.
_SHARED_MARGIN = 1.07  # In a shared step all pay for a draft, and only one may gain.
_PROBING_SHARE = 0.015  # Of the time, for drafting deeper than seems to pay.
_PAYBACK = 1.5  # Catching up is paid for at once, so it must promise to save this many times more.
_NODES_PER_DEPTH = 8
_MEMORY = 16  # In trees.


def least_worth(costs: StepCosts, load: int) -> float:
    """Nodes that are worth less than this cannot pay for their place in a step."""
    extra = load * np.array([0, 1, 2, 4, 8])
    seconds = costs.seconds(load + extra)
    return max(float(((seconds[1:] / seconds[0] - 1) * load / extra[1:]).min()), 0.0)


def choose_nodes(
    worths: Sequence[Sequence[float]], costs: StepCosts, load: int, drafting_seconds: float
) -> list[list[int]]:
    """For each tree, the nodes to check, best first. `worths` are from `Acceptance.worth`.

    It seeks the best geometric mean of the requests' speeds. The plain mean would let one
    request's long shot hold up all the others.
    """
    ranked: list[tuple[float, int, int]] = []
    for tree, own in enumerate(worths):
        tokens = 1.0
        # Ties go to the earlier node, so a parent always comes before its children.
        for node in sorted(range(len(own)), key=own.__getitem__, reverse=True):
            if own[node] > 0:
                ranked.append((math.log1p(own[node] / tokens) / load, tree, node))
                tokens += own[node]
    ranked.sort(key=itemgetter(0), reverse=True)
    gains = np.exp(np.cumsum([0, *(gain for gain, _, _ in ranked)]))
    speeds = gains / (costs.seconds(load + np.arange(len(gains))) + drafting_seconds)
    speeds[0] *= _margin(load)
    chosen: list[list[int]] = [[] for _ in worths]
    for _, tree, node in ranked[: speeds.argmax()]:
        chosen[tree].append(node)
    return chosen


def _margin(load: int) -> float:
    return _MARGIN if load == 1 else _SHARED_MARGIN


class DepthPolicy:
    """For one proposer, whose time is taken to grow in step with the depth that it is asked for."""

    def __init__(self, costs: StepCosts, level_cost: float | None = None) -> None:
        self._costs = costs
        self._worths = np.zeros((0, _NODES_PER_DEPTH))  # Of the best nodes at each depth, lately.
        self._trees = np.zeros((0, 1))  # How many that rests on.
        self._deepest = 0  # That has been tried.
        self._level_cost = level_cost  # Of one depth, as a share of the same requests' plain step.
        self._credit = 0.0  # In steps.
        self._probing = 0.0  # The share of the last depth that was a probe.

    def depths(
        self, load: int, reach: int, unread: Sequence[int], ahead: Sequence[float]
    ) -> list[int]:
        """For requests whose trees could be `reach` deep.

        For each: the tokens that the proposer must first read, and those likely still to come.
        """
        reach = min(reach, self._deepest + 1)  # A new depth is tried only after the one before.
        self._extend(reach)
        best, speed_up, price = self._best(len(unread), load, reach)
        drafts = [True] * len(unread)
        if any(unread):
            seconds = self._costs.seconds(load + np.array([0, *unread]))
            dues = ((self._level_cost or 0) * (seconds[1:] / seconds[0] - 1)).tolist()  # In steps.
            saving = (1 - 1 / speed_up) / load / _PAYBACK
            drafts = [due <= saving * tokens for due, tokens in zip(dues, ahead)]
            if not any(drafts):  # None would repay its reading, so only a probe can pay for one.
                drafts[dues.index(min(dues))], price, best = True, price + min(dues), 0
            elif not all(drafts):
                best, _, price = self._best(sum(drafts), load, reach)
        self._credit = min(self._credit + _PROBING_SHARE, price + _PROBING_SHARE)
        probes = best < reach and self._credit >= price
        self._probing = probes / (best + 1)
        return [(best + probes) * own for own in drafts]

    def observe_time(
        self, depth: int, requests: int, load: int, seconds: float, *, catching_up: bool
    ) -> None:
        """With `catching_up`, the proposer also had to read tokens that it was not asked about."""
        step, alone = self._costs.seconds(np.array([load, requests])).tolist()
        self._credit -= seconds / step * self._probing
        known, found = self._level_cost, seconds / alone / depth
        if known is None:
            self._level_cost = None if catching_up else found
        elif found < known:
            self._level_cost = (known + found) / 2
        elif not catching_up:
            self._level_cost = known + 0.2 * min(found - known, known / 2)

    def observe_tree(self, tree: Tree, worths: Sequence[float], depth: int) -> None:
        """What the proposer gave when it was asked for this depth."""
        self._extend(depth)
        self._deepest = max(self._deepest, depth)
        levels: list[list[float]] = [[0.0] * _NODES_PER_DEPTH for _ in range(depth)]
        for level, worth in zip(tree.depths, worths):
            if level <= depth:
                levels[level - 1].append(worth)
        found = np.array([sorted(level, reverse=True)[:_NODES_PER_DEPTH] for level in levels])
        self._trees[:depth] = np.minimum(self._trees[:depth] + 1, _MEMORY)
        self._worths[:depth] += (found - self._worths[:depth]) / self._trees[:depth]

    def _best(self, requests: int, load: int, reach: int) -> tuple[int, float, float]:
        """The depth that promises most, its speed-up, and the share of a step that each takes."""
        seconds = self._costs.seconds(load + requests * np.arange(reach * _NODES_PER_DEPTH + 1))
        level = (self._level_cost or 0) * float(self._costs.seconds(requests) / seconds[0])
        # Row d has the nodes that a depth of d + 1 would give, best first.
        worths = (np.tri(reach)[:, :, None] * self._worths[:reach]).reshape(reach, -1)
        gains = 1 - requests / load * np.sort(-worths, 1).cumsum(1)
        steps = seconds[1:] / seconds[0] + level * np.arange(1, reach + 1)[:, None]
        speed_ups = (gains / steps).max(1)
        speed_up = float(speed_ups.max())
        return (
            (int(speed_ups.argmax()) + 1, speed_up, level)
            if speed_up > _margin(load)
            else (0, 1, level)
        )

    def _extend(self, reach: int) -> None:
        """A depth that was never tried is taken to be worth trying."""
        if (more := reach - len(self._worths)) > 0:
            hoped = np.zeros((more, _NODES_PER_DEPTH))
            hoped[:, 0] = 0.7 ** np.arange(len(self._worths) + 1, reach + 1)
            self._worths = np.concatenate([self._worths, hoped])
            self._trees = np.concatenate([self._trees, np.ones((more, 1))])
