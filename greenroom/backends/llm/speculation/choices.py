"""A fixed draft tree, written as choices: `[0, 2]` is the third best token after the best."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any

from greenroom_actors.config.checks import Fields, is_whole
from greenroom_actors.schedulers.generation.speculation.tree import MAX_CHECKED, ROOT

Choices = tuple[tuple[int, ...], ...]

MAX_DEPTH = 16
MAX_TOP_K = 32

DEFAULT_CHOICES: Choices = (
    *((0,), (1,), (2,), (3,), (4,)),
    *((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)),
    *((0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)),
    (0, 0, 0, 0),
)


class ChoiceTree:
    """Its nodes are the choices, the shallowest first.

    `top_ks`: for each depth, how many of the best tokens are needed.
    `tree_ids`: for each node, its token's place in those, laid end to end.
    `paths`: for each node, the nodes that lead to it, and then itself.
    """

    def __init__(self, choices: Choices) -> None:
        nodes = {choice: node for node, choice in enumerate(choices)}
        self.ranks = [choice[-1] for choice in choices]
        self.paths = [
            [nodes[choice[: depth + 1]] for depth in range(len(choice))] for choice in choices
        ]
        self.parents = [path[-2] if len(path) > 1 else ROOT for path in self.paths]
        self.top_ks = [0] * len(choices[-1])
        self.children: dict[int, list[int]] = {}
        for node, choice in enumerate(choices):
            self.top_ks[len(choice) - 1] = max(self.top_ks[len(choice) - 1], choice[-1] + 1)
            self.children.setdefault(self.parents[node], []).append(node)
        starts = [0, *accumulate(self.top_ks)]
        self.tree_ids = [starts[len(choice) - 1] + choice[-1] for choice in choices]


@lru_cache(maxsize=64)
def choice_tree(choices: Choices, depth: int = MAX_DEPTH) -> ChoiceTree:
    """From checked choices, less those that are deeper than `depth`."""
    return ChoiceTree(tuple(choice for choice in choices if len(choice) <= depth))


def checked_choices(given: Any, fields: Fields) -> Choices:
    """In the order of the tree's nodes. Raises ConfigError."""
    if not _is_list(given) or not all(map(_is_list, choices := list(given))):
        fields.refuse(f"choices must be a list of lists, such as [[0], [1], [0, 0]], not {given!r}")
    if not 1 <= len(choices) <= MAX_CHECKED:
        fields.refuse(f"choices must have 1 to {MAX_CHECKED} nodes, not {len(choices)}")
    seen: set[tuple[int, ...]] = set()
    for choice in map(list, choices):
        if not 1 <= len(choice) <= MAX_DEPTH:
            fields.refuse(f"a choice must be 1 to {MAX_DEPTH} deep, unlike {choice}")
        if not all(is_whole(rank, 0) and rank < MAX_TOP_K for rank in choice):
            fields.refuse(f"a choice holds ranks from 0 to {MAX_TOP_K - 1}, unlike {choice}")
        if (ranks := tuple(map(int, choice))) in seen:
            fields.refuse(f"choices has {list(ranks)} twice")
        seen.add(ranks)
    ordered = tuple(sorted(seen, key=lambda ranks: (len(ranks), ranks)))
    for ranks in ordered:
        if len(ranks) > 1 and ranks[:-1] not in seen:
            fields.refuse(f"choices has {list(ranks)} but not its parent, {list(ranks[:-1])}")
    return ordered


def _is_list(value: object) -> bool:
    if isinstance(value, str | bytes | dict) or getattr(value, "ndim", 1) == 0:
        return False
    return isinstance(value, Iterable)
