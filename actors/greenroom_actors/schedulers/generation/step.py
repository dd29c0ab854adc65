"""A request as the scheduler keeps it, its part in one step, and what came of that."""

from msgspec import Struct

from greenroom_actors.core.errors import Error, blame
from greenroom_actors.core.records import Progress, WaitReason
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.kv_cache.manager import BlockAllocation
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.results import Beam
from greenroom_actors.schedulers.generation.speculation.tree import ScheduledDrafts
from greenroom_actors.schedulers.generation.state import GenerationState


class ScheduledTokens(Struct, frozen=True, gc=False):
    """Compute positions `start` to `stop` in each of `width` beams."""

    allocation: BlockAllocation
    start: int
    stop: int
    width: int
    samples: bool  # It reaches the last known token, so it gives the next.
    encodes: bool
    checked: ScheduledDrafts | None = None  # Drafts, which take the places from `stop` on.

    @property
    def state(self) -> GenerationState:
        return self.allocation.state

    @property
    def drafts(self) -> int:
        return 0 if self.checked is None else len(self.checked.nodes)

    @property
    def tokens(self) -> int:
        return (self.stop - self.start) * self.width + self.drafts


class GenerationEntry(Struct, eq=False):
    """The payload of a request. The instance reads `work`, which stands until the step is over."""

    state: GenerationState
    progress: Progress
    streams: bool
    level: int = 0  # Its priority, raised by any ageing before it first ran.
    allocation: BlockAllocation | None = None
    scheduled: ScheduledTokens | None = None
    paused: bool = False
    held: WaitReason | None = None


class StepOutput(Struct, frozen=True, gc=False):
    parents: list[int] | None = None
    delta: Beam | None = None
    accepted: int = 0  # The drafts whose keys are kept.
    handover: Handover | None = None


def depth_limit(state: GenerationState, limits: Limits) -> int:
    """The deepest draft of any use. Within a window, a node has all its ancestors in sight."""
    windows = (pool.window - 1 for pool in limits.pools if pool.window)
    return min((state.max_length - state.num_tokens - 1, *windows))


def blame_decoding(error: Exception) -> Error:
    return error if isinstance(error, Error) else blame("Decoding this request", error)
