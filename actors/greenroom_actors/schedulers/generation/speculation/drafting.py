"""The base of every `speculative=` option, and a request's drafts between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from greenroom_actors.config.checks import Fields
from greenroom_actors.schedulers.generation.speculation.acceptance import Acceptance
from greenroom_actors.schedulers.generation.speculation.tree import Tree


@dataclass(frozen=True)
class Speculation:
    """A way to propose draft tokens. Raises ConfigError."""

    adaptive: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        Fields(self).flag("adaptive")


@dataclass(eq=False, slots=True)
class DraftState:
    """It holds only tokens, so a tree is still good after a pre-emption."""

    options: Speculation
    threshold: float | None = None  # Lossy: see `DraftToken`.
    tree: Tree | None = None
    chosen: Sequence[int] = ()  # The nodes worth checking, best first. Any start of it is a tree.
    acceptance: Acceptance | None = None
    drafted: bool = False  # A tree was asked for after its last step.
