"""Between two steps: how deep each request drafts, and which of its nodes the next one checks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.acceptance import SCOUT_WORTH, Acceptance
from greenroom_actors.schedulers.generation.speculation.costs import StepCosts
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState, Speculation
from greenroom_actors.schedulers.generation.speculation.policy import (
    DepthPolicy,
    choose_nodes,
    least_worth,
)
from greenroom_actors.schedulers.generation.speculation.tree import Tree
from greenroom_actors.schedulers.generation.speculation.verification import Verification
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import depth_limit

_FIRST_LENGTH = 64  # Of an output, until some have ended.
_LENGTH_MEMORY = 8  # In outputs.


class Planner:
    """After each step: `begin`, then `depths` and `take` for each kind of proposer, then `choose`.

    It reads no clock, and is told how long things took.
    """

    def __init__(self, limits: Limits, level_costs: Mapping[type, float | None]) -> None:
        """For each kind of proposer: its guess at what one depth costs, as a share of a step."""
        self._limits = limits
        self._costs = costs = StepCosts()
        self._acceptance: dict[type, Acceptance] = defaultdict(Acceptance)
        self._depth = {kind: DepthPolicy(costs, cost) for kind, cost in level_costs.items()}
        self._usual_length: float = _FIRST_LENGTH
        self._outputs = 0
        self._load = 0
        self._least_worth = 0.0
        self._drafting_seconds = 0.0
        self._offers: list[tuple[DraftState, list[float]]] = []

    def begin(self, tokens: int, seconds: float, going_on: Sequence[Verification]) -> None:
        """A step of so many tokens has run, and these of its requests have not ended."""
        changed = self._costs.observe(tokens, seconds)
        left = sum(w.scheduled.state.num_tokens - w.scheduled.stop - len(w.path) for w in going_on)
        load = max(min(left, self._limits.max_num_tokens), 1)
        if changed or load != self._load:
            self._load, self._least_worth = load, least_worth(self._costs, load)
        self._drafting_seconds = 0.0

    def ended(self, length: int, *, cut_short: bool) -> None:
        """An output is complete. One that its limit cut says only that outputs can be so long."""
        if cut_short and length < self._usual_length:
            return
        self._outputs = min(self._outputs + 1, _LENGTH_MEMORY)
        self._usual_length += (length - self._usual_length) / self._outputs

    def outlook(self, options: Speculation) -> tuple[float, bool]:
        """The least chance that is worth a node, and whether scouts are."""
        if not options.adaptive:
            return 0.0, True
        # Half, since a proposer may prove better than it claims.
        return self._least_worth / 2, self._least_worth <= SCOUT_WORTH

    def depths(
        self,
        kind: type,
        verifications: Sequence[Verification],
        reaches: Sequence[int],
        unread: Sequence[int],
        *,
        free: bool,
    ) -> list[int]:
        depths = [
            min(reach, depth_limit(verified.scheduled.state, self._limits))
            * verified.scheduled.decodes
            for verified, reach in zip(verifications, reaches)
        ]
        adapts = [
            i for i, w in enumerate(verifications) if depths[i] and _drafting(w).options.adaptive
        ]
        if adapts and not free:
            best = self._depth[kind].depths(
                self._load,
                max(depths[i] for i in adapts),
                [unread[i] for i in adapts],
                [self._ahead(verifications[i].scheduled.state) for i in adapts],
            )
            for index, depth in zip(adapts, best):
                depths[index] = min(depths[index], depth)
        return depths

    def take(
        self,
        kind: type,
        verifications: Sequence[Verification],
        depths: Sequence[int],
        trees: Sequence[Tree | None],
        seconds: float,
        *,
        free: bool,
    ) -> None:
        """The trees that a proposer gave for these depths, and how long it took."""
        self._drafting_seconds += seconds
        adapted = catching_up = False
        # A request that a proposer has no room for says nothing of its cost, or of its worth.
        depths = [0 if tree is None else depth for depth, tree in zip(depths, trees, strict=True)]
        for verified, depth, tree in zip(verifications, depths, trees, strict=True):
            if not verified.scheduled.decodes:
                continue  # Still in its prompt, so any tree that it came with must stay.
            drafting = _drafting(verified)
            catching_up |= depth > 0 and not drafting.drafted
            drafting.tree, drafting.drafted = tree, depth > 0
            if not drafting.options.adaptive:
                drafting.chosen = range(len(tree or ()))
                continue
            drafting.chosen, adapted = (), adapted or depth > 0
            drafting.acceptance = drafting.acceptance or Acceptance(self._acceptance[kind])
            if worths := drafting.acceptance.worth(tree) if tree else []:
                self._offers.append((drafting, worths))
            if tree and depth and not free:
                self._depth[kind].observe_tree(tree, worths, depth)
        if adapted and not free:
            self._depth[kind].observe_time(
                max(depths), sum(map(bool, depths)), self._load, seconds, catching_up=catching_up
            )

    def choose(self) -> None:
        offers, self._offers = self._offers, []
        if offers:
            worths = [own for _, own in offers]
            chosen = choose_nodes(worths, self._costs, self._load, self._drafting_seconds)
            for (drafting, _), nodes in zip(offers, chosen):
                drafting.chosen = nodes

    def _ahead(self, state: GenerationState) -> float:
        """The tokens that are likely still to come. An output that is long already goes on long."""
        done = state.num_tokens - len(state.prompt)
        return min(max(self._usual_length - done, done), state.max_length - state.num_tokens)


def _drafting(verified: Verification) -> DraftState:
    return cast(DraftState, verified.scheduled.state.drafting)
