"""A tree of draft tokens, and the part that a step checks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

ROOT = -1

MAX_CHECKED = 255
"""The most nodes of one tree that a step checks."""


class Tree:
    """Node n is `tokens[n]`, and follows `parents[n]`: an earlier node, or ROOT.

    Siblings come likeliest first. Raises ValueError.

    `chances`: for each node, the proposer's estimate that it is right if its parent is.
    `logits`: for a chain drawn at random, the row that each token was drawn from.
    `scouts`: how many of the last nodes are there for what the target says after them.
    """

    __slots__ = "chances", "children", "depths", "logits", "parents", "scouts", "tokens"

    def __init__(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        *,
        chances: Sequence[float] | None = None,
        logits: Any = None,
        scouts: int = 0,
    ) -> None:
        for name, values in ("parents", parents), ("chances", chances), ("logits", logits):
            if values is not None and len(values) != len(tokens):
                raise ValueError(f"A tree has {len(tokens)} tokens, but {len(values)} {name}.")
        self.tokens, self.parents = tokens, parents
        self.chances, self.logits, self.scouts = chances, logits, scouts
        self.depths: list[int] = []
        self.children: dict[int, list[int]] = {}
        for node, parent in enumerate(parents):
            if not ROOT <= parent < node:
                raise ValueError(
                    f"Node {node} of a tree follows {parent}, which is neither an earlier node "
                    f"nor the root ({ROOT})."
                )
            self.depths.append(1 if parent == ROOT else self.depths[parent] + 1)
            self.children.setdefault(parent, []).append(node)
        # A choice among nodes that looked at their tokens would skew the output.
        if logits is not None and (chances is not None or len(self.children) < len(tokens)):
            raise ValueError("A tree with logits must be a chain, and have no chances.")

    @classmethod
    def chain(cls, tokens: Sequence[int], *, logits: Any = None) -> Self:
        return cls(tokens, range(ROOT, len(tokens) - 1), logits=logits)

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, node: int, token: int) -> int | None:
        return next((n for n in self.children.get(node, ()) if self.tokens[n] == token), None)


class ScheduledDrafts:
    """The nodes of a tree that one step computes, in their order after the root."""

    def __init__(self, tree: Tree, nodes: Sequence[int]) -> None:
        self.tree = tree
        self.nodes = nodes
        self.tokens = [tree.tokens[node] for node in nodes]
        self.depths = [tree.depths[node] for node in nodes]
        self.branches = self.depths[-1] < len(nodes)

    @cached_property
    def offsets(self) -> dict[int, int]:
        """For the root and each node, how far after the root it lies."""
        return {node: offset for offset, node in enumerate([ROOT, *self.nodes])}

    def mask(self) -> NDArray[np.bool_]:
        """Row n, column c: whether the nth node sees the token that lies c places before it."""
        count = len(self.nodes)
        mask = np.ones((count + 1, count + 1), bool)
        for offset, node in enumerate(self.nodes, 1):
            gap = offset - self.offsets[self.tree.parents[node]]
            mask[offset, 1:gap] = False
            mask[offset, gap:] = mask[offset - gap, : count + 1 - gap]
        return mask[1:]
