"""`InferenceRequest`: a call that a model.py makes to another model, or one that it was sent."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from greenroom.triton.python_backend.host import Host, calling_host
from greenroom.triton.python_backend.senders import Channel, ResponseSender
from greenroom.triton.python_backend.values import (
    InferenceResponse,
    Tensor,
    TritonModelException,
    checked_tensors,
    to_triton,
)
from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.core.errors import Error, InvalidRequest
from greenroom_actors.core.request import Options, Request, SequenceId, Step, make_options
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.ensemble.scheduler import EnsembleScheduler
from greenroom_runtime.threads import post

if TYPE_CHECKING:
    from greenroom.triton.python_backend.collector import RequestCollector

SEQUENCE_START, SEQUENCE_END = 1, 2
RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2

Answer = InferenceResponse | Iterator[InferenceResponse]

_NO_OPTIONS = Options()


class InferenceTrace:
    def get_context(self) -> None:
        """What Triton gives when its tracing is off."""


class InferenceRequest:
    """`trace` and `preferred_memory` are hints: results always come on the CPU."""

    def __init__(
        self,
        request_id: str = "",
        correlation_id: SequenceId = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: Any = None,
        trace: Any = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._host = calling_host()
        self._id = request_id
        self._correlation_id = correlation_id
        self._inputs = checked_tensors("inputs", inputs)
        self._outputs = list(requested_output_names)
        self._target = model_name, None if model_version == -1 else model_version
        self._flags = flags
        self._timeout_us = timeout
        self._parameters = json.dumps(dict(parameters)) if parameters else ""

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> SequenceId:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return self._parameters or "{}"

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def exec(self, decoupled: bool = False) -> Answer:
        """A failure comes back as a response that has an error."""
        try:
            return self._host.run(self._call(decoupled, threading.get_ident()))
        except Error as error:
            return self._failed(error, decoupled)

    async def async_exec(self, decoupled: bool = False) -> Answer:
        try:
            call = self._call(decoupled, threading.get_ident())
            return await asyncio.wrap_future(self._host.start(call))
        except Error as error:
            return self._failed(error, decoupled)

    async def _call(self, streams: bool, thread: int) -> Answer:
        host = self._host
        endpoint = host.registry.find(*self._target)
        if not isinstance(endpoint.scheduler.definition.validator, TensorValidator):
            raise InvalidRequest(f"Model {endpoint.model_name!r} does not take and give tensors.")
        itself = (endpoint.model_name, endpoint.version) == (host.name, host.version)
        if itself and thread in host.blocking_threads and len(endpoint.scheduler.instances) == 1:
            raise InvalidRequest(
                f"Model {host.name!r} called itself, and its only instance would wait for ever. "
                "Give it more instances."
            )
        if endpoint.scheduler.streams and not streams:
            raise InvalidRequest(
                f"Model {endpoint.model_name!r} answers many times. Call it with decoupled=True."
            )
        options = self._options(endpoint, streams)
        inputs = {tensor.name(): tensor.as_numpy() for tensor in self._inputs}
        scheduler = endpoint.scheduler_for(None if options.start else options.sequence_id)
        request = scheduler.submit(inputs, options)
        if streams:
            return ResponseIterator(host, endpoint, request)
        try:
            return _as_response(await request.reply)  # type: ignore[misc]
        except BaseException:
            endpoint.abandon(request)
            raise

    def _options(self, endpoint: Endpoint, streams: bool) -> Options:
        """The id is not the `request_id`: models reuse theirs, and a live one must be unique."""
        scheduler = endpoint.scheduler
        stateful = scheduler.config.sequence_batching or (
            isinstance(scheduler, EnsembleScheduler) and scheduler.stateful
        )
        flags = self._flags if stateful else 0
        options = make_options(
            queue_timeout=self._timeout_us / 1e6 or None,
            outputs=self._outputs or None,
            cache_salt=self._parameters,
            sequence_id=self._correlation_id if stateful else None,
            start=bool(flags & SEQUENCE_START),
            end=bool(flags & SEQUENCE_END),
            stream=streams,
        )
        return replace(options, parent=0, parameters=self._parameters, caller_id=self._id)

    def _failed(self, error: Error, decoupled: bool) -> Answer:
        response = InferenceResponse(error=to_triton(error))
        return iter([response]) if decoupled else response


class ResponseIterator:
    """A decoupled model's responses. Dropping it cancels the call."""

    def __init__(self, host: Host, endpoint: Endpoint, request: Request) -> None:
        assert isinstance(request.reply, Stream)
        self._host = host
        self._stream: Stream | None = request.reply
        self._cancel = partial(endpoint.cancel, request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        try:
            response = self._host.run(self._read())
        except Error as error:
            self._stream = None
            return InferenceResponse(error=to_triton(error))
        if response is None:
            raise StopIteration
        return response

    def cancel(self) -> None:
        self._stream = None
        post(self._host.registry.supervisor.loop, self._cancel)

    __del__ = cancel

    async def _read(self) -> InferenceResponse | None:
        outputs = None if self._stream is None else await anext(self._stream, None)
        return None if outputs is None else _as_response(outputs)


class ReceivedRequest(InferenceRequest):
    """One request of the batch that `execute` was given."""

    sender: ResponseSender | None = None

    def __init__(
        self,
        collector: RequestCollector,
        request: Request,
        step: Step | None,
        inputs: list[Tensor],
    ) -> None:
        self._collector = collector
        self._request = request
        self._parameters = (request.options or _NO_OPTIONS).parameters  # Its end drops them.
        self._step = step
        self._inputs = inputs
        self._flags = step.start * SEQUENCE_START + step.end * SEQUENCE_END if step else 0

    def request_id(self) -> str:
        request_id = (self._request.options or _NO_OPTIONS).given_id
        return "" if request_id is None else str(request_id)

    def correlation_id(self) -> SequenceId:
        return self._step.sequence_id if self._step else 0

    def timeout(self) -> int:
        return (self._request.options or _NO_OPTIONS).timeout_ns // 1000

    def requested_output_names(self) -> list[str]:
        return list(self._request.spec.outputs or self._collector.layout.outputs)

    def is_cancelled(self) -> bool:
        return _is_cancelled(self._request)

    def get_response_sender(self) -> ResponseSender:
        collector, request = self._collector, self._request
        with collector.lock:  # The model's own thread may ask just as `execute` returns.
            if self.sender is None:
                channel = Channel(collector.scheduler, request, self._step)
                cancelled = partial(_is_cancelled, request)
                self.sender = ResponseSender(channel, collector.convert, cancelled)
        return self.sender

    def set_release_flags(self, flags: int) -> None:
        sequences = self._collector.scheduler.config.sequence_batching
        if flags == RELEASE_RESCHEDULE and not (sequences and sequences.iterative_sequence):
            raise TritonModelException(
                "Rescheduling a request needs sequence_batching { iterative_sequence: true }."
            )
        if self._step is not None:
            self._step.again = flags == RELEASE_RESCHEDULE

    def exec(self, decoupled: bool = False) -> Any:
        raise TritonModelException("To call a model, make a new pb_utils.InferenceRequest.")

    async_exec = exec


def _is_cancelled(request: Request) -> bool:
    return request.reply is None and request.number != 0  # Warm-ups and fillers have no caller.


def _as_response(outputs: Mapping[str, Any]) -> InferenceResponse:
    return InferenceResponse([Tensor(name, array) for name, array in outputs.items()])
