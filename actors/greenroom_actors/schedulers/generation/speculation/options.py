"""What every kind of `speculative=` has in common."""

from dataclasses import dataclass, field
from typing import Any

from greenroom_actors.config.checks import Fields


@dataclass(frozen=True)
class Speculation:
    """A way to propose draft tokens. docs/speculation.md describes each. Raises ConfigError."""

    adaptive: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        Fields(self).flag("adaptive")

    def _proposer(self, checkpoint: Any) -> Any:
        """The `Proposer` for a target's `Checkpoint`. It may read files, and raise ConfigError."""
        raise NotImplementedError

    @property
    def _nbytes(self) -> int:
        """What it adds to the size of a request."""
        return 0
