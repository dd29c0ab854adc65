"""A request as the scheduler keeps it, its part in one step, and what came of that."""

from msgspec import Struct

from greenroom_actors.generation.cache import Lease
from greenroom_actors.generation.results import Beam
from greenroom_actors.generation.slot import Slot
from greenroom_actors.records import Progress, WaitReason


class Work(Struct, frozen=True, gc=False):
    """Compute positions `start` to `stop` in each of `width` lanes."""

    lease: Lease
    start: int
    stop: int
    width: int
    samples: bool  # It reaches the last known token, so it gives the next.
    encodes: bool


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
