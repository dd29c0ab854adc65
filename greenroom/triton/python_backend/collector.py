"""Gives a model.py each request apart, as Triton does, and reads what it returns."""

import threading
from itertools import repeat
from typing import Any

from greenroom.triton.python_backend.requests import ReceivedRequest
from greenroom.triton.python_backend.senders import SenderScheduler
from greenroom.triton.python_backend.values import InferenceResponse, Tensor, from_triton
from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.collector.host import copy_failed
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.core.errors import Error, WrongReturn
from greenroom_actors.core.job import Job
from greenroom_actors.core.request import Request
from greenroom_actors.core.response import Response, respond
from greenroom_runtime.tensors.host import on_host, send_home


class RequestCollector(Collector):
    def __init__(self, layout: BatchLayout, scheduler: SenderScheduler) -> None:
        self.layout = layout
        self.scheduler = scheduler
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
            requests.append(ReceivedRequest(self, request, step, inputs))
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
        if isinstance(entry, InferenceResponse) and not self.scheduler.streams:
            return self.convert(received._request, entry)
        sender, step = received.get_response_sender(), received._step
        if entry is not None:
            how = "its response sender" if self.scheduler.streams else "an InferenceResponse"
            problem = (
                f"The model returned a {type(entry).__name__} for a request; answer with {how}."
            )
            sender.channel.close(WrongReturn(problem))
        if sender.channel.failure and not received._request.number:
            return sender.channel.failure  # A warm-up's results go to no scheduler.
        sender.rescheduled = step is not None and step.again
        return sender.channel
