"""The proposers of one load, and which of them a request gets."""

from typing import Any

from greenroom.api.llm.drafts import Draft, Lookahead
from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.speculation.external import ExternalProposer, first_drafting
from greenroom.backends.llm.speculation.lookahead import LookaheadProposer
from greenroom.backends.llm.speculation.proposer import Proposer
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState, Speculation


class Modes:
    """The engine's own, and those that need no weights and so are open to every request."""

    def __init__(self, default: Speculation | None, checkpoint: Checkpoint) -> None:
        """Raises ConfigError."""
        self.default = default
        self.proposers: dict[type, Proposer[Any]] = {
            Draft: ExternalProposer(),
            Lookahead: LookaheadProposer(),
        }
        if default is not None:
            self.proposers[type(default)] = default._proposer(checkpoint)
        self._spec = checkpoint.spec

    def drafting(self, asked: Speculation | None) -> DraftState | None:
        """Raises InvalidRequest."""
        if asked is None:
            return None if self.default is None else DraftState(self.default)
        if isinstance(asked, Draft):
            return first_drafting(asked, self._spec)
        if (proposer := self.proposers.get(type(asked))) is None:
            kind = type(asked).__name__
            raise InvalidRequest(
                f"The request asks for gr.{kind}, whose weights this model has not loaded. Load "
                f"it with gr.LLM(..., speculative=gr.{kind}(...))."
            )
        return DraftState(proposer.for_request(asked))
