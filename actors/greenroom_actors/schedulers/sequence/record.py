"""The scheduler's record of one sequence, and the messages that are about one."""

from __future__ import annotations

from collections import deque
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from greenroom_actors.core.request import InputSpec, Options, Request, SequenceId
from greenroom_actors.instance.pool import PoolMember
from greenroom_actors.messages import BatcherRef, Message, ReleaseSequence
from greenroom_actors.schedulers.ordering import ReleaseOrder
from greenroom_actors.schedulers.sequence.snapshot import Snapshot
from greenroom_runtime.actor import Address
from greenroom_runtime.tensors.host import Array, Tensor

Why = Literal[
    "ended", "closed", "expired", "cancelled", "timed_out", "restarted", "lost", "shutdown"
]


class UnpicklableValue(Struct, frozen=True):
    """Stands, in a state dict, for a value that has had to stay in a worker."""

    token: int


class InstanceQueue(Struct, eq=False):
    """One instance, and the batcher in which the steps of its sequences wait."""

    member: PoolMember
    batcher: BatcherRef
    order: ReleaseOrder | None


class Sequence(Struct, eq=False):
    """It belongs to its `owner`, which a reload may change."""

    id: SequenceId
    owner: SequenceOwner
    held: bool  # By `async with`. Its id gives no way in, and it needs no idle limit to end.
    id_tensor: Array | None
    tensors: dict[str, Tensor] = {}  # The implicit state, by input name. Empty until written.
    state: dict[Any, Any] = {}
    waiting: deque[Request] = field(default_factory=deque)
    current: Request | None = None  # The one step that is in its batcher's queue, or running.
    held_back: Request | None = None  # Its last step, where order is preserved.
    queue: InstanceQueue | None = None  # Where its slot is.
    slot: int = -1
    last_spec: InputSpec | None = None
    last_reply_ns: int = 0
    idle_since_ns: int | None = None
    seen: bool = False  # By the model, which is then owed a `release`.
    releasing: ReleaseSequence | None = None  # The latest call of that hook, until it has run.
    owes_start: bool = False  # Its START step failed, so the next step carries the flag.
    closed: Why | None = None  # It takes no more steps, and finishes when it has none left.
    finished: bool = False
    losses: tuple[int, int] = (0, 0)  # A step's request number, and the workers lost under it.

    @property
    def running(self) -> bool:
        return self.current is not None and self.current.batch is not None

    @property
    def tied(self) -> bool:
        """Whether part of its state dict is in its worker, and nowhere else."""
        return any(type(value) is UnpicklableValue for value in self.state.values())

    def drop_contents(self) -> None:
        """Its handle may keep the record, but should not keep the state."""
        self.state, self.tensors = {}, {}
        self.current = self.held_back = None
        self.waiting.clear()


class HeldStep(Struct):
    """What the holder of a sequence submits in place of inputs. Its first has no `sequence`."""

    inputs: Any
    sequence: Sequence | None
    resume: Snapshot | None = None


class AdoptSequence(Message, frozen=True):
    """Find it a slot. It comes from an earlier load, or its id has just become free."""

    sequence: Sequence


class EndSequence(Message, frozen=True):
    """It takes no more steps. `at_once` also fails those that it has taken."""

    sequence: Sequence
    why: Why
    at_once: bool


class ReaderReady(Message, frozen=True):
    """The reader of its iterative request has caught up."""

    sequence: Sequence


class SequenceOwner(Address[AdoptSequence | EndSequence | ReaderReady], Protocol):
    def submit(self, inputs: Any, options: Options | None) -> Request: ...

    def can_adopt(self, *, needs_slot: bool) -> bool: ...

    def check_between_steps(self, sequence: Sequence) -> None:
        """Raises InvalidRequest unless its state may be read now."""
