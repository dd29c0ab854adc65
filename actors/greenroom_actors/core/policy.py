"""What every scheduling policy is: events and `now` go in, and a decision comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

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


class Policy(ABC):
    """A queue and the rule that cuts batches from it. It has no clock, task or I/O."""

    # Attributes, so that a policy can point them at a container's own C methods.
    waiting: Collection[Request]
    add: Callable[[Request], object]
    remove: Callable[[Request], bool]  # Says whether it was there.

    sheds = False  # If true, `survey`, `shed` and `next_shed_ns` are called on every turn.

    @abstractmethod
    def decide(self, now_ns: int, draining: bool) -> Decision:
        """For a free instance, with at least one request waiting. Leaves the queue as it is."""

    @abstractmethod
    def take(self, dispatch: Dispatch) -> None:
        """The batch has left, and each of its requests has its record as `batch`."""

    def decide_early(self, now_ns: int) -> Dispatch | None:
        """A batch that nothing to come could change, which may be staged behind a running one."""
        return None

    def observe(self, batch: BatchRecord, now_ns: int) -> None:
        """The batch has run without an error."""
        return

    def waiting_at(self, level: int) -> int:
        return len(self.waiting)

    def delay(self, request: Request) -> None:
        """Move a request that has timed out behind the others of its level."""
        return

    def survey(self, instances: int, free: int) -> None:
        """How many instances serve the queue, and how many of them have no batch."""
        return

    def shed(self, now_ns: int) -> Reject | None:
        """Requests that can no longer be served in time. It is asked until there are none."""
        return None

    def next_shed_ns(self) -> int | None:
        """When `shed` will next have something to do, if no batch leaves before."""
        return None
