"""What an instance needs from the place where its model runs."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from greenroom_actors.instance.runner import Runner
from greenroom_actors.job import Job


class Executor(Protocol):
    """Runs jobs and hooks one at a time, in order, and posts each outcome to the loop."""

    runner: Runner  # Set once the model has loaded.
    stages: bool  # Whether it gains from having its next batch early.

    @property
    def alive(self) -> bool:
        """Whether it still has a thread or a task."""

    def submit(self, job: Job) -> None: ...

    def call(
        self, culprit: str, hook: Callable[..., Any], *args: Any, slow: bool = True
    ) -> asyncio.Future[Any]:
        """Run user code in its turn. Only a hook that is not `slow` may block the loop."""

    def discard(self, job: Job) -> None:
        """Close a stream that was set aside."""

    def interrupt(self) -> None:
        """Cancel the running call, if that can be done."""

    def stop(self, last: Callable[[], object] | None = None) -> None:
        """End once everything queued, and then `last`, has run."""

    async def stopped(self) -> None: ...
