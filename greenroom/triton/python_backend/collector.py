"""Gives a model.py each request apart, as Triton does, and reads what it returns."""

from __future__ import annotations

import asyncio
import threading
from functools import partial
from itertools import repeat
from typing import Any

from greenroom.triton.python_backend.requests import (
    RELEASE_RESCHEDULE,
    SEQUENCE_END,
    SEQUENCE_START,
    InferenceRequest,
)
from greenroom.triton.python_backend.senders import ResponseChannel, ResponseSender
from greenroom.triton.python_backend.values import (
    InferenceResponse,
    Tensor,
    TritonModelException,
    from_triton,
)
from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.collector.host import copy_failed
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error, WrongReturn
from greenroom_actors.core.job import Job, LateResult
from greenroom_actors.core.request import Options, Request, SequenceId, SequenceStep
from greenroom_actors.core.response import Response, respond
from greenroom_runtime.tensors.host import on_host, send_home

_NO_OPTIONS = Options()


class RequestCollector(Collector):
    def __init__(self, layout: BatchLayout, config: ModelConfig) -> None:
        self.layout = layout
        self.config = config
        self.loop = asyncio.get_running_loop()
        self.lock = threading.Lock()
        self._reshaped = {name for name, spec in layout.outputs.items() if spec.reshape is not None}

    def collect(self, job: Job) -> Collected:
        layout, requests = self.layout, []
        for request, payload, step in zip(job.requests, job.payloads, job.steps or repeat(None)):
            inputs = []
            for name, tensor in payload.items():
                array = on_host(tensor).copy()  # The model may write to it, or keep it.
                if name in layout.reshaped:
                    array = array.reshape(layout.model_shape(name, array.shape))
                inputs.append(Tensor(name, array))
            requests.append(ReceivedRequest(self, job, request, step, inputs))
        return Collected(requests)

    def split(
        self, job: Job, collected: Collected, returned: Any, partial: bool
    ) -> tuple[list[Any], bool]:
        requests: list[ReceivedRequest] = collected.batch
        if returned is None:
            returned = [None] * len(requests)
        if not isinstance(returned, list | tuple) or len(returned) != len(requests):
            listed = isinstance(returned, list | tuple)
            raise WrongReturn(
                f"returned a {f'list of {len(returned)}' if listed else type(returned).__name__}. "
                f"Return a list with an InferenceResponse for each of the {len(requests)} requests."
            )
        results = [self._result(request, entry) for request, entry in zip(requests, returned)]
        return results, all(type(result) is Response for result in results)

    def convert(self, request: Request, response: InferenceResponse) -> Response | Error:
        """As in Triton, outputs are not checked against the config, and may be left out."""
        if (error := response.error()) is not None:
            return from_triton(error)
        layout, spec, made = self.layout, request.spec, respond(request)
        arrays = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
        try:
            for name, key in layout.wanted(arrays, spec.outputs, True):
                array = arrays[name].copy()
                if name in self._reshaped or key != name:
                    array = array.reshape(layout.check_output(name, array.dtype, array.shape))
                made[key] = (
                    array if spec.home is None or key != name else send_home(array, spec.home)
                )
        except WrongReturn as wrong:
            return WrongReturn(f"The model {wrong}")
        except Exception as failed:
            return copy_failed("An output", failed)
        return made

    def _result(self, received: ReceivedRequest, entry: object) -> Any:
        if isinstance(entry, InferenceResponse) and not self.config.decoupled:
            return self.convert(received.request, entry)
        sender, step = received.get_response_sender(), received.step
        if entry is not None:
            how = "its response sender" if self.config.decoupled else "an InferenceResponse"
            problem = (
                f"The model returned a {type(entry).__name__} for a request; answer with {how}."
            )
            sender.channel.close(WrongReturn(problem))
        if sender.channel.failure and not received.request.number:
            return sender.channel.failure  # A warm-up's results go to no scheduler.
        sender.rescheduled = step is not None and step.again
        return sender.channel.late


class ReceivedRequest(InferenceRequest):
    """One request of the batch that `execute` was given."""

    sender: ResponseSender | None = None

    def __init__(
        self,
        collector: RequestCollector,
        job: Job,
        request: Request,
        step: SequenceStep | None,
        inputs: list[Tensor],
    ) -> None:
        self._collector = collector
        self.job = job
        self.request = request
        self._parameters = (request.options or _NO_OPTIONS).parameters  # Its end drops them.
        self.step = step
        self._inputs = inputs
        self._flags = step.start * SEQUENCE_START + step.end * SEQUENCE_END if step else 0

    def request_id(self) -> str:
        request_id = (self.request.options or _NO_OPTIONS).given_id
        return "" if request_id is None else str(request_id)

    def correlation_id(self) -> SequenceId:
        return self.step.sequence_id if self.step else 0

    def timeout(self) -> int:
        return (self.request.options or _NO_OPTIONS).timeout_ns // 1000

    def requested_output_names(self) -> list[str]:
        return list(self.request.spec.outputs or self._collector.layout.outputs)

    def is_cancelled(self) -> bool:
        return _is_cancelled(self.request)

    def get_response_sender(self) -> ResponseSender:
        collector, request = self._collector, self.request
        with collector.lock:  # The model's own thread may ask just as `execute` returns.
            if self.sender is None:
                channel = ResponseChannel(
                    self.job, LateResult(request, self.step), collector.config, collector.loop
                )
                cancelled = partial(_is_cancelled, request)
                self.sender = ResponseSender(channel, collector.convert, cancelled)
        return self.sender

    def set_release_flags(self, flags: int) -> None:
        sequences = self._collector.config.sequence_batching
        if flags == RELEASE_RESCHEDULE and not (sequences and sequences.iterative_sequence):
            raise TritonModelException(
                "Rescheduling a request needs sequence_batching { iterative_sequence: true }."
            )
        if self.step is not None:
            self.step.again = flags == RELEASE_RESCHEDULE

    def exec(self, decoupled: bool = False) -> Any:
        raise TritonModelException("To call a model, make a new pb_utils.InferenceRequest.")

    async_exec = exec


def _is_cancelled(request: Request) -> bool:
    return request.reply is None and request.number != 0  # Warm-ups and fillers have no caller.
