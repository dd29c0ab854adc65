"""The batcher actor: asks a policy for batches, and sees each one through to its end.

A batch's life is in two methods. `_feed` asks the policy, and sends `Run` to a free instance.
`_on_outcome` takes the instance's answer, and finishes the batch's requests or runs it again.
"""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, assert_never

from greenroom_actors.batcher.link import InstanceLink, error_for_all, make_job
from greenroom_actors.batcher.retry import MAX_LOSSES, RetryQueue, losses
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error, ModelError, Unavailable, copies, crash_error
from greenroom_actors.core.job import NOT_RUN, NOTHING, Job, LateResult
from greenroom_actors.core.policy import Dispatch, Policy, Reject, Wait
from greenroom_actors.core.records import BatchRecord, DispatchReason, WaitReason
from greenroom_actors.core.request import Request, SequenceStep
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream, readers_behind
from greenroom_actors.messages import (
    Answered,
    Attach,
    Available,
    BatcherIdle,
    BatcherMessage,
    BatchLost,
    ChangePolicy,
    Completed,
    Detach,
    Detached,
    Done,
    Drain,
    Emitted,
    EndpointRef,
    Failed,
    FailWaiting,
    FromBatcher,
    GaveUp,
    Granted,
    InstanceRef,
    Interrupted,
    LimiterRef,
    NotAvailable,
    Outcome,
    Paused,
    Recall,
    RequestEnded,
    Resume,
    Returned,
    Yielded,
)
from greenroom_runtime.actor import Actor, Address, direct_call
from greenroom_runtime.clock import Alarm

_BUSY = Wait("instance_busy")
_LOADING = Wait("instance_loading")
_RATE_LIMITED = Wait("rate_limited")


