"""The protocol's protobuf messages, and inference requests and responses as those."""

from functools import cache
from typing import Any

from google.protobuf.message import DecodeError

from greenroom.server.frontend import LARGE_BYTES
from greenroom.server.kserve.calls import InferCall, Outputs, check_count, check_tensor, take_flag
from greenroom.server.kserve.tensors import (
    DATATYPES,
    datatype_of,
    from_raw,
    from_values,
    measure,
    to_raw,
)
from greenroom.server.limits import ServerLimits
from greenroom_actors.config.pbtxt.schema import add_schema, config_descriptor, message_class
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

SERVICE = "inference.GRPCInferenceService"


@cache
def message(name: str) -> Any:
    return message_class(_schema().message_types_by_name[name])


def parse(name: str, data: bytes) -> Any:
    try:
        return message(name).FromString(data)
    except DecodeError:
        raise InvalidRequest(f"The {len(data):,} bytes that came are not a {name}.") from None


@cache
def _schema() -> Any:
    """In a pool apart from the one that `tritonclient` fills."""
    return add_schema(config_descriptor().file.pool, "service_pb2")


def is_slow_to_read(request: Any, nbytes: int) -> bool:
    """Whether many elements may have to go through Python. Raw numbers need only a copy."""
    if nbytes <= LARGE_BYTES:
        return False
    check_count(request.inputs)
    return not request.raw_input_contents or any(t.datatype == "BYTES" for t in request.inputs)


def read_parameters(parameters: Any) -> dict[str, Any]:
    check_count(parameters)
    return {key: value for key in parameters for _, value in parameters[key].ListFields()}


def read_call(request: Any, limits: ServerLimits) -> tuple[InferCall, bool]:
    """The call, and whether a stream should mark its end with an empty response."""
    tensors, raws, requested = request.inputs, request.raw_input_contents, request.outputs
    check_count(tensors, requested)
    if raws and len(raws) != len(tensors):
        raise InvalidRequest(
            f"The request has {len(tensors)} inputs and {len(raws):,} raw_input_contents. Give "
            "one for each input, or none."
        )
    inputs: dict[str, Array] = {}
    # By index, since iterating over a protobuf list ends with an exception, which is slow.
    for index in range(len(tensors)):
        name = (tensor := tensors[index]).name
        check_tensor(name, inputs, tensor.parameters or ())
        if not raws:
            inputs[name] = _from_contents(tensor, limits)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidRequest(f"Input {name!r} needs contents or raw_input_contents, not both.")
        else:
            inputs[name] = from_raw(name, tensor.datatype, tensor.shape[:], raws[index], limits)
    outputs: list[str] = []
    for index in range(len(requested)):
        output = requested[index]
        check_tensor(output.name, outputs, output.parameters or ())
        outputs.append(output.name)
    parameters = read_parameters(request.parameters) if request.parameters else {}
    # Triton's C++ client sends this one with every call, streamed or not.
    marks_end = take_flag(parameters, "triton_enable_empty_final_response")
    return InferCall(request.id, inputs, outputs, parameters), marks_end


def write_reply(reply: Any, endpoint: Endpoint, request_id: str, outputs: Outputs) -> None:
    """Fill in a ModelInferResponse."""
    reply.model_name, reply.model_version = endpoint.model_name, str(endpoint.version)
    reply.id = request_id
    for name, array in outputs.items():
        reply.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        reply.raw_output_contents.append(to_raw(array))


def _from_contents(tensor: Any, limits: ServerLimits) -> Array:
    name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[:]
    _, count = measure(name, datatype, shape, limits)
    if (field := DATATYPES[datatype]) is None:
        raise InvalidRequest(f"Input {name!r} is {datatype}, which must be in raw_input_contents.")
    values = getattr(tensor.contents, field)
    if len(values) != count:
        raise InvalidRequest(
            f"Input {name!r} has the shape {shape}, which takes {count:,} values, but its "
            f"{field} has {len(values):,}."
        )
    return from_values(name, datatype, shape, values, limits)
