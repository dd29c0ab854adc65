"""What a scheduler and its instances show of themselves. Statistics and traces read only these."""

from typing import Literal

from msgspec import Struct

from greenroom_actors.config import ModelConfig
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import SequenceId

SchedulerKind = Literal["dynamic", "sequence", "generation", "ensemble"]

MAX_SLOTS_SHOWN = 256
MAX_ENDINGS_SHOWN = 256


class InstanceSnapshot(Struct, frozen=True, kw_only=True):
    index: int
    device: str
    state: Literal["loading", "idle", "busy", "retiring"]
    rate_limited: bool
    batches: tuple[BatchRecord, ...]  # The one that is running, then those that are staged.
    restarts: int  # How often its copy of the model was lost.
    last_error: str | None  # Why, or why the next could not load.


class SlotSnapshot(Struct, frozen=True, kw_only=True):
    sequence_id: SequenceId
    instance: int
    slot: int
    state: Literal["running", "waiting", "idle"]
    last_reply_ns: int


class SequencesSnapshot(Struct, frozen=True, kw_only=True):
    live: int
    backlog: int
    slots: int
    slots_in_use: int
    holders: tuple[SlotSnapshot, ...]  # Up to MAX_SLOTS_SHOWN.
    endings: dict[str, int]  # How the latest MAX_ENDINGS_SHOWN ended.


class PoolStats(Struct, frozen=True, kw_only=True):
    kind: str  # "self" or "cross"
    window: int | None
    blocks: int
    used: int
    cached: int  # Held by no request, and kept for their prefix until they are needed.


class KVCacheSnapshot(Struct, frozen=True, kw_only=True):
    requests: int  # Those that hold blocks.
    tokens_per_block: int
    pools: tuple[PoolStats, ...]


class SchedulerSnapshot(Struct, frozen=True, kw_only=True):
    """One load of a model."""

    name: str
    kind: SchedulerKind
    config: ModelConfig
    ready: bool
    broken: str | None  # Why its requests fail instead of waiting.
    running: int  # Live requests that have been dispatched.
    streams: bool
    pads: bool
    function: bool  # It takes plain objects, not tensors.
    on_loop: bool
    instances: tuple[InstanceSnapshot, ...] = ()
    fast_paths: dict[str, str] = {}
    sequences: SequencesSnapshot | None = None
    kv_cache: KVCacheSnapshot | None = None
