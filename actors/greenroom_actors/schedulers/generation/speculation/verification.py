"""Accepts drafts: each request draws as it always would, and follows the child that it drew.

Every token is drawn from the target's logits by the request's own rules, so no tree can change the
output. A tree only decides how many draws one step has the logits for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from greenroom_actors.core.errors import Error
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.sampling import DraftToken, SampleRequest, SampleResult
from greenroom_actors.schedulers.generation.speculation.tree import ROOT
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import ScheduledTokens, StepOutput, blame_decoding

Moves = list[NDArray[np.int64]]
"""For each pool, [2, count]: the slots to copy, and where to."""


@dataclass(eq=False, slots=True)
class Verification:
    """One request's way down its tree."""

    scheduled: ScheduledTokens
    first_token: int  # Its first row among the step's tokens.
    first_logits: int
    node: int = ROOT
    path: list[int] = field(default_factory=list)  # How far after the root each kept node lies.
    parents: list[int] | None = None
    error: Error | None = None

    def outcome(self) -> StepOutput | Error:
        return self.error or StepOutput(self.parents, accepted=len(self.path))


def verify_drafts(
    step: Sequence[ScheduledTokens],
    draws: list[SampleRequest],
    sample: Callable[[list[int], list[SampleRequest]], list[SampleResult]],
) -> list[Verification]:
    """Advance each state. `draws` are those at the roots, and `sample` takes rows of the logits."""
    walks, tokens, logits = [], 0, 0
    for scheduled in step:
        walks.append(Verification(scheduled, tokens, logits))
        tokens += scheduled.tokens
        logits += scheduled.samples * scheduled.width + scheduled.drafts
    walking = [walk for walk in walks if walk.scheduled.samples]
    while walking:
        rows: list[int] = []
        for walk in walking:
            if guess := _guess(walk.scheduled.state, walk.node):
                draws[len(rows)] = replace(draws[len(rows)], guess=guess)
            row = walk.first_logits + (walk.path[-1] if walk.path else 0)
            rows += range(row, row + walk.scheduled.width)
        drawn, draws, deeper = iter(sample(rows, draws)), [], []
        for walk in walking:
            try:
                if _descend(walk, [next(drawn) for _ in range(walk.scheduled.width)]):
                    draws += walk.scheduled.state.draws()
                    deeper.append(walk)
            except Exception as error:
                walk.error = blame_decoding(error)
        walking = deeper
    return walks


def plan_moves(walks: Sequence[Verification], limits: Limits) -> Moves:
    """What closes the gaps that rejected nodes leave in accepted paths. Empty if there are none."""
    moves: list[Moves] = []
    for walk in walks:
        if walk.path and walk.path[-1] > len(walk.path):
            places = walk.scheduled.stop - 1 + np.array([walk.path, range(1, len(walk.path) + 1)])
            moves.append(
                [table.slot_mapping(places, limits) for table in walk.scheduled.allocation.tables]
            )
    return [np.concatenate(pool, axis=1) for pool in zip(*moves)]


def _descend(walk: Verification, drawn: list[SampleResult]) -> bool:
    """Take a token. Says whether the step also has the logits that follow it."""
    state, checked = walk.scheduled.state, walk.scheduled.checked
    walk.parents = state.advance(drawn)
    if (drafting := state.drafting) is None or (tree := drafting.tree) is None:
        return False
    token = drawn[0].tokens[0]
    if drafting.acceptance is not None:
        drafting.acceptance.observe(tree, walk.node, token)
    child = tree.child(walk.node, token)
    if state.outputs or checked is None or child is None or child not in checked.offsets:
        return False
    walk.node = child
    walk.path.append(checked.offsets[child])
    return True


def _guess(state: GenerationState, node: int) -> DraftToken | None:
    """The draft after `node`, if it has a say in the draw. It need not have been checked."""
    if (drafting := state.drafting) is None or (tree := drafting.tree) is None:
        return None
    weighs_in = drafting.threshold is not None or (tree.logits is not None and state.random)
    if not weighs_in or node not in tree.children:
        return None
    child = tree.children[node][0]
    logits = None if tree.logits is None else tree.logits[child]
    if drafting.threshold is not None:
        return DraftToken(tree.tokens[child], logits, drafting.threshold, lossy=True)
    assert state.random is not None
    return DraftToken(tree.tokens[child], logits, 1 - state.random.random())
