"""One request's way through an ensemble: the tensors so far, and its calls in flight."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from greenroom_actors.config import EnsembleStep
from greenroom_actors.core.request import Options, Request
from greenroom_actors.messages import EndpointRef
from greenroom_actors.schedulers.ensemble.plan import Plan


class EnsembleRun(Struct, eq=False):
    request: Request
    plan: Plan
    options: Options  # For its steps.
    calls: dict[Request, EndpointRef] = field(default_factory=dict)
    begun: bool = False
    changed_state: bool = False  # A stateful step has answered.
    pause: asyncio.Future[None] | None = None  # What a streaming run's task is waiting for.

    def wake(self) -> None:
        if self.pause is not None and not self.pause.done():
            self.pause.set_result(None)


class Flow(Struct, eq=False):
    """One pass through a plan's steps."""

    run: EnsembleRun
    plan: Plan
    tensors: dict[str, Any]
    waits: list[int]
    unfinished: int


class StepCall(Struct, eq=False):
    """A step's reply. Unlike a future, it lets a whole batch of steps share one loop callback."""

    flow: Flow
    position: int
    request: Request
    send: Callable[[StepCall], None]
    result: Any = None

    @property
    def step(self) -> EnsembleStep:
        return self.flow.plan.steps[self.position]

    def set_result(self, result: Any, /) -> None:
        self.result = result
        self.send(self)

    def set_exception(self, error: BaseException, /) -> None:
        self.set_result(error)
