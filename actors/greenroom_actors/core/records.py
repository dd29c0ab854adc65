"""What schedulers write to the trace besides requests, and the reasons they give."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

DispatchReason = Literal[
    "full",
    "preferred_size",
    "delay_expired",
    "no_delay",
    "next_too_large",
    "shape_change",
    "cost_budget",
    "padding_limit",
    "hook",
    "latency_target",
    "slots_ready",
    "unbatched",
    "draining",
    "isolation",
    "warmup",
    "next_step",
    "token_budget",
    "worker_lost",
]

WaitReason = Literal[
    "filling",
    "instance_busy",
    "instance_loading",
    "rate_limited",
    "slot_utilization",
    "event_loop",
    "handoff",
    "delivery",
    "isolation",
    "ordering",
    "identical_request",
    "slow_reader",
    "no_free_slot",
    "candidate_limit",
    "previous_step",
    "iterating",
    "tokenizing",
    "token_budget",
    "kv_blocks",
    "preempted",
    "worker_lost",
    "ensemble_steps",
    "sequence_moved",
    "late_result",
    "cache_hit",
    "higher_priority",
    "lower_priority",
    "forgotten",
]

IncidentKind = Literal["replaced", "load_failed", "out_of_service", "crashed"]


class BatchRecord(Struct, eq=False, gc=False):
    """One run of a model. Its members are the requests whose `batch` leads here."""

    number: int
    queue: str
    reason: DispatchReason
    requests: int
    rows: int
    left_waiting: int
    formed_ns: int
    instance: int = -1
    staged: bool = False
    retry_of: BatchRecord | None = None
    cost: float = 0
    padded_cost: float = 0
    level: int = 0  # That of its lowest priority.
    has_cancelled: bool = False  # A member has ended since the batch was formed.
    failure: str | None = None
    # The instance's thread writes these.
    started_ns: int = -1
    collected_ns: int = -1
    computed_ns: int = -1
    split_ns: int = -1
    held_loop_ns: int = 0  # The longest that an `async def` model went without awaiting.
    given_up_ns: int = -1  # When its batcher let go of it, if it had not run to its end.


class Waited(Struct, frozen=True, gc=False):
    """Why everything in a batcher's queue waited, for one stretch of time."""

    queue: str
    reason: WaitReason
    since_ns: int
    until_ns: int
    level: int = 0  # That of the lowest priority that was running, if that is what was in the way.


class Held(Struct, frozen=True, gc=False):
    """From now on one request waits for a reason of its own. With None, it no longer does."""

    request: int
    reason: WaitReason | None
    at_ns: int


class Incident(Struct, frozen=True, gc=False):
    """An instance has lost its copy of the model, or could not load another."""

    actor: str
    at_ns: int
    kind: IncidentKind
    cause: str
    times: int = 1  # Loads that fail in the same way, one after another, are one incident.


class Progress(Struct, eq=False, gc=False):
    """How far one generation has come. It is recorded once, and then kept up to date."""

    request: int
    prompt_tokens: int
    cached_tokens: int = 0
    new_tokens: int = 0
    steps: int = 0
    preemptions: int = 0
    first_step: BatchRecord | None = None
