"""Takes each request's next token, and goes on down its tree for as long as the drafts match.

Every token is sampled from the target's logits by the request's own rules, so no tree can change
the output. A tree only decides how many tokens one step has the logits for. Plain decoding is the
case with no tree.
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
    """One request's sampling in one step, and the drafts that it accepted."""

    scheduled: ScheduledTokens
    first_token: int  # Its first row among the step's tokens.
    first_logits: int
    node: int = ROOT
    path: list[int] = field(default_factory=list)  # How far after the root each kept node lies.
    parents: list[int] | None = None
    error: Error | None = None

    def output(self) -> StepOutput | Error:
        return self.error or StepOutput(self.parents, accepted=len(self.path))


def advance_requests(
    step: Sequence[ScheduledTokens],
    sample_requests: list[SampleRequest],
    sample: Callable[[list[int], list[SampleRequest]], list[SampleResult]],
) -> list[Verification]:
    """`sample` takes rows of the logits, and a request for each."""
    verifications, tokens, logits = [], 0, 0
    for scheduled in step:
        verifications.append(Verification(scheduled, tokens, logits + scheduled.scored))
        tokens += scheduled.tokens
        logits += scheduled.logit_rows
    active = [verified for verified in verifications if verified.scheduled.samples]
    while active:
        rows: list[int] = []
        for verified in active:
            scheduled = verified.scheduled
            if (draft_token := _draft_token(scheduled.state, verified.node)) and scheduled.decodes:
                sample_requests[len(rows)] = replace(
                    sample_requests[len(rows)], draft_token=draft_token
                )
            row = verified.first_logits + (verified.path[-1] if verified.path else 0)
            rows += range(row, row + scheduled.width)
        results, sample_requests, deeper = iter(sample(rows, sample_requests)), [], []
        for verified in active:
            try:
                if _descend(verified, [next(results) for _ in range(verified.scheduled.width)]):
                    sample_requests += verified.scheduled.state.sample_requests()
                    deeper.append(verified)
            except Exception as error:
                verified.error = blame_decoding(error)
        active = deeper
    return verifications


def plan_moves(verifications: Sequence[Verification], limits: Limits) -> Moves:
    """What closes the gaps that rejected nodes leave in accepted paths. Empty if there are none."""
    moves: list[Moves] = []
    for verified in verifications:
        if verified.path and verified.path[-1] > len(verified.path):
            places = (
                verified.scheduled.stop
                - 1
                + np.array([verified.path, range(1, len(verified.path) + 1)])
            )
            moves.append(
                [
                    table.slot_mapping(places, limits)
                    for table in verified.scheduled.allocation.tables
                ]
            )
    return [np.concatenate(pool, axis=1) for pool in zip(*moves)]


def _descend(verified: Verification, results: list[SampleResult]) -> bool:
    """Take a token. Says whether the step also has the logits that follow it."""
    state, checked = verified.scheduled.state, verified.scheduled.checked
    verified.parents = state.advance(results)
    drafting = state.drafting
    if drafting is None or (tree := drafting.tree) is None or not verified.scheduled.decodes:
        return False
    token = results[0].tokens[0]
    if drafting.acceptance is not None:
        drafting.acceptance.observe(tree, verified.node, token)
    child = tree.child(verified.node, token)
    if state.finished or checked is None or child is None or child not in checked.offsets:
        return False
    verified.node = child
    verified.path.append(checked.offsets[child])
    return True


def _draft_token(state: GenerationState, node: int) -> DraftToken | None:
    """The draft after `node`, if it affects the sampling. It need not have been checked."""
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
