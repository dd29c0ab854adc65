"""The kinds of `speculative=` that need no trained heads. docs/reference/llm.md describes them."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NoReturn

import numpy as np

from greenroom_actors.config.checks import Fields
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.schedulers.generation.sampling import RequestFields
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_actors.schedulers.generation.speculation.tree import MAX_CHECKED
from greenroom_runtime.extras import require

MAX_DRAFT_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class Draft(Speculation):
    """Tokens that one request's output is expected to start with. Raises InvalidRequest.

    `logits` is borrowed until the request ends. An `acceptance_threshold` is lossy.
    """

    tokens: Sequence[int]
    _: KW_ONLY
    logits: Any = field(default=None, repr=False)
    acceptance_threshold: float | None = None
    adaptive: bool = False

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        fields = RequestFields(self)
        fields.flag("adaptive")
        if hasattr(self.tokens, "tolist"):
            fields.store("tokens", self.tokens.tolist())
        fields.wholes("tokens", 0)
        if (count := len(self.tokens)) > MAX_DRAFT_TOKENS:
            fields.refuse(f"the limit is {MAX_DRAFT_TOKENS} tokens, and it has {count}")
        if self.acceptance_threshold is not None:
            fields.positive("acceptance_threshold", "share")
            fields.share("acceptance_threshold")
        if self.logits is not None:
            torch = require("torch", extra="llm", needed_for="gr.Draft")
            if isinstance(self.logits, np.ndarray):  # PyTorch takes none read-only or reversed.
                fields.store("logits", np.require(self.logits, requirements=["W", "C"]))
            try:
                logits = torch.as_tensor(self.logits).detach()
            except (TypeError, ValueError, RuntimeError) as error:
                fields.refuse(f"logits must be one array of floats, so stack any rows ({error})")
            if logits.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
                fields.refuse(
                    f"logits must be an array of floats of 16 bits or more, not {logits.dtype}"
                )
            if logits.layout != torch.strided or logits.is_meta:
                fields.refuse("logits must be a dense array that holds its values")
            fields.store("logits", logits)

    def _proposer(self, checkpoint: Any) -> NoReturn:
        raise ConfigError(
            "A gr.Draft belongs to one request, so give it to generate or stream. For a second "
            "model that drafts for all, load with gr.DraftModel."
        )

    @property
    def nbytes(self) -> int:
        """What it adds to its request, for `max_pending_bytes`."""
        return 8 * len(self.tokens) + (0 if self.logits is None else int(self.logits.nbytes))


@dataclass(frozen=True)
class DraftModel(Speculation):
    """A smaller model with the same vocabulary, by name or folder. Raises ConfigError."""

    source: str | os.PathLike[str]
    _: KW_ONLY
    num_draft_tokens: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = Fields(self)
        if isinstance(self.source, os.PathLike):
            fields.store("source", os.fspath(self.source))
        fields.text("source")
        fields.whole("num_draft_tokens", 1)
        if self.num_draft_tokens > MAX_CHECKED:
            fields.refuse(
                f"num_draft_tokens is {self.num_draft_tokens}, and the limit is {MAX_CHECKED}"
            )

    def _proposer(self, checkpoint: Any) -> Any:
        from greenroom.backends.llm.speculation.draft_model import DraftModelProposer

        return DraftModelProposer(str(self.source), checkpoint)


@dataclass(frozen=True, kw_only=True)
class Lookahead(Speculation):
    """Drafts from n-grams of the prompt, the output and a window of guesses. Raises ConfigError."""

    window: int = 2
    ngram: int = 18
    verification_set: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = Fields(self)
        fields.whole("window")
        fields.whole("ngram", 2)
        fields.whole("verification_set", 1)
        if (nodes := (self.window + self.verification_set) * (self.ngram - 1)) > MAX_CHECKED:
            fields.refuse(
                f"its tree could have (window + verification_set) * (ngram - 1) = {nodes} tokens, "
                f"and the limit is {MAX_CHECKED}. Lower one of them"
            )

    def _proposer(self, checkpoint: Any) -> Any:
        from greenroom.backends.llm.speculation.lookahead import LookaheadProposer

        return LookaheadProposer()
