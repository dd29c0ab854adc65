"""The handle of one stateful sequence."""

from asyncio import AbstractEventLoop
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import TracebackType
from typing import Any, Self

from greenroom.api.streaming import streaming
from greenroom.api.sync import Sync, blocking, blocking_stream
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import (
    InputSpec,
    Options,
    Request,
    RequestId,
    SequenceId,
    checked_id,
    make_options,
)
from greenroom_actors.core.response import Response
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.sequence.record import EndSequence, HeldStep, Sequence, Why
from greenroom_actors.schedulers.sequence.scheduler import NO_ROWS, SequenceScheduler
from greenroom_actors.schedulers.sequence.snapshot import Snapshot, decode, encode
from greenroom_runtime.tensors.host import IndirectTensor, on_host
from greenroom_runtime.threads import run_off_loop


class SequenceHandle:
    """What `model.sequence()` gives. Steps run in the order in which they are called.

    Leaving the block releases the slot: after the steps in hand, or at once on an exception.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        sequence_id: SequenceId | None,
        resume: bytes | None,
        find_loop: Callable[[], AbstractEventLoop],
    ) -> None:
        scheduler = _scheduler(endpoint, None)
        if sequence_id is not None and not checked_id("sequence_id", sequence_id):
            raise InvalidRequest("A sequence_id cannot be zero or empty.")
        self._id = scheduler.new_id() if sequence_id is None else checked_id("id", sequence_id)
        self._endpoint = endpoint
        self._find_loop = find_loop
        self._resume = None if resume is None else decode(resume)
        if self._resume is not None:
            self._resume.check(scheduler.settings.state)
        self._sequence: Sequence | None = None
        self._open = False
        self._plain = Options(sequence_id=self._id)

    @property
    def id(self) -> SequenceId:
        return self._id

    @property
    def sync(self) -> "SyncSequenceHandle":
        """The same calls, blocking, for any thread but the loop's own."""
        return SyncSequenceHandle(self, self._find_loop)

    async def __aenter__(self) -> Self:
        self._endpoint.check_caller()
        self._open = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        if (sequence := self._sequence) is not None:
            why: Why = "closed" if error is None else "cancelled"
            sequence.owner.deliver(EndSequence(sequence, why, at_once=error is not None))

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        outputs: Iterable[str] | None = None,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> Response:
        """Run one step, of one row. Cancelling it once it is dispatched ends the sequence."""
        sequence = self._sequence
        plain = outputs is None and queue_timeout is None and request_id is None
        if sequence is None or end or not plain:
            request = self._submit(inputs, end, outputs, queue_timeout, request_id)
        else:
            request = sequence.owner.submit(HeldStep(inputs, sequence), self._plain)
        try:
            return await request.reply  # type: ignore[misc, no-any-return]
        except BaseException:
            self._endpoint.abandon(request)
            raise

    async def end(self, *, outputs: Iterable[str] | None = None) -> Response:
        """Run a last step that has no rows."""
        return await self.infer(NO_ROWS, end=True, outputs=outputs)

    def stream(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        end: bool = False,
        outputs: Iterable[str] | None = None,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[Response]]:
        """Run one step that is answered many times. A last step may have no inputs."""
        if inputs is None and end:
            inputs = NO_ROWS
        submit = partial(self._submit, inputs, end, outputs, queue_timeout, request_id, stream=True)
        return streaming(self._endpoint, submit)

    async def snapshot(self) -> bytes:
        """The state between two steps, for `model.sequence(resume=...)` in any engine."""
        if self._sequence is not None:
            return await _snapshot(self._endpoint, self._sequence)
        if self._resume is None:
            raise InvalidRequest("The sequence has no state to save until it has run a step.")
        return encode(self._resume)

    def _submit(
        self,
        inputs: Any,
        end: bool,
        outputs: Iterable[str] | None,
        queue_timeout: float | None,
        request_id: RequestId | None,
        *,
        stream: bool = False,
    ) -> Request:
        first = (sequence := self._sequence) is None
        options = make_options(
            request_id, 0, queue_timeout, outputs, b"", self._id, first, end, stream=stream
        )
        if sequence is not None:
            return sequence.owner.submit(HeldStep(inputs, sequence), options)
        if not self._open:
            raise InvalidRequest("Use the sequence inside `async with model.sequence() as s`.")
        scheduler = _scheduler(self._endpoint, None)
        request = scheduler.submit(HeldStep(inputs, None, self._resume), options)
        assert request.step is not None
        self._sequence, self._resume = request.step.sequence, None
        return request


class SyncSequenceHandle(Sync[SequenceHandle]):
    infer = blocking(SequenceHandle.infer)
    end = blocking(SequenceHandle.end)
    stream = blocking_stream(SequenceHandle.stream)
    snapshot = blocking(SequenceHandle.snapshot)

    @property
    def id(self) -> SequenceId:
        return self._target.id


def cancel_sequence(endpoint: Endpoint, sequence_id: SequenceId) -> None:
    sequence = _find(endpoint, sequence_id, even_if_closed=True)
    sequence.owner.deliver(EndSequence(sequence, "cancelled", at_once=True))


async def snapshot_sequence(endpoint: Endpoint, sequence_id: SequenceId) -> bytes:
    return await _snapshot(endpoint, _find(endpoint, sequence_id))


def _find(endpoint: Endpoint, sequence_id: SequenceId, *, even_if_closed: bool = False) -> Sequence:
    endpoint.check_caller(even_if_closed=True)
    sequence_id = checked_id("sequence_id", sequence_id)
    sequence = _scheduler(endpoint, sequence_id).find(sequence_id, even_if_closed=even_if_closed)
    if sequence.held:  # A service may pass on ids that its clients chose.
        raise InvalidRequest(f"Sequence {sequence_id!r} is held by `async with`. Use its handle.")
    return sequence


def _scheduler(endpoint: Endpoint, sequence_id: SequenceId | None) -> SequenceScheduler:
    if not isinstance(scheduler := endpoint.scheduler_for(sequence_id), SequenceScheduler):
        raise InvalidRequest(
            f"Model {endpoint.model_name!r} is not stateful. Give its config "
            "sequence_batching=gr.SequenceBatching()."
        )
    return scheduler


async def _snapshot(endpoint: Endpoint, sequence: Sequence) -> bytes:
    sequence.owner.check_between_steps(sequence)
    # Encoded now, since the next step may change the dict. Implicit state is never changed.
    state = decode(encode(Snapshot({}, sequence.state))).state
    spec = sequence.last_spec or InputSpec()
    tensors, batched = sequence.tensors, _scheduler(endpoint, sequence.id).config.max_batch_size > 0

    def save() -> bytes:
        arrays = {name: on_host(tensor) for name, tensor in tensors.items()}
        arrays = {name: array[0, ...] if batched else array for name, array in arrays.items()}
        return encode(Snapshot(arrays, state, spec.signature, spec.shape_values))

    if any(isinstance(tensor, IndirectTensor) for tensor in tensors.values()):
        return await run_off_loop("greenroom snapshot", save)
    return save()
