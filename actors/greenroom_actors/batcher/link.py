"""What an actor that sends jobs knows of one instance, and how a policy's batch becomes a job."""

from collections import deque
from typing import Any

from greenroom_actors.core.errors import Error, InvalidRequest, ModelError
from greenroom_actors.core.job import Job
from greenroom_actors.core.policy import Dispatch
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.messages import (
    Acquire,
    Available,
    Connect,
    EndpointRef,
    FromInstance,
    Granted,
    InstanceRef,
    LimiterRef,
    Release,
    Run,
)
from greenroom_runtime.actor import Address
from greenroom_runtime.logs import log_exception


class InstanceLink:
    """Kept up to date by the instance's messages, so it never has to ask."""

    def __init__(
        self, instance: InstanceRef, owner: Address[FromInstance | Granted], limiter: LimiterRef
    ) -> None:
        self.instance = instance
        self.permit = instance.permit
        self.remote = instance.placement.worker is not None
        self.ready = self.killable = self.leaving = False
        self.depth = 1
        self.jobs: list[Job] = []  # The one that is running, then those that are staged.
        self.resumable: deque[Job] = deque()  # Paused streams, which only this instance can run.
        self._owner = owner
        self._limiter = limiter
        self._held = self._wanted = False
        if self.permit is not None:  # The owner may have held it before a restart.
            limiter.send(Release(self.permit))
        instance.deliver(Connect(owner))

    def open(self, available: Available) -> None:
        self.ready, self.depth, self.killable = True, available.depth, available.killable

    def close(self) -> list[Job]:
        """Gives the jobs that the instance has not handed back."""
        jobs, self.jobs, self.ready = self.jobs, [], False
        self.resumable.clear()
        self.rest()
        return jobs

    def run(self, job: Job) -> None:
        job.record.instance = self.instance.index
        self.jobs.append(job)
        self.instance.deliver(Run(job))

    def acquire(self) -> bool:
        """Whether it holds its resources. If not, they are asked for, and `Granted` will come."""
        if self.permit is None or self._held:
            return True
        if not self._wanted:
            self._wanted = True
            self._limiter.send(Acquire(self.permit, self._owner))
        return False

    def granted(self) -> None:
        self._wanted, self._held = False, True
        if not self.ready:
            self.rest()

    def rest(self) -> None:
        if self._held and self.permit is not None:
            self._held = False
            self._limiter.send(Release(self.permit))


def make_job(
    dispatch: Dispatch, owner: Address[Any], endpoint: EndpointRef, left_waiting: int, now_ns: int
) -> Job:
    """Record a batch, and mark its requests as dispatched."""
    requests = dispatch.requests
    number, reason, rows = next(endpoint.numbers), dispatch.reason, dispatch.rows
    record = BatchRecord(number, owner.name, reason, len(requests), rows, left_waiting, now_ns)
    if dispatch.padded_cost:
        record.cost, record.padded_cost = dispatch.cost, dispatch.padded_cost
    if requests[0].level:
        record.level = max([request.level for request in requests])
    payloads = []
    for request in requests:
        request.batch = record
        payloads.append(request.payload)
    if endpoint.requests.deadlines:
        for request in requests:
            request.deadline_ns = None
    endpoint.recorder.formed(record)
    return Job(requests, payloads, record, None, dispatch.spec, owner)


def error_for_all(job: Job, error: Error, model_name: str) -> Error:
    """What each caller is told of an exception that the model raised for the whole batch.

    Its message may quote any of their inputs, so unless there was only one it goes to the log.
    """
    callers = sum([request.number > 0 for request in job.requests])  # A filler's is 0.
    if callers < 2 or not (type(error) is ModelError or isinstance(error, InvalidRequest)):
        return error
    raised = error if isinstance(error, InvalidRequest) else error.__cause__ or error
    what = f"Model {model_name!r} raised {type(raised).__name__}"
    log_exception(f"{what} in batch {job.record.number}", raised)
    return ModelError(
        f"{what} for a batch of {callers} requests. Any of them may be the cause, so its message "
        f"is only in the service's log, under batch {job.record.number}."
    )
