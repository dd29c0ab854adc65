"""The generation scheduler: plans each step of a language model, and passes on what it gives.

A step's life on the loop is `_start_step` and `_end_step`. It has no batcher, since a step is never
staged, split or run again.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from greenroom_actors.batcher.admission import Admission, batching_of
from greenroom_actors.batcher.link import InstanceLink, error_for_all, make_job
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import Error, Unavailable, blame, copies, crash_error
from greenroom_actors.core.job import Job
from greenroom_actors.core.policy import Wait
from greenroom_actors.core.records import BatchRecord, Progress, WaitReason
from greenroom_actors.core.request import InputSpec, Options, Request, SequenceStep
from greenroom_actors.core.snapshots import SchedulerSnapshot
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import (
    Available,
    Done,
    Drain,
    EndpointRef,
    Failed,
    FromInstance,
    Granted,
    Interrupted,
    LimiterRef,
    Message,
    NotAvailable,
    Paused,
    ReplyDropped,
    Resize,
    Retire,
    Returned,
    SchedulerMessage,
    SchedulerRef,
    SequenceReleased,
    ToOwner,
    Yielded,
)
from greenroom_actors.schedulers.base import PooledScheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.generation.adapters import AdapterReader, LoraAdapter
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.policy import GenerationPolicy
from greenroom_actors.schedulers.generation.processor import GenerationInput, GenerationValidator
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import GenerationEntry, StepOutput
from greenroom_actors.schedulers.tokenizing import Tokenized, TokenizerStage
from greenroom_runtime.actor import direct_call


class GenerationDefinition(ModelDefinition, frozen=True):
    limits: Limits
    read_adapter: AdapterReader | None = None

    def make_scheduler(self, name: str, endpoint: EndpointRef, limiter: LimiterRef) -> SchedulerRef:
        return GenerationScheduler(name, endpoint, self, limiter)


class ReaderCaughtUp(Message, frozen=True):
    request: Request


class SetAdapter(Message, frozen=True):
    name: str
    adapter: LoraAdapter | None  # None unloads it.


GenerationMessage = FromInstance | Granted | Tokenized | ReaderCaughtUp | SetAdapter


class GenerationScheduler(PooledScheduler[GenerationMessage]):
    kind = "GenerationScheduler"
    scheduler_kind = "generation"

    def __init__(
        self,
        name: str,
        endpoint: EndpointRef,
        definition: GenerationDefinition,
        limiter: LimiterRef,
    ) -> None:
        batching = batching_of(definition.config)
        self.limits = definition.limits
        self.read_adapter = definition.read_adapter
        self.tokenizer = cast(GenerationValidator, definition.validator).tokenizer
        self.vocab_size = cast(GenerationValidator, definition.validator).vocab_size
        self._admission = Admission(batching)
        self._aging_ns = to_ns(batching.priority_aging or 0)
        self._policy = GenerationPolicy(self.limits, self._aging_ns)
        self._tokenizing = TokenizerStage(name, self._tokenize, self.send)
        self._link: InstanceLink | None = None
        self._recorded_wait: tuple[WaitReason | None, int] = None, 0
        self._now = endpoint.supervisor.clock.now
        super().__init__(name, endpoint, definition, limiter)

    async def accepted(self, request: Request) -> None:
        """Wait until the request's prompt has been read, and raise if that is as far as it got."""
        await self._tokenizing.wait(request)

    @property
    def adapters(self) -> Mapping[str, LoraAdapter]:
        return {} if self.stopped else self._processor.adapters

    def snapshot(self) -> SchedulerSnapshot:
        kv_cache = self._policy.cache.snapshot(len(self._policy.running))
        return replace(super().snapshot(), kv_cache=kv_cache)

    @property
    def _processor(self) -> GenerationValidator:
        return cast(GenerationValidator, self.validator)

    @property
    def _idle(self) -> bool:
        link = self._link
        stepping = link is not None and bool(self._running if link.killable else link.jobs)
        return not (stepping or self._policy or self._tokenizing)

    @property
    def _running(self) -> int:
        jobs = self._link.jobs if self._link else []
        return sum([not request.ended for job in jobs for request in job.requests])

    # Admission.

    def _accept(self, payload: Any, spec: InputSpec, options: Options | None) -> Request:
        call, admission, processor = (
            cast(GenerationInput, payload),
            self._admission,
            self._processor,
        )
        self._requests.check_caller()  # Before any work on the prompt.
        level = admission.level(options)
        waiting = self._policy.queue.count_at(level) + self._tokenizing.count_at(level)
        admission.check_room(level, waiting)
        # Behind the small ones that are being tokenized, so that arrivals keep their order.
        quick = not self._tokenizing.has_small and processor.is_quick(call)
        try:
            state = processor.make_state(call) if quick else None
        except Exception as error:  # It has changed nothing here, so only this request fails.
            raise error if isinstance(error, Error) else blame("Reading the request", error)  # noqa: B904
        request = self._admit(None, spec, self.name, options or Options(), False)
        request.level = level
        if timeout_ns := admission.timeout_ns(level, options):
            self._requests.set_deadline(request, request.arrived_ns + timeout_ns)
        if state is None:
            self._recorder.hold(request, "tokenizing")
            self._tokenizing.add(request, call, processor.work_bytes(call, spec))
        else:
            self._enqueue(request, state)
            self.wake()
        return request

    def _tokenize(self, calls: list[GenerationInput]) -> list[GenerationState]:
        return [self._processor.make_state(call) for call in calls]

    def _enqueue(self, request: Request, state: GenerationState) -> None:
        progress = Progress(request.number, len(state.prompt) + state.source_length)
        request.progress = progress
        streams = isinstance(request.reply, Stream)
        request.payload = generation = GenerationEntry(request.id, state, progress, streams)
        if state.arrival is not None:  # Its first token need not wait for a step.
            progress.cached_tokens, progress.new_tokens = state.arrival.cached_tokens, 1
            # But a stream that has begun can no longer time out in the queue.
            begins = streams and request.deadline_ns is None
            if (begins or state.finished) and (delta := generation.delta()) is not None:
                self._tell(request, delta, last=state.finished)
        if not (state.finished or request.ended):
            self._policy.add(request)

    @direct_call
    def withdraw(self, request: Request, step: SequenceStep | None, error: Error) -> None:
        if request.queue != self.name:
            return
        if self._tokenizing.remove(request, error):
            self._recorder.hold(request, None)
        else:
            self._policy.remove(request)
        self.wake()

    @direct_call
    def on_timeout(self, request: Request) -> bool:
        delays = self._admission.limits(request.level).timeout_action == "DELAY"
        if keeps := request.queue == self.name and delays:
            self._policy.queue.delay(request)
        return keeps

    # Messages.

    def receive(self, message: SchedulerMessage | ToOwner | GenerationMessage) -> None:
        link = self._link
        match message:
            case Done() | Failed():
                if link is not None and message.job in link.jobs:
                    link.jobs.remove(message.job)
                    link.rest()
                    self._on_outcome(message)
            case Tokenized():
                self._on_tokenized(message)
            case ReaderCaughtUp(request):
                if not request.ended:
                    self._policy.pause(request, False)
            case SetAdapter(name, adapter):
                others = {other: own for other, own in self.adapters.items() if other != name}
                self._processor.adapters = others | ({name: adapter} if adapter else {})
            case Granted():
                if link is not None:
                    link.granted()
            case Available():
                if link is not None:
                    link.open(message)
            case NotAvailable(_, error):
                self._policy.forget_cache()
                for job in link.close() if link else ():
                    self._fail_step(job, error)
            case Resize():
                self._resize(message)
            case Drain():
                self._drain(message)
            case Yielded() | Paused() | Returned() | Interrupted():
                pass  # A step is not a stream, and is not staged. `NotAvailable` follows the last.
            case ReplyDropped() | SequenceReleased():
                pass  # These are for sequences.
            case _:
                self._on_instance(message)

    def after_messages(self) -> None:
        policy, now = self._policy, self._now()
        if self._requests.deadlines:
            self._requests.expire(now)  # On a busy loop their timer may not have had its turn.
        super().after_messages()
        if self.stopped:
            return
        if self.broken:
            self._requests.abort(list(policy), Unavailable(self.broken))
        reason = self._start_step(now) if policy else None
        if not policy and self._link is not None and not self._link.jobs:
            self._link.rest()
        self._record_wait(reason if policy else None, now)
        while policy.holds:
            self._recorder.hold(*policy.holds.pop(0))
        if policy.preemptions:
            self._recorder.count_generation({"preemptions": policy.preemptions})
            policy.preemptions = 0

    def restart(self, error: BaseException) -> None:
        """A new policy starts with an empty cache, so no block can be lost."""
        self._policy, self._link = GenerationPolicy(self.limits, self._aging_ns), None
        self._tokenizing.clear(crash_error(self.name, error))
        super().restart(error)

    def on_stop(self) -> None:
        self._tokenizing.clear(self._stopped_error())
        self._recorder.waiting(self.name, None, self._now())
        for job in self._link.jobs if self._link else ():
            job.record.given_up_ns = self._now()
        # A handle may keep this scheduler for good, but must not keep its requests' prompts.
        self._policy, self._link = GenerationPolicy(self.limits), None
        super().on_stop()

    # A step.

    def _start_step(self, now: int) -> WaitReason:
        """Send the next step if the instance is free. Gives why those who are left wait."""
        link, policy = self._link, self._policy
        if link is None or not link.ready:
            return "instance_loading"
        if not link.jobs:
            if not link.acquire():
                return "rate_limited"
            if isinstance(decision := policy.decide(now), Wait):
                link.rest()
                return decision.reason
            policy.take(decision)
            link.run(make_job(decision, self, self.endpoint, len(policy), now))
        # The instance is nearly always busy, so the policy has the better reason.
        return policy.blocked or "instance_busy"

    def _record_wait(self, reason: WaitReason | None, now: int) -> None:
        jobs = self._link.jobs if reason and self._link else None
        level = jobs[0].record.level if jobs else 0
        if (reason, level) != self._recorded_wait:
            self._recorded_wait = reason, level
            self._recorder.waiting(self.name, reason, now, level)

    def _on_outcome(self, outcome: Done | Failed) -> None:
        job = outcome.job
        if isinstance(outcome, Failed):
            self._fail_step(job, error_for_all(job, outcome.error, self.endpoint.model_name))
        else:
            self._end_step(job, outcome.results() if callable(outcome.results) else outcome.results)

    def _fail_step(self, job: Job, error: Error) -> None:
        job.record.failure, job.record.given_up_ns = type(error).__name__, self._now()
        self._end_step(job, copies(error, len(job.requests)))

    def _end_step(self, job: Job, results: list[Any]) -> None:
        self._recorder.ran(job)
        totals: Counter[str] = Counter()
        for request, generation, result in zip(job.requests, job.payloads, results):
            if not request.ended and isinstance(result, StepOutput):
                _count(generation, result, job.record, totals)
                self._advance(request, generation, result)
            else:
                self._policy.release(request)
                self._requests.finish([request], [result], False)
        self._recorder.count_generation(totals)

    def _advance(self, request: Request, generation: GenerationEntry, output: StepOutput) -> None:
        request.first_batch, finished = generation.progress.first_step, generation.state.finished
        self._policy.commit(request, output.parents, output.accepted)
        if finished:
            self._policy.release(request)
        if output.next_state is not None:
            generation.earlier_tokens = generation.progress.new_tokens
            generation.state, finished = output.next_state, False
            self._policy.add(request)
        if output.delta is not None:
            self._tell(request, output.delta, last=finished)
            if not finished and isinstance(stream := request.reply, Stream) and stream.behind:
                self._policy.pause(request, True)
                stream.on_room = partial(self.send, ReaderCaughtUp(request))

    def _tell(self, request: Request, delta: Completion | Handover, *, last: bool) -> None:
        if last:
            self._requests.finish([request], [delta], True)
        elif isinstance(stream := request.reply, Stream):
            stream.produced += 1
            self._requests.emit(request, delta)

    def _on_tokenized(self, message: Tokenized) -> None:
        for request, state in self._tokenizing.results_of(message):
            if isinstance(state, Error):
                self._requests.abort([request], state)
            elif self.broken:
                self._requests.abort([request], Unavailable(self.broken))
            else:
                self._tokenizing.remove(request)
                self._recorder.hold(request, None)
                self._enqueue(request, state)

    # Its one instance.

    def _sync_instances(self) -> None:
        for instance, member in list(self._pool.members.items()):
            if member.role == "retiring":
                instance.deliver(Retire())
            elif member.role == "serving" and self._link is None:
                self._link = InstanceLink(instance, self, self._limiter)

    def _warmup_jobs(self) -> Iterator[Job]:
        """One step, planned apart so that it leaves nothing in the cache's books."""
        state = self._processor.warmup_state()
        generation = GenerationEntry(0, state, Progress(0, 0), streams=False)
        policy = GenerationPolicy(self.limits)
        policy.add(request := self._warmup_request(generation, InputSpec()))
        policy.decide(0)
        yield Job([request], [generation], BatchRecord(0, self.name, "warmup", 1, 1, 0, 0))


def _count(
    generation: GenerationEntry, output: StepOutput, step: BatchRecord, totals: Counter[str]
) -> None:
    state, progress = generation.state, generation.progress
    if not progress.steps:
        progress.first_step = step
        if state.arrival is None:
            totals["prompt_tokens"] += progress.prompt_tokens
            totals["cached_tokens"] += progress.cached_tokens
    progress.steps += 1
    new_tokens = generation.earlier_tokens + state.num_output_tokens
    totals["generated_tokens"] += max(new_tokens - progress.new_tokens, 0)
    progress.new_tokens = new_tokens
    if (window := output.next_state) is not None:
        progress.prompt_tokens += (more := len(window.prompt) + window.source_length)
        totals["prompt_tokens"] += more
    if generation.scheduled is not None and (drafts := generation.scheduled.drafts):
        totals["draft_steps"] += 1
        totals["draft_tokens"] += drafts
        totals["accepted_tokens"] += output.accepted
