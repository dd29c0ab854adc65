"""The sequence scheduler: admits steps, and gives each instance a batcher and a row of slots."""

import dataclasses
import secrets
from itertools import islice
from typing import Any, cast

from msgspec.structs import replace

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
    past_limit,
)
from greenroom_actors.core.model import overrides
from greenroom_actors.core.policy import Policy
from greenroom_actors.core.request import InputSpec, Options, Request, SequenceId, SequenceStep
from greenroom_actors.core.snapshots import (
    MAX_ENDINGS_SHOWN,
    MAX_SLOTS_SHOWN,
    SchedulerSnapshot,
    SequencesSnapshot,
    SlotSnapshot,
)
from greenroom_actors.instance.pool import PoolMember
from greenroom_actors.messages import (
    Attach,
    BatcherIdle,
    BatchLost,
    Completed,
    Detach,
    Detached,
    Drain,
    Emitted,
    EndpointRef,
    Expired,
    FromBatcher,
    Idle,
    LimiterRef,
    ReplyDropped,
    Resize,
    Retire,
    SchedulerMessage,
    SequenceReleased,
    ToOwner,
)
from greenroom_actors.schedulers.base import PooledScheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.ordering import ReleaseOrder
from greenroom_actors.schedulers.sequence.direct import DirectPolicy
from greenroom_actors.schedulers.sequence.ids import SequenceIds
from greenroom_actors.schedulers.sequence.reaper import Reaper
from greenroom_actors.schedulers.sequence.record import (
    AdoptSequence,
    EndSequence,
    HeldStep,
    InstanceQueue,
    ReaderReady,
    Sequence,
)
from greenroom_actors.schedulers.sequence.step_inputs import StepInputs
from greenroom_actors.schedulers.sequence.steps import SequenceSteps
from greenroom_actors.schedulers.sequence.table import SequenceTable, is_away
from greenroom_runtime.actor import Address, direct_call

NO_ROWS: Any = object()  # In place of inputs, for a last step that has none.

SequenceMessage = FromBatcher | AdoptSequence | EndSequence | ReaderReady | Expired[Sequence]


