"""The protocol's protobuf messages, and inference requests and responses as those."""

import asyncio
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from greenroom.server.errors import TooLarge
from greenroom.server.frontend import LARGE_BYTES
from greenroom.server.kserve.calls import (
    MAX_TEMPLATE_BYTES,
    CallTemplate,
    InferCall,
    Outputs,
    check_count,
    check_name,
    parameters_of,
    remember,
    take_flag,
)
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

_MAX_MESSAGES = 2**14
_FIELDS_IN_A_TURN = 2**11
_WIRE_BYTES = {0: 0, 1: 8, 5: 4}  # After the tag, or after a varint.
_CONTINUING = bytes(range(128, 256))
_PACKED = object()
_MAX_PARTS = 1024
_ID, _RAW_OUTPUT_CONTENTS = 3, 6  # Fields of ModelInferResponse.
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
_NO_LARGER_ONCE_PARSED = {
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
}


@cache
def message(name: str) -> Any:
    return message_class(_schema().message_types_by_name[name])


def parse(kind: Any, data: bytes) -> Any:
    """For large `data`, call `count_fields` first."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _malformed(kind, data) from None


async def count_fields(kind: Any, data: bytes, limits: ServerLimits) -> None:
    """Refuse a message that has too many parts, since each takes many times its size once parsed.

    It walks the wire format, and lets the loop turn as it goes.
    """
    offset = values = messages = work = 0
    inside = [(len(data), _field_kinds(kind.DESCRIPTOR))]  # Each open message's end and fields.
    while offset < len(data):
        while offset >= inside[-1][0]:
            inside.pop()
        try:
            tag, offset = _varint(data, offset)
            if (wire_type := tag & 7) in (0, 2):
                size, offset = _varint(data, offset)
            if wire_type != 2:
                size = _WIRE_BYTES[wire_type]
        except LookupError:
            raise _malformed(kind, data) from None
        field, end = inside[-1][1].get(tag), offset + size
        if end > inside[-1][0]:
            raise _malformed(kind, data)
        if field is None:
            values += 1
        elif field is _PACKED:
            for start in range(offset, end, LARGE_BYTES):  # A number ends at a byte below 128.
                piece = data[start : min(start + LARGE_BYTES, end)]
                values += len(piece.translate(None, _CONTINUING))
                work += len(piece) // 256
                if work >= _FIELDS_IN_A_TURN:
                    work = await asyncio.sleep(0, 0)
        else:
            messages += 1
            inside.append((end, _field_kinds(field)))
            end = offset
        if values > limits.max_values + _MAX_MESSAGES or messages > _MAX_MESSAGES:
            raise TooLarge(
                f"The message holds more than {limits.max_values:,} values, which is max_values, "
                f"or more than {_MAX_MESSAGES:,} tensors and parameters. Send less, or use "
                "raw_input_contents."
            )
        offset = end
        if (work := work + 1) >= _FIELDS_IN_A_TURN:
            work = await asyncio.sleep(0, 0)


@cache
def _field_kinds(descriptor: Any) -> dict[int, Any]:
    """By the tag of its form with a length: a field's message type, or _PACKED for varints."""
    return {
        field.number << 3 | 2: field.message_type or _PACKED
        for field in descriptor.fields
        if field.type not in _NO_LARGER_ONCE_PARSED
    }


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    """Its value, and the offset after it. Raises IndexError if it does not end."""
    if (value := data[offset]) < 128:
        return value, offset + 1
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, offset + index + 1
    raise IndexError


