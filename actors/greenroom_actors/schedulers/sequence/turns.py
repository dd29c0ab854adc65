"""A step's turn: meeting its sequence's state, and leaving its own behind if it succeeds."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.collector.layout import kept_key
from greenroom_actors.core.errors import Error, ModelError
from greenroom_actors.core.request import Request, Step
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream
from greenroom_actors.schedulers.sequence.record import Sequence

if TYPE_CHECKING:
    from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler


class ReaderCaughtUp(Struct, frozen=True):
    sequence: Sequence


class Turns:
    def __init__(self, scheduler: SequenceScheduler) -> None:
        self._scheduler = scheduler
        self._endpoint = scheduler.endpoint
        self._roster = scheduler.roster
        self._inputs = scheduler.inputs
        self._now = scheduler.supervisor.clock.now
        self._state_keys = [
            (kept_key(s.output_name), s.input_name) for s in scheduler.settings.state
        ]

    def begin(self, sequence: Sequence, request: Request, now_ns: int) -> None:
        step, batcher = request.step, sequence.batcher
        assert step is not None and batcher is not None
        if step.start and sequence.seen:
            sequence.restart_released = self._roster.release(sequence, "restarted")
            sequence.state, sequence.tensors = {}, self._inputs.initial
        if sequence.owes_start:
            step.start, sequence.owes_start = True, False
        sequence.current = request
        step.state = state = sequence.state
        step.state_before = state.copy() if state else None
        if self._inputs.adds_any or step.rowless:
            self._inputs.complete(request, step, sequence.id_tensor, sequence.tensors)
        request.queue, request.queued_ns = batcher.name, now_ns
        batcher.enqueue(request)

    def emit(self, request: Request, step: Step | None, response: Response) -> None:
        if step is not None:
            self._take_state(step, response)
        if response:
            self._endpoint.emit(request, response)
        elif isinstance(stream := request.reply, Stream):
            stream.consumed += 1  # It held only state, so no reader will count it.

    def complete(
        self,
        batcher: Batcher,
        ran: list[Request],
        steps: list[Step | None],
        results: list[Any],
        clean: bool,
    ) -> None:
        now = self._now()
        requests, answers, moved_on = [], [], []
        for request, step, result in zip(ran, steps, results):
            if step is None or (sequence := step.sequence).current is not request:
                continue
            sequence.seen = True
            sequence.last_reply_ns = now
            if step.again and not self._scheduler.settings.iterative_sequence:
                clean, step.again = False, False
                result = ModelError("The model called reschedule() without iterative_sequence.")
            if not clean and isinstance(result, Error):
                sequence.state = step.state_before or {}
                sequence.owes_start = step.start
            else:
                if self._state_keys:
                    written = self._take_state(step, result)
                    sequence.tensors = sequence.tensors | written
                    if len(written) < len(self._state_keys) and not step.end:
                        self._warn_unwritten(written)
                if step.again and request.reply is not None:
                    self._iterate(sequence, request, step, result)
                    continue
            sequence.current = None
            requests.append(request)
            answers.append(result)
            moved_on.append(sequence)
        batcher.answer(requests, answers, clean)
        if batcher.order is not None:
            for sequence, request in zip(moved_on, requests):
                sequence.held_back = request
        advance = self._roster.advance
        for sequence in moved_on:
            advance(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Queue the next iteration of a request whose reader was behind."""
        if (request := sequence.current) is not None and request.queue == self._scheduler.name:
            self.begin(sequence, request, self._now())

    def _iterate(self, sequence: Sequence, request: Request, step: Step, result: Any) -> None:
        assert request.batch is not None
        if not step.iterations:
            request.first_batch = request.batch
            self._endpoint.hold(request, "iterating", request.batch.started_ns)
        step.iterations += 1
        step.start = step.again = False
        request.batch, request.queue = None, self._scheduler.name
        stream = request.reply if isinstance(request.reply, Stream) else None
        if stream is not None and isinstance(result, Response) and result:
            stream.produced += 1
            self._endpoint.emit(request, result)
        if stream is not None and stream.behind:
            stream.on_room = partial(self._scheduler.send, ReaderCaughtUp(sequence))
        else:
            self.resume(sequence)

    def _warn_unwritten(self, written: dict[str, Any]) -> None:
        states = self._scheduler.settings.state
        names = [state.output_name for state in states if state.input_name not in written]
        self._scheduler.warn_once(f"did not return the state {names}, so it stays as it was")

    def _take_state(self, step: Step, result: Any) -> dict[str, Any]:
        """Move a response's state outputs to its step. Gives all that the step has written."""
        step.written = written = step.written or {}
        if type(result) is Response:
            for key, name in self._state_keys:
                if key in result:
                    written[name] = result.pop(key)
        return written
