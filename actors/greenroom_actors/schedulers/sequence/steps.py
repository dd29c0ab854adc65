"""One step: meeting its sequence's state, and leaving its own behind if it succeeds."""

from collections.abc import Callable
from functools import partial
from typing import Any

from greenroom_actors.collector.layout import kept_key
from greenroom_actors.config import SequenceBatching
from greenroom_actors.core.errors import Error, ModelError
from greenroom_actors.core.request import Request, SequenceStep
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import Completed, Emitted, EndpointRef
from greenroom_actors.schedulers.sequence.record import ReaderReady, Sequence
from greenroom_actors.schedulers.sequence.step_inputs import StepInputs


class SequenceSteps:
    def __init__(
        self,
        endpoint: EndpointRef,
        settings: SequenceBatching,
        inputs: StepInputs,
        warn_once: Callable[[str], None],
    ) -> None:
        self._requests = endpoint.requests
        self._recorder = endpoint.recorder
        self._now = endpoint.supervisor.clock.now
        self._settings = settings
        self._inputs = inputs
        self._warn_once = warn_once
        self._state_keys = [(kept_key(s.output_name), s.input_name) for s in settings.state]

    def begin(self, sequence: Sequence, request: Request, now_ns: int) -> None:
        """Its turn has come, so it joins the queue of its sequence's instance."""
        step, queue = request.step, sequence.queue
        assert step is not None and queue is not None
        if sequence.owes_start:
            step.start, sequence.owes_start = True, False
        sequence.current = request
        step.state = state = sequence.state
        step.state_before = state.copy() if state else None
        if self._inputs.adds_any or step.rowless:
            tensors = sequence.tensors or self._inputs.initial
            self._inputs.complete(request, step, sequence.id_tensor, tensors)
        request.queued_ns = now_ns
        if queue.order is not None:
            queue.order.enter(request)
        queue.batcher.enqueue(request)

    def emit(self, emitted: Emitted) -> None:
        request, response = emitted.request, emitted.response
        if emitted.step is not None:
            self._take_state(emitted.step, response)
        if response:
            self._requests.emit(request, response)
        elif isinstance(stream := request.reply, Stream):
            stream.consumed += 1  # It held only state, so no reader will count it.

    def complete(self, completed: Completed) -> list[Sequence]:
        """Answer the steps of a batch. Gives the sequences that may now move on."""
        now, all_ok, order = self._now(), completed.all_ok, None
        requests, answers, moved_on = [], [], []
        ran = zip(completed.requests, completed.steps or (), completed.results)
        for request, step, result in ran:
            if step is None or (sequence := step.sequence).current is not request:
                continue
            if request.batch is None:  # It has been queued again.
                continue
            sequence.seen = True
            sequence.last_reply_ns = now
            if step.again and not self._settings.iterative_sequence:
                all_ok, step.again = False, False
                result = ModelError("The model called reschedule() without iterative_sequence.")
            if not all_ok and isinstance(result, Error):
                sequence.state = step.state_before or {}
                sequence.owes_start = step.start
            else:
                if self._state_keys:
                    self._keep_state(sequence, step, result)
                if step.again and not request.ended:
                    self._iterate(sequence, request, step, result)
                    continue
            if (order := sequence.queue.order) is not None:
                sequence.held_back = request
            sequence.current = None
            requests.append(request)
            answers.append(result)
            moved_on.append(sequence)
        if requests:
            (order or self._requests).finish(requests, answers, all_ok)
        return moved_on

    def resume(self, sequence: Sequence) -> None:
        """Queue the next iteration of a request whose reader was behind."""
        if (request := sequence.current) is not None and request.queue == sequence.owner.name:
            self.begin(sequence, request, self._now())

    def _iterate(
        self, sequence: Sequence, request: Request, step: SequenceStep, result: Any
    ) -> None:
        assert request.batch is not None
        if not step.iterations:
            request.first_batch = request.batch
            self._recorder.hold(request, "iterating", request.batch.started_ns)
        step.iterations += 1
        step.start = step.again = False
        request.batch, request.queue = None, sequence.owner.name
        stream = request.reply if isinstance(request.reply, Stream) else None
        if stream is not None and isinstance(result, Response) and result:
            stream.produced += 1
            self._requests.emit(request, result)
        if stream is not None and stream.behind:
            stream.on_room = partial(sequence.owner.send, ReaderReady(sequence))
        else:
            self.resume(sequence)

    def _keep_state(self, sequence: Sequence, step: SequenceStep, result: Any) -> None:
        written = self._take_state(step, result)
        sequence.tensors = (sequence.tensors or self._inputs.initial) | written
        if len(written) < len(self._state_keys) and not step.end:
            states = self._settings.state
            names = [state.output_name for state in states if state.input_name not in written]
            self._warn_once(f"did not return the state {names}, so it stays as it was")

    def _take_state(self, step: SequenceStep, result: Any) -> dict[str, Any]:
        """Move a response's state outputs to its step. Gives all that the step has written."""
        step.written = written = step.written or {}
        if isinstance(result, Response):
            for key, name in self._state_keys:
                if key in result:
                    written[name] = result.pop(key)
        return written
