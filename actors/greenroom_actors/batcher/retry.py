"""Finding the requests that make a batch fail, by running its halves again."""

from collections import deque

from greenroom_actors.core.errors import InstanceLost, InvalidRequest
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.messages import Failed

# A request that has lost this many workers is taken for the cause. Two could be bad luck: a retry
# may reach another worker of the same machine, before that one is known to be dead.
MAX_LOSSES = 3
_SPLITS_EARNED_BY_FAILURE = 0.25


class RetryQueue:
    """Decides which failed batches are split. Its budget counts splits since the last success.

    Any success refills the budget, so a working model always finds its guilty requests. A model
    that always fails earns one split in four batches, and one for each idle second: enough to
    notice that it has recovered, for half as many runs again. InvalidRequest blames a request and
    not the model, so it is always traced to its owner.
    """

    def __init__(self, max_batch_size: int) -> None:
        self.jobs: deque[Job] = deque()  # To run before anything new.
        self.suspects: list[Failed] = []
        self._failed_ns = 0
        self.budget = self.full_budget = 2.0 * max(max_batch_size - 1, 1).bit_length() + 4

    def suspect(self, failed: Failed, now_ns: int) -> None:
        if failed.job.record.retry_of is None:
            quiet = max(failed.job.record.formed_ns - self._failed_ns, 0) / 1e9
            self.budget = min(self.budget + _SPLITS_EARNED_BY_FAILURE + quiet, self.full_budget)
        self._failed_ns = now_ns
        self.suspects.append(failed)

    def next_suspect(self) -> Failed | None:
        """The latest failure, once its other half has had the chance to refill the budget."""
        return self.suspects.pop() if self.suspects and not self.jobs else None

    def clear(self) -> list[Job]:
        jobs = [*self.jobs, *(failed.job for failed in self.suspects)]
        self.jobs.clear()
        self.suspects.clear()
        return jobs

    def split(self, failed: Failed, positions: list[int]) -> list[list[int]]:
        """The groups to run again, or none if the budget is spent."""
        if not isinstance(failed.error, InvalidRequest):
            if self.budget < 1:
                return []
            self.budget -= 1
        middle = len(positions) // 2
        return [half for half in (positions[:middle], positions[middle:]) if half]


def losses(record: BatchRecord | None) -> int:
    """How many workers were lost while running this batch, or those it came from."""
    return (record.failure == InstanceLost.__name__) + losses(record.retry_of) if record else 0
