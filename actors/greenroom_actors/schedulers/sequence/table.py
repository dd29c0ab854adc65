"""The lives of one load's sequences: from the backlog to a slot, to another load, and out.

enter -> backlog -> slot <-> step running          `advance` makes each move but the first.
             ^------ | (its instance is lost)
                     v
                 finished -> released by the model -> forgotten
"""

from greenroom_actors.config import SequenceBatching
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import Error, Unavailable
from greenroom_actors.core.records import WaitReason
from greenroom_actors.core.request import Request
from greenroom_actors.messages import EndpointRef, InstanceRef, ReleaseSequence
from greenroom_actors.schedulers.sequence.ids import SequenceIds, too_late
from greenroom_actors.schedulers.sequence.record import (
    AdoptSequence,
    InstanceQueue,
    Sequence,
    SequenceOwner,
    Why,
)
from greenroom_actors.schedulers.sequence.slots import Slots
from greenroom_actors.schedulers.sequence.steps import SequenceSteps

DEFAULT_IDLE_SECONDS = 1.0


class SequenceTable:
    def __init__(
        self,
        endpoint: EndpointRef,
        owner: SequenceOwner,
        settings: SequenceBatching,
        slots_each: int,
        ids: SequenceIds,
        steps: SequenceSteps,
        *,
        has_release_hook: bool,
    ) -> None:
        self.sequences: dict[Sequence, None] = {}  # Until they have finished and been released.
        self.queues: dict[InstanceRef, InstanceQueue] = {}
        self.slots: Slots[InstanceQueue, Sequence] = Slots(slots_each)
        self.successor: SequenceOwner | None = None  # A later load, if sequences can move there.
        self.broken: str | None = None
        self.idle_ns = to_ns(settings.max_sequence_idle or DEFAULT_IDLE_SECONDS)
        self.for_reaper: dict[Sequence, int | None] = {}  # What it has not yet been told.
        self._owner = owner
        self._ids = ids
        self._steps = steps
        self._requests = endpoint.requests
        self._recorder = endpoint.recorder
        self._now = endpoint.supervisor.clock.now
        self._backlog_reason: WaitReason = "no_free_slot" if settings.direct else "candidate_limit"
        self._held_expire = settings.max_sequence_idle is not None
        self._has_release_hook = has_release_hook
        self._has_implicit_state = bool(settings.state)

    def check_open(self, sequence: Sequence) -> None:
        if sequence.closed == "shutdown":
            raise Unavailable(self._requests.closed or "The model has stopped.")
        if sequence.closed:
            idle_ns = self._now() - sequence.last_reply_ns
            raise too_late(sequence.id, sequence.closed, idle_ns, self.idle_ns)

    def add_step(self, sequence: Sequence, request: Request) -> None:
        sequence.idle_since_ns = None
        if sequence.current is None and sequence.queue is not None and not sequence.waiting:
            if request.step is not None and request.step.start:
                self._restart(sequence)
            self._steps.begin(sequence, request, request.arrived_ns)
            return
        sequence.waiting.append(request)
        if sequence not in self.sequences:
            self.enter(sequence)
        elif sequence.queue is None:
            self._wait_for_slot(sequence, request)
        else:
            self._recorder.hold(request, "previous_step")

    def enter(self, sequence: Sequence) -> None:
        """Give it a slot, or a place in the backlog, unless it waits for its id."""
        if sequence.finished or sequence.queue is not None:
            return
        self.sequences[sequence] = None
        if self._ids.is_first(sequence):
            self.slots.join_backlog(sequence, _arrival)
            self.fill_slots()
        for request in sequence.waiting if sequence.queue is None else ():
            self._wait_for_slot(sequence, request)

    def fill_slots(self) -> None:
        backlog = self.slots.backlog
        while backlog and (queue := self.slots.best_place()) is not None:
            sequence = backlog.popitem(last=False)[0]
            sequence.queue, sequence.slot = queue, self.slots.take(queue, sequence)
            for request in sequence.waiting:
                request.deadline_ns = None
                if request is not sequence.waiting[0]:
                    self._recorder.hold(request, "previous_step")
            self.advance(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Decide what comes next for a sequence, if it has no step in its batcher."""
        if sequence.current is not None or sequence.finished:
            return
        if sequence.closed and not sequence.waiting:
            self._finish(sequence, sequence.closed)
        elif (queue := sequence.queue) is None:
            return
        elif self.successor is not None and self._may_move(sequence, self.successor):
            self.move(sequence, self.successor)
        elif queue.member.health != "ready" and is_away(queue):
            self.move(sequence, self._owner)
        elif sequence.waiting:
            request = sequence.waiting.popleft()
            self._recorder.hold(request, None)
            if request.step is not None and request.step.start:
                self._restart(sequence)
            self._steps.begin(sequence, request, self._now())
        elif self._held_expire or not sequence.held:
            self.for_reaper[sequence] = sequence.idle_since_ns = self._now()

    def close(self, sequence: Sequence, why: Why) -> None:
        """Take no more steps, and finish once those already taken have run."""
        if not sequence.closed:
            sequence.closed = why
            self.advance(sequence)

    def end(
        self,
        sequence: Sequence,
        why: Why,
        error: Error | None = None,
        *,
        spare_running: bool = False,
    ) -> None:
        """Fail the steps that have not been answered, and finish once none is running."""
        if sequence.finished:
            return
        sequence.closed = why
        steps = list(sequence.waiting)
        sequence.waiting.clear()
        if sequence.current is not None and not (spare_running and sequence.running):
            steps.insert(0, sequence.current)
        for request in steps:
            request.step = None  # So that `withdraw` leaves the sequence alone.
        if not sequence.running:
            self._unqueue(sequence)
        if steps:
            self._requests.abort(steps, error or too_late(sequence.id, why, 0, 0))
        self.advance(sequence)

    def expire(self, sequence: Sequence, since_ns: int) -> None:
        if sequence.idle_since_ns != since_ns or sequence not in self.sequences:
            return
        now, last = self._now(), sequence.held_back
        if last is not None and (not last.ended or now - last.ended_ns < self.idle_ns):
            # Its reply was held back, so it is not yet idle.
            self.for_reaper[sequence] = sequence.idle_since_ns = now
        else:
            self.end(sequence, "expired")

    def released(self, release: ReleaseSequence) -> None:
        if (sequence := release.sequence) is not None and sequence.releasing is release:
            sequence.releasing = None
            if sequence.finished:
                self._forget(sequence)

    def hand_over(self, successor: SequenceOwner | None) -> None:
        self.successor = successor
        for sequence in sorted(self.sequences, key=lambda sequence: sequence.queue is None):
            movable = not (sequence.running or sequence.finished)
            if successor and movable and self._may_move(sequence, successor):
                self.move(sequence, successor)

    def move(self, sequence: Sequence, target: SequenceOwner) -> None:
        """Give a sequence that is not running a new slot, here or in a later load."""
        if target is self._owner and self.broken:
            self.end(sequence, "lost", Unavailable(self.broken))
            return
        if (request := self._unqueue(sequence)) is not None:
            sequence.waiting.appendleft(request)
            self._recorder.hold(request, "sequence_moved", request.queued_ns)
        for request in sequence.waiting:
            request.queue = target.name
        self._vacate(sequence)
        if target is self._owner:
            self.enter(sequence)
        else:
            del self.sequences[sequence]
            sequence.owner = target
            target.deliver(AdoptSequence(sequence))

    def drop_all(self, why: Why) -> None:
        """Finish every sequence, whatever state it is in. The caller fails their steps."""
        everyone = [each for same_id in self._ids.live.values() for each in same_id]
        own = [sequence for sequence in everyone if sequence.owner is self._owner]
        for sequence in own:
            sequence.closed = sequence.closed if sequence.finished and sequence.closed else why
            sequence.finished = True
            sequence.seen |= sequence.running
            self._release(sequence, sequence.closed)
            sequence.queue = None
            sequence.drop_contents()
        self.slots.clear()
        self.sequences = dict.fromkeys(own)
        for sequence in own:
            if sequence.releasing is None or why == "shutdown":
                self._forget(sequence)

    def _restart(self, sequence: Sequence) -> None:
        """A START step's turn has come, so whatever came before it is over."""
        if sequence.seen:
            self._release(sequence, "restarted")
            sequence.state, sequence.tensors = {}, {}

    def _wait_for_slot(self, sequence: Sequence, request: Request) -> None:
        """Record why a step has no slot. Its timeout runs only in the backlog."""
        in_backlog = sequence in self.slots.backlog
        self._recorder.hold(request, self._backlog_reason if in_backlog else "previous_step")
        if in_backlog and request.options and request.options.timeout_ns:
            self._requests.set_deadline(request, request.arrived_ns + request.options.timeout_ns)

    def _unqueue(self, sequence: Sequence) -> Request | None:
        """Take a step that has not been dispatched back from its batcher."""
        request, sequence.current = sequence.current, None
        if request is not None and (queue := sequence.queue) is not None:
            queue.batcher.withdraw(request)
            if queue.order is not None:
                queue.order.forget(request)
        return request

    def _release(self, sequence: Sequence, why: Why) -> None:
        """Tell the model, if it has seen the sequence."""
        if not sequence.seen:
            return
        queues = [*filter(None, [sequence.queue]), *self.queues.values()]
        members = [queue.member for queue in queues if queue.member.health != "dead"]
        member = next((member for member in members if member.error is None), None)
        sequence.seen = False
        # A worker is always told, since it may hold part of the state.
        if member is not None and (self._has_release_hook or member.instance.placement.worker):
            sequence.releasing = ReleaseSequence(sequence.id, why, sequence)
            member.instance.deliver(sequence.releasing)

    def _finish(self, sequence: Sequence, why: Why) -> None:
        sequence.finished = True
        self._release(sequence, why)
        self._vacate(sequence)
        sequence.drop_contents()
        # Its id may start again on another instance, which must not overtake the hook.
        if sequence.releasing is None:
            self._forget(sequence)
        self.fill_slots()

    def _forget(self, sequence: Sequence) -> None:
        following = self._ids.remove(sequence, self.idle_ns)
        self.sequences.pop(sequence, None)
        if following is not None and following.owner is self._owner:
            self.enter(following)
        elif following is not None:
            following.owner.deliver(AdoptSequence(following))

    def _vacate(self, sequence: Sequence) -> None:
        if self._held_expire or not sequence.held:
            self.for_reaper[sequence] = sequence.idle_since_ns = None
        self.slots.backlog.pop(sequence, None)
        if sequence.queue is not None:
            self.slots.free(sequence.queue, sequence.slot, sequence)
            sequence.queue = None

    def _may_move(self, sequence: Sequence, successor: SequenceOwner) -> bool:
        if sequence.releasing is not None:
            return False  # Elsewhere, its new START could overtake the hook.
        portable = not sequence.seen or (self._has_implicit_state and not sequence.tied)
        return portable and successor.can_adopt(needs_slot=sequence.queue is not None)


def is_away(queue: InstanceQueue) -> bool:
    """Whether its instance may be long in coming back, so that its sequences should not wait."""
    member = queue.member
    in_worker = member.instance.placement.worker is not None
    return member.error is not None or (member.health == "loading" and in_worker)


def _arrival(sequence: Sequence) -> int:
    return sequence.waiting[0].number if sequence.waiting else 0
