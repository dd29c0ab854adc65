"""A batch on its way through an instance."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from msgspec import Struct

from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request, SequenceStep
from greenroom_runtime.actor import Address


class _Marker(Enum):
    NOTHING = "the model gave this request no output"
    NOT_RUN = "the request had ended, so it was left out"


NOTHING = _Marker.NOTHING
NOT_RUN = _Marker.NOT_RUN

Results = list[Any] | Callable[[], list[Any]]  # If all are outputs, the loop may make them.


class Job(Struct, eq=False):
    """It holds the payloads itself, so they outlive a cancellation while a thread reads them."""

    requests: list[Request]
    payloads: list[Any]
    record: BatchRecord
    steps: list[SequenceStep | None] | None = None  # For sequences; None marks a filler.
    spec: InputSpec | None = None  # Set if it is known that the requests all share one.
    batcher: Address[Any] | None = None  # None for a warm-up.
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


class LateResult(Struct, eq=False):
    """Stands for a result that the model gives after its batch has left the instance.

    The request stays open until `Answered` is sent to the job's `batcher`.
    """

    request: Request
    step: SequenceStep | None
    result: Any = None  # The batcher sets this.
