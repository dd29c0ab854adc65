"""What an instance needs from the place where its model runs."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from greenroom_actors.core.errors import Error
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_actors.core.request import Request
from greenroom_actors.instance.runner import Runner
from greenroom_actors.messages import Outcome

STOP_SECONDS = 5.0

Role = Literal["load", "unload", "quick"]  # Only a quick hook may block the loop.


class Executor(Protocol):
    """Runs jobs and hooks one at a time, in order, and posts each outcome to the loop."""

    runner: Runner  # Set once the model has loaded.
    stages: bool  # Whether it gains from having its next batch early.

    @property
    def alive(self) -> bool:
        """Whether it still has a thread or a task."""

    def submit(self, job: Job) -> None: ...

    def call(
        self, role: Role, culprit: str, hook: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        """Run a hook in its turn. An "unload" is skipped if the "load" before it failed."""

    def discard(self, job: Job) -> None:
        """Close a stream that was set aside."""

    def interrupt(self) -> None:
        """Cancel its load or its jobs, if that can be done. Other hooks still run."""

    def stop(self, last: Callable[[], object] | None = None) -> None:
        """End once everything queued, and then `last`, has run. It then lets go of `runner`."""

    async def stopped(self) -> None:
        """Wait for that end. Raises TimeoutError after `STOP_SECONDS`, leaving a thread behind."""


class WorkerExecutor(Executor, Protocol):
    """One whose model is in another process. `interrupt` kills that process.

    A job that the worker's death cuts short fails with InstanceLost.
    """

    stand_in: Model  # Its hooks call those of the worker's copy.
    depth: int  # The most jobs that it may hold.

    def launch(self) -> asyncio.Future[None]:
        """Start the worker, and give it the model."""

    def note_ended(self, request: Request) -> None:
        """Let the model see that no one waits for a request of one of its jobs."""


class WorkerTerms(Struct, frozen=True):
    name: str
    culprit: str
    loop: asyncio.AbstractEventLoop
    model: Model
    info: InstanceInfo
    deliver: Callable[[Outcome], None]
    on_death: Callable[[WorkerExecutor, Error], None]  # After the outcomes of earlier jobs.


def ignore(*_: object) -> None:
    """Replaces a stopped executor's callbacks, which lead back to its instance and the model."""
