"""Every message that passes between actors, and the few calls that are direct.

Each actor has a union of the messages that it handles, and others know it only by an address of
that union. A batch's life is four of them:

    batcher --Run--> instance --(its executor)--Done--> instance --Done--> batcher
    batcher --Completed--> scheduler        (a plain dynamic model's batcher skips this one)

A `Ref` is an address, with that actor's direct calls and what others may read of it. A message
that only one kind of scheduler sends to itself is defined beside that scheduler.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from greenroom_actors.config import ModelConfig, RateLimiter
from greenroom_actors.core.errors import Error
from greenroom_actors.core.job import Job, LateResult, Results
from greenroom_actors.core.placement import Permit, Placement
from greenroom_actors.core.policy import Policy
from greenroom_actors.core.records import BatchRecord, IncidentKind, WaitReason
from greenroom_actors.core.request import (
    InputSpec,
    InputValidator,
    Options,
    Request,
    SequenceId,
    SequenceStep,
)
from greenroom_actors.core.response import Response
from greenroom_actors.core.snapshots import InstanceSnapshot, SchedulerSnapshot
from greenroom_runtime.actor import Actor, Address
from greenroom_runtime.supervisor import Supervisor

Record = TypeVar("Record")  # The sequence scheduler's record of one sequence.


class Message(Struct, frozen=True, eq=False):
    pass


# To an endpoint.


class Cancel(Message, frozen=True):
    """A caller has left. If it was `awaiting` a result, that may have come in the same moment."""

    request: Request
    awaiting: bool = False


class DeadlineDue(Message, frozen=True):
    pass


class Install(Message, frozen=True):
    """From now on this scheduler takes new work, and the earlier ones drain."""

    scheduler: SchedulerRef


class Uninstall(Message, frozen=True):
    scheduler: SchedulerRef


class Close(Message, frozen=True):
    """Refuse new work. `at_once` also fails the work in hand, and stops the model."""

    why: str
    at_once: bool = False


class GaveUp(Message, frozen=True):
    """An actor that the model cannot do without has crashed too often."""

    why: str


EndpointMessage = Cancel | DeadlineDue | Install | Uninstall | Close | GaveUp


# From an executor to its instance, which passes them on to whoever sent the job.


class Done(Message, frozen=True):
    """One result for each request: an output, an Error or NOTHING. If `all_ok`, only outputs."""

    job: Job
    results: Results
    all_ok: bool


class Failed(Message, frozen=True):
    job: Job
    error: Error
    retry: bool


class Yielded(Message, frozen=True):
    """One round of a streaming model's results, and the positions that end with it."""

    job: Job
    results: list[Any]
    closing: tuple[int, ...]


class Paused(Message, frozen=True):
    """Every reader of a streaming batch is behind, so the instance has set it aside."""

    job: Job


Outcome = Done | Failed | Yielded | Paused


# To an instance.


class Start(Message, frozen=True):
    """Load a copy of the model."""


class Connect(Message, frozen=True):
    """Jobs now come from this actor, which is to be told when the instance is `Available`."""

    sender: Address[FromInstance]


class Run(Message, frozen=True):
    job: Job


class Recall(Message, frozen=True):
    """The sender has claimed this staged job back."""

    job: Job


class RequestEnded(Message, frozen=True):
    """For a model in a worker, which cannot see that for itself."""

    request: Request


class ReleaseSequence(Message, frozen=True):
    """Call the model's `release` hook between two batches, then answer `SequenceReleased`."""

    sequence_id: SequenceId
    why: str
    sequence: Any = None


class Retire(Message, frozen=True):
    """Finish the hooks that are owed, unload, and answer `Retired`."""


class Loaded(Message, frozen=True):
    """The calls that load a copy have ended, well or not."""

    calls: asyncio.Future[list[Any]]


class HookEnded(Message, frozen=True):
    release: ReleaseSequence


class Overdue(Message, frozen=True):
    """The running batch has passed `execution_timeout`."""


class WorkerExited(Message, frozen=True):
    """A process that this executor's model needs has ended. A rank's exit has no error yet."""

    executor: object
    error: Error | None


class DeviceFailed(Message, frozen=True):
    device: str
    why: str


InstanceMessage = (
    Run
    | Outcome
    | Start
    | Connect
    | Recall
    | RequestEnded
    | ReleaseSequence
    | Retire
    | Loaded
    | HookEnded
    | Overdue
    | WorkerExited
    | DeviceFailed
)


# From an instance to the actor that sends it jobs: a batcher, or a generation scheduler.


class Available(Message, frozen=True):
    instance: InstanceRef
    depth: int  # The most jobs that it may hold: one running, and the rest staged.
    killable: bool  # Stopping it ends its running job, so one that no one wants need not finish.


class NotAvailable(Message, frozen=True):
    """It has lost its copy of the model. Any job that it has not handed back fails with this."""

    instance: InstanceRef
    error: Error


