"""`InferenceRequest`: a call that a model.py makes to another model (Triton's BLS)."""

from __future__ import annotations

import asyncio
import json
import operator
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from .link import EngineLink, process
from .values import (
    InferenceResponse,
    Tensor,
    checked_name,
    checked_parameters,
    checked_tensors,
    checked_text,
    pack_tensors,
    unpack_response,
)
from .wire import Parameters, WireResponse

_REQUIRED: Any = None  # Triton puts arguments that have no default after some that have one.


class InferenceTrace:
    def get_context(self) -> None:
        """What Triton gives when its tracing is off."""


class PreferredMemory:
    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = preferred_memory_type
        self.preferred_device_id = preferred_device_id


class InferenceRequest:
    """`trace` and `preferred_memory` are hints: results always come on the CPU."""

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = _REQUIRED,
        requested_output_names: Iterable[str] = _REQUIRED,
        model_name: str = _REQUIRED,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name.")
        self._inputs = checked_tensors("inputs", inputs)
        self._id = checked_text("request_id", request_id)
        self._correlation_id = (
            str(correlation_id)
            if isinstance(correlation_id, str)
            else operator.index(correlation_id)
        )
        self._flags = operator.index(flags)
        self._timeout_us = operator.index(timeout)
        given = {} if parameters is None else checked_parameters(parameters)
        self._parameters = json.dumps(given) if given else ""
        self._outputs = tuple(checked_name("An output's name", n) for n in requested_output_names)
        self._target = checked_text("model_name", model_name), operator.index(model_version)

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = operator.index(flags)

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return self._parameters or "{}"

    def requested_output_names(self) -> list[str]:
        return list(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Wait for the first response. A failure comes back as a response that has an error."""
        return self._start(decoupled).result()

    def async_exec(
        self, decoupled: bool = False
    ) -> asyncio.Future[InferenceResponse | ResponseIterator]:
        """The call starts now, and not when it is awaited."""
        return asyncio.wrap_future(self._start(decoupled), loop=asyncio.get_running_loop())

    def _start(self, decoupled: bool) -> Future[InferenceResponse | ResponseIterator]:
        request = (
            *(pack_tensors(self._inputs), self._id, self._correlation_id, self._flags),
            *(self._timeout_us, self._parameters, self._outputs),
        )
        link, blocks = process.link, threading.get_ident() in process.blocking_threads
        verb = "open_stream" if decoupled else "infer"
        result: Future[InferenceResponse | ResponseIterator] = Future()
        result.set_running_or_notify_cancel()
        read = partial(ResponseIterator, link) if decoupled else unpack_response

        def answered(asked: Future[Any]) -> None:
            try:
                result.set_result(read(asked.result()))
            except Exception as error:
                result.set_exception(error)

        link.start(verb, *self._target, request, blocks).add_done_callback(answered)
        return result


class ResponseIterator:
    """A call's responses. Once all are read, they can be read again. Dropping it cancels the call.

    As in Triton, a stream whose final flag came alone ends with a response that has no tensors.
    """

    def __init__(self, link: EngineLink, opened: tuple[int, WireResponse, bool]) -> None:
        self._link = link
        self._number, first, self._finished = opened
        self._responses = [unpack_response(first)]
        self._position = 0

    def __iter__(self) -> Self:
        if self._finished and self._position == len(self._responses):
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if self._position == len(self._responses):
            if self._finished:
                raise StopIteration
            response, self._finished = self._link.ask("read_stream", self._number)
            self._responses.append(unpack_response(response))
        self._position += 1
        return self._responses[self._position - 1]

    def cancel(self) -> None:
        """Unless it has finished, its next and last response has the error CANCELLED."""
        if not self._finished:
            self._link.tell("cancel_stream", self._number)

    __del__ = cancel
