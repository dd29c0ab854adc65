"""Version 1 of the trace file, as plain data. It holds no inputs or outputs, and no message
that could quote them.

Times are nanoseconds on the engine's clock, and -1 is "not yet". A value that is left out is its
field's default, so defaults are part of the format. A field may be added with a default; any other
change needs a new version.
"""

from typing import Literal

from msgspec import Struct, field

from greenroom_actors.config import DynamicBatching, QueuePolicy

FORMAT = "greenroom-trace"
VERSION = 1

Kind = Literal["dynamic", "sequence", "generation", "ensemble"]


class Entry(Struct, frozen=True, omit_defaults=True):
    pass


class QueueLimits(Entry, frozen=True, kw_only=True):
    max_queue_size: int = 0
    default_timeout: float = 0
    timeout_action: str = "REJECT"
    allow_timeout_override: bool = True

    def config(self) -> QueuePolicy:
        return QueuePolicy(**{name: getattr(self, name) for name in self.__struct_fields__})


class Batching(Entry, frozen=True, kw_only=True):
    """`DynamicBatching`, without its hooks."""

    preferred_batch_size: tuple[int, ...] = ()
    max_queue_delay: float = 0
    latency_target: float | dict[int, float] | None = None
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_priority_level: int = 0
    priority_aging: float | None = None
    default_queue_policy: QueueLimits = QueueLimits()
    priority_queue_policy: dict[int, QueueLimits] = field(default_factory=dict)
    max_batch_cost: float | None = None
    max_padding: float = 0.1
    group_by_length: bool | None = None

    def config(self) -> DynamicBatching:
        """Raises ConfigError if a file holds settings that no engine could have had."""
        settings = {name: getattr(self, name) for name in self.__struct_fields__}
        settings["default_queue_policy"] = self.default_queue_policy.config()
        levels = self.priority_queue_policy.items()
        settings["priority_queue_policy"] = {level: limits.config() for level, limits in levels}
        return DynamicBatching(**settings)


class Settings(Entry, frozen=True, kw_only=True):
    """How the newest load of a model is scheduled."""

    scheduler: Kind
    load: str  # The names of its queues begin with this and a slash.
    max_batch_size: int
    instances: int
    batching: Batching | None = None  # None where requests run singly, or in Direct slots.
    hooks: bool = False
    pads: bool = False
    function: bool = False  # It is a @batched function.
    on_loop: bool = False  # It is an `async def`.
    streams: bool = False
    cache: bool = False
    rate_limited: bool = False
    max_pending_requests: int = 131_072
    max_pending_bytes: int = 4 * 2**30
    max_sequence_idle: float | None = None
    execution_timeout: float | None = None


class InstanceEntry(Entry, frozen=True, kw_only=True):
    index: int
    device: str
    state: str
    restarts: int = 0
    last_error: str | None = None


class Pool(Entry, frozen=True, kw_only=True):
    kind: str
    blocks: int
    used: int
    cached: int
    window: int | None = None


