"""The kinds of `speculative=`. This module imports no PyTorch, so `import greenroom` need not."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from greenroom.backends.llm.speculation.choices import MAX_DEPTH, MAX_TOP_K, checked_choices
from greenroom_actors.config.checks import Fields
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


@dataclass(frozen=True)
class TrainedHeads(Speculation):
    """`path` is a folder, a weights file or a name on the Hub. One request's options have none."""

    path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = Fields(self)
        if isinstance(self.path, os.PathLike):
            fields.store("path", os.fspath(self.path))
        if self.path is not None:
            fields.text("path")

    def _limit(self, name: str, most: int) -> None:
        fields = Fields(self)
        fields.whole(name, 1)
        if (value := getattr(self, name)) > most:
            fields.refuse(f"{name} may be up to {most}, not {value}")


@dataclass(frozen=True)
class Medusa(TrainedHeads):
    """Heads that each guess one later token. See docs/reference/llm.md. Raises ConfigError."""

    _: KW_ONLY
    choices: Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.choices is not None:
            fields = Fields(self)
            fields.store("choices", checked_choices(self.choices, fields))


@dataclass(frozen=True)
class ReDrafter(TrainedHeads):
    """A recurrent drafter, run with beams. See docs/reference/llm.md. Raises ConfigError."""

    _: KW_ONLY
    beam_width: int = 4
    beam_length: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._limit("beam_width", MAX_TOP_K)
        self._limit("beam_length", MAX_DEPTH)
        if (nodes := self.beam_width * self.beam_length) > MAX_CHECKED:
            Fields(self).refuse(
                f"beam_width times beam_length is {nodes}, and a tree may have {MAX_CHECKED} nodes"
            )


@dataclass(frozen=True)
class Eagle(TrainedHeads):
    """A one-layer drafter: EAGLE 1, 2 or 3. See docs/reference/llm.md. Raises ConfigError."""

    _: KW_ONLY
    choices: Sequence[Sequence[int]] | None = None
    dynamic: bool = False
    top_k: int | None = None
    depth: int | None = None
    max_draft_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = Fields(self)
        fields.flag("dynamic")
        if self.choices is not None:
            if self.dynamic:
                fields.refuse("choices fix the tree, so they cannot go with dynamic=True")
            fields.store("choices", checked_choices(self.choices, fields))
        limits = {"top_k": MAX_TOP_K, "depth": MAX_DEPTH, "max_draft_tokens": MAX_CHECKED}
        for name, most in limits.items():
            if getattr(self, name) is not None:
                self._limit(name, most)
                if not self.dynamic:
                    fields.refuse(f"{name} shapes a dynamic tree, so it needs dynamic=True")
