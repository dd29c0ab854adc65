"""The batcher: asks a policy for batches, and feeds them to instances. Every scheduler uses it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, assert_never

from msgspec import Struct

from greenroom_actors.batcher.backpressure import Parking
from greenroom_actors.batcher.ordering import ReleaseOrder
from greenroom_actors.batcher.retry import MAX_LOSSES, Isolation, losses
from greenroom_actors.core.errors import Error, ModelError, Unavailable, copies
from greenroom_actors.core.job import (
    NOT_RUN,
    NOTHING,
    Done,
    Failed,
    Interrupted,
    Job,
    Outcome,
    Parked,
    Returned,
    Yielded,
)
from greenroom_actors.core.policy import Dispatch, Policy, Reject, Wait
from greenroom_actors.core.records import BatchRecord, DispatchReason, Waited, WaitReason
from greenroom_actors.core.request import Request
from greenroom_runtime.actor import Actor
from greenroom_runtime.clock import Alarm

if TYPE_CHECKING:
    from greenroom_actors.instance.actor import Instance
    from greenroom_actors.schedulers.base import Scheduler


class Resume(Struct, frozen=True):
    job: Job


Message = Outcome | Returned | Interrupted | Resume

_BUSY = Wait("instance_busy")
_LOADING = Wait("instance_loading")
_RATE_LIMITED = Wait("rate_limited")


class Batcher(Actor[Message]):
    """Every request that it dispatches comes back to `scheduler.complete` exactly once."""

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        make_policy: Callable[[], Policy],
        *,
        stateful: bool = False,
        ordered: bool = False,
    ) -> None:
        self.policy = make_policy()  # First: if it raises, no half-made actor is left behind.
        super().__init__(name, scheduler.supervisor)
        self.instances: list[Instance] = []
        self.order = ReleaseOrder() if ordered else None
        self.waiting: tuple[WaitReason, int] | None = None  # Why the queue waits, and since when.
        self._make_policy = make_policy
        self._scheduler = scheduler
        self._endpoint = scheduler.endpoint
        self._stateful = stateful
        self._isolates = scheduler.config.isolate_failures and not stateful
        self._isolation = Isolation(scheduler.config.max_batch_size)
        self._jobs: set[Job] = set()  # Dispatched and not yet completed, wherever they are.
        self._recallable = False  # Whether a staged job may be waiting, which can be taken back.
        self._parking = Parking(self._endpoint, lambda job: self.send(Resume(job)))
        self._now = self.supervisor.clock.now
        self._record = self.supervisor.trace.record
        self._alarm = Alarm(self.supervisor.clock, self._drain)
        self._alarm_ns: int | None = None

    @property
    def idle(self) -> bool:
        return not (self._jobs or self.policy or self.order)

    def running(self) -> list[Request]:
        return [request for job in self._jobs for request in job.requests if request.reply]

    def uses(self, instance: Instance) -> bool:
        return bool(instance.jobs) or instance in self._parking.homes.values()

    def enqueue(self, request: Request) -> None:
        if self.order is not None:
            self.order.enter(request)
        self.policy.add(request)
        if not self.awake:
            self.wake()

    def withdraw(self, request: Request) -> bool:
        """Take out a request that has ended. Says whether it was still queued."""
        if queued := self.policy.remove(request):
            self.wake()
        elif request.batch is not None:
            request.batch.thinned = True
            if self._scheduler.has_workers:
                for instance in self.instances:
                    if instance.index == request.batch.instance:
                        instance.note_ended(request)
        self.stop_ordering(request)
        return queued

    def stop_ordering(self, request: Request) -> None:
        """No result waits for this request any more, and it waits for none."""
        if self.order is not None and request in self.order:
            self.order.forget(request)
            self._endpoint.finish(*self.order.release(), clean=False)
            self.wake()

    def answer(self, requests: Sequence[Request], results: Sequence[Any], clean: bool) -> None:
        """End requests with their results, in their turn if order is preserved."""
        if (order := self.order) is None:
            self._endpoint.finish(requests, results, clean)
            return
        for request, result in zip(requests, results):
            if request in order:
                order.put(request, result)
            else:
                self._endpoint.finish([request], [result], clean)
        self._endpoint.finish(*order.release(), clean=False)
        for request in requests:
            if request.reply is not None:
                self._endpoint.hold(request, "ordering")

    def receive(self, message: Message) -> None:
        job = message.job
        if job not in self._jobs:
            return
        if type(message) is Done:
            self._isolation.budget = self._isolation.full_budget
            self._endpoint.ran(job)
            self.policy.observe(job.record)
            results = message.results
            self._complete(job, results() if callable(results) else results, message.clean)
        elif isinstance(message, Failed):
            self._failed(message)
        elif isinstance(message, Yielded):
            self._yielded(message)
        elif isinstance(message, Parked):
            home = next(i for i in self.instances if i.index == job.record.instance)
            self._parking.park(job, home)
        elif isinstance(message, Resume):
            self._parking.resume(job)
        elif isinstance(message, Returned):
            self._reclaim(job)
        elif isinstance(message, Interrupted):
            self._interrupted(message)
        elif not isinstance(message, Done):
            assert_never(message)

    def settle(self) -> None:
        now = self._now()
        if self._endpoint.deadlines.heap:
            self._endpoint.expire(now)  # On a busy loop their timer may not have had its turn.
        if self._scheduler.broken:
            self._fail_waiting(Unavailable(self._scheduler.broken))
        wait, queued, limited = None, len(self.policy), self._scheduler.rate_limited
        for instance in self.instances:
            if instance.ready and not instance.jobs and (queued or self._jobs or instance.permit):
                wait = self._feed(instance, now) or wait
                queued = len(self.policy)
                if not (instance.jobs or instance.retiring or self._parking.homes or limited):
                    break  # There is no work for it, so none for the other idle ones.
        if queued:
            wait = wait or self._stage(now)
            self._note_wait(wait.reason, now)
        elif self.waiting is not None:
            self._note_wait(None, now)
        if (until_ns := wait.until_ns if wait else None) is not None or self._alarm_ns is not None:
            self._alarm_ns = until_ns
            self._alarm.set(until_ns)
        if self._scheduler.winding_down:
            self._scheduler.wake()

    def lose(self, instance: Instance, error: Error) -> None:
        """Fail the streams that were set aside on an instance which is now gone."""
        for job in self._parking.evict(instance):
            self.send(Failed(job, error, retry=False))

    def _fail_waiting(self, error: Error) -> None:
        """Fail all that waits for an instance, when none is left."""
        self._endpoint.abort(list(self.policy), error)
        isolation = self._isolation
        jobs = [*isolation.retries, *(failed.job for failed in isolation.suspects)]
        isolation.retries.clear()
        isolation.suspects.clear()
        for job in jobs:
            self._fail(job, error)

    def restart(self) -> None:
        """Rebuild the queue from the endpoint's table, and fail a batch that the crash dropped."""
        self.policy = self._make_policy()
        isolation = self._isolation
        placed = {job for instance in self.instances for job in instance.jobs}
        placed.update(self._parking.homes, isolation.retries, (f.job for f in isolation.suspects))
        placed.update(message.job for message in self.mailbox)
        for job in self._jobs - placed:
            self._fail(job, ModelError(f"The scheduler crashed: {self.last_error}"))
        running = set(self.running())
        for request in sorted(self._endpoint.live, key=lambda r: (r.queued_ns, r.number)):
            if request not in running and self._scheduler.belongs_in(self, request):
                self.policy.add(request)

    def give_up(self, error: Exception) -> None:
        self._endpoint.give_up(error)

    def stop(self) -> None:
        self._alarm.set(None)
        self._note_wait(None, self._now())
        for job in self._jobs:
            self._note_unfinished(job.record)
        self._jobs.clear()
        self._parking.clear()
        self._isolation = Isolation(1)
        super().stop()

    def _feed(self, instance: Instance, now: int) -> Wait | None:
        """Give an idle instance the most urgent work, or say why the queue must wait."""
        isolation = self._isolation
        while isolation.suspects and (failed := isolation.next_suspect()):
            self._isolate(failed, now)
        jobs = self._parking.resumable.get(instance) if self._parking.homes else None
        if not jobs and instance.retiring and not self._stateful:  # Sequences stay to their end.
            instance.rest()
            return None
        if self._recallable and not jobs and not isolation.retries and len(self.instances) > 1:
            self._recall_staged()
        if jobs := jobs or isolation.retries:
            if not instance.acquire():
                return _RATE_LIMITED
            self._parking.homes.pop(jobs[0], None)
            instance.submit(jobs.popleft())
            return None
        while len(self.policy):
            decision = self.policy.decide(now, self._scheduler.draining)
            if type(decision) is Dispatch:
                if instance.permit is not None and not instance.acquire():
                    return _RATE_LIMITED
                instance.submit(self._cut(decision, now))
                return None
            if isinstance(decision, Wait):
                instance.rest()
                return decision
            assert isinstance(decision, Reject)
            self._endpoint.abort(decision.requests, decision.error)
        if instance.permit is not None:
            instance.rest()
        return None

    def _stage(self, now: int) -> Wait:
        """With no instance free: hand each its next batch early, and say why the rest wait."""
        isolation, wait = self._isolation, _LOADING
        may = not (self._endpoint.deadlines.heap or isolation.suspects or isolation.retries)
        for instance in (turns := self.instances.copy()):
            wait = _BUSY if instance.ready else wait
            if may and instance.stages and 0 < len(instance.jobs) < instance.depth and self.policy:
                if (dispatch := self.policy.decide_early(now)) is None:
                    break
                job = self._cut(dispatch, now)
                job.claim = [True]
                job.record.staged = True
                self._recallable |= not instance.remote
                instance.submit(job)
                if len(instance.jobs) < instance.depth:
                    turns.append(instance)  # After the others have had theirs.
        return wait

    def _recall_staged(self) -> None:
        """Take back the oldest staged batch, so that none waits while an instance is idle."""
        staged = [instance for instance in self.instances if len(instance.jobs) > 1]
        for instance in sorted(staged, key=lambda instance: instance.jobs[1].record.number):
            if (job := instance.recall()) is not None:
                self._reclaim(job)
                return
        self._recallable = False

    def _reclaim(self, job: Job) -> None:
        # The old thread still holds the claimed job, and must go on finding it taken.
        self._jobs.remove(job)
        self._retry(Job(job.requests, job.payloads, job.record))

    def _cut(self, dispatch: Dispatch, now: int) -> Job:
        requests = dispatch.requests
        self.policy.take(dispatch)
        record = BatchRecord(
            next(self._endpoint.numbers),
            self.name,
            dispatch.reason,
            len(requests),
            dispatch.rows,
            len(self.policy),
            now,
        )
        if dispatch.padded_cost:
            record.cost, record.padded_cost = dispatch.cost, dispatch.padded_cost
        for request in requests:
            request.batch = record
        if self._endpoint.deadlines.heap:
            for request in requests:
                request.deadline_ns = None
        job = Job(requests, [request.payload for request in requests], record, None, dispatch.spec)
        if self._stateful:
            job.steps = [request.step for request in requests]
        self._jobs.add(job)
        self._record(record)
        return job

    def _note_wait(self, reason: WaitReason | None, now: int) -> None:
        if (waiting := self.waiting) is not None:
            if waiting[0] == reason:
                return
            self._record(waited := Waited(self.name, *waiting, now))
            self._endpoint.recent.waits.append(waited)
        self.waiting = None if reason is None else (reason, now)

    def _note_unfinished(self, record: BatchRecord) -> None:
        if record.split_ns < 0:
            record.given_up_ns = self._now()

    def _complete(self, job: Job, results: list[Any], clean: bool) -> None:
        if not clean:
            self._note_unfinished(job.record)
        self._scheduler.complete(self, job, results, clean)
        self._jobs.discard(job)
        if job.dropped:
            self._report_dropped(job)

    def _report_dropped(self, job: Job) -> None:
        if dropped := job.dropped:
            job.dropped = None
            self._scheduler.complete(
                self, Job(dropped, [], job.record), [NOT_RUN] * len(dropped), False
            )

    def _fail(self, job: Job, error: Error) -> None:
        self._complete(job, copies(error, len(job.requests)), clean=False)

    def _failed(self, failed: Failed) -> None:
        job = failed.job
        job.record.failure = type(failed.error).__name__
        self._endpoint.ran(job)
        if failed.retry and self._isolates and len(job.requests) > 1:
            self._isolation.suspect(failed, self._now())
        else:
            self._fail(job, failed.error)

    def _interrupted(self, message: Interrupted) -> None:
        """Run a lost worker's batch again: whole, and then in halves, in case it is to blame."""
        job, record, now = message.job, message.job.record, self._now()
        record.computed_ns = now
        if message.began:
            record.failure = type(message.error).__name__
            self._endpoint.ran(job)
        live, lost = _live(job), losses(record) if message.began else 0
        if message.began and not self._scheduler.config.isolate_failures:
            self._fail(job, message.error)
        elif self._stateful:
            self._scheduler.requeue(job)
            self._fail(job, message.error)
        elif lost > 1 and len(live) > 1:
            self._isolation.suspect(Failed(job, message.error, retry=True), now)
        elif live and lost < MAX_LOSSES:
            self._run_again(job, [live], "worker_lost", now)
        else:
            self._fail(job, message.error)

    def _isolate(self, failed: Failed, now: int) -> None:
        live = _live(failed.job)
        if groups := self._isolation.split(failed, live) if live else []:
            self._run_again(failed.job, groups, "isolation", now)
        else:
            self._fail(failed.job, failed.error)

    def _run_again(
        self, job: Job, groups: list[list[int]], reason: DispatchReason, now: int
    ) -> None:
        for positions in groups:
            requests = [job.requests[position] for position in positions]
            rows = sum(request.spec.rows for request in requests)
            number = next(self._endpoint.numbers)
            record = BatchRecord(number, self.name, reason, len(requests), rows, 0, now)
            record.retry_of = job.record
            for request in requests:
                request.batch = record
            self._record(record)
            self._retry(Job(requests, [job.payloads[position] for position in positions], record))
        self._note_unfinished(job.record)
        self._jobs.remove(job)
        job.dropped = [*(job.dropped or ()), *(r for r in job.requests if r.reply is None)]
        self._report_dropped(job)

    def _retry(self, job: Job) -> None:
        self._jobs.add(job)
        self._isolation.retries.append(job)

    def _yielded(self, message: Yielded) -> None:
        requests = message.job.requests
        steps = message.job.steps or [None] * len(requests)
        for request, step, result in zip(requests, steps, message.results):
            if isinstance(result, Error):
                self._scheduler.end_early(self, request, result)
            elif result is not NOTHING:
                self._scheduler.emit(request, step, result)
        for position in message.closing:
            self._scheduler.end_early(self, requests[position], NOTHING)


def _live(job: Job) -> list[int]:
    return [position for position, request in enumerate(job.requests) if request.reply is not None]
