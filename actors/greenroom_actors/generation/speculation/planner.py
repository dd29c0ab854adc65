"""Between two steps: how deep each request drafts, and which of its nodes the next one checks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from greenroom_actors.generation.limits import Limits
from greenroom_actors.generation.speculation.acceptance import SCOUT_WORTH, Acceptance
from greenroom_actors.generation.speculation.costs import StepCosts
from greenroom_actors.generation.speculation.drafting import Drafting
from greenroom_actors.generation.speculation.options import Speculation
from greenroom_actors.generation.speculation.policy import DepthPolicy, choose_nodes, least_worth
from greenroom_actors.generation.speculation.tree import Tree
from greenroom_actors.generation.speculation.walk import Walk
from greenroom_actors.generation.work import depth_limit


class Planner:
    """After each step: `begin`, then `depths` and `take` for each kind of proposer, then `choose`.

    It reads no clock, and is told how long things took.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._costs = costs = StepCosts()
        self._acceptance: dict[type, Acceptance] = defaultdict(Acceptance)
        self._depth: dict[type, DepthPolicy] = defaultdict(lambda: DepthPolicy(costs))
        self._load = 0
        self._least_worth = 0.0
        self._drafting_seconds = 0.0
        self._offers: list[tuple[Drafting, list[float]]] = []

    def begin(self, tokens: int, seconds: float, going_on: Sequence[Walk]) -> None:
        """A step of so many tokens has run, and these of its requests have not ended."""
        changed = self._costs.observe(tokens, seconds)
        left = sum(w.work.lease.slot.known - w.work.stop - len(w.path) for w in going_on)
        load = max(min(left, self._limits.max_num_tokens), 1)
        if changed or load != self._load:
            self._load, self._least_worth = load, least_worth(self._costs, load)
        self._drafting_seconds = 0.0

    def outlook(self, options: Speculation) -> tuple[float, bool]:
        """The least chance that is worth a node, and whether scouts are."""
        if not options.adaptive:
            return 0.0, True
        # Half, since a proposer may prove better than it claims.
        return self._least_worth / 2, self._least_worth <= SCOUT_WORTH

    def depths(
        self, kind: type, walks: Sequence[Walk], reaches: Sequence[int], *, free: bool
    ) -> list[int]:
        depths = [
            min(reach, depth_limit(walk.work.lease.slot, self._limits)) * walk.work.samples
            for walk, reach in zip(walks, reaches)
        ]
        adapts = [i for i, w in enumerate(walks) if depths[i] and _drafting(w).options.adaptive]
        if adapts and not free:
            best = self._depth[kind].depth(len(adapts), self._load, max(depths[i] for i in adapts))
            for index in adapts:
                depths[index] = min(depths[index], best)
        return depths

    def take(
        self,
        kind: type,
        walks: Sequence[Walk],
        depths: Sequence[int],
        trees: Sequence[Tree | None],
        seconds: float,
        *,
        free: bool,
    ) -> None:
        """The trees that a proposer gave for these depths, and how long it took."""
        self._drafting_seconds += seconds
        deepest, catching_up = 0, False
        for walk, depth, tree in zip(walks, depths, trees, strict=True):
            if not walk.work.samples:
                continue  # Still in its prompt, so any tree that it came with must stay.
            drafting = _drafting(walk)
            catching_up |= depth > 0 and not drafting.drafted
            drafting.tree, drafting.drafted = tree, depth > 0
            if not drafting.options.adaptive:
                drafting.chosen = range(len(tree or ()))
                continue
            drafting.chosen, deepest = (), max(deepest, depth)
            drafting.acceptance = drafting.acceptance or Acceptance(self._acceptance[kind])
            if worths := drafting.acceptance.worth(tree) if tree else []:
                self._offers.append((drafting, worths))
            if depth and not free:
                self._depth[kind].observe_tree(tree, worths, depth)
        if deepest and not free:
            self._depth[kind].observe_time(deepest, self._load, seconds, catching_up=catching_up)

    def choose(self) -> None:
        offers, self._offers = self._offers, []
        if offers:
            worths = [own for _, own in offers]
            chosen = choose_nodes(worths, self._costs, self._load, self._drafting_seconds)
            for (drafting, _), nodes in zip(offers, chosen):
                drafting.chosen = nodes


def _drafting(walk: Walk) -> Drafting:
    return cast(Drafting, walk.work.lease.slot.drafting)
