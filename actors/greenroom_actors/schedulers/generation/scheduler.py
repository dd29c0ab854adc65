"""The generation scheduler: prepares requests, and passes on what each step gives them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from msgspec.structs import asdict

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.batcher.admission import Admission
from greenroom_actors.core.errors import Error, Unavailable, WrongLoop
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import BatchRecord, Progress, WaitReason
from greenroom_actors.core.request import InputSpec, Options, Request, Step
from greenroom_actors.core.response import Response, respond
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.crewed import CrewedModel
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.dynamic.scheduler import batching_of
from greenroom_actors.schedulers.generation.intake import Call, GenerationValidator
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.results import Beam, Completion, Usage
from greenroom_actors.schedulers.generation.policy import GenerationPolicy
from greenroom_actors.schedulers.generation.state import Slot
from greenroom_actors.schedulers.generation.work import Advance, Generation
from greenroom_actors.schedulers.tokenizing import Tokenized, TokenizerStage
from greenroom_runtime.clock import to_ns

COMPLETION = "completion"
"""The output that every response has."""

HANDOVER = "handover"
"""The other output of a request that only prefills."""


class GenerationModelDefinition(ModelDefinition, frozen=True):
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
        self, endpoint: Endpoint, definition: GenerationModelDefinition, limiter: Limiter
    ) -> None:
        super().__init__(endpoint, definition, limiter)
        batching = batching_of(self.config)
        self.limits = definition.limits
        self._validator = cast(GenerationValidator, definition.validator)
        self.codec = self._validator.codec
        self._admission = Admission(batching)
        make_policy = partial(GenerationPolicy, self.limits, to_ns(batching.priority_aging or 0))
        self._batcher = StepBatcher(f"{self.name}/steps", self, make_policy, stateful=True)
        self.batchers.append(self._batcher)
        self._tokenizer = TokenizerStage(self.name, self._tokenize, self.send)

    @property
    def policy(self) -> GenerationPolicy:
        return self._batcher.policy

    @property
    def idle(self) -> bool:
        # A step that no one wants can be killed.
        if isinstance(self.definition.model, CrewedModel):
            return not (self.running or self.policy or self._tokenizer)
        return super().idle and not self._tokenizer

    def submit(self, inputs: Call, options: Options | None) -> Request:
        endpoint, admission, options = self.endpoint, self._admission, options or Options()
        try:
            endpoint.check_caller()
            self.check_options(options)
            call, spec = self._validator.check(inputs, options)
            level = admission.level(options)
            admission.check_room(level, self._waiting_at(level))
            # Behind the small ones that are being tokenized, so that arrivals keep their order.
            quick = not self._tokenizer.has_small and self._validator.is_quick(call)
            slot = self._validator.make_slot(call) if quick else None
            request = endpoint.admit(None, spec, self._batcher.name, options)
        except WrongLoop:
            raise
        except Error as error:
            endpoint.refused(error, options)
            raise
        request.level = level
        if timeout_ns := admission.timeout_ns(level, options):
            endpoint.set_deadline(request, request.arrived_ns + timeout_ns)
        if slot is None:
            endpoint.hold(request, "tokenizing")
            self._tokenizer.add(request, call, self._validator.work_bytes(call, spec))
        else:
            self._enqueue(request, slot)
        return request

    async def accepted(self, request: Request) -> None:
        """Wait until the request's prompt has been read, and raise if that is as far as it got."""
        await self._tokenizer.wait(request)

    def receive(self, message: Tokenized) -> None:
        for request, slot in zip(message.requests, message.results):
            if request not in self._tokenizer:
                continue
            if self.broken or isinstance(slot, Error):
                error = slot if isinstance(slot, Error) else Unavailable(self.broken)
                self.endpoint.abort([request], error)
            else:
                self._tokenizer.remove(request)
                self.endpoint.hold(request, None)
                self._enqueue(request, slot)

    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        if self._tokenizer.remove(request, error):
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
                if isinstance(result, Advance):
                    self._advance(request, generation, result, job.record)
                else:
                    self.endpoint.finish([request], [result], clean=False)
            if request.reply is None:
                self.policy.release(request)

    def end_early(self, batcher: Batcher, request: Request, result: Any) -> None:
        raise AssertionError("A step is answered once.")

    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        return request.queue == batcher.name and request not in self._tokenizer

    def warmup_jobs(self) -> Iterator[Job]:
        """One step, planned apart so that it leaves nothing in the cache's books."""
        generation = Generation(self._validator.trial_slot(), Progress(0, 0), streams=False)
        policy = GenerationPolicy(self.limits)
        policy.add(request := self._warmup_request(generation, InputSpec()))
        policy.decide(0, draining=False)
        yield Job([request], [generation], BatchRecord(0, self.name, "warmup", 1, 1, 0, 0))

    def instance_reset(self, instance: Instance) -> None:
        self.policy.forget_cache()

    def halt(self) -> None:
        self._tokenizer.clear(Unavailable(self.endpoint.closed))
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
        return self.policy.queue.count_at(level) + self._tokenizer.count_at(level)

    def _tokenize(self, calls: list[Call]) -> list[Slot]:
        return [self._validator.make_slot(call) for call in calls]

    def _enqueue(self, request: Request, slot: Slot) -> None:
        progress = Progress(request.number, len(slot.prompt) + slot.source_length)
        request.progress = progress
        request.payload = generation = Generation(slot, progress, isinstance(request.reply, Stream))
        if slot.arrival is not None:  # Its first token need not wait for a step.
            progress.cached_tokens, progress.new_tokens = slot.arrival.cached_tokens, 1
            # But a stream that has begun can no longer time out in the queue.
            begins = generation.streams and request.deadline_ns is None
            if (begins or slot.outputs) and (news := slot.news()) is not None:
                self._tell(request, _response(request, generation, news), last=bool(slot.outputs))
        if request.reply is not None:
            self._batcher.enqueue(request)

    def _advance(
        self, request: Request, generation: Generation, advance: Advance, step: BatchRecord
    ) -> None:
        slot, progress, totals = (
            generation.slot,
            generation.progress,
            self.endpoint.counters.generation,
        )
        if not progress.steps:
            progress.first_step = request.first_batch = step
            if slot.arrival is None:
                totals["prompt_tokens"] += progress.prompt_tokens
                totals["cached_tokens"] += progress.cached_tokens
        progress.steps += 1
        new_tokens = slot.known - len(slot.prompt)
        totals["generated_tokens"] += max(new_tokens - progress.new_tokens, 0)
        progress.new_tokens = new_tokens
        if generation.work is not None and (drafts := generation.work.drafts):
            totals["draft_steps"] += 1
            totals["draft_tokens"] += drafts
            totals["accepted_tokens"] += advance.accepted
        self.policy.commit(request, advance.parents, advance.accepted)
        if advance.news is None:
            return
        response = _response(request, generation, advance.news)
        if advance.handover is not None:
            response[HANDOVER] = advance.handover
        self._tell(request, response, last=bool(slot.outputs))
        if isinstance(stream := request.reply, Stream) and stream.behind:
            self.policy.pause(request, True)
            stream.on_room = partial(self._resume, request)

    def _tell(self, request: Request, response: Response, *, last: bool) -> None:
        if last:
            self.endpoint.finish([request], [response], clean=True)
        elif isinstance(stream := request.reply, Stream):
            stream.produced += 1
            self.endpoint.emit(request, response)

    def _resume(self, request: Request) -> None:
        if request.reply is not None:
            self.policy.pause(request, False)
            self._batcher.wake()


def _response(request: Request, generation: Generation, news: Beam) -> Response:
    progress, usage = generation.progress, None
    if beams := tuple(output.result() for output in generation.slot.outputs):
        usage = Usage(
            prompt_tokens=progress.prompt_tokens,
            completion_tokens=progress.new_tokens,
            cached_tokens=progress.cached_tokens,
        )
    completion = Completion(**asdict(news), id=request.id, usage=usage, beams=beams)
    return respond(request, {COMPLETION: completion})
