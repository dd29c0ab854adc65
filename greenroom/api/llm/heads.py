"""`gr.Medusa`, `gr.ReDrafter` and `gr.Eagle`: speculation with trained heads."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from greenroom.api.llm.choices import MAX_DEPTH, MAX_TOP_K, checked_choices
from greenroom_actors.config.checks import Fields
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_actors.schedulers.generation.speculation.tree import MAX_CHECKED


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

    def _proposer(self, checkpoint: Any) -> Any:
        from greenroom.backends.llm.heads.medusa import MedusaProposer

        return MedusaProposer(self, checkpoint)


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

    def _proposer(self, checkpoint: Any) -> Any:
        from greenroom.backends.llm.heads.redrafter import ReDrafterProposer

        return ReDrafterProposer(self, checkpoint)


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

    def _proposer(self, checkpoint: Any) -> Any:
        from greenroom.backends.llm.heads.eagle import EagleProposer

        return EagleProposer(self, checkpoint)