class Generation(Entry, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    slots_in_use: int
    tokens_per_block: int
    pools: tuple[Pool, ...]
    draft_tokens: int = 0
    accepted_tokens: int = 0
    draft_steps: int = 0


class Sequences(Entry, frozen=True, kw_only=True):
    live: int
    backlog: int
    slots: int
    slots_in_use: int


class Totals(Entry, frozen=True, kw_only=True):
    """The fields of `engine.stats().models[name]` that have these names."""

    ready: bool = False
    not_ready: str | None = None
    restarts: int = 0
    instances: tuple[InstanceEntry, ...] = ()
    pending: int = 0
    running: int = 0
    succeeded: int = 0
    cancelled: int = 0
    failed: dict[str, int] = field(default_factory=dict)
    refused: dict[str, int] = field(default_factory=dict)
    batches: int = 0
    rows: int = 0
    batch_sizes: dict[int, int] = field(default_factory=dict)
    reasons: dict[str, int] = field(default_factory=dict)
    padding_share: float = 0
    cache_hits: int = 0
    cache_misses: int = 0
    sequences: Sequences | None = None
    generation: Generation | None = None


class Seat(Entry, frozen=True, kw_only=True):
    """A sequence in its slot."""

    sequence: str
    instance: int
    slot: int
    state: str  # "running", "waiting" or "idle"
    last_reply_ns: int


class Seating(Entry, frozen=True, kw_only=True):
    seats: tuple[Seat, ...] = ()  # The longest seated, up to a limit.
    endings: dict[str, int] = field(default_factory=dict)  # How the latest sequences ended.


class SecondEntry(Entry, frozen=True, array_like=True, omit_defaults=False):
    start_ns: int
    ended: int
    failed: int
    p50_ns: int
    p99_ns: int
    succeeded: int | None = None  # Not in every file.
    cancelled: int = 0
    live: int = 0
    limits: dict[str, int] = field(default_factory=dict)
    levels: dict[int, int] = field(default_factory=dict)


class IncidentEntry(Entry, frozen=True, kw_only=True):
    actor: str
    at_ns: int
    kind: str  # "replaced", "load_failed", "out_of_service" or "crashed"
    cause: str
    times: int = 1


class ModelEntry(Entry, frozen=True, kw_only=True):
    key: str  # "name/version"
    name: str
    version: int
    loaded_ns: int
    settings: Settings
    totals: Totals
    seconds: tuple[SecondEntry, ...] = ()
    seating: Seating | None = None
    incidents: tuple[IncidentEntry, ...] = ()  # Oldest first.


class ActorEntry(Entry, frozen=True, kw_only=True):
    name: str
    kind: str
    mailbox: int
    restarts: int
    last_error: str | None = None
    # What it did in the latest `span_ns`.
    span_ns: int
    messages: int
    busy_ns: int
    sent: dict[str, int] = field(default_factory=dict)


class FormEntry(Entry, frozen=True, kw_only=True):
    rows: int = 1
    size: int = 1
    key: int = 0  # Only requests with equal keys share a batch.
    nbytes: int = 0
    extent: tuple[float, ...] = ()
    cost: float = 1
    inputs: tuple[tuple[str, str, tuple[int, ...]], ...] = ()  # Each one's name, dtype and shape.


class Tokens(Entry, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int = 0
    new_tokens: int = 0
    steps: int = 0
    preemptions: int = 0


class RequestEntry(Entry, frozen=True, kw_only=True):
    number: int
    model: str  # Its key.
    queue: str
    form: int  # An index into `forms`.
    arrived_ns: int
    queued_ns: int
    ended_ns: int = -1
    failure: str | None = None
    batch: int | None = None  # The number of the last that it was in.
    first_batch: int | None = None  # Only for one that runs step after step.
    id: str | int | None = None
    caller_id: str | int | None = None  # A protocol's id, which live requests may share.
    sequence_id: str | int | None = None
    priority: int = 0  # As asked for.
    level: int = 0  # As queued.
    timeout_ns: int = 0  # Its own queue_timeout.
    stream: bool = False
    parent: int | None = None  # The number of the ensemble's request, for one of its steps.
    holds: tuple[tuple[str | None, int], ...] = ()  # Why it alone waited, from each time on.
    tokens: Tokens | None = None


class RefusalEntry(Entry, frozen=True, kw_only=True):
    model: str  # Its key.
    at_ns: int
    failure: str
    rows: int = 0
    form: int | None = None
    id: str | int | None = None
    priority: int = 0
    timeout_ns: int = 0


class BatchEntry(Entry, frozen=True, kw_only=True):
    number: int
    queue: str
    reason: str
    requests: int
    rows: int
    left_waiting: int
    formed_ns: int
    instance: int = -1
    staged: bool = False
    retry_of: int | None = None
    cost: float = 0
    padded_cost: float = 0
    failure: str | None = None
    started_ns: int = -1
    collected_ns: int = -1
    computed_ns: int = -1
    split_ns: int = -1
    held_loop_ns: int = 0
    given_up_ns: int = -1  # Only if it did not run to its end.


class WaitEntry(Entry, frozen=True, array_like=True, omit_defaults=False):
    queue: str
    reason: str
    since_ns: int
    until_ns: int
    level: int = 0


class CrashEntry(Entry, frozen=True, kw_only=True):
    actor: str
    at_ns: int
    error: str
    restarted: bool


class StoryEntry(Entry, frozen=True, kw_only=True):
    request: int
    waits: tuple[WaitEntry, ...] = ()
    known_from_ns: int = 0


class MemoryEntry(Entry, frozen=True, kw_only=True):
    """What one model remembers beyond the ring. Requests are given by number."""

    sample: tuple[int, ...] = ()
    live: tuple[int, ...] = ()
    slowest: tuple[StoryEntry, ...] = ()
    failed: tuple[StoryEntry, ...] = ()
    refused: tuple[RefusalEntry, ...] = ()
    waits: tuple[WaitEntry, ...] = ()
    known_from_ns: int = 0
    running: tuple[int, ...] = ()  # Batches.
    levels: dict[int, tuple[int, ...]] = field(default_factory=dict)  # The latest of each.


class SavedTrace(Entry, frozen=True, kw_only=True):
    """`requests`, `refusals` and `batches` are complete from `start_ns` to `now_ns`, in order."""

    format: str
    version: int
    unix_time: float  # At `now_ns`.
    start_ns: int
    now_ns: int
    capacity: int
    run: str = ""  # Tells this start of this engine from every other.
    models: tuple[ModelEntry, ...] = ()
    actors: tuple[ActorEntry, ...] = ()
    forms: tuple[FormEntry, ...] = ()
    requests: tuple[RequestEntry, ...] = ()
    refusals: tuple[RefusalEntry, ...] = ()
    batches: tuple[BatchEntry, ...] = ()
    waits: tuple[WaitEntry, ...] = ()
    crashes: tuple[CrashEntry, ...] = ()
    memories: dict[str, MemoryEntry] = field(default_factory=dict)  # By model key.
    # From before `start_ns`: only those that something else refers to.
    earlier_requests: tuple[RequestEntry, ...] = ()
    earlier_batches: tuple[BatchEntry, ...] = ()


def model_key(queue: str) -> str:
    """The "name/version" that a queue or an actor belongs to."""
    return queue.rpartition("/load ")[0] or queue


def load_name(queue: str) -> str:
    """The "name/version/load N" that a queue or an actor belongs to."""
    key, mark, rest = queue.rpartition("/load ")
    return key + mark + rest.partition("/")[0] if mark else queue
