"""Which of a repository's versions of a model are served."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from greenroom_actors.config.checks import Fields


@dataclass(frozen=True, kw_only=True)
class VersionPolicy:
    """The `specific` versions if any are listed, or else the `latest` so many (None for all)."""

    latest: int | None = 1
    specific: Sequence[int] = ()

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.wholes("specific", 1)
        if self.latest is not None:
            fields.whole("latest", 1)
        if self.specific and self.latest != 1:
            fields.refuse("give latest or specific, not both")


def chosen_versions(policy: VersionPolicy, present: Iterable[int]) -> list[int]:
    if policy.specific:
        return sorted(set(policy.specific))
    return sorted(present)[-(policy.latest or 0) :]