class SequenceScheduler(PooledScheduler[SequenceMessage]):
    kind = "SequenceScheduler"
    scheduler_kind = "sequence"
    skips_failed_instances = True

    def __init__(
        self, name: str, endpoint: EndpointRef, definition: ModelDefinition, limiter: LimiterRef
    ) -> None:
        config = definition.config
        assert config.sequence_batching is not None
        self.settings = settings = config.sequence_batching
        self._inputs = StepInputs(config)
        self._oldest = oldest = None if settings.direct else settings.oldest or Oldest()
        earlier = [other.ids for other in endpoint.schedulers if isinstance(other, type(self))]
        self.ids: SequenceIds = earlier[0] if earlier else SequenceIds()
        self._steps = SequenceSteps(endpoint, settings, self._inputs, self.warn_once)
        slots = oldest.max_candidate_sequences if oldest else max(config.max_batch_size, 1)
        releases = overrides(definition.model, "release")
        self._table = SequenceTable(
            endpoint, self, settings, slots, self.ids, self._steps, has_release_hook=releases
        )
        self._leaving: set[InstanceQueue] = set()  # Those that retire once their slots are free.
        super().__init__(name, endpoint, definition, limiter)
        self._validate = self._validate_step
        self._reaper: Address[Idle[Sequence]] = Reaper(endpoint, self, self._table.idle_ns)

    # What others may read.

    @property
    def terms(self) -> object:
        """What must be equal for a sequence, and its queued steps, to move to another load."""
        config, settings = self.config, self.settings
        return (
            config.inputs,
            config.max_batch_size > 0,
            self.streams,
            settings.iterative_sequence,
            settings.control_input,
            [dataclasses.replace(state, initial_state=None) for state in settings.state],
        )

    def can_adopt(self, *, needs_slot: bool) -> bool:
        if self._draining or self.broken or self.stopped:
            return False
        return not needs_slot or self._table.slots.best_place() is not None

    def new_id(self) -> SequenceId:
        """From the top of the range, away from the ids that callers choose, and hard to guess."""
        largest = self._inputs.largest_id
        while True:
            number = largest - secrets.randbelow(largest // 2)
            if (made := str(number) if self._inputs.ids_are_text else number) not in self.ids.live:
                return made

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool:
        latest = None if sequence_id is None else self.ids.latest(sequence_id)
        return latest is not None and latest.owner is self

    def find(self, sequence_id: SequenceId, *, even_if_closed: bool = False) -> Sequence:
        """The open sequence with this id. Raises InvalidRequest, saying why there is none."""
        if (sequence := self.ids.latest(sequence_id)) is None:
            raise self.ids.refusal(sequence_id, self.endpoint.supervisor.clock.now())
        if sequence.finished or (sequence.closed and not even_if_closed):
            self._table.check_open(sequence)
        return sequence

    def check_between_steps(self, sequence: Sequence) -> None:
        self._table.check_open(sequence)
        if sequence.current is not None or sequence.waiting:
            raise InvalidRequest(f"Sequence {sequence.id!r} has a step in flight. Await it first.")
        if sequence.owes_start:
            raise InvalidRequest(
                f"Sequence {sequence.id!r} has no state yet: its first step failed."
            )

    def snapshot(self) -> SchedulerSnapshot:
        table, slots = self._table, self._table.slots
        holders = [
            SlotSnapshot(
                sequence_id=sequence.id,
                instance=sequence.queue.member.instance.index,
                slot=sequence.slot,
                state="running" if sequence.running else "waiting" if sequence.current else "idle",
                last_reply_ns=sequence.last_reply_ns,
            )
            for sequence in islice(table.sequences, MAX_SLOTS_SHOWN)
            if sequence.queue is not None
        ]
        sequences = SequencesSnapshot(
            live=sum([not sequence.finished for sequence in table.sequences]),
            backlog=len(slots.backlog),
            slots=slots.per_place * len(table.queues),
            slots_in_use=sum(map(slots.in_use, table.queues.values())),
            holders=tuple(holders),
            endings=dict(self.ids.recent_endings(MAX_ENDINGS_SHOWN)),
        )
        return replace(super().snapshot(), sequences=sequences)

    @property
    def _idle(self) -> bool:
        queues = self._table.queues.values()
        return not self._table.sequences and all(queue.batcher.idle for queue in queues)

    @property
    def _running(self) -> int:
        return sum(queue.batcher.running for queue in self._table.queues.values())

    # Admission.

    def _validate_step(self, inputs: Any, options: Options | None) -> tuple[Any, InputSpec]:
        held = inputs if type(inputs) is HeldStep else None
        if held is not None and held.sequence is not None and held.sequence.closed:
            self._table.check_open(held.sequence)
        if (given := inputs if held is None else held.inputs) is NO_ROWS:
            payload, spec = None, InputSpec(rows=0, outputs=options.outputs if options else None)
            check_output_names(spec.outputs, [output.name for output in self.config.outputs])
        else:
            payload, spec = self.validator.check(given, options)
        if spec.rows > 1:
            raise InvalidRequest(
                f"A sequence step has one row, but this one has {spec.rows}. Send them as "
                "separate steps."
            )
        if held is None:
            return payload, spec
        held.inputs = payload
        return held, spec

    def _accept(self, payload: Any, spec: InputSpec, options: Options | None) -> Request:
        options = options or Options()
        start, closes, is_new = options.start, options.end, False
        if type(payload) is HeldStep and (sequence := payload.sequence) is not None:
            payload = payload.inputs
        else:
            held = payload if type(payload) is HeldStep else None
            sequence, is_new = self._sequence_for(options, held)
            if held is not None:
                payload, start = held.inputs, held.resume is None
            elif not options.sequence_id:
                start = closes = True
        request = self._admit(payload, spec, self.name, options, not (start or is_new))
        if not (rowless := payload is None):
            sequence.last_spec = spec
        request.step = SequenceStep(
            sequence, sequence.id, start, options.end, sequence.last_spec, rowless
        )
        if closes:
            sequence.closed = "ended"
        before = None
        if is_new:
            before = self.ids.latest(sequence.id)
            self.ids.add(sequence)
        self._table.add_step(sequence, request)
        if before is not None and not before.closed:  # It is open in an earlier load.
            before.owner.deliver(EndSequence(before, "restarted", at_once=False))
        return request

    def _sequence_for(self, options: Options, held: HeldStep | None) -> tuple[Sequence, bool]:
        """The sequence that a step's id means, and whether the step begins it."""
        if options.priority:
            self.warn_once("is stateful, so it ignores priority")
        if not (sequence_id := options.sequence_id):
            if not self.settings.iterative_sequence:
                raise InvalidRequest(
                    f"Model {self.endpoint.model_name!r} is stateful, so a request needs a "
                    "sequence_id that is not zero or empty. Or use `async with model.sequence()`."
                )
            return self._new_sequence(self.new_id(), None), True
        before = self.ids.latest(sequence_id)
        is_open = before is not None and not before.closed
        if before is not None and is_open and (before.held or held):
            raise InvalidRequest(f"Sequence {sequence_id!r} is in use. Choose another id.")
        if not options.start or (before is not None and is_open and before.owner is self):
            return self.find(sequence_id), False
        return self._new_sequence(sequence_id, held), True

    def _new_sequence(self, sequence_id: SequenceId, held: HeldStep | None) -> Sequence:
        slots = self._table.slots
        if len(slots.backlog) >= self.settings.max_backlog and slots.best_place() is None:
            problem = (
                f"Every slot is taken, {len(slots.backlog)} sequences are waiting, and max_backlog "
                f"is {self.settings.max_backlog}. Try again later, or add slots."
            )
            raise past_limit("max_backlog", QueueFull(problem))
        sequence = Sequence(sequence_id, self, bool(held), self._inputs.id_tensor(sequence_id))
        if held is not None and (resume := held.resume) is not None:
            resume.check(self.settings.state)
            rows = (1,) if self.config.max_batch_size else ()
            sequence.tensors = {n: t.reshape(*rows, *t.shape) for n, t in resume.tensors.items()}
            sequence.state, signature = resume.state, resume.signature
            sequence.last_spec = InputSpec(
                key=signature, signature=signature, shape_values=resume.shape_values
            )
        return sequence

    @direct_call
    def withdraw(self, request: Request, step: SequenceStep | None, error: Error) -> None:
        table = self._table
        for queue in list(table.queues.values()):
            if queue.batcher.name == request.queue:
                queue.batcher.withdraw(request)
            if queue.order is not None:
                queue.order.forget(request)
        if step is None or (sequence := step.sequence).owner is not self:
            return
        if request is not sequence.current and request not in sequence.waiting:
            return  # It has run, and was only held back for its turn.
        self.wake()
        if isinstance(error, QueueTimeout) and sequence.queue is None:
            table.end(sequence, "timed_out", error)
        elif step.start or step.iterations or request.batch is not None:
            # The model may have changed the state, or later steps would run without their START.
            table.end(sequence, "cancelled")
        else:
            if request is sequence.current:
                sequence.current = None
            else:
                sequence.waiting.remove(request)
            if step.end:
                sequence.closed = "cancelled"
            table.advance(sequence)

    # Messages.

    def receive(self, message: SchedulerMessage | ToOwner | SequenceMessage) -> None:
        table = self._table
        match message:
            case Completed():
                if message.may_rerun:
                    self._queue_again(message)
                for sequence in self._steps.complete(message):
                    table.advance(sequence)
            case Emitted():
                self._steps.emit(message)
            case SequenceReleased(release):
                table.released(release)
            case Expired(sequence, since_ns):
                table.expire(sequence, since_ns)
            case AdoptSequence() | EndSequence() | ReaderReady():
                self._on_sequence(message)
            case ReplyDropped(sequence_id):
                if (latest := self.ids.latest(sequence_id)) is not None:
                    self._on_sequence(EndSequence(latest, "cancelled", at_once=True))
            case BatchLost():
                self._on_batch_lost(message)
            case Detached(instance):
                if (queue := table.queues.get(instance)) is not None:
                    queue.batcher.stop()
                    self._leaving.discard(queue)
                    table.slots.remove_place(queue)
                    del table.queues[instance]
                instance.deliver(Retire())
            case BatcherIdle():
                pass  # It only prompts `after_messages`.
            case Resize():
                self._resize(message)
            case Drain(successor):
                self._drain(message)
                if successor is not None:
                    alike = isinstance(successor, type(self)) and successor.terms == self.terms
                    table.hand_over(cast(SequenceScheduler, successor) if alike else None)
                self._sync_instances()
            case _:
                self._on_instance(message)

    def after_messages(self) -> None:
        table = self._table
        if self._leaving:
            for queue in [queue for queue in self._leaving if not table.slots.in_use(queue)]:
                self._leaving.remove(queue)
                queue.batcher.deliver(Detach(queue.member.instance))
        super().after_messages()
        if table.for_reaper:
            idle, table.for_reaper = table.for_reaper, {}
            self._reaper.deliver(Idle(idle))

    def restart(self, error: BaseException) -> None:
        """Every sequence is lost, since any may have been half way between two steps."""
        for queue in self._table.queues.values():
            self._table.slots.set_place(queue, takes_more=False)
            if queue.order is not None:
                queue.order.results.clear()
        self._table.drop_all("lost")
        super().restart(error)

    def on_stop(self) -> None:
        self._table.drop_all("shutdown")
        for queue in self._table.queues.values():
            queue.batcher.stop()
        self._table.queues.clear()
        self._reaper.stop()
        super().on_stop()
        self._validate = self._validate_step

    def _on_sequence(self, message: AdoptSequence | EndSequence | ReaderReady) -> None:
        if (sequence := message.sequence).owner is not self:  # It has moved meanwhile.
            sequence.owner.deliver(message)
        elif isinstance(message, AdoptSequence):
            self._table.enter(sequence)
        elif isinstance(message, ReaderReady):
            self._steps.resume(sequence)
        else:
            (self._table.end if message.at_once else self._table.close)(sequence, message.why)

    def _queue_again(self, completed: Completed) -> None:
        """A worker changes only its own copy of the state, so a step can start afresh."""
        for request, step in zip(completed.requests, completed.steps or ()):
            if step is None or request.ended:
                continue
            sequence = step.sequence
            number, losses = sequence.losses
            sequence.losses = request.number, (losses := 1 + losses * (number == request.number))
            if sequence.current is request and sequence.closed != "lost" and losses < MAX_LOSSES:
                request.batch = None
                self._table.move(sequence, self)

    def _on_batch_lost(self, message: BatchLost) -> None:
        table = self._table
        for queue in [queue for queue in table.queues.values() if queue.batcher is message.batcher]:
            for sequence in table.slots.holders(queue):
                if (request := sequence.current) is not None and request.batch is not None:
                    sequence.seen, sequence.current = True, None
                    self._requests.abort([request], message.error)
                    table.end(sequence, "lost")
        self._sync_instances()

    # Instances.

    def _copy_lost(self, member: PoolMember, *, device_lost: bool) -> None:
        if (queue := self._table.queues.get(member.instance)) is None:
            return
        away = is_away(queue)
        self._table.slots.set_place(queue, takes_more=not away and member.role == "serving")
        for sequence in self._table.slots.holders(queue):
            # State that the model kept for itself has gone with the old copy.
            lost = device_lost or sequence.tied or not (self.settings.state or sequence.state)
            reruns = member.instance.placement.worker is not None
            if lost and (sequence.seen or (sequence.running and not reruns)):
                self._table.end(sequence, "lost", spare_running=True)  # That step gets the cause.

    def _sync_instances(self) -> None:
        table = self._table
        table.broken = self.broken
        members = [member for member in self._pool.members.values() if member.role != "new"]
        for member in members:
            if member.instance not in table.queues and member.role == "serving":
                table.queues[member.instance] = self._new_queue(member)
            elif member.instance not in table.queues:
                member.instance.deliver(Retire())
        for queue in table.queues.values():
            serving = queue.member.role == "serving"
            table.slots.set_place(queue, takes_more=serving and not is_away(queue))
            if not serving:
                self._leaving.add(queue)
        for sequence in list(table.sequences) if self.broken else ():
            table.end(sequence, "lost", Unavailable(self.broken), spare_running=True)
        for queue in list(table.queues.values()):
            for sequence in table.slots.holders(queue) if is_away(queue) else ():
                if not sequence.running and sequence.queue is queue:
                    table.move(sequence, self)
            queue.batcher.deliver(Attach(queue.member.instance))
            if self._draining:
                queue.batcher.deliver(Drain())
        table.fill_slots()

    def _new_queue(self, member: PoolMember) -> InstanceQueue:
        endpoint = self.endpoint
        name = f"{member.instance.name}.{next(endpoint.numbers)}/batcher"
        ordered = self._oldest is not None and self._oldest.preserve_ordering
        order = ReleaseOrder(endpoint) if ordered else None
        limiter, config = self._limiter, self.config
        batcher = Batcher(name, endpoint, self, limiter, config, self._make_policy, reports=True)
        return InstanceQueue(member, batcher, order)

    def _make_policy(self) -> Policy:
        if (oldest := self._oldest) is None:
            assert self.settings.direct is not None
            slots = self._table.slots.per_place
            return DirectPolicy(slots, self.settings.direct, self._inputs.filler_like)
        batching = DynamicBatching(
            preferred_batch_size=oldest.preferred_batch_size, max_queue_delay=oldest.max_queue_delay
        )
        return DynamicPolicy(self.config.max_batch_size, batching, False, stateful=True)

    def _warmup_request(self, payload: Any, spec: InputSpec) -> Request:
        request, inputs = super()._warmup_request(payload, spec), self._inputs
        request.step = step = SequenceStep(
            None, sequence_id := self.new_id(), True, True, spec, state={}
        )
        inputs.complete(request, step, inputs.id_tensor(sequence_id), inputs.initial)
        return request
