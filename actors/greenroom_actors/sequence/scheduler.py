"""The sequence scheduler: gives each sequence a slot, and feeds its steps to a batcher."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import Struct

from greenroom_actors.batcher import Batcher
from greenroom_actors.blueprint import Blueprint
from greenroom_actors.collector.layout import kept_key
from greenroom_actors.config import DynamicBatching, Oldest
from greenroom_actors.dynamic.policy import DynamicPolicy
from greenroom_actors.errors import (
    Error,
    InvalidRequest,
    ModelError,
    QueueFull,
    QueueTimeout,
    Unavailable,
    WrongLoop,
)
from greenroom_actors.instance.actor import Instance
from greenroom_actors.job import Job
from greenroom_actors.policy import Policy
from greenroom_actors.rate_limiter import Limiter
from greenroom_actors.records import WaitReason
from greenroom_actors.request import Form, Options, Request, SequenceId, Step
from greenroom_actors.response import Response
from greenroom_actors.scheduler import Scheduler
from greenroom_actors.sequence.cleanup import Cleanup, Retire
from greenroom_actors.sequence.direct import DirectPolicy
from greenroom_actors.sequence.endings import Endings, too_late
from greenroom_actors.sequence.reaper import Reaper
from greenroom_actors.sequence.record import Sequence, Why
from greenroom_actors.sequence.slots import Slots
from greenroom_actors.sequence.snapshot import Snapshot
from greenroom_actors.sequence.step_inputs import StepInputs
from greenroom_actors.shell import Shell
from greenroom_actors.stream import Stream
from greenroom_runtime.clock import to_ns

DEFAULT_IDLE_SECONDS = 1.0

NO_ROWS: Any = object()  # In place of inputs, for a last step that has none.


class ReaderCaughtUp(Struct, frozen=True):
    sequence: Sequence


class Released(Struct, frozen=True):
    sequence: Sequence


class SequenceScheduler(Scheduler):
    skips_failed_instances = True

    def __init__(self, shell: Shell, blueprint: Blueprint, limiter: Limiter) -> None:
        settings = blueprint.config.sequence_batching
        assert settings is not None
        self._inputs = StepInputs(blueprint.config)
        super().__init__(shell, blueprint, limiter)
        self.settings = settings
        self.sequences: dict[Sequence, None] = {}  # Until they finish, and are released.
        self._oldest = None if settings.direct else settings.oldest or Oldest()
        self.slots: Slots[Batcher, Sequence] = Slots(
            self._oldest.max_candidate_sequences
            if self._oldest
            else max(self.config.max_batch_size, 1)
        )
        self._backlog_reason: WaitReason = "candidate_limit" if self._oldest else "no_free_slot"
        self._latest: dict[SequenceId, Sequence] = {}
        self._endings = Endings()
        self._written = {kept_key(s.output_name): s.input_name for s in settings.state}
        self._successor: SequenceScheduler | None = None
        self._now = self.supervisor.clock.now
        self._idle_ns = to_ns(settings.max_sequence_idle or DEFAULT_IDLE_SECONDS)
        expire = partial(self.end, why="expired")
        name = f"{self.name}/reaper"
        self._reaper = Reaper(name, self.supervisor, self._idle_ns, expire, self.give_up)
        self._cleanup = Cleanup(self, self.slots)

    @property
    def idle(self) -> bool:
        return not self.sequences and super().idle

    def new_id(self) -> int:
        """From the top of the range, away from the ids that callers choose."""
        largest = self._inputs.largest_id
        while (made := largest - next(self.shell.numbers) % (largest // 2)) in self._latest:
            pass
        return made

    def find(self, sequence_id: SequenceId, *, even_if_closed: bool = False) -> Sequence:
        """The open sequence with this id. Raises InvalidRequest, saying why there is none."""
        if (sequence := self._latest.get(sequence_id)) is None:
            raise self._endings.refusal(sequence_id, self._now())
        if sequence.finished or not even_if_closed:
            self.check_open(sequence)
        return sequence

    def check_open(self, sequence: Sequence) -> None:
        if sequence.closed == "shutdown":
            raise Unavailable(self.shell.closed or "The model has stopped.")
        if sequence.closed:
            idle_ns = self._now() - sequence.last_reply_ns
            raise too_late(sequence.id, sequence.closed, idle_ns, self._idle_ns)

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool:
        return sequence_id in self._latest

    def submit(
        self,
        inputs: Any,
        options: Options | None,
        sequence: Sequence | None = None,
        *,
        held: bool = False,
        resume: Snapshot | None = None,
    ) -> Request:
        """A caller that holds its `sequence` passes it, in place of looking up its id."""
        form = None
        try:
            if inputs is NO_ROWS:
                payload, form = None, Form(rows=0, outputs=options.outputs if options else None)
            else:
                payload, form = self.blueprint.intake.check(inputs, options)
            if form.rows > 1:
                raise InvalidRequest(
                    f"A sequence step has one row, but this one has {form.rows}. Send them as "
                    "separate steps."
                )
            if self.broken or self.streams:
                self.check_options(options)
            if sequence is not None and options is not None:
                if sequence.closed:
                    self.check_open(sequence)
                return self._add_step(sequence, payload, form, options, False, options.end)
            return self._submit_by_id(payload, form, options or Options(), held, resume)
        except WrongLoop:
            raise
        except Error as error:
            self.shell.refused(error, options, form.rows if form else 0)
            raise

    def close(self, sequence: Sequence, why: Why) -> None:
        """Take no more steps, and finish once those already taken have run."""
        if not sequence.closed:
            sequence.closed = why
            self._advance(sequence)

    def end(self, sequence: Sequence, why: Why, error: Error | None = None) -> None:
        """Fail the steps that have not been answered, and finish once none is running."""
        if sequence.finished:
            return
        sequence.closed = why
        steps = [*filter(None, [sequence.current]), *sequence.waiting]
        sequence.waiting.clear()
        for request in steps:
            request.step = None  # So that `withdraw` only takes it out of its batcher.
        if not sequence.running:
            sequence.current = None
        if steps:
            self.shell.abort(steps, error or too_late(sequence.id, why, 0, 0))
        self._advance(sequence)

    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        for batcher in self.batchers:
            if batcher.name == request.queue or (batcher.order and request in batcher.order):
                batcher.withdraw(request)
        if step is None or (sequence := step.sequence).scheduler is not self:
            return
        if request is not sequence.current and request not in sequence.waiting:
            return  # It has run, and was only held back for its turn.
        if isinstance(error, QueueTimeout) and sequence.batcher is None:
            self.end(sequence, "timed_out", error)
        elif step.start or step.iterations or request.batch is not None:
            # The model may have changed the state, or later steps would run without their START.
            self.end(sequence, "cancelled")
        else:
            if request is sequence.current:
                sequence.current = None
            else:
                sequence.waiting.remove(request)
            if step.end:
                sequence.closed = "cancelled"
            self._advance(sequence)

    def spare(self, request: Request) -> bool:
        return False

    def emit(self, request: Request, step: Step | None, response: Response) -> None:
        if step is not None:
            self._take_state(step, response)
        if response:
            self.shell.emit(request, response)
        elif isinstance(stream := request.reply, Stream):
            stream.consumed += 1  # It held only state, so no reader will count it.

    def end_early(self, batcher: Batcher, request: Request, result: Any) -> None:
        if request.step is not None:
            request.step.failed = isinstance(result, Error)
        batcher.answer([request], [result], clean=False)

    def complete(self, batcher: Batcher, job: Job, results: list[Any], clean: bool) -> None:
        now = self._now()
        requests, answers, moved_on = [], [], []
        for request, step, result in zip(job.requests, job.steps or (), results):
            if step is None or (sequence := step.sequence).current is not request:
                continue
            sequence.seen = True
            sequence.last_reply_ns = now
            if step.again and not self.settings.iterative_sequence:
                clean, step.again = False, False
                result = ModelError("The model called reschedule() without iterative_sequence.")
            if step.failed or (not clean and isinstance(result, Error)):
                sequence.state = step.state_before
                sequence.owes_start = step.start
            else:
                if self._written:
                    self._take_state(step, result)
                    sequence.tensors = sequence.tensors | step.written
                if step.again and request.reply is not None:
                    self._iterate(sequence, request, step, result)
                    continue
            sequence.current = None
            requests.append(request)
            answers.append(result)
            moved_on.append(sequence)
        batcher.answer(requests, answers, clean)
        for sequence in moved_on:
            self._advance(sequence)

    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        step = request.step
        return (
            step is not None and step.sequence.current is request and request.queue == batcher.name
        )

    def receive(self, message: ReaderCaughtUp | Released) -> None:
        sequence = message.sequence
        if isinstance(message, Released):
            self._forget(sequence)
        elif (request := sequence.current) is not None and request.queue == self.name:
            self._enqueue(sequence, request)

    def settle(self) -> None:
        self._fill_slots()  # New instances take the backlog.
        if self._cleanup.leaving:
            self._cleanup.wake()
        self.winding_down = self.draining or any(i.retiring for i in self.instances)
        super().settle()

    def hand_over(self, successor: Scheduler) -> None:
        self._successor = None
        if isinstance(successor, SequenceScheduler):
            successor._endings = self._endings
            if successor._terms() == self._terms():
                self._successor = successor
                for sequence in sorted(self.sequences, key=lambda s: s.batcher is None):
                    if not (sequence.running or sequence.finished) and self._should_move(sequence):
                        self._move(sequence, successor)
        super().hand_over(successor)

    def instance_reset(self, instance: Instance) -> None:
        for sequence in self.slots.holders(instance.batcher):
            # State that the model kept for itself has gone with the old copy.
            if (sequence.seen or sequence.running) and not (sequence.tensors or sequence.state):
                if sequence.running:
                    sequence.closed = "lost"  # Its caller is about to get the cause.
                    steps = list(sequence.waiting)
                    sequence.waiting.clear()
                    self.shell.abort(steps, too_late(sequence.id, "lost", 0, 0))
                else:
                    self.end(sequence, "lost")

    def instance_died(self, instance: Instance, why: str) -> None:
        self._detach(instance)
        for sequence in self.slots.holders(instance.batcher):
            if not sequence.running:
                self._move(sequence, self)
        super().instance_died(instance, why)
        if self.broken:
            for sequence in list(self.sequences):
                if not sequence.running:
                    self.end(sequence, "lost", Unavailable(self.broken))

    def halt(self) -> None:
        for sequence in self.sequences:
            sequence.closed = sequence.closed if sequence.finished else "shutdown"
            sequence.finished = True
            sequence.seen |= sequence.running
            self._release(sequence, "shutdown")
            _drop_contents(sequence)
        self.sequences.clear()
        self._latest.clear()
        self._reaper.stop()
        self._cleanup.stop()
        super().halt()

    def _attach(self, instance: Instance) -> None:
        name = f"{instance.name}.{next(self.shell.numbers)}/batcher"
        ordered = self._oldest is not None and self._oldest.preserve_ordering
        instance.batcher = Batcher(name, self, self._make_policy, stateful=True, ordered=ordered)
        instance.batcher.instances.append(instance)
        self.batchers.append(instance.batcher)
        self.slots.add_place(instance.batcher)

    def _detach(self, instance: Instance) -> None:
        instance.retiring = True
        self.slots.close_place(instance.batcher)
        self._cleanup.send(Retire(instance.batcher))

    def _make_policy(self) -> Policy:
        if (oldest := self._oldest) is None:
            assert self.settings.direct is not None
            return DirectPolicy(
                self.slots.per_place, self.settings.direct, self._inputs.filler_like
            )
        batching = DynamicBatching(
            preferred_batch_size=oldest.preferred_batch_size,
            max_queue_delay=oldest.max_queue_delay,
            group_by_length=False,
            max_padding=1,
        )
        return DynamicPolicy(self.config.max_batch_size, batching, False, stateful=True)

    def _warmup_request(self, payload: Any, form: Form) -> Request:
        request = super()._warmup_request(payload, form)
        request.step = step = Step(None, sequence_id := self.new_id(), True, True, form)
        id_tensor = self._inputs.id_tensor(sequence_id)
        self._inputs.complete(request, step, id_tensor, self._inputs.initial)
        return request

    def _submit_by_id(
        self, payload: Any, form: Form, options: Options, held: bool, resume: Snapshot | None
    ) -> Request:
        sequence_id, start, closes = options.sequence_id, options.start, options.end
        if not sequence_id:
            if not self.settings.iterative_sequence:
                raise InvalidRequest(
                    f"Model {self.shell.model_name!r} is stateful, so a request needs a "
                    "sequence_id that is not zero or empty. Or use `async with model.sequence()`."
                )
            sequence_id, start, closes = self.new_id(), True, True
        if not start:
            return self._add_step(self.find(sequence_id), payload, form, options, False, closes)
        before = self._latest.get(sequence_id)
        if before is not None and not before.closed:
            if held:
                raise InvalidRequest(f"Sequence {sequence_id!r} is in use. Choose another id.")
            return self._add_step(before, payload, form, options, True, closes)
        backlog = self.slots.backlog
        if len(backlog) >= self.settings.max_backlog and self.slots.best_place() is None:
            raise QueueFull(
                f"Every slot is taken, {len(backlog)} sequences are waiting, and max_backlog is "
                f"{self.settings.max_backlog}. Try again later, or add slots."
            )
        id_tensor = self._inputs.id_tensor(sequence_id)
        sequence = Sequence(sequence_id, self, held, id_tensor, self._inputs.initial, before=before)
        if resume is not None:
            resume.check(self.settings.state)
            rows = (1,) if self.config.max_batch_size else ()
            sequence.tensors = {n: t.reshape(*rows, *t.shape) for n, t in resume.tensors.items()}  # type: ignore[union-attr]
            sequence.state = resume.state
        return self._add_step(sequence, payload, form, options, resume is None, closes)

    def _add_step(
        self,
        sequence: Sequence,
        payload: Any,
        form: Form,
        options: Options,
        start: bool,
        closes: bool,
    ) -> Request:
        known = sequence in self.sequences
        request = self.shell.admit(payload, form, self.name, options, known and not start)
        if payload is not None:
            sequence.last_form = form
        request.step = Step(
            sequence, sequence.id, start, options.end, sequence.last_form, payload is None
        )
        if closes:
            sequence.closed = "ended"
        if self._reaper.idle:
            self._reaper.idle.pop(sequence, None)
        if sequence.current is None and sequence.batcher is not None and not sequence.waiting:
            self._enqueue(sequence, request)
            return request
        sequence.waiting.append(request)
        if not known:
            self._enter(sequence)
        if sequence.batcher is None:
            self.shell.hold(request, "previous_step" if sequence.before else self._backlog_reason)
            if options.timeout_ns:
                self.shell.set_deadline(request, request.arrived_ns + options.timeout_ns)
        elif request is not sequence.current:
            self.shell.hold(request, "previous_step")
        return request

    def _enter(self, sequence: Sequence) -> None:
        self.sequences[sequence] = None
        if sequence.after is None:
            self._latest[sequence.id] = sequence
        if sequence.before is None:
            self.slots.backlog[sequence] = None
            self._fill_slots()
        else:
            sequence.before.after = sequence

    def _fill_slots(self) -> None:
        backlog = self.slots.backlog
        while backlog and (batcher := self.slots.best_place()) is not None:
            sequence = backlog.popitem(last=False)[0]
            sequence.batcher, sequence.slot = batcher, self.slots.take(batcher, sequence)
            for request in sequence.waiting:
                request.deadline_ns = None
                if request is not sequence.waiting[0]:
                    self.shell.hold(request, "previous_step")
            self._advance(sequence)

    def _advance(self, sequence: Sequence) -> None:
        """Take the next step, if the sequence has none in its batcher."""
        if sequence.current is not None or sequence.finished:
            return
        if not sequence.waiting and sequence.closed:
            self._finish(sequence, sequence.closed)
        elif (batcher := sequence.batcher) is None:
            return
        elif self._successor is not None and self._should_move(sequence):
            self._move(sequence, self._successor)
        elif batcher.instances[0].dead:
            self._move(sequence, self)
        elif sequence.waiting:
            request = sequence.waiting.popleft()
            self.shell.hold(request, None)
            self._enqueue(sequence, request)
        elif self.settings.max_sequence_idle or not sequence.held:
            self._reaper.watch(sequence, self._now())

    def _enqueue(self, sequence: Sequence, request: Request) -> None:
        step, batcher = request.step, sequence.batcher
        assert step is not None and batcher is not None
        if step.start and sequence.seen:
            sequence.restart_released = self._release(sequence, "restarted")
            sequence.state, sequence.tensors = {}, self._inputs.initial
        if sequence.owes_start:
            step.start, sequence.owes_start = True, False
        sequence.current = request
        step.state = sequence.state
        step.state_before = sequence.state.copy()
        if self._inputs.adds_any or step.rowless:
            self._inputs.complete(request, step, sequence.id_tensor, sequence.tensors)
        request.queue, request.queued_ns = batcher.name, self._now()
        batcher.enqueue(request)

    def _iterate(self, sequence: Sequence, request: Request, step: Step, result: Any) -> None:
        """Queue a request again, once its reader has room for another response."""
        assert request.batch is not None
        if not step.iterations:
            self.shell.hold(request, "iterating", request.batch.started_ns)
        step.iterations += 1
        step.start = step.again = False
        request.batch, request.queue = None, self.name
        stream = request.reply if isinstance(request.reply, Stream) else None
        if stream is not None and isinstance(result, Response) and result:
            stream.produced += 1
            self.shell.emit(request, result)
        if stream is not None and stream.behind:
            stream.on_room = partial(self.send, ReaderCaughtUp(sequence))
        elif request.reply is not None:
            self._enqueue(sequence, request)

    def _take_state(self, step: Step, result: Any) -> None:
        if isinstance(result, Response):
            step.written = step.written | {
                name: result.pop(key) for key, name in self._written.items() if key in result
            }

    def _finish(self, sequence: Sequence, why: Why) -> None:
        sequence.finished = True
        released = self._release(sequence, why) or sequence.restart_released
        self._vacate(sequence)
        sequence.state, sequence.tensors = {}, {}
        if released is None or released.done():
            self._forget(sequence)
        else:
            # Its id may start again on another instance, which must not overtake the hook.
            released.add_done_callback(lambda _: self.deliver(Released(sequence)))
        self._fill_slots()

    def _forget(self, sequence: Sequence) -> None:
        assert sequence.closed is not None
        self._leave(sequence)
        before, after = sequence.before, sequence.after
        if before is not None:
            before.after = after
        if after is None:
            self._endings.note(sequence.id, sequence.closed, sequence.last_reply_ns, self._idle_ns)
            if before is not None:
                before.scheduler._latest[sequence.id] = before
        else:
            after.before = before
        _drop_contents(sequence)
        if after is not None and before is None:
            after.scheduler.slots.backlog[after] = None
            after.scheduler._fill_slots()

    def _release(self, sequence: Sequence, why: Why) -> asyncio.Future[None] | None:
        if sequence.seen:
            sequence.seen = False
            for instance in (
                *(sequence.batcher.instances if sequence.batcher else ()),
                *self.instances,
            ):
                if not instance.dead and hasattr(instance, "batcher"):
                    return instance.release_sequence(sequence.id, why)
        return None

    def _leave(self, sequence: Sequence) -> None:
        del self.sequences[sequence]
        if self._latest.get(sequence.id) is sequence:
            del self._latest[sequence.id]
        self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self._reaper.idle.pop(sequence, None)
        self.slots.backlog.pop(sequence, None)
        if sequence.batcher is not None:
            self.slots.free(sequence.batcher, sequence.slot, sequence)
            sequence.batcher = None
        if self.winding_down:
            self.wake()

    def _should_move(self, sequence: Sequence) -> bool:
        successor = self._successor
        if successor is None or successor.draining or successor.broken:
            return False
        if sequence.restart_released and not sequence.restart_released.done():
            return False  # Elsewhere, its new START could overtake the hook.
        return not sequence.seen or bool(self.settings.state)

    def _move(self, sequence: Sequence, target: SequenceScheduler) -> None:
        """Give a sequence that is not running a new slot, here or in a later load."""
        if target.broken or target.stopped:
            self.end(sequence, "lost", Unavailable(target.broken or "The model has stopped."))
            return
        if (request := sequence.current) is not None and sequence.batcher is not None:
            sequence.batcher.withdraw(request)
            sequence.waiting.appendleft(request)
            sequence.current = None
        for request in sequence.waiting:
            request.queue = target.name
            self.shell.hold(request, target._backlog_reason)
        self._leave(sequence)
        if sequence.tensors is self._inputs.initial:
            sequence.tensors = target._inputs.initial
        sequence.scheduler = target
        target._enter(sequence)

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


def _drop_contents(sequence: Sequence) -> None:
    sequence.state, sequence.tensors = {}, {}
    sequence.before = sequence.after = sequence.current = None
    sequence.waiting.clear()
