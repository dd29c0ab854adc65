"""What a model sees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from greenroom_actors.core.job import Job
from greenroom_actors.core.request import RequestId, SequenceId, SequenceStep


class Batch(dict[str, Any]):
    """A model's inputs by name: NumPy arrays on a CPU, torch tensors on a GPU."""

    __slots__ = ("_requests", "job")
    job: Job
    _requests: list[BatchRequest | None]

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.job.record.rows

    @property
    def instance(self) -> int:
        """The index of the instance that runs it."""
        return self.job.record.instance

    @property
    def reason(self) -> str:
        """Why it left when it did, such as "full" or "delay_expired"."""
        return self.job.record.reason

    @property
    def requests(self) -> list[Any]:
        """A `BatchRequest` for each request, in row order, or None for a filler slot."""
        if not hasattr(self, "_requests"):
            job, row = self.job, 0
            self._requests = []
            for position, request in enumerate(job.requests):
                filler = job.steps is not None and job.steps[position] is None
                self._requests.append(None if filler else BatchRequest(job, position, row))
                row += request.spec.rows
        return self._requests


def make_batch(job: Job, tensors: Mapping[str, Any]) -> Batch:
    batch = Batch(tensors)
    batch.job = job
    return batch


class BatchRequest:
    """One request of a batch. `rows` is its slice of every batched input and output."""

    __slots__ = ("_job", "_position", "_request", "_step", "rows")

    def __init__(self, job: Job, position: int, first_row: int) -> None:
        self._job = job
        self._position = position
        self._request = request = job.requests[position]
        self._step = step = job.steps[position] if job.steps is not None else None
        rows = 0 if step is not None and step.rowless else request.spec.rows
        self.rows = slice(first_row, first_row + rows)

    @property
    def id(self) -> RequestId:
        return self._request.id

    @property
    def priority(self) -> int:
        """The priority that the caller gave, or 0. Pass it on to calls made on its behalf."""
        return self._request.options.priority if self._request.options else 0

    @property
    def cancelled(self) -> bool:
        """Whether no one is waiting for it any more."""
        return self._request.reply is None

    @property
    def sequence_id(self) -> SequenceId | None:
        return self._step.sequence_id if self._step else None

    @property
    def start(self) -> bool:
        return self._step is not None and self._step.start

    @property
    def end(self) -> bool:
        return self._step is not None and self._step.end

    @property
    def state(self) -> dict[Any, Any]:
        """A dict that lives as long as the sequence."""
        state: dict[Any, Any] = self._sequence_step("state").state
        return state

    def reschedule(self) -> None:
        """Ask for this request again in a later batch. Needs `iterative_sequence=True`."""
        self._sequence_step("reschedule()").again = True

    def finish(self) -> None:
        """In a streaming model: end this request's stream after the next `yield`."""
        if self._job.closing is None:
            raise RuntimeError("finish() is for models that yield their responses.")
        self._job.closing.add(self._position)

    def __repr__(self) -> str:
        return f"<request {self.id!r}, rows {self.rows.start}:{self.rows.stop}>"

    def _sequence_step(self, feature: str) -> SequenceStep:
        if self._step is None:
            raise AttributeError(f"{feature} needs a config with sequence_batching.")
        return self._step
