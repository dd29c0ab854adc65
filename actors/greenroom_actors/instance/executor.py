"""What an instance needs from the place where its model runs."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, Protocol

from greenroom_actors.instance.runner import Runner
from greenroom_actors.job import Job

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
        """End once everything queued, and then `last`, has run."""

    async def stopped(self) -> None: ...
