"""The lives of one load's sequences: from the backlog to a slot, to another load, and out."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from msgspec import Struct

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.core.errors import Error, Unavailable
from greenroom_actors.core.records import WaitReason
from greenroom_actors.core.request import Request, SequenceId
from greenroom_actors.schedulers.sequence.endings import Endings, too_late
from greenroom_actors.schedulers.sequence.reaper import Reaper
from greenroom_actors.schedulers.sequence.record import Sequence, Why
from greenroom_actors.schedulers.sequence.slots import Slots
from greenroom_runtime.clock import to_ns

if TYPE_CHECKING:
    from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler

DEFAULT_IDLE_SECONDS = 1.0


class Released(Struct, frozen=True):
    """The model's `release` hook has run for a finished sequence."""

    sequence: Sequence


class Roster:
    def __init__(self, scheduler: SequenceScheduler, slots_each: int) -> None:
        settings = scheduler.settings
        self.sequences: dict[Sequence, None] = {}  # Until they have finished and been released.
        self.latest: dict[SequenceId, Sequence] = {}
        self.slots: Slots[Batcher, Sequence] = Slots(slots_each)
        self.backlog_reason: WaitReason = "no_free_slot" if settings.direct else "candidate_limit"
        self.endings = Endings()
        self.successor: Roster | None = None  # That of a later load, if sequences can move there.
        self._scheduler = scheduler
        self._endpoint = scheduler.endpoint
        self._now = scheduler.supervisor.clock.now
        self._idle_ns = to_ns(settings.max_sequence_idle or DEFAULT_IDLE_SECONDS)
        self._held_expire = settings.max_sequence_idle is not None
        self.reaper = Reaper(scheduler, self._idle_ns, self._expire)

    def find(self, sequence_id: SequenceId, *, even_if_closed: bool = False) -> Sequence:
        """The open sequence with this id. Raises InvalidRequest, saying why there is none."""
        if (sequence := self.latest.get(sequence_id)) is None:
            raise self.endings.refusal(sequence_id, self._now())
        if sequence.finished or not even_if_closed:
            self.check_open(sequence)
        return sequence

    def check_open(self, sequence: Sequence) -> None:
        if sequence.closed == "shutdown":
            raise Unavailable(self._endpoint.closed or "The model has stopped.")
        if sequence.closed:
            idle_ns = self._now() - sequence.last_reply_ns
            raise too_late(sequence.id, sequence.closed, idle_ns, self._idle_ns)

    def enter(self, sequence: Sequence) -> None:
        sequence.scheduler = self._scheduler
        self.sequences[sequence] = None
        if sequence.after is None:
            self.latest[sequence.id] = sequence
        if sequence.before is None:
            self.slots.join_backlog(sequence, _arrival)
            self.fill_slots()
        else:
            sequence.before.after = sequence

    def note_unseated(self, sequence: Sequence, request: Request) -> None:
        """Record why a step has no slot. Its timeout runs only in the backlog."""
        self._endpoint.hold(request, "previous_step" if sequence.before else self.backlog_reason)
        if request.options and request.options.timeout_ns and not sequence.before:
            self._endpoint.set_deadline(request, request.arrived_ns + request.options.timeout_ns)

    def fill_slots(self) -> None:
        backlog = self.slots.backlog
        while backlog and (batcher := self.slots.best_place()) is not None:
            sequence = backlog.popitem(last=False)[0]
            sequence.batcher, sequence.slot = batcher, self.slots.take(batcher, sequence)
            for request in sequence.waiting:
                request.deadline_ns = None
                if request is not sequence.waiting[0]:
                    self._endpoint.hold(request, "previous_step")
            self.advance(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Decide what comes next for a sequence, if it has no step in its batcher."""
        if sequence.current is not None or sequence.finished:
            return
        if sequence.closed and not sequence.waiting:
            self._finish(sequence, sequence.closed)
        elif (batcher := sequence.batcher) is None:
            return
        elif self.successor is not None and self._may_move(sequence):
            self.move(sequence, self.successor)
        elif (instance := batcher.instances[0]).dead or instance.down:
            self.move(sequence, self)
        elif sequence.waiting:
            request = sequence.waiting.popleft()
            self._endpoint.hold(request, None)
            self._scheduler.turns.begin(sequence, request, self._now())
        elif self._held_expire or not sequence.held:
            self.reaper.watch(sequence, self._now())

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
            request.step = None  # So that `withdraw` only takes it out of its batcher.
        if not sequence.running:
            sequence.current = None
        if steps:
            self._endpoint.abort(steps, error or too_late(sequence.id, why, 0, 0))
        self.advance(sequence)

    def release(self, sequence: Sequence, why: Why) -> asyncio.Future[None] | None:
        """Tell the model, if it has seen the sequence. The future says when it has been told."""
        if sequence.seen:
            sequence.seen = False
            for batcher in *filter(None, [sequence.batcher]), *self._scheduler.batchers:
                if not (instance := batcher.instances[0]).dead:
                    return instance.release_sequence(sequence.id, why)
        return None

    def forget(self, sequence: Sequence) -> None:
        """Drop a finished sequence, and let the next one with its id begin."""
        assert sequence.closed is not None
        self._leave(sequence)
        before, after = sequence.before, sequence.after
        sequence.drop_contents()
        if before is not None:
            before.after = after
        if after is None:
            self.endings.note(sequence.id, sequence.closed, sequence.last_reply_ns, self._idle_ns)
            if before is not None:
                before.scheduler.roster.latest[sequence.id] = before
        else:
            after.before = before
            if before is None:
                after.scheduler.roster._reenter(after)

    def hand_over(self, successor: Roster | None) -> None:
        self.successor = successor
        for sequence in sorted(self.sequences, key=lambda sequence: sequence.batcher is None):
            if (
                successor
                and not (sequence.running or sequence.finished)
                and self._may_move(sequence)
            ):
                self.move(sequence, successor)

    def move(self, sequence: Sequence, target: Roster) -> None:
        """Give a sequence that is not running a new slot, here or in a later load."""
        if broken := target._scheduler.broken:
            self.end(sequence, "lost", Unavailable(broken))
            return
        if (request := sequence.current) is not None and sequence.batcher is not None:
            sequence.batcher.withdraw(request)
            sequence.waiting.appendleft(request)
            sequence.current = None
        for request in sequence.waiting:
            request.queue = target._scheduler.name
        self._leave(sequence)
        if sequence.tensors is self._scheduler.inputs.initial:
            sequence.tensors = target._scheduler.inputs.initial
        target._reenter(sequence)

    def stop(self) -> None:
        for sequence in self.sequences:
            if not sequence.finished:
                sequence.closed, sequence.finished = "shutdown", True
                sequence.seen |= sequence.running
                self.release(sequence, "shutdown")
            sequence.drop_contents()
        self.sequences.clear()
        self.latest.clear()
        self.reaper.stop()

    def _expire(self, sequence: Sequence) -> None:
        now, last = self._now(), sequence.held_back
        if last is not None and (last.reply is not None or now - last.ended_ns < self._idle_ns):
            self.reaper.watch(sequence, now)  # Its reply was held back, so it is not yet idle.
        else:
            self.end(sequence, "expired")

    def _finish(self, sequence: Sequence, why: Why) -> None:
        sequence.finished = True
        released = self.release(sequence, why) or sequence.restart_released
        self._vacate(sequence)
        sequence.state, sequence.tensors = {}, {}
        if released is None or released.done():
            self.forget(sequence)
        else:
            # Its id may start again on another instance, which must not overtake the hook.
            released.add_done_callback(lambda _: self._scheduler.deliver(Released(sequence)))
        self.fill_slots()

    def _reenter(self, sequence: Sequence) -> None:
        self.enter(sequence)
        for request in sequence.waiting if sequence.batcher is None else ():
            self.note_unseated(sequence, request)

    def _leave(self, sequence: Sequence) -> None:
        del self.sequences[sequence]
        if self.latest.get(sequence.id) is sequence:
            del self.latest[sequence.id]
        self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self.reaper.idle.pop(sequence, None)
        self.slots.backlog.pop(sequence, None)
        if sequence.batcher is not None:
            self.slots.free(sequence.batcher, sequence.slot, sequence)
            sequence.batcher = None
        if self._scheduler.winding_down:
            self._scheduler.wake()

    def _may_move(self, sequence: Sequence) -> bool:
        later = self.successor._scheduler if self.successor else None
        if later is None or later.draining or later.broken or later.stopped:
            return False
        if sequence.batcher is not None and later.roster.slots.best_place() is None:
            return False
        if sequence.restart_released and not sequence.restart_released.done():
            return False  # Elsewhere, its new START could overtake the hook.
        return not sequence.seen or (bool(sequence.tensors) and not sequence.tied)


def _arrival(sequence: Sequence) -> int:
    return sequence.waiting[0].number if sequence.waiting else 0
