"""Grows draft trees a level at a time, for heads whose next guess depends on the last."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from operator import attrgetter
from typing import Any

from greenroom.backends.llm.speculation.choices import ChoiceTree
from greenroom.backends.llm.speculation.proposer import DraftRequest
from greenroom_actors.schedulers.generation.speculation.tree import ROOT, Tree

Best = tuple[list[list[int]], list[list[float]]]
"""For each node, the likeliest tokens to follow it, and their chances."""

_WORTH_A_LEVEL = 0.4  # A level costs a run of the heads, so some path to it must be this likely.
_LIKELIHOOD = attrgetter("likelihood")


@dataclass(slots=True, eq=False)
class Node:
    owner: int  # Which of the trees.
    token: int = -1
    parent: "Node | None" = None
    choice: int = ROOT  # In a fixed tree, which of its nodes.
    chance: float = 1.0  # That it is right, if its parent is.
    likelihood: float = 1.0  # That all of its path is right.
    source: int = 0  # Its parent's place among the nodes that were last extended.


class Shape(ABC):
    def __init__(self, depth: int, top_k: int) -> None:
        self.depth, self.top_k = depth, top_k

    @abstractmethod
    def children(self, node: Node) -> Iterable[tuple[int, int]]:
        """The rank of each one's token, and its choice."""

    @abstractmethod
    def growing(self, level: list[Node]) -> list[Node]:
        """Those of a level's nodes that may have children."""

    def kept(self, nodes: list[Node]) -> list[Node]:
        """Parents come first."""
        return nodes


class FixedShape(Shape):
    def __init__(self, tree: ChoiceTree) -> None:
        super().__init__(len(tree.top_ks), max(tree.top_ks))
        self._tree = tree

    def children(self, node: Node) -> Iterable[tuple[int, int]]:
        return [(self._tree.ranks[child], child) for child in self._tree.children[node.choice]]

    def growing(self, level: list[Node]) -> list[Node]:
        return [node for node in level if node.choice in self._tree.children]


class BeamShape(Shape):
    """Extends the likeliest `top_k` paths of each level, and keeps the likeliest `size` nodes."""

    def __init__(self, depth: int, top_k: int, size: int) -> None:
        super().__init__(min(depth, size), top_k)
        self._size = size

    def children(self, node: Node) -> Iterable[tuple[int, int]]:
        return [(rank, ROOT) for rank in range(self.top_k)]

    def growing(self, level: list[Node]) -> list[Node]:
        return nlargest(self.top_k, level, key=_LIKELIHOOD)

    def kept(self, nodes: list[Node]) -> list[Node]:
        # No child is likelier than its parent, and the sort is stable.
        return sorted(nodes, key=_LIKELIHOOD, reverse=True)[: self._size]


def grow(
    requests: Sequence[DraftRequest[Any]],
    shapes: Sequence[Shape],
    first: Best,
    extend: Callable[[list[Node]], Best],
) -> list[Tree]:
    """`first` is for the roots. `extend` is given the nodes of all the trees, tree by tree."""
    grown: list[list[Node]] = [[] for _ in shapes]
    extended, best, depth = [Node(owner) for owner in range(len(shapes))], first, 1
    while True:
        levels: dict[int, list[Node]] = {}
        for source, (node, tokens, chances) in enumerate(zip(extended, *best)):
            level, above = levels.setdefault(node.owner, []), node.likelihood
            for rank, choice in shapes[node.owner].children(node):
                token, chance = tokens[rank], chances[rank]
                level.append(Node(node.owner, token, node, choice, chance, above * chance, source))
        extended = []
        for owner, level in levels.items():
            grown[owner] += level
            if depth < shapes[owner].depth:
                extended += _worth_extending(shapes[owner].growing(level), requests[owner])
        if not extended:
            return [_as_tree(shape.kept(nodes)) for shape, nodes in zip(shapes, grown)]
        best, depth = extend(extended), depth + 1


def _worth_extending(nodes: list[Node], request: DraftRequest[Any]) -> list[Node]:
    if not request.options.adaptive:
        return nodes
    if max(map(_LIKELIHOOD, nodes), default=0) < _WORTH_A_LEVEL:
        return []
    return [node for node in nodes if node.likelihood >= request.least_chance]


def _as_tree(nodes: list[Node]) -> Tree:
    places: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}
    return Tree(
        [node.token for node in nodes],
        [places.get(node.parent, ROOT) for node in nodes],
        chances=[node.chance for node in nodes],
    )
