"""What an instance needs from a collector."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from greenroom_actors.core.errors import Error
from greenroom_actors.core.job import Job, Results


class Collected(Struct, eq=False):
    """A batch that is ready for the model.

    A request in `failures`, which is keyed by position, keeps its rows so that no other shifts.
    They hold zeros, and its result is the error.
    """

    batch: Any
    failures: dict[int, Error] | None = None
    leases: Any = None  # Whatever its collector must give back.


class Collector(ABC):
    """Each instance has its own. Every `collect` that returns is followed by one `release`."""

    # Whether it waits for a device. If so, `collect` for the next batch runs on a second thread
    # while this batch is in `call`, `split` or `release`.
    waits = False

    @abstractmethod
    def collect(self, job: Job) -> Collected:
        """Gather `job.payloads`."""

    @abstractmethod
    def split(
        self, job: Job, collected: Collected, returned: Any, partial: bool
    ) -> tuple[Results, bool]:
        """One result for each request, and whether none of them is an Error or NOTHING.

        Raises WrongReturn, with a message that continues "Model 'name' ...". A `partial` return is
        one of several that a streaming model yields, and may leave outputs or requests out.
        """

    def call(self, execute: Callable[[Any], Any], collected: Collected) -> Any:
        """Run a plain model, or one step of a generator, on the instance's thread.

        An `async def` model is called directly, on the loop.
        """
        return execute(collected.batch)

    def blocks(self, job: Job) -> bool:
        """Whether this job's stages must stay off the loop, even for an `async def` model."""
        return self.waits

    def diagnose(self, error: Error) -> Error:
        """Turn a failed run's error into DeviceLost, if the device is past use."""
        return error

    def release(self, collected: Collected) -> None:
        return

    def close(self) -> None:
        return
