"""The generation scheduler: prepares requests, and passes on what each step gives them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.batcher.admission import Admission
from greenroom_actors.core.errors import Error, Unavailable, WrongLoop
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import BatchRecord, Progress, WaitReason
from greenroom_actors.core.request import InputSpec, Options, Request, Step
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.crewed import CrewedModel
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.dynamic.scheduler import batching_of
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.policy import GenerationPolicy
from greenroom_actors.schedulers.generation.processor import GenerationInput, GenerationValidator
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import GenerationEntry, StepOutput
from greenroom_actors.schedulers.tokenizing import Tokenized, TokenizerStage
from greenroom_runtime.clock import to_ns


class GenerationDefinition(ModelDefinition, frozen=True):
    limits: Limits


class StepBatcher(Batcher):
    """Its instance is nearly always busy, so the policy has the better reason for a wait."""

    policy: GenerationPolicy

    def settle(self) -> None:
        super().settle()
        endpoint, policy = self._endpoint, self.policy
        for request, reason in policy.holds:
            endpoint.hold(request, reason)
        policy.holds.clear()
        if policy.preemptions:
            endpoint.counters.generation["preemptions"] += policy.preemptions
            policy.preemptions = 0

    def _note_wait(self, reason: WaitReason | None, now: int) -> None:
        if reason == "instance_busy":
            reason = self.policy.blocked or reason
        super()._note_wait(reason, now)


class GenerationScheduler(Scheduler):
    def __init__(
        self, endpoint: Endpoint, definition: GenerationDefinition, limiter: Limiter
    ) -> None:
        super().__init__(endpoint, definition, limiter)
        batching = batching_of(self.config)
        self.limits = definition.limits
        self._validator = cast(GenerationValidator, definition.validator)
        self.tokenizer = self._validator.tokenizer
        self._admission = Admission(batching)
        make_policy = partial(GenerationPolicy, self.limits, to_ns(batching.priority_aging or 0))
        self._batcher = StepBatcher(f"{self.name}/steps", self, make_policy, stateful=True)
        self.batchers.append(self._batcher)
        self._tokenizing = TokenizerStage(self.name, self._tokenize, self.send)

    @property
    def policy(self) -> GenerationPolicy:
        return self._batcher.policy

    @property
    def idle(self) -> bool:
        # A step that no one wants can be killed.
        if isinstance(self.definition.model, CrewedModel):
            return not (self.running or self.policy or self._tokenizing)
        return super().idle and not self._tokenizing

    def submit(self, inputs: GenerationInput, options: Options | None) -> Request:
        endpoint, admission, options = self.endpoint, self._admission, options or Options()
        try:
            endpoint.check_caller()
            self.check_options(options)
            call, spec = self._validator.check(inputs, options)
            level = admission.level(options)
            admission.check_room(level, self._waiting_at(level))
            # Behind the small ones that are being tokenized, so that arrivals keep their order.
            quick = not self._tokenizing.has_small and self._validator.is_quick(call)
            state = self._validator.make_state(call) if quick else None
            request = endpoint.admit(None, spec, self._batcher.name, options)
        except WrongLoop:
            raise
        except Error as error:
            endpoint.refused(error, options)
            raise
        request.level = level
        if timeout_ns := admission.timeout_ns(level, options):
            endpoint.set_deadline(request, request.arrived_ns + timeout_ns)
        if state is None:
            endpoint.hold(request, "tokenizing")
            self._tokenizing.add(request, call, self._validator.work_bytes(call, spec))
        else:
            self._enqueue(request, state)
        return request

    async def accepted(self, request: Request) -> None:
        """Wait until the request's prompt has been read, and raise if that is as far as it got."""
        await self._tokenizing.wait(request)

    def receive(self, message: Tokenized) -> None:
        for request, state in zip(message.requests, message.results):
            if request not in self._tokenizing:
                continue
            if self.broken or isinstance(state, Error):
                error = state if isinstance(state, Error) else Unavailable(self.broken)
                self.endpoint.abort([request], error)
            else:
                self._tokenizing.remove(request)
                self.endpoint.hold(request, None)
                self._enqueue(request, state)

    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        if self._tokenizing.remove(request, error):
            self.endpoint.hold(request, None)
            self.wake()
        elif request.queue == self._batcher.name:
            self._batcher.withdraw(request)
            if self.draining:
                self.wake()

    def spare(self, request: Request) -> bool:
        if request.queue != self._batcher.name:
            return False
        if self._admission.limits(request.level).timeout_action != "DELAY":
            return False
        self.policy.queue.delay(request)
        return True

    def complete(self, batcher: Batcher, job: Job, results: list[Any], clean: bool) -> None:
        for request, generation, result in zip(job.requests, job.payloads, results):
            if request.reply is not None:
                if isinstance(result, StepOutput):
                    self._advance(request, generation, result, job.record)
                else:
                    self.endpoint.finish([request], [result], clean=False)
            if request.reply is None:
                self.policy.release(request)

    def end_early(self, batcher: Batcher, request: Request, result: Any) -> None:
        raise AssertionError("A step is answered once.")

    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        return request.queue == batcher.name and request not in self._tokenizing

    def warmup_jobs(self) -> Iterator[Job]:
        """One step, planned apart so that it leaves nothing in the cache's books."""
        generation = GenerationEntry(
            0, self._validator.warmup_state(), Progress(0, 0), streams=False
        )
        policy = GenerationPolicy(self.limits)
        policy.add(request := self._warmup_request(generation, InputSpec()))
        policy.decide(0, draining=False)
        yield Job([request], [generation], BatchRecord(0, self.name, "warmup", 1, 1, 0, 0))

    def instance_reset(self, instance: Instance) -> None:
        self.policy.forget_cache()

    def halt(self) -> None:
        self._tokenizing.clear(Unavailable(self.endpoint.closed))
        # A handle may keep this scheduler for good, but must not keep its requests' prompts.
        self._batcher.policy = GenerationPolicy(self.limits)
        super().halt()

    def _attach(self, instance: Instance) -> None:
        instance.batcher = self._batcher
        self._batcher.instances.append(instance)
        self._batcher.wake()

    def _detach(self, instance: Instance) -> None:
        instance.retiring = True
        self.dismiss(instance)

    def _waiting_at(self, level: int) -> int:
        return self.policy.queue.count_at(level) + self._tokenizing.count_at(level)

    def _tokenize(self, calls: list[GenerationInput]) -> list[GenerationState]:
        return [self._validator.make_state(call) for call in calls]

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
        if request.reply is not None:
            self._batcher.enqueue(request)

    def _advance(
        self, request: Request, generation: GenerationEntry, output: StepOutput, step: BatchRecord
    ) -> None:
        state, progress = generation.state, generation.progress
        totals = self.endpoint.counters.generation
        if not progress.steps:
            progress.first_step = request.first_batch = step
            if state.arrival is None:
                totals["prompt_tokens"] += progress.prompt_tokens
                totals["cached_tokens"] += progress.cached_tokens
        progress.steps += 1
        new_tokens = state.num_output_tokens
        totals["generated_tokens"] += max(new_tokens - progress.new_tokens, 0)
        progress.new_tokens = new_tokens
        if generation.scheduled is not None and (drafts := generation.scheduled.drafts):
            totals["draft_steps"] += 1
            totals["draft_tokens"] += drafts
            totals["accepted_tokens"] += output.accepted
        self.policy.commit(request, output.parents, output.accepted)
        if output.delta is None:
            return
        self._tell(request, output.delta, last=state.finished)
        if isinstance(stream := request.reply, Stream) and stream.behind:
            self.policy.pause(request, True)
            stream.on_room = partial(self._resume, request)

    def _tell(self, request: Request, delta: Completion | Handover, *, last: bool) -> None:
        if last:
            self.endpoint.finish([request], [delta], clean=True)
        elif isinstance(stream := request.reply, Stream):
            stream.produced += 1
            self.endpoint.emit(request, delta)

    def _resume(self, request: Request) -> None:
        if request.reply is not None:
            self.policy.pause(request, False)
            self._batcher.wake()
