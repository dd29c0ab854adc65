"""A batch on its way through an instance, and the replies that come back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from msgspec import Struct

from greenroom_actors.core.errors import Error
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request, Step


class _Marker(Enum):
    NOTHING = "the model gave this request no output"
    NOT_RUN = "the request had ended, so it was left out"


NOTHING = _Marker.NOTHING
NOT_RUN = _Marker.NOT_RUN

Results = list[Any] | Callable[[], list[Any]]  # Clean results may be left for the loop to make.


class Job(Struct, eq=False):
    """It holds the payloads itself, so they outlive a cancellation while a thread reads them."""

    requests: list[Request]
    payloads: list[Any]
    record: BatchRecord
    steps: list[Step | None] | None = None  # For sequences; None marks a filler.
    spec: InputSpec | None = None  # Set if it is known that the requests all share one.
    claim: list[bool] | None = None  # While staged: whoever pops this owns the job.
    dropped: list[Request] | None = None  # Left out by the executor, having ended while staged.
    collected: Any = None
    responses: Any = None  # A streaming model's generator.
    closing: set[int] | None = None  # Positions whose streams the model has finished.

    def specs(self) -> Iterable[InputSpec]:
        """Each distinct spec. Reading the requests costs a thread a cache miss for each."""
        return (self.spec,) if self.spec else {request.spec for request in self.requests}

    def take(self) -> bool:
        """Claim a staged job. Its thread and the loop may race for it, and only one wins."""
        if (claim := self.claim) is None:
            return True
        try:
            return claim.pop()
        except IndexError:
            return False


class Done(Struct, frozen=True):
    """One result for each request: an output, an Error or NOTHING. If `clean`, only outputs."""

    job: Job
    results: Results
    clean: bool


class Failed(Struct, frozen=True):
    job: Job
    error: Error
    retry: bool


class Yielded(Struct, frozen=True):
    """One round of a streaming model's results, and the positions that end with it."""

    job: Job
    results: list[Any]
    closing: tuple[int, ...]


class Parked(Struct, frozen=True, gc=False):
    """Every reader of a streaming batch is behind, so the instance has set it aside."""

    job: Job


class Returned(Struct, frozen=True):
    """A staged job that its instance will not run after all."""

    job: Job


class Interrupted(Struct, frozen=True):
    """A job whose worker was lost, and which may run again. If it `began`, it may be the cause."""

    job: Job
    error: Error
    began: bool


Outcome = Done | Failed | Yielded | Parked
