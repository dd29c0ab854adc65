"""What every scheduling policy is: events and `now` go in, and a decision comes out."""

from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec import Struct

from greenroom_actors.core.errors import Error
from greenroom_actors.core.records import BatchRecord, DispatchReason, WaitReason
from greenroom_actors.core.request import InputSpec, Request


class Dispatch(Struct, frozen=True, gc=False):
    requests: list[Request]
    rows: int
    reason: DispatchReason
    cost: float = 0  # With `padded_cost`, set only where inputs are padded.
    padded_cost: float = 0
    spec: InputSpec | None = None  # Set if it is known that the requests all share one.


class Wait(Struct, frozen=True, gc=False):
    reason: WaitReason
    until_ns: int | None = None


class Reject(Struct, frozen=True):
    """End these queued requests, then ask again."""

    requests: list[Request]
    error: Error


Decision = Dispatch | Wait | Reject


class Policy(Protocol):
    """A queue and the rule that cuts batches from it. It has no clock, task or I/O."""

    add: Callable[[Request], None]
    remove: Callable[[Request], bool]  # Says whether it was there.

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Request]: ...

    def decide(self, now_ns: int, draining: bool) -> Decision:
        """For a free instance, with at least one request queued. Leaves the queue as it is."""

    def decide_early(self, now_ns: int) -> Dispatch | None:
        """A batch that nothing to come could change, which may be staged behind a running one."""

    def take(self, dispatch: Dispatch) -> None:
        """The batch has left."""

    def observe(self, batch: BatchRecord) -> None:
        """The batch has run without an error."""