class Returned(Message, frozen=True):
    """A staged job that its instance will not run after all."""

    job: Job


class Interrupted(Message, frozen=True):
    """A job whose worker was lost, and which may run again. If it `began`, it may be the cause."""

    job: Job
    error: Error
    began: bool


FromInstance = Outcome | Available | NotAvailable | Returned | Interrupted


# To the rate limiter, and its answer.


class Join(Message, frozen=True):
    permit: Permit


class Acquire(Message, frozen=True):
    permit: Permit
    sender: Address[Granted]


class Release(Message, frozen=True):
    """The permit is neither held nor wanted any more."""

    permit: Permit


class Leave(Message, frozen=True):
    permit: Permit


class Granted(Message, frozen=True):
    permit: Permit


LimiterMessage = Join | Acquire | Release | Leave


# To a batcher.


class Attach(Message, frozen=True):
    instance: InstanceRef


class Detach(Message, frozen=True):
    """Give this instance no more batches, and answer `Detached` once it holds none."""

    instance: InstanceRef


class Drain(Message, frozen=True):
    """Finish the work in hand without waiting to fill batches.

    A scheduler with a `successor` passes on what it can, and stops once it is idle.
    """

    successor: SchedulerRef | None = None


class ChangePolicy(Message, frozen=True):
    """Move the queue to another policy. Requests that have no priority level get this one."""

    make_policy: Callable[[], Policy]
    default_level: int


class FailWaiting(Message, frozen=True):
    """No instance is left, so fail whatever waits for one. With None, one is back."""

    why: str | None


class Resume(Message, frozen=True):
    """A reader of this paused job has caught up."""

    job: Job


class Emitted(Message, frozen=True):
    """One of a request's several responses. A batcher passes a step's on to its scheduler."""

    request: Request
    step: SequenceStep | None
    response: Response


class Answered(Message, frozen=True):
    """The model has given the result that `late` stood for."""

    late: LateResult
    result: Any


BatcherMessage = (
    FromInstance
    | Granted
    | Attach
    | Detach
    | Drain
    | ChangePolicy
    | FailWaiting
    | Resume
    | Emitted
    | Answered
)


# From a batcher to its scheduler.


class Completed(Message, frozen=True):
    """These requests have left their batch. With `may_rerun`, only their worker was lost."""

    batcher: BatcherRef
    requests: list[Request]
    steps: list[SequenceStep | None] | None
    results: list[Any]
    all_ok: bool
    may_rerun: bool = False


class BatchLost(Message, frozen=True):
    """It has restarted with only its queue: no instance, and no batch that it had sent."""

    batcher: BatcherRef
    error: Error


class BatcherIdle(Message, frozen=True):
    """Sent only while it drains."""


class Detached(Message, frozen=True):
    instance: InstanceRef


FromBatcher = Completed | Emitted | BatchLost | BatcherIdle | Detached


# To the scheduler that owns a pool of instances.


class Resize(Message, frozen=True):
    """Move to these instances, keeping those that match. On an error nothing changes.

    Cancelling `done` calls it off. Without `waits`, requests queue for the instances to load.
    """

    config: ModelConfig
    placements: Sequence[Placement]
    done: asyncio.Future[None]
    waits: bool = True


class InstanceReady(Message, frozen=True):
    instance: InstanceRef


class InstanceReset(Message, frozen=True):
    """It has lost its copy of the model. If that was in a worker, another may be long in coming."""

    instance: InstanceRef


class InstanceDown(Message, frozen=True):
    """It cannot load a copy now, and will try again."""

    instance: InstanceRef
    error: Exception


class InstanceDead(Message, frozen=True):
    instance: InstanceRef
    why: str
    device_lost: bool


class SequenceReleased(Message, frozen=True):
    release: ReleaseSequence


class Retired(Message, frozen=True):
    instance: InstanceRef


InstanceNews = InstanceReady | InstanceReset | InstanceDown | InstanceDead | Retired
ToOwner = InstanceNews | SequenceReleased


# To every scheduler.


class ReplyDropped(Message, frozen=True):
    """A step of this sequence has run, but its caller believes that it was cancelled."""

    sequence_id: SequenceId


SchedulerMessage = Resize | Drain | ReplyDropped


# Between a sequence scheduler and its reaper.


class Idle(Message, Generic[Record], frozen=True):
    """Since when each sequence has been idle, or None for one that has left the scheduler."""

    since_ns: Mapping[Record, int | None]


class Expired(Message, Generic[Record], frozen=True):
    """It is stale if the sequence has had a step since."""

    sequence: Record
    since_ns: int


# The direct calls.


