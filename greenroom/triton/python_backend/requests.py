"""`InferenceRequest`: a call that a model.py makes to another model (Triton's BLS)."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from greenroom.triton.python_backend.context import BackendContext, calling_context
from greenroom.triton.python_backend.values import (
    InferenceResponse,
    Tensor,
    checked_tensors,
    to_triton,
)
from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.core.errors import Error, InvalidRequest
from greenroom_actors.core.request import Options, Request, SequenceId, make_options
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.ensemble.scheduler import EnsembleScheduler
from greenroom_runtime.threads import post

SEQUENCE_START, SEQUENCE_END = 1, 2
RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2

Answer = InferenceResponse | Iterator[InferenceResponse]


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
        self._context = calling_context()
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
            return self._context.run(self._call(decoupled, threading.get_ident()))
        except Error as error:
            return self._failed(error, decoupled)

    async def async_exec(self, decoupled: bool = False) -> Answer:
        try:
            call = self._call(decoupled, threading.get_ident())
            return await asyncio.wrap_future(self._context.start(call))
        except Error as error:
            return self._failed(error, decoupled)

    async def _call(self, streams: bool, thread: int) -> Answer:
        context = self._context
        endpoint = context.registry.find(*self._target)
        if not isinstance(endpoint.scheduler.validator, TensorValidator):
            raise InvalidRequest(f"Model {endpoint.model_name!r} does not take and give tensors.")
        itself = (endpoint.model_name, endpoint.version) == (context.name, context.version)
        if itself and thread in context.blocking_threads and endpoint.scheduler.instance_count == 1:
            raise InvalidRequest(
                f"Model {context.name!r} called itself, and its only instance would wait for ever. "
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
            return ResponseIterator(context, endpoint, request)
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

    def __init__(self, context: BackendContext, endpoint: Endpoint, request: Request) -> None:
        assert isinstance(request.reply, Stream)
        self._context = context
        self._stream: Stream | None = request.reply
        self._cancel = partial(endpoint.cancel, request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        try:
            response = self._context.run(self._read())
        except Error as error:
            self._stream = None
            return InferenceResponse(error=to_triton(error))
        if response is None:
            raise StopIteration
        return response

    def cancel(self) -> None:
        self._stream = None
        post(self._context.registry.supervisor.loop, self._cancel)

    __del__ = cancel

    async def _read(self) -> InferenceResponse | None:
        outputs = None if self._stream is None else await anext(self._stream, None)
        return None if outputs is None else _as_response(outputs)


def _as_response(outputs: Mapping[str, Any]) -> InferenceResponse:
    return InferenceResponse([Tensor(name, array) for name, array in outputs.items()])
