"""The sequence scheduler: admits steps, and gives each instance a batcher and a row of slots."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.batcher.policy import DynamicPolicy
from greenroom_actors.batcher.retry import MAX_LOSSES
from greenroom_actors.collector.validate import check_output_names
from greenroom_actors.config import DynamicBatching, Oldest
from greenroom_actors.core.errors import (
    Error,
    InvalidRequest,
    QueueFull,
    QueueTimeout,
    Unavailable,
    WrongLoop,
)
from greenroom_actors.core.job import Job
from greenroom_actors.core.policy import Policy
from greenroom_actors.core.request import InputSpec, Options, Request, SequenceId, Step
from greenroom_actors.core.response import Response
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.sequence.cleanup import Cleanup, Retire
from greenroom_actors.schedulers.sequence.direct import DirectPolicy
from greenroom_actors.schedulers.sequence.record import Sequence
from greenroom_actors.schedulers.sequence.roster import Released, Roster
from greenroom_actors.schedulers.sequence.snapshot import Snapshot
from greenroom_actors.schedulers.sequence.step_inputs import StepInputs
from greenroom_actors.schedulers.sequence.turns import ReaderCaughtUp, Turns

NO_ROWS: Any = object()  # In place of inputs, for a last step that has none.


class SequenceScheduler(Scheduler):
    skips_failed_instances = True

    def __init__(self, endpoint: Endpoint, definition: ModelDefinition, limiter: Limiter) -> None:
        settings = definition.config.sequence_batching
        assert settings is not None
        self.inputs = StepInputs(definition.config)
        super().__init__(endpoint, definition, limiter)
        self.settings = settings
        self._oldest = oldest = None if settings.direct else settings.oldest or Oldest()
        slots_each = (
            oldest.max_candidate_sequences if oldest else max(self.config.max_batch_size, 1)
        )
        self.roster = Roster(self, slots_each)
        self.turns = Turns(self)
        self._cleanup = Cleanup(self, self.roster.slots)

    @property
    def idle(self) -> bool:
        return not self.roster.sequences and super().idle

    def new_id(self) -> SequenceId:
        """From the top of the range, away from the ids that callers choose."""
        largest = self.inputs.largest_id
        while True:
            number = largest - next(self.endpoint.numbers) % (largest // 2)
            if (
                made := str(number) if self.inputs.ids_are_text else number
            ) not in self.roster.latest:
                return made

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool:
        return sequence_id in self.roster.latest

    def submit(
        self,
        inputs: Any,
        options: Options | None,
        sequence: Sequence | None = None,
        held: bool = False,
        resume: Snapshot | None = None,
    ) -> Request:
        """A caller that holds its `sequence` passes it, in place of looking up its id."""
        spec = None
        try:
            if inputs is NO_ROWS:
                payload = None
                spec = InputSpec(rows=0, outputs=options.outputs if options else None)
                check_output_names(spec.outputs, [output.name for output in self.config.outputs])
            else:
                payload, spec = self.definition.validator.check(inputs, options)
            if spec.rows > 1:
                raise InvalidRequest(
                    f"A sequence step has one row, but this one has {spec.rows}. Send them as "
                    "separate steps."
                )
            if self.broken or self.streams:
                self.check_options(options)
            if sequence is None or options is None:
                return self._submit_by_id(payload, spec, options or Options(), held, resume)
            if sequence.closed:
                self.roster.check_open(sequence)
            return self._add_step(sequence, payload, spec, options, False, options.end)
        except WrongLoop:
            raise
        except Error as error:
            self.endpoint.refused(error, options, spec.rows if spec else 0)
            raise

    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        for batcher in self.batchers:
            if batcher.name == request.queue or (batcher.order and request in batcher.order):
                batcher.withdraw(request)
        if step is None or (sequence := step.sequence).scheduler is not self:
            return
        if request is not sequence.current and request not in sequence.waiting:
            return  # It has run, and was only held back for its turn.
        if isinstance(error, QueueTimeout) and sequence.batcher is None:
            self.roster.end(sequence, "timed_out", error)
        elif step.start or step.iterations or request.batch is not None:
            # The model may have changed the state, or later steps would run without their START.
            self.roster.end(sequence, "cancelled")
        else:
            if request is sequence.current:
                sequence.current = None
            else:
                sequence.waiting.remove(request)
            if step.end:
                sequence.closed = "cancelled"
            self.roster.advance(sequence)

    def spare(self, request: Request) -> bool:
        return False

    def step_unheard(self, sequence_id: SequenceId | None) -> None:
        if sequence_id is not None and (sequence := self.roster.latest.get(sequence_id)):
            self.roster.end(sequence, "cancelled")

    def emit(self, request: Request, step: Step | None, response: Response) -> None:
        self.turns.emit(request, step, response)

    def end_early(self, batcher: Batcher, request: Request, result: Any) -> None:
        if request.step is not None and (isinstance(result, Error) or not request.step.again):
            self.turns.complete(batcher, [request], [request.step], [result], clean=False)

    def complete(self, batcher: Batcher, job: Job, results: list[Any], clean: bool) -> None:
        self.turns.complete(batcher, job.requests, job.steps or [], results, clean)

    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        step = request.step
        return (
            step is not None and step.sequence.current is request and request.queue == batcher.name
        )

    def receive(self, message: ReaderCaughtUp | Released) -> None:
        if isinstance(message, Released):
            self.roster.forget(message.sequence)
        else:
            self.turns.resume(message.sequence)

    def settle(self) -> None:
        self.roster.fill_slots()  # New instances take the backlog.
        if self._cleanup.leaving:
            self._cleanup.wake()
        self.winding_down = self.draining or any(i.retiring for i in self.instances)
        super().settle()

    def hand_over(self, successor: Scheduler) -> None:
        later = None
        if isinstance(successor, SequenceScheduler):
            successor.roster.endings = self.roster.endings
            later = successor.roster if successor._terms() == self._terms() else None
        self.roster.hand_over(later)
        super().hand_over(successor)

    def instance_reset(self, instance: Instance) -> None:
        if instance.down:
            self.roster.slots.close_place(instance.batcher)
        for sequence in self.roster.slots.holders(instance.batcher):
            # State that the model kept for itself has gone with the old copy.
            lost = instance.device_lost or sequence.tied or not (sequence.tensors or sequence.state)
            if lost and (sequence.seen or (sequence.running and not instance.down)):
                self.roster.end(sequence, "lost", spare_running=True)  # That step gets the cause.
        if instance.down:  # Its replacement may be long in coming.
            self._move_from(instance)

    def instance_died(self, instance: Instance, why: str) -> None:
        self._detach(instance)
        self._move_from(instance)
        super().instance_died(instance, why)

    def check_instances(self, why: str) -> None:
        super().check_instances(why)
        for sequence in list(self.roster.sequences) if self.broken else ():
            self.roster.end(sequence, "lost", Unavailable(self.broken), spare_running=True)

    def instance_back(self, instance: Instance) -> None:
        super().instance_back(instance)
        if not instance.retiring:
            self.roster.slots.reopen_place(instance.batcher)
            self.wake()

    def requeue(self, job: Job) -> None:
        """A worker changes only its own copy of the state, so a step can start afresh."""
        job.steps = steps = list(job.steps or ())
        for position, (request, step) in enumerate(zip(job.requests, steps)):
            if step is None or request.reply is None:
                continue
            sequence = step.sequence
            number, losses = sequence.losses
            sequence.losses = request.number, (losses := 1 + losses * (number == request.number))
            if sequence.current is request and sequence.closed != "lost" and losses < MAX_LOSSES:
                steps[position] = request.batch = None
                self.roster.move(sequence, self.roster)

    def halt(self) -> None:
        self.roster.stop()
        self._cleanup.stop()
        super().halt()

    def _attach(self, instance: Instance) -> None:
        name = f"{instance.name}.{next(self.endpoint.numbers)}/batcher"
        ordered = self._oldest is not None and self._oldest.preserve_ordering
        instance.batcher = Batcher(name, self, self._make_policy, stateful=True, ordered=ordered)
        instance.batcher.instances.append(instance)
        self.batchers.append(instance.batcher)
        self.roster.slots.add_place(instance.batcher)

    def _detach(self, instance: Instance) -> None:
        instance.retiring = True
        self.roster.slots.close_place(instance.batcher)
        self._cleanup.send(Retire(instance.batcher))

    def _move_from(self, instance: Instance) -> None:
        for sequence in self.roster.slots.holders(instance.batcher):
            if not sequence.running:
                self.roster.move(sequence, self.roster)

    def _make_policy(self) -> Policy:
        if (oldest := self._oldest) is None:
            assert self.settings.direct is not None
            slots = self.roster.slots.per_place
            return DirectPolicy(slots, self.settings.direct, self.inputs.filler_like)
        batching = DynamicBatching(
            preferred_batch_size=oldest.preferred_batch_size, max_queue_delay=oldest.max_queue_delay
        )
        return DynamicPolicy(self.config.max_batch_size, batching, False, stateful=True)

    def _warmup_request(self, payload: Any, spec: InputSpec) -> Request:
        request = super()._warmup_request(payload, spec)
        request.step = step = Step(None, sequence_id := self.new_id(), True, True, spec, state={})
        self.inputs.complete(request, step, self.inputs.id_tensor(sequence_id), self.inputs.initial)
        return request

    def _submit_by_id(
        self, payload: Any, spec: InputSpec, options: Options, held: bool, resume: Snapshot | None
    ) -> Request:
        roster = self.roster
        sequence_id, start, closes = options.sequence_id, options.start, options.end
        if options.priority:
            self.warn_once("is stateful, so it ignores priority")
        if not sequence_id:
            if not self.settings.iterative_sequence:
                raise InvalidRequest(
                    f"Model {self.endpoint.model_name!r} is stateful, so a request needs a "
                    "sequence_id that is not zero or empty. Or use `async with model.sequence()`."
                )
            sequence_id, start, closes = self.new_id(), True, True
        if not start:
            return self._add_step(roster.find(sequence_id), payload, spec, options, False, closes)
        owner = self.endpoint.scheduler_for(sequence_id)
        latest = owner.roster.latest if isinstance(owner, SequenceScheduler) else {}
        before = latest.get(sequence_id)
        if before is not None and not before.closed:
            if held:
                raise InvalidRequest(f"Sequence {sequence_id!r} is in use. Choose another id.")
            if owner is self:
                return self._add_step(before, payload, spec, options, True, closes)
        waiting = len(roster.slots.backlog)
        if waiting >= self.settings.max_backlog and roster.slots.best_place() is None:
            raise QueueFull(
                f"Every slot is taken, {waiting} sequences are waiting, and max_backlog is "
                f"{self.settings.max_backlog}. Try again later, or add slots."
            )
        id_tensor = self.inputs.id_tensor(sequence_id)
        sequence = Sequence(sequence_id, self, held, id_tensor, self.inputs.initial, before=before)
        if resume is not None:
            resume.check(self.settings.state)
            rows = (1,) if self.config.max_batch_size else ()
            sequence.tensors = {n: t.reshape(*rows, *t.shape) for n, t in resume.tensors.items()}
            sequence.state, signature = resume.state, resume.signature
            sequence.last_spec = InputSpec(
                key=signature, signature=signature, shape_values=resume.shape_values
            )
        request = self._add_step(sequence, payload, spec, options, resume is None, closes)
        if before is not None:
            before.scheduler.roster.close(before, "restarted")  # If it is open, in an earlier load.
        return request

    def _add_step(
        self,
        sequence: Sequence,
        payload: Any,
        spec: InputSpec,
        options: Options,
        start: bool,
        closes: bool,
    ) -> Request:
        roster, endpoint = self.roster, self.endpoint
        known = sequence.batcher is not None or sequence in roster.sequences
        request = endpoint.admit(payload, spec, self.name, options, known and not start)
        if payload is not None:
            sequence.last_spec = spec
        rowless = payload is None
        request.step = Step(sequence, sequence.id, start, options.end, sequence.last_spec, rowless)
        if closes:
            sequence.closed = "ended"
        if roster.reaper.idle:
            roster.reaper.idle.pop(sequence, None)
        if sequence.current is None and sequence.batcher is not None and not sequence.waiting:
            self.turns.begin(sequence, request, request.arrived_ns)
            return request
        sequence.waiting.append(request)
        if not known:
            roster.enter(sequence)
        if sequence.batcher is None:
            roster.note_unseated(sequence, request)
        elif request is not sequence.current:
            endpoint.hold(request, "previous_step")
        return request

    def _terms(self) -> object:
        """What must be equal for a sequence, and its queued steps, to move to another load."""
        config, settings = self.config, self.settings
        return (
            config.inputs,
            config.max_batch_size > 0,
            self.streams,
            settings.iterative_sequence,
            settings.control_input,
            [replace(state, initial_state=None) for state in settings.state],
        )
