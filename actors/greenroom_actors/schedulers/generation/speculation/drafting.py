"""A request's drafts between two steps, and their place in the second."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.speculation.acceptance import Acceptance
from greenroom_actors.schedulers.generation.speculation.options import Speculation
from greenroom_actors.schedulers.generation.speculation.tree import ROOT, Tree


@dataclass(eq=False, slots=True)
class Drafting:
    """Part of a slot. It holds only tokens, so a tree is still good after a pre-emption."""

    options: Speculation
    threshold: float | None = None  # Lossy: see `Guess`.
    tree: Tree | None = None
    chosen: Sequence[int] = ()  # The nodes worth checking, best first. Any start of it is a tree.
    acceptance: Acceptance | None = None
    drafted: bool = False  # A tree was asked for after its last step.


class Checked:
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