class Requests(Protocol):
    """An endpoint's table of live requests."""

    closed: str | None  # Why new work is refused.

    @property
    def deadlines(self) -> Sized:
        """Empty if no request has one."""

    def check_caller(self, *, even_if_closed: bool = False) -> None:
        """Raises WrongLoop or Unavailable."""

    def admit(
        self, payload: Any, spec: InputSpec, queue: str, options: Options | None, ongoing: bool
    ) -> Request:
        """Enter a request, or raise. `ongoing` work is still taken while the model drains."""

    def check_reserve(self, spec: InputSpec) -> None:
        """Raises QueueFull if background work would take the room kept for other work."""

    def finish(self, requests: Sequence[Request], results: Sequence[Any], all_ok: bool) -> None:
        """End requests, each with its result or Error. One that has already ended is skipped."""

    def abort(self, requests: Sequence[Request], error: Error) -> None:
        """End requests from outside their batch, and withdraw them from wherever they wait."""

    def emit(self, request: Request, response: Any) -> None:
        """Pass on one of several responses. A caller that awaits only the end does not get it."""

    def set_deadline(self, request: Request, at_ns: int) -> None: ...

    def expire(self, now_ns: int) -> None:
        """Time out the requests that are due."""

    def held_by(self, actor: str) -> list[Request]:
        """The live requests that wait in this actor or its children, in the order they came."""


class RecorderRef(Protocol):
    """An endpoint's recorder."""

    def formed(self, batch: BatchRecord, /) -> None: ...

    def ran(self, job: Job) -> None:
        """A batch has left the model, with or without an error."""

    def refused(self, error: Error, options: Options | None, spec: InputSpec | None) -> None: ...

    def waiting(self, queue: str, reason: WaitReason | None, now_ns: int, level: int = 0) -> None:
        """From now on everything in this queue waits for this reason, or for none.

        If it waits for running requests, `level` is that of their lowest priority.
        """

    def incident(self, actor: str, kind: IncidentKind, cause: str) -> None:
        """The cause is shown and saved, so it must quote no request."""

    def hold(self, request: Request, reason: WaitReason | None, at_ns: int | None = None) -> None:
        """From now on one request waits for a reason of its own, or no longer does."""

    def count(self, **amounts: int) -> None:
        """Add to the counters with these names."""

    def count_generation(self, amounts: Mapping[str, int]) -> None: ...


class EndpointRef(Address[EndpointMessage], Protocol):
    model_name: str
    supervisor: Supervisor
    numbers: Iterator[int]  # For requests and batches. No two in an engine are the same.

    @property
    def actor(self) -> Actor[Any]:
        """Whose time `admit` is."""

    @property
    def requests(self) -> Requests: ...

    @property
    def recorder(self) -> RecorderRef: ...

    @property
    def scheduler(self) -> SchedulerRef:
        """The newest, which takes new work."""

    @property
    def schedulers(self) -> Sequence[SchedulerRef]: ...

    def cancel(self, request: Request) -> None:
        """Sends `Cancel`, if the request is still live."""

    def scheduler_for(self, sequence_id: SequenceId | None) -> SchedulerRef:
        """The newest, unless this sequence has stayed with an earlier load."""


class SchedulerRef(Address[SchedulerMessage], Protocol):
    endpoint: EndpointRef
    config: ModelConfig
    validator: InputValidator
    streams: bool  # Whether its model answers many times.
    broken: str | None  # Why it has no instance left.
    stopped: bool
    drained: asyncio.Future[None]

    @property
    def ready(self) -> bool: ...

    @property
    def instance_count(self) -> int: ...

    @property
    def unloading(self) -> Collection[asyncio.Future[None]]:
        """One for each instance that has stopped, and is still unloading."""

    def submit(self, inputs: Any, options: Options | None) -> Request:
        """Admit and queue a request, or raise."""

    def withdraw(self, request: Request, step: SequenceStep | None, error: Error) -> None:
        """The table has ended a request, which may or may not be this scheduler's."""

    def on_timeout(self, request: Request) -> bool | None:
        """A request's deadline has come. Say True to keep it."""

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool: ...

    def warn_once(self, what: str) -> None: ...

    def snapshot(self) -> SchedulerSnapshot: ...


class BatcherRef(Address[BatcherMessage], Protocol):
    @property
    def idle(self) -> bool: ...

    @property
    def running(self) -> int:
        """How many live requests it has dispatched."""

    def waiting_at(self, level: int) -> int: ...

    def enqueue(self, request: Request) -> None: ...

    def withdraw(self, request: Request) -> None:
        """Take out a request that has ended, or is to wait elsewhere."""

    def delay(self, request: Request) -> None:
        """Move a request behind the others of its priority level."""


class InstanceRef(Address[InstanceMessage], Protocol):
    index: int
    placement: Placement
    permit: Permit | None  # What it must hold while it runs a batch.
    unloaded: asyncio.Future[None] | None  # For the copy that it closed last.

    def snapshot(self) -> InstanceSnapshot: ...


class LimiterRef(Address[LimiterMessage], Protocol):
    def permit_for(self, config: RateLimiter, device: str) -> Permit | None:
        """None if it needs nothing. Raises ConfigError for a need that can never be met."""
