"""How often drafts turn out right: what the proposer claims, corrected by what was measured."""

from typing import Self

from greenroom_actors.schedulers.generation.speculation.tree import ROOT, Tree

SCOUT_WORTH = 0.01  # In tokens. So scouts run only where a larger step costs next to nothing.
_PRIOR_TRIALS = 4
_ENGINE_MEMORY = 50  # In trials of one kind of node.
_REQUEST_MEMORY = 16
_MOST_CERTAIN = 0.99


class Acceptance:
    """One request's record leans on `shared`, the record of all that use the same proposer."""

    def __init__(self, shared: Self | None = None) -> None:
        self._shared = shared
        self._decay = 1 - 1 / (_ENGINE_MEMORY if shared is None else _REQUEST_MEMORY)
        self._kinds: dict[int, tuple[float, float]] = {}  # Trials, and hits above the claim.

    def observe(self, tree: Tree, node: int, token: int) -> None:
        """`token` came after `node`. That tries each child, even one that was never checked."""
        for rank, child in enumerate(tree.children.get(node, ())):
            if child < len(tree) - tree.scouts:
                kind, claim = _claim(tree, child, rank)
                self._add(kind, (tree.tokens[child] == token) - claim)

    def worth(self, tree: Tree) -> list[float]:
        """For each node, the tokens that checking it should gain. None is above its parent's."""
        worth = [SCOUT_WORTH] * len(tree)
        drafts = len(tree) - tree.scouts
        corrections: dict[int, float] = {}
        for parent, children in tree.children.items():  # A parent is listed before its children.
            reached = 1.0 if parent == ROOT else worth[parent]
            for rank, child in enumerate(children):
                if child >= drafts:
                    worth[child] = min(SCOUT_WORTH, reached)
                    continue
                kind, claim = _claim(tree, child, rank)
                if kind not in corrections:
                    corrections[kind] = self._correction(kind)
                worth[child] = reached * min(max(0.0, claim + corrections[kind]), _MOST_CERTAIN)
        return worth

    def _add(self, kind: int, surplus: float) -> None:
        trials, total = self._kinds.get(kind, (0, 0))
        self._kinds[kind] = trials * self._decay + 1, total * self._decay + surplus
        if self._shared is not None:
            self._shared._add(kind, surplus)

    def _correction(self, kind: int) -> float:
        prior = 0 if self._shared is None else self._shared._correction(kind)
        trials, total = self._kinds.get(kind, (0, 0))
        return (total + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)


def _claim(tree: Tree, node: int, rank: int) -> tuple[int, float]:
    """The kind of node that it is measured with, and its chance before any measuring."""
    if tree.chances is None:
        return -1 - rank, 0.6 * 0.25**rank
    chance = tree.chances[node]
    chance = chance if 0 <= chance <= 1 else 0.0  # A head in float16 may give a NaN.
    return int(chance * 10), chance
