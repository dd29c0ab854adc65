"""The scheduler's record of one sequence."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, field

from greenroom_actors.core.request import InputSpec, Request, SequenceId
from greenroom_runtime.tensors.host import Array, Tensor

if TYPE_CHECKING:
    from greenroom_actors.batcher.actor import Batcher
    from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler

Why = Literal[
    "ended", "closed", "expired", "cancelled", "timed_out", "restarted", "lost", "shutdown"
]


class UnpicklableValue(Struct, frozen=True):
    """Stands, in a state dict, for a value that has had to stay in a worker."""

    token: int


class Sequence(Struct, eq=False):
    id: SequenceId
    scheduler: SequenceScheduler
    held: bool  # By `async with`, so it needs no idle limit to end.
    id_tensor: Array | None
    tensors: dict[str, Tensor]  # The implicit state, by input name.
    state: dict[Any, Any] = {}
    waiting: deque[Request] = field(default_factory=deque)
    current: Request | None = None  # The one step that is in its batcher's queue, or running.
    held_back: Request | None = None  # Its last step, where order is preserved.
    batcher: Batcher | None = None
    slot: int = -1
    last_spec: InputSpec | None = None
    last_reply_ns: int = 0
    seen: bool = False  # By the model, which is then owed a `release`.
    restart_released: asyncio.Future[None] | None = None
    owes_start: bool = False  # Its START step failed, so the next step carries the flag.
    closed: Why | None = None  # It takes no more steps, and finishes when it has none left.
    finished: bool = False
    losses: tuple[int, int] = (0, 0)  # A step's request number, and the workers lost under it.
    # Sequences that reuse one id run one after another.
    before: Sequence | None = None
    after: Sequence | None = None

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
        self.before = self.after = self.current = self.held_back = None
        self.waiting.clear()
