"""A request as the policy keeps it, its tokens in one step, and that step's output for it."""

from enum import Enum, auto

from msgspec import Struct

from greenroom_actors.core.errors import Error, blame
from greenroom_actors.core.records import Progress, WaitReason
from greenroom_actors.core.request import RequestId
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.kv_cache.manager import BlockAllocation
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.speculation.tree import ScheduledDrafts
from greenroom_actors.schedulers.generation.state import GenerationState


class ScheduledTokens(Struct, frozen=True, gc=False):
    """Compute positions `start` to `stop` in each of `width` beams."""

    allocation: BlockAllocation
    start: int
    stop: int
    width: int
    samples: bool  # It reaches the last token, so its logits are sampled.
    encodes: bool
    checked: ScheduledDrafts | None = None  # Drafts, which take the places from `stop` on.
    scored: int = 0  # How many logits, from the state's first `unscored`, score the prompt.

    @property
    def state(self) -> GenerationState:
        return self.allocation.state

    @property
    def decodes(self) -> bool:
        """Whether it gives a token of the output. Detecting a language samples, and gives none."""
        return self.samples and self.stop >= len(self.state.prompt)

    @property
    def drafts(self) -> int:
        return 0 if self.checked is None else len(self.checked.nodes)

    @property
    def logit_rows(self) -> int:
        return self.scored + self.samples * self.width + self.drafts

    @property
    def tokens(self) -> int:
        return (self.stop - self.start) * self.width + self.drafts


class GenerationStatus(Enum):
    WAITING = auto()  # In the queue, and has never run.
    RUNNING = auto()  # Holds blocks, between two steps.
    IN_STEP = auto()  # The model's thread is using its state and its blocks.
    PREEMPTED = auto()  # Gave its blocks up, and will compute them again.


class GenerationEntry(Struct, eq=False):
    """A request's payload. Only the policy changes the fields from `status` on."""

    id: RequestId
    state: GenerationState
    progress: Progress
    streams: bool
    earlier_tokens: int = 0  # Those of the windows of sound before this state's.
    status: GenerationStatus = GenerationStatus.WAITING
    level: int = 0  # Its priority, raised by any ageing before it first ran.
    allocation: BlockAllocation | None = None
    scheduled: ScheduledTokens | None = None  # Stands until the step is over.
    paused: bool = False  # Its reader is behind.
    wait_reason: WaitReason | None = None

    def delta(self) -> Completion | None:
        return self.state.delta(self.id, self.progress.cached_tokens)


class StepOutput(Struct, gc=False):
    """What a step did for one request, with or without speculation."""

    parents: list[int] | None = None  # In a beam search, the beam that each new one continues.
    accepted: int = 0  # How many drafts were right, and keep their place in the cache.
    delta: Completion | Handover | None = None  # For the caller, who gets this very object.
    next_state: GenerationState | None = None  # It goes on with another window of sound.


def depth_limit(state: GenerationState, limits: Limits) -> int:
    """The deepest draft of any use. Within a window, a node has all its ancestors in sight."""
    windows = (pool.window - 1 for pool in limits.pools if pool.window)
    last = min(state.max_length - 1, state.short_rope_length or state.max_length)
    return max(min((last - state.num_tokens, *windows)), 0)


def blame_decoding(error: Exception) -> Error:
    return error if isinstance(error, Error) else blame("Decoding this request", error)