class Batcher(Actor[BatcherMessage]):
    """It finishes requests itself, unless it `reports` their results to its scheduler."""

    kind = "Batcher"

    def __init__(
        self,
        name: str,
        endpoint: EndpointRef,
        scheduler: Address[FromBatcher],
        limiter: LimiterRef,
        config: ModelConfig,
        make_policy: Callable[[], Policy],
        *,
        reports: bool,
    ) -> None:
        self._endpoint = endpoint
        self._requests = endpoint.requests
        self._recorder = endpoint.recorder
        self._scheduler = scheduler
        self._limiter = limiter
        self._config = config
        self._make_policy = make_policy
        self._stateful = config.sequence_batching is not None
        self._reports = reports
        self._now = endpoint.supervisor.clock.now
        self._alarm = Alarm(endpoint.supervisor.clock, self.take_turn)
        self._alarm_ns: int | None = None
        self._recorded_wait: tuple[WaitReason, int] | None = None
        self._draining = False
        self._refusal: str | None = None  # Why nothing may wait for an instance.
        self._jobs: dict[Job, InstanceLink | None] = {}  # All not completed, with where they are.
        self._start_empty()
        super().__init__(name, endpoint.supervisor)

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._policy.waiting or self._unanswered)

    @property
    def running(self) -> int:
        dispatched = [request.reply is not None for job in self._jobs for request in job.requests]
        return sum(dispatched) + len(self._unanswered)

    def waiting_at(self, level: int) -> int:
        return self._policy.waiting_at(level)

    def enqueue(self, request: Request) -> None:
        """Made for every request, so it spells out what `direct_call` would do."""
        request.queue = self.name
        add = self._add
        try:
            add(request)
        except Exception as error:
            self.crashed(error)  # The restart finds the request by its `queue`.
        if not self.awake:
            self.wake()

    @direct_call
    def withdraw(self, request: Request) -> None:
        if self._policy.remove(request):
            self.wake()
        elif request in self._unanswered:
            step = self._unanswered.pop(request)
            self.wake()
            if self._reports:  # Not delivered, since the scheduler is in the middle of this call.
                self._scheduler.send(Completed(self, [request], [step], [NOT_RUN], False))
        elif request.batch is not None:
            request.batch.has_cancelled = True
            for link in self._links:
                if link.remote and link.instance.index == request.batch.instance:
                    link.instance.deliver(RequestEnded(request))

    @direct_call
    def delay(self, request: Request) -> None:
        self._policy.delay(request)
        self.wake()

    def receive(self, message: BatcherMessage) -> None:
        if isinstance(message, Done):  # The usual one, which `match` would be slower to find.
            self._on_outcome(message)
            return
        match message:
            case Failed() | Yielded() | Paused() | Returned() | Interrupted():
                self._on_outcome(message)
            case Resume(job):
                self._resume(job)
            case Emitted(request, step, response):
                self._emit(request, step, response)
            case Answered(late, result):
                self._on_answered(late, result)
            case Granted(permit):
                for link in self._links:
                    if link.permit is permit:
                        link.granted()
            case Attach(instance):
                if self._link_to(instance) is None:
                    self._links.append(InstanceLink(instance, self, self._limiter))
                    self._rate_limited |= instance.permit is not None
            case Detach(instance):
                if (leaving := self._link_to(instance)) is not None:
                    leaving.leaving = self._any_leaving = True
                else:
                    self._scheduler.deliver(Detached(instance))
            case Available(instance):
                if (opened := self._link_to(instance)) is not None:
                    opened.open(message)
            case NotAvailable(instance, error):
                if (closed := self._link_to(instance)) is not None:
                    self._on_not_available(closed, error)
            case Drain():
                self._draining = True
            case ChangePolicy(make_policy, level):
                self._change_policy(make_policy, level)
            case FailWaiting(why):
                self._refusal = why
            case _:
                assert_never(message)

    def after_messages(self) -> None:
        now, policy = self._now(), self._policy
        if self._requests.deadlines:
            self._requests.expire(now)  # On a busy loop their timer may not have had its turn.
        if self._refusal:
            self._fail_waiting(Unavailable(self._refusal))
        if policy.sheds:
            serving = [link for link in self._links if link.ready and not link.leaving]
            policy.survey(len(serving), sum([not link.jobs for link in serving]))
        wait, waiting = None, policy.waiting
        for link in self._links:
            if link.ready and not link.jobs and (waiting or self._jobs or link.permit):
                wait = self._feed(link, now) or wait
                if not (link.jobs or link.leaving or self._paused or self._rate_limited):
                    break  # There is no work for it, so none for the other idle ones.
        if waiting:
            wait = wait or self._stage(now)
        until_ns = wait.until_ns if wait else None
        if policy.sheds:
            until_ns = self._shed(until_ns)
        if wait and waiting:
            self._record_wait(wait.reason, now)
        elif self._recorded_wait:
            self._recorded_wait = None
            self._recorder.waiting(self.name, None, now)
        if until_ns is not None or self._alarm_ns is not None:
            self._alarm_ns = until_ns
            self._alarm.set(until_ns)
        if self._any_leaving:
            self._let_go()
        if self._draining and self.idle:
            self._scheduler.deliver(BatcherIdle())

    def restart(self, error: BaseException) -> None:
        """The queue is rebuilt from the table. The batches that were running fail."""
        self._start_empty()
        held = self._requests.held_by(self.name)
        dispatched = [request for request in held if request.batch is not None]
        for request in held:
            if request.batch is None:
                self._add(request)
        self._scheduler.deliver(BatchLost(self, failure := crash_error(self.name, error)))
        self._requests.abort(dispatched, failure)

    def give_up(self, why: str) -> None:
        self._endpoint.deliver(GaveUp(why))

    def on_stop(self) -> None:
        self._alarm.set(None)
        self._recorder.waiting(self.name, None, self._now())
        self._start_empty()

    def _start_empty(self) -> None:
        for job in self._jobs:
            self._note_unfinished(job.record)
        self._policy = self._make_policy()
        self._add = self._policy.add
        self._links: list[InstanceLink] = []
        self._jobs.clear()
        self._paused: dict[Job, InstanceLink] = {}
        # Their results come after their batch.
        self._unanswered: dict[Request, SequenceStep | None] = {}
        self._retries = RetryQueue(self._config.max_batch_size)
        self._recallable = False  # Whether a staged job may be waiting, which can be taken back.
        self._rate_limited: bool = False
        self._any_leaving = False

    def _change_policy(self, make_policy: Callable[[], Policy], default_level: int) -> None:
        self._make_policy, policy = make_policy, make_policy()
        for request in self._requests.held_by(self.name):
            request.level = request.level or default_level
            if request.batch is None:
                policy.add(request)
        self._policy, self._add = policy, policy.add

    # Sending batches.

    def _feed(self, link: InstanceLink, now: int) -> Wait | None:
        """Give an idle instance the most urgent work, or say why the queue must wait."""
        retries, policy = self._retries, self._policy
        while retries.suspects and (failed := retries.next_suspect()):
            self._isolate(failed, now)
        if link.leaving and not link.resumable:
            link.rest()
            return None
        if self._recallable and not (link.resumable or retries.jobs) and len(self._links) > 1:
            self._recall_staged()
        if jobs := link.resumable or retries.jobs:
            if not link.acquire():
                return _RATE_LIMITED
            self._paused.pop(job := jobs.popleft(), None)
            self._jobs[job] = link
            link.run(job)
            return None
        while policy.waiting:
            decision = policy.decide(now, self._draining)
            if isinstance(decision, Dispatch):
                if link.permit is not None and not link.acquire():
                    return _RATE_LIMITED
                link.run(self._cut(decision, link, now))
                return None
            if isinstance(decision, Wait):
                link.rest()
                return decision
            self._reject(decision)
        link.rest()
        return None

    def _cut(self, dispatch: Dispatch, link: InstanceLink, now: int) -> Job:
        policy = self._policy
        job = make_job(dispatch, self, self._endpoint, 0, now)
        policy.take(dispatch)
        job.record.left_waiting = len(policy.waiting)
        if self._stateful:
            job.steps = [request.step for request in job.requests]
        self._jobs[job] = link
        return job

    def _stage(self, now: int) -> Wait:
        """With no instance free: hand each its next batch early, and say why the rest wait."""
        retries, policy, wait = self._retries, self._policy, _LOADING
        may = not (self._requests.deadlines or retries.suspects or retries.jobs)
        for link in (turns := self._links.copy()):
            wait = _BUSY if link.ready else wait
            if may and 0 < len(link.jobs) < link.depth and not link.leaving and policy.waiting:
                if (dispatch := policy.decide_early(now)) is None:
                    break
                job = self._cut(dispatch, link, now)
                job.claim = [True]
                job.record.staged = True
                self._recallable |= not link.remote
                link.run(job)
                if len(link.jobs) < link.depth:
                    turns.append(link)  # After the others have had theirs.
        return wait

    def _record_wait(self, reason: WaitReason, now: int) -> None:
        level = 0
        for link in self._links if reason == "instance_busy" else ():
            if link.jobs:
                level = max(level, link.jobs[0].record.level)
        if (reason, level) != self._recorded_wait:
            self._recorded_wait = reason, level
            self._recorder.waiting(self.name, reason, now, level)

    def _recall_staged(self) -> None:
        """Take back the oldest staged batch, so that none waits while an instance is idle."""
        staged = [link for link in self._links if len(link.jobs) > 1]
        for link in sorted(staged, key=lambda link: link.jobs[1].record.number):
            if link.jobs[1].take():
                link.instance.deliver(Recall(job := link.jobs.pop(1)))
                self._reclaim(job)
                return
        self._recallable = False

    def _shed(self, until_ns: int | None) -> int | None:
        """A policy that sheds is heard even while no instance is free. Gives the next alarm."""
        while reject := self._policy.shed(self._now()):
            self._reject(reject)
        times = [at for at in (until_ns, self._policy.next_shed_ns()) if at is not None]
        return min(times, default=None)

    def _reject(self, reject: Reject) -> None:
        for request in reject.requests:
            self._policy.remove(request)
        self._requests.abort(reject.requests, reject.error)

    # Taking their outcomes.

    def _on_outcome(self, message: Outcome | Returned | Interrupted) -> None:
        job = message.job
        if (link := self._jobs.get(job)) is None:
            return  # It was sent before a restart.
        if isinstance(message, Yielded):
            self._on_yielded(message)
            return
        link.jobs.remove(job)
        if link.permit is not None:
            link.rest()
        match message:
            case Done():
                self._retries.budget = self._retries.full_budget
                self._recorder.ran(job)
                self._policy.observe(job.record, self._now())
                results = message.results
                self._complete(job, results() if callable(results) else results, message.all_ok)
            case Failed():
                self._note_failure(job, message.error)
                isolates = self._config.isolate_failures and not self._stateful
                if message.retry and isolates and len(job.requests) > 1:
                    self._suspect(message)
                else:
                    self._fail(job, error_for_all(job, message.error, self._endpoint.model_name))
            case Paused():
                self._pause(job, link)
            case Returned():
                self._reclaim(job)
            case Interrupted():
                self._on_interrupted(message)
            case _:
                assert_never(message)

    def _complete(
        self, job: Job, results: list[Any], all_ok: bool, may_rerun: bool = False
    ) -> None:
        del self._jobs[job]
        requests, steps = job.requests, job.steps
        if not all_ok:
            self._note_unfinished(job.record)
            if LateResult in map(type, results):
                requests, steps, results = self._keep_unanswered(job, results)
        if self._reports:
            self._scheduler.deliver(Completed(self, requests, steps, results, all_ok, may_rerun))
        else:
            self._requests.finish(requests, results, all_ok)
        if job.dropped:
            self._report(job.dropped, None, NOT_RUN)

    def _report(self, requests: list[Request], step: SequenceStep | None, result: Any) -> None:
        """End requests apart from their batch. Only one that comes alone may have a step."""
        results = [result] * len(requests)
        if self._reports:
            self._scheduler.deliver(Completed(self, requests, [step], results, False))
        else:
            self._requests.finish(requests, results, False)

    def _fail(self, job: Job, error: Error, *, may_rerun: bool = False) -> None:
        self._complete(job, copies(error, len(job.requests)), False, may_rerun)

    def _note_failure(self, job: Job, error: Error) -> None:
        job.record.failure = type(error).__name__
        self._recorder.ran(job)

    def _note_unfinished(self, record: BatchRecord) -> None:
        if record.split_ns < 0:
            record.given_up_ns = self._now()

    # Running them again.

    def _on_interrupted(self, message: Interrupted) -> None:
        """Run a lost worker's batch again: whole, and then in halves, in case it is to blame."""
        job, error, now = message.job, message.error, self._now()
        job.record.computed_ns = now
        if message.began:
            self._note_failure(job, error)
        live, lost = _live(job), losses(job.record) if message.began else 0
        if message.began and not self._config.isolate_failures:
            self._fail(job, error)
        elif self._stateful:
            self._fail(job, error, may_rerun=True)
        elif lost > 1 and len(live) > 1:
            self._suspect(Failed(job, error, retry=True))
        elif live and lost < MAX_LOSSES:
            self._run_again(job, [live], "worker_lost", now)
        else:
            self._fail(job, error)

    def _suspect(self, failed: Failed) -> None:
        self._retries.suspect(failed, self._now())
        for position in _live(failed.job):
            self._recorder.hold(failed.job.requests[position], "isolation")

    def _isolate(self, failed: Failed, now: int) -> None:
        job, live = failed.job, _live(failed.job)
        if groups := self._retries.split(failed, live) if live else []:
            for position in live:
                self._recorder.hold(job.requests[position], None)
            self._run_again(job, groups, "isolation", now)
        else:
            self._fail(job, error_for_all(job, failed.error, self._endpoint.model_name))

    def _run_again(
        self, job: Job, groups: list[list[int]], reason: DispatchReason, now: int
    ) -> None:
        for positions in groups:
            requests = [job.requests[position] for position in positions]
            dispatch = Dispatch(requests, sum([r.spec.rows for r in requests]), reason)
            again = make_job(dispatch, self, self._endpoint, 0, now)
            again.record.retry_of = job.record
            self._retry(again)
        self._note_unfinished(job.record)
        del self._jobs[job]
        if ended := [*(job.dropped or ()), *(r for r in job.requests if r.ended)]:
            self._report(ended, None, NOT_RUN)

    def _reclaim(self, job: Job) -> None:
        if self._stateful:  # Only its scheduler knows whether each sequence has survived.
            error = ModelError("The step's instance was replaced before the step ran.")
            self._fail(job, error, may_rerun=True)
            return
        # The old thread still holds the claimed job, and must go on finding it taken.
        del self._jobs[job]
        self._retry(Job(job.requests, job.payloads, job.record, batcher=self))

    def _retry(self, job: Job) -> None:
        self._jobs[job] = None
        self._retries.jobs.append(job)

    # Streams, and results that come after their batch.

    def _on_yielded(self, message: Yielded) -> None:
        requests = message.job.requests
        steps = message.job.steps or [None] * len(requests)
        for request, step, result in zip(requests, steps, message.results):
            if isinstance(result, Error):
                self._end_early(request, step, result)
            elif result is not NOTHING:
                self._emit(request, step, result)
        for position in message.closing:
            self._end_early(requests[position], steps[position], NOTHING)

    def _emit(self, request: Request, step: SequenceStep | None, response: Response) -> None:
        if self._stateful:
            self._scheduler.deliver(Emitted(request, step, response))
        else:
            self._requests.emit(request, response)

    def _end_early(self, request: Request, step: SequenceStep | None, result: Any) -> None:
        """The model has ended one request of a batch that goes on."""
        if not request.ended and (isinstance(result, Error) or not (step and step.again)):
            self._report([request], step, result)

    def _pause(self, job: Job, link: InstanceLink) -> None:
        self._paused[job] = link
        if not readers_behind(job):
            self._resume(job)
            return
        for request in job.requests:
            if isinstance(request.reply, Stream):
                request.reply.on_room = partial(self.send, Resume(job))
                self._recorder.hold(request, "slow_reader")

    def _resume(self, job: Job) -> None:
        if (link := self._paused.get(job)) is not None and job not in link.resumable:
            link.resumable.append(job)
            for request in job.requests:
                if isinstance(request.reply, Stream):
                    request.reply.on_room = None
                    self._recorder.hold(request, None)

    def _keep_unanswered(
        self, job: Job, results: list[Any]
    ) -> tuple[list[Request], list[SequenceStep | None], list[Any]]:
        """Gives the requests that do leave with the batch, with their steps and results."""
        requests, steps, answers = [], [], []
        for request, step, result in zip(job.requests, job.steps or repeat(None), results):
            if type(result) is LateResult:
                if result.result is None and not (request.ended or (step and step.again)):
                    self._unanswered[request] = step
                    self._recorder.hold(request, "late_result")
                    continue
                result = NOT_RUN if result.result is None else result.result
            requests.append(request)
            steps.append(step)
            answers.append(result)
        return requests, steps, answers

    def _on_answered(self, late: LateResult, result: Any) -> None:
        late.result, request = result, late.request
        if request in self._unanswered:
            self._report([request], self._unanswered.pop(request), result)
        elif self._config.decoupled:  # Its batch is still running, and need not be waited for.
            late.result = NOTHING
            self._end_early(request, late.step, result)

    # Instances that come and go.

    def _link_to(self, instance: InstanceRef) -> InstanceLink | None:
        return next((link for link in self._links if link.instance is instance), None)

    def _on_not_available(self, link: InstanceLink, error: Error) -> None:
        paused = [job for job, home in self._paused.items() if home is link]
        for job in *link.close(), *paused:
            self._paused.pop(job, None)
            job.record.computed_ns = self._now()  # A stream's is still that of its last response.
            self._note_failure(job, error)
            self._fail(job, error)

    def _fail_waiting(self, error: Error) -> None:
        self._reject(Reject(list(self._policy.waiting), error))
        for job in self._retries.clear():
            self._fail(job, error)

    def _let_go(self) -> None:
        for link in [link for link in self._links if link.leaving]:
            if not (link.jobs or link in self._paused.values()):
                self._links.remove(link)
                self._scheduler.deliver(Detached(link.instance))
        self._any_leaving = any(link.leaving for link in self._links)


def _live(job: Job) -> list[int]:
    return [position for position, request in enumerate(job.requests) if not request.ended]