def _malformed(kind: Any, data: bytes) -> InvalidRequest:
    return InvalidRequest(f"The {len(data):,} bytes that came are not a {kind.DESCRIPTOR.name}.")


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
    parameters = read_parameters(request.parameters) if request.parameters else {}
    call, names, raws_used = InferCall(request.id, {}, [], parameters), set[str](), 0
    # By index, since iterating over a protobuf list ends with an exception, which is slow.
    for index in range(len(tensors)):
        check_name(name := (tensor := tensors[index]).name, names)
        if tensor.parameters and call.take_input(
            name, tensor.datatype, tensor.shape[:], read_parameters(tensor.parameters)
        ):
            continue
        if not raws:
            call.inputs[name] = _from_contents(tensor, limits)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidRequest(
                "contents field must not be specified when using raw_input_contents for "
                f"{name!r} for model {request.model_name!r}."
            )
        elif (raws_used := raws_used + 1) <= len(raws):
            raw = raws[raws_used - 1]
            call.inputs[name] = from_raw(name, tensor.datatype, tensor.shape[:], raw, limits)
    if raws_used != len(raws):
        raise InvalidRequest(
            f"The request has {raws_used} inputs outside shared memory, and {len(raws):,} "
            "raw_input_contents. Give one for each of those, or none."
        )
    names.clear()
    for index in range(len(requested)):
        check_name(name := (output := requested[index]).name, names)
        if output.parameters:
            call.take_output(name, read_parameters(output.parameters))
        call.outputs.append(name)
    # Triton's C++ client sends this one with every call, streamed or not.
    return call, take_flag(parameters, "triton_enable_empty_final_response")


class MessageReader:
    """A client repeats all of a request but its id and raw data, so that is checked once."""

    def __init__(self, limits: ServerLimits) -> None:
        self._limits = limits
        self._kind = message("ModelInferRequest")
        self._templates: dict[tuple[Any, ...], CallTemplate] = {}

    def read(self, request: Any, data: bytes) -> tuple[InferCall, bool]:
        """As `read_call`. `request` was parsed from `data`, and is used up."""
        if len(data) > LARGE_BYTES or not (raws := request.raw_input_contents[:]):
            return read_call(request, self._limits)
        request_id, request.id = request.id, ""
        request.ClearField("raw_input_contents")
        key = (rest := request.SerializeToString()), *map(len, raws)
        if (known := self._templates.get(key)) is None:
            call, marks_end = read_call(parse(self._kind, data), self._limits)
            if len(rest) <= MAX_TEMPLATE_BYTES:
                remember(self._templates, key, call, marks_end)
            return call, marks_end
        inputs: dict[str, Array] = {}
        for (name, shape, dtype, _), raw in zip(known.inputs, raws):
            inputs[name] = np.ndarray(shape, dtype, raw)
        call = InferCall(request_id, inputs, known.outputs, known.parameters.copy())
        return call, known.reply_form


def write_reply(endpoint: Endpoint, call: InferCall, outputs: Outputs) -> bytes:
    """A ModelInferResponse. Joined messages merge, so its parts are serialized apart, and once."""
    pieces = [_model_part(endpoint.model_name, endpoint.version)]
    if call.id:
        pieces += field_start(_ID, len(text := call.id.encode())), text
    if parameters := parameters_of(outputs):
        _write_parameters((reply := message("ModelInferResponse")()).parameters, parameters)
        pieces.append(reply.SerializeToString())
    for name, array in outputs.items():
        if call.options and (part := call.shared_output(name)):
            raw, shared = b"", tuple(part.parameters().items())
        else:
            raw, shared = to_raw(array), ()
        pieces += _output_part(name, array.dtype, array.shape, shared, len(raw)), raw
    return b"".join(pieces)


def field_start(number: int, length: int) -> bytes:
    """What comes before a field of that many bytes. `number` is below 16."""
    start = [number << 3 | 2]
    while length > 127:
        start.append(length & 127 | 128)
        length >>= 7
    return bytes([*start, length])


@lru_cache(_MAX_PARTS)
def _model_part(name: str, version: int) -> bytes:
    reply = message("ModelInferResponse")(model_name=name, model_version=str(version))
    return bytes(reply.SerializeToString())


@lru_cache(_MAX_PARTS)
def _output_part(
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    parameters: tuple[Any, ...],
    nbytes: int,
) -> bytes:
    """All but its raw contents, which follow."""
    reply = message("ModelInferResponse")()
    tensor = reply.outputs.add(name=name, datatype=datatype_of(dtype), shape=shape)
    _write_parameters(tensor.parameters, dict(parameters))
    return bytes(reply.SerializeToString()) + field_start(_RAW_OUTPUT_CONTENTS, nbytes)


def _write_parameters(written: Any, parameters: Mapping[str, bool | int | str]) -> None:
    for key, value in parameters.items():
        setattr(written[key], _PARAMETER_FIELDS[type(value)], value)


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
