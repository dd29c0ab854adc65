"""Every kind of model, as the protocol sees it: named tensors in, and named tensors out."""

from collections.abc import AsyncGenerator, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from greenroom.api.streaming import streaming
from greenroom.api.tensor import ModelHandle
from greenroom.server.kserve.calls import (
    InferCall,
    Outputs,
    custom_parameters,
    take_scheduling,
    take_sequence,
)
from greenroom.server.limits import ServerLimits
from greenroom.triton.errors import for_failed_request
from greenroom_actors.collector.validate import check_output_names
from greenroom_actors.config import Input, ModelConfig, Output
from greenroom_actors.config.export import triton_config
from greenroom_actors.core.errors import Error, InvalidRequest
from greenroom_actors.core.request import MAX_ID_LENGTH, Options, Request, make_options
from greenroom_actors.endpoint.actor import Endpoint

Document = dict[str, Any]

_ONLY_ID = {"request_id"}


class ServedModel:
    """One version of a model, for the length of one call."""

    def __init__(self, endpoint: Endpoint, handle: Any, limits: ServerLimits) -> None:
        self.endpoint = endpoint
        self.limits = limits
        self._handle = handle

    @property
    def config(self) -> ModelConfig:
        return self.endpoint.scheduler.config

    @property
    def decoupled(self) -> bool:
        return self.endpoint.scheduler.streams

    async def infer(self, call: InferCall) -> Outputs:
        raise NotImplementedError

    async def stream(self, call: InferCall) -> AsyncGenerator[tuple[Outputs, bool], None]:
        """Each response, and whether it is known to be the last."""
        yield await self.infer(call), True

    def shape(self, spec: Input | Output, rows: int) -> list[int]:
        """Its dims as a client sees them: after the rows, where it has those."""
        has_rows = self.config.max_batch_size and not spec.is_shape_tensor
        return [rows, *spec.dims] if has_rows else [*spec.dims]

    def metadata(self, versions: list[int]) -> Document:
        def described(specs: Sequence[Input | Output]) -> list[Document]:
            return [
                {"name": spec.name, "datatype": spec.data_type, "shape": self.shape(spec, -1)}
                for spec in specs
            ]

        config = self.triton_config()
        return {
            "name": self.endpoint.model_name,
            "versions": [str(version) for version in versions],
            "platform": config["platform"] or config["backend"] or "greenroom",
            "inputs": described(self.config.inputs),
            "outputs": described(self.config.outputs),
        }

    def triton_config(self) -> Document:
        policy = {"model_transaction_policy": {"decoupled": self.decoupled}}
        return triton_config(self.config, self.endpoint.model_name) | policy


class ServedTensors(ServedModel):
    _handle: ModelHandle

    async def infer(self, call: InferCall) -> Outputs:
        endpoint = self.endpoint
        if endpoint.scheduler.streams:
            raise InvalidRequest(
                f"Model {endpoint.model_name!r} is decoupled: it may answer many times. Call it "
                "through gRPC's ModelStreamInfer, or the generate_stream route."
            )
        # Where the config names no outputs, only the reply can show that a name is wrong.
        picked = () if endpoint.scheduler.config.outputs else tuple(call.outputs)
        if picked:
            call.outputs = []
        request = self._submit(call, stream=False)
        try:
            outputs: Outputs = await request.reply  # type: ignore[misc]
        except BaseException as error:
            endpoint.abandon(request)
            if isinstance(error, Error):
                raise for_failed_request(error, endpoint)  # noqa: B904 - it keeps the cause
            raise
        if picked:
            check_output_names(picked, list(outputs))
            kept = {name: outputs[name] for name in picked}
            outputs.clear()
            outputs.update(kept)
        return outputs

    async def stream(self, call: InferCall) -> AsyncGenerator[tuple[Outputs, bool], None]:
        if not self.decoupled:
            yield await self.infer(call), True
            return
        async with streaming(self.endpoint, partial(self._submit, call, stream=True)) as responses:
            async for response in responses:
                yield response, response.is_last

    def _submit(self, call: InferCall, *, stream: bool) -> Request:
        try:
            return self._admit(call, stream)
        except Error as error:
            raise for_failed_request(error, self.endpoint, call.inputs) from None

    def _admit(self, call: InferCall, stream: bool) -> Request:
        scheduler, parameters = self.endpoint.scheduler, call.parameters
        given = take_scheduling(call, self.endpoint)
        # Asking for all by name is asking for all, which the collector does more quickly.
        if call.outputs and call.outputs != [spec.name for spec in scheduler.config.outputs]:
            given["outputs"] = call.outputs
        if parameters:
            take_sequence(parameters, given)
        if not (parameters or stream) and given.keys() <= _ONLY_ID:
            if given or not call.id:
                return scheduler.submit(call.inputs, Options(call.id) if given else None)
            options = Options()
        else:
            options = make_options(**given, stream=stream)
        if options.request_id is None and 0 < len(call.id) <= MAX_ID_LENGTH:
            options = replace(options, caller_id=call.id)
        if parameters:
            text = custom_parameters(parameters)
            options = replace(options, parameters=text.decode(), cache_salt=sha256(text).digest())
            if scheduler.config.backend != "python" and not scheduler.config.ensemble_scheduling:
                scheduler.warn_once("is not a model.py, so it ignores custom request parameters")
        return self._handle.submit(call.inputs, options)
