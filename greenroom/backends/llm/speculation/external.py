"""Proposes the draft that came with a request, for as long as the output follows it."""

from collections.abc import Sequence

import torch

from greenroom.backends.llm.speculation.options import Draft
from greenroom.backends.llm.speculation.proposer import DraftRequest, Proposer
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.spec import ModelSpec
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState
from greenroom_actors.schedulers.generation.speculation.tree import Tree


class ExternalProposer(Proposer[Draft]):
    free = True

    def reach(self, options: Draft) -> int:
        return len(options.tokens)

    def propose(self, requests: Sequence[DraftRequest[Draft]]) -> list[Tree | None]:
        """All the rest, whatever the depth: its logits and threshold apply even if it is cut."""
        return [_rest(request.options, request.state.beams[0].tokens) for request in requests]


def first_drafting(draft: Draft, spec: ModelSpec) -> DraftState:
    """Its first tree is checked in the step that ends the prompt. Raises InvalidRequest."""
    if (largest := max(draft.tokens, default=0)) >= spec.vocab_size:
        raise InvalidRequest(
            f"The draft has the token {largest}, and the model's vocabulary has {spec.vocab_size}. "
            "Draft with the model's own tokenizer."
        )
    if draft.logits is not None:
        _check_logits(draft, spec)
    tree = _rest(draft, [])
    chosen = [] if tree is None or draft.adaptive else range(len(tree))
    return DraftState(draft, draft.acceptance_threshold, tree, chosen)


def _check_logits(draft: Draft, spec: ModelSpec) -> None:
    logits = draft.logits
    if list(logits.shape) != (shape := [len(draft.tokens), spec.vocab_size]):
        raise InvalidRequest(
            f"The draft's logits have the shape {list(logits.shape)}. Give {shape}: for each of "
            "its tokens, a row over the model's vocabulary."
        )
    own = logits[range(len(logits)), list(draft.tokens)]
    if len(bad := (~(torch.isfinite(own) & torch.isfinite(logits.amax(1)))).nonzero()):
        raise InvalidRequest(
            f"Row {int(bad[0])} of the draft's logits has a NaN or +inf, or rules out its own "
            "token. Give the logits that each token was drawn from."
        )


def _rest(draft: Draft, output: list[int]) -> Tree | None:
    done = len(output)
    if done >= len(draft.tokens) or tuple(output) != draft.tokens[:done]:
        return None
    logits = None if draft.logits is None else draft.logits[done:]
    return Tree.chain(draft.tokens[done:], logits=logits)
