"""Gives a model.py each request apart, as Triton does, and reads its responses."""

from __future__ import annotations

from itertools import repeat
from typing import Any

from greenroom.triton.errors import from_code
from greenroom.triton.stub.triton_python_backend_utils.wire import (
    SEQUENCE_END,
    SEQUENCE_START,
    WireRequest,
    WireResponse,
    pack_tensor,
    unpack_array,
)
from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.collector.gather import make_batch_input
from greenroom_actors.collector.host import copy_failed
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.core.errors import Error, WrongReturn
from greenroom_actors.core.job import Job
from greenroom_actors.core.request import Options, Request
from greenroom_actors.core.response import Response, respond, respond_marked
from greenroom_runtime.tensors.host import on_host, send_home

_NO_OPTIONS = Options()


class RequestCollector(Collector):
    """It keeps nothing, so a model's instances share one."""

    def __init__(self, layout: BatchLayout) -> None:
        self._layout = layout
        self._outputs = tuple(layout.outputs)
        self._reshaped = {name for name, spec in layout.outputs.items() if spec.reshape is not None}

    def collect(self, job: Job) -> Collected:
        """Every request gets the batch inputs, which describe the whole batch."""
        layout, requests = self._layout, list[WireRequest]()
        of_batch = [
            pack_tensor(spec.target_name, make_batch_input(spec, job.payloads))
            for spec in layout.batch_inputs
        ]
        for request, payload, step in zip(job.requests, job.payloads, job.steps or repeat(None)):
            inputs = []
            for name, tensor in payload.items():
                array = on_host(tensor)
                if name in layout.reshaped:
                    array = array.reshape(layout.model_shape(name, array.shape))
                inputs.append(pack_tensor(name, array))
            given_id = (options := request.options or _NO_OPTIONS).given_id
            requests.append(
                (
                    inputs + of_batch,
                    "" if given_id is None else str(given_id),
                    step.sequence_id if step else 0,
                    step.start * SEQUENCE_START + step.end * SEQUENCE_END if step else 0,
                    options.timeout_ns // 1000,
                    options.parameters,
                    request.spec.outputs or self._outputs,
                )
            )
        return Collected(requests)

    def split(
        self, job: Job, collected: Collected, returned: Any, partial: bool
    ) -> tuple[list[Any], bool]:
        """`returned` has a result for each request already: some come through senders."""
        return returned, all(isinstance(result, Response) for result in returned)

    def convert(self, request: Request, response: WireResponse, is_last: bool) -> Response | Error:
        """As in Triton, outputs are not checked against the config, and may be left out."""
        tensors, error, parameters = response
        if error is not None:
            return from_code(*error)
        layout, spec = self._layout, request.spec
        made = respond(request)
        if parameters or is_last:
            made = respond_marked(request, parameters or {}, is_last)
        given = {tensor[0]: tensor for tensor in tensors}
        try:
            for name, key in layout.wanted(given, spec.outputs, True):
                array = unpack_array(*given[name][1:])
                if name in self._reshaped or key != name:
                    array = array.reshape(layout.check_output(name, array.dtype, array.shape))
                if key != name:  # State may also be an output, which is its caller's to change.
                    made[key] = array.copy()
                else:
                    made[key] = array if spec.home is None else send_home(array, spec.home)
        except WrongReturn as wrong:
            return WrongReturn(f"The model {wrong}")
        except Exception as failed:
            return copy_failed("An output", failed)
        return made
