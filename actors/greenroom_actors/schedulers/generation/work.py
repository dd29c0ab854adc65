"""A request as the scheduler keeps it, its part in one step, and what came of that."""

from msgspec import Struct

from greenroom_actors.core.errors import Error, blame
from greenroom_actors.core.records import Progress, WaitReason
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.kv_cache.manager import Lease
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.results import Beam
from greenroom_actors.schedulers.generation.speculation.drafting import Checked
from greenroom_actors.schedulers.generation.state import Slot


class Work(Struct, frozen=True, gc=False):
    """Compute positions `start` to `stop` in each of `width` lanes."""

    lease: Lease
    start: int
    stop: int
    width: int
    samples: bool  # It reaches the last known token, so it gives the next.
    encodes: bool
    checked: Checked | None = None  # Drafts, which take the places from `stop` on.

    @property
    def drafts(self) -> int:
        return 0 if self.checked is None else len(self.checked.nodes)

    @property
    def tokens(self) -> int:
        return (self.stop - self.start) * self.width + self.drafts


class Generation(Struct, eq=False):
    """The payload of a request. The instance reads `work`, which stands until the step is over."""

    slot: Slot
    progress: Progress
    streams: bool
    level: int = 0  # Its priority, raised by any ageing before it first ran.
    lease: Lease | None = None
    work: Work | None = None
    paused: bool = False
    held: WaitReason | None = None


class Advance(Struct, frozen=True, gc=False):
    parents: list[int] | None = None
    news: Beam | None = None
    accepted: int = 0  # The drafts whose keys are kept.
    handover: Handover | None = None


def depth_limit(slot: Slot, limits: Limits) -> int:
    """The deepest draft of any use. Within a window, a node has all its ancestors in sight."""
    windows = (pool.window - 1 for pool in limits.pools if pool.window)
    return min((slot.max_length - slot.known - 1, *windows))


def blame_decoding(error: Exception) -> Error:
    return error if isinstance(error, Error) else blame("Decoding this request", error)
