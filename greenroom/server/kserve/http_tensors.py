"""The infer route's bodies: JSON, which binary tensors may follow."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from greenroom.server.frontend import LARGE_BYTES
from greenroom.server.http.json_text import parse_json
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
    take_whole,
)
from greenroom.server.kserve.models import ServedModel
from greenroom.server.kserve.tensors import (
    datatype_of,
    from_raw,
    from_slices,
    from_values,
    measure,
    to_json,
    to_raw,
)
from greenroom.server.limits import ServerLimits
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

JSON_LENGTH = b"inference-header-content-length"

_LEADING_ID = re.compile(rb'\{"id": ?"([\w.:-]*)"')


class _JsonInput(Struct, gc=False):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None


class _JsonOutput(Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _JsonRequest(Struct, gc=False):
    inputs: list[_JsonInput]
    id: str | None = None
    outputs: list[_JsonOutput] | None = None
    parameters: dict[str, Any] | None = None


class _UnparsedInput(_JsonInput):
    data: msgspec.Raw = None  # type: ignore[assignment]


class _LargeJsonRequest(_JsonRequest):
    """Its data stays as text, to be parsed a slice at a time."""

    inputs: list[_UnparsedInput]  # type: ignore[assignment]


_REQUEST = msgspec.json.Decoder(_JsonRequest)
_LARGE_REQUEST = msgspec.json.Decoder(_LargeJsonRequest)
_VALUES: msgspec.json.Decoder[list[Any] | None] = msgspec.json.Decoder(list[Any] | None)
_encode = msgspec.json.Encoder().encode

_Key = tuple[bytes, int, bool]  # The JSON after any id, the bytes after it, and if it had no id.
Binary = bool | dict[str, bool]  # Whether outputs go back as raw bytes: all of them, or by name.


class CallReader:
    """A client with binary tensors repeats its JSON, so each text is parsed and checked once."""

    def __init__(self, limits: ServerLimits) -> None:
        self._limits = limits
        self._cache: dict[_Key, CallTemplate] = {}

    def read(self, body: bytes, json_length: bytes | None) -> tuple[InferCall, Binary]:
        offset = len(body) if json_length is None else _json_length(json_length, len(body))
        if offset == len(body) or offset > MAX_TEMPLATE_BYTES:
            return _read_call(body, offset, self._limits)
        leading = _LEADING_ID.match(body, 0, offset)
        key = body[leading.end() if leading else 0 : offset], len(body) - offset, not leading
        request_id = leading[1].decode() if leading else ""
        if (cached := self._cache.get(key)) is None:
            call, binary = _read_call(body, offset, self._limits)
            # Not if the text may hold another id, or some of the data.
            if b'"id"' not in key[0] and b'"data"' not in key[0] and b"\\" not in key[0]:
                remember(self._cache, key, call, binary)
            return call, binary
        inputs: dict[str, Array] = {}
        for name, shape, dtype, size in cached.inputs:
            inputs[name] = np.ndarray(shape, dtype, body[offset : (offset := offset + size)])
        call = InferCall(request_id, inputs, cached.outputs, cached.parameters.copy())
        return call, cached.reply_form


def _read_call(body: bytes, offset: int, limits: ServerLimits) -> tuple[InferCall, Binary]:
    text = body[:offset]
    sliced = offset > LARGE_BYTES and not _contains(text, b"NaN", b"Infinity")
    decoder: msgspec.json.Decoder[Any] = _LARGE_REQUEST if sliced else _REQUEST
    request: _JsonRequest = parse_json(text, decoder, limits, tensors=True)
    parameters, requested = request.parameters or {}, request.outputs or ()
    check_count(request.inputs, requested, parameters)
    call, names = InferCall(request.id or "", {}, [], parameters), set[str]()
    inputs = call.inputs
    for tensor in request.inputs:
        name, own = tensor.name, tensor.parameters or {}
        check_name(name, names)
        data: Any = tensor.data
        if is_binary := "binary_data_size" in own:
            size = take_whole(own, "binary_data_size")
        if sliced and data is not None:
            data = _parse_data(bytes(data), limits)
        is_shared = bool(own) and call.take_input(name, tensor.datatype, tensor.shape, own)
        if is_binary + is_shared + (data is not None) != 1:
            raise InvalidRequest(
                f"Input {name!r} needs data or binary_data_size or shared_memory_region, and only "
                "one of them."
            )
        if is_shared:
            continue
        if data is not None:
            convert = from_values if isinstance(data, list) else from_slices
            inputs[name] = convert(name, tensor.datatype, tensor.shape, data, limits)
            continue
        if size > len(body) - offset:
            raise InvalidRequest(
                f"Input {name!r} has a binary_data_size of {size:,}, but only "
                f"{len(body) - offset:,} bytes of the body are left. The header "
                "Inference-Header-Content-Length must give the length of the JSON."
            )
        raw = body[offset : offset + size]  # A copy, which is aligned wherever it began.
        inputs[name] = from_raw(name, tensor.datatype, tensor.shape, raw, limits)
        offset += size
    if offset != len(body):
        raise InvalidRequest(f"The last {len(body) - offset:,} bytes belong to no input.")
    all_binary = bool(parameters) and take_flag(parameters, "binary_data_output")
    binary: dict[str, bool] = {}
    if not requested:
        return call, all_binary
    names.clear()
    for output in requested:
        check_name(output.name, names)
        binary[output.name] = take_flag(own := output.parameters or {}, "binary_data", all_binary)
        if own:
            call.take_output(output.name, own)
        call.outputs.append(output.name)
    return call, binary


def _contains(text: bytes, *words: bytes) -> bool:
    """A piece at a time, since one search holds the GIL until it ends."""
    starts, reach = range(0, len(text), LARGE_BYTES), LARGE_BYTES + max(map(len, words))
    return any(text.find(word, at, at + reach) >= 0 for at in starts for word in words)


def read_raw_call(model: ServedModel, body: bytes) -> tuple[InferCall, Binary]:
    """A body with no JSON is one row of the model's only input. Its size gives its shape."""
    specs = model.config.inputs
    if len(specs) != 1 or (shape := model.shape(specs[0], rows=1)).count(-1) > 1:
        raise InvalidRequest(
            "Raw request must only have 1 input, with one variable dimension at most, and model "
            f"{model.endpoint.model_name!r} has {[list(spec.dims) for spec in specs]}. Send JSON "
            "ahead of the data."
        )
    name, datatype = specs[0].name, specs[0].data_type
    fixed = [1 if size == -1 else size for size in shape]
    if datatype == "BYTES":
        array = from_values(name, datatype, fixed, [body], model.limits)
    else:
        dtype, count = measure(name, datatype, fixed, model.limits)
        variable = len(body) // (count * dtype.itemsize or 1)
        shape = [variable if size == -1 else size for size in shape]
        array = from_raw(name, datatype, shape, body, model.limits)
    return InferCall("", {name: array}, [], {}), True


def _parse_data(text: bytes, limits: ServerLimits) -> list[Any] | Iterator[list[Any]] | None:
    """A long list of numbers comes in flat slices. Anything else is parsed whole."""
    if len(text) <= LARGE_BYTES or _contains(text, b'"', b"{", b"[]"):
        return parse_json(text, _VALUES, limits, tensors=True)

    def slices() -> Iterator[list[Any]]:
        start = 0
        while start < len(text):
            end = text.find(b",", start + LARGE_BYTES) + 1 or len(text) + 1
            piece = b"[%b]" % text[start : end - 1].translate(None, b"[]")
            values = parse_json(piece, _VALUES, limits, tensors=True)
            yield values or []
            start = end

    return slices()


def write_reply(
    endpoint: Endpoint, call: InferCall, outputs: Outputs, binary: Binary
) -> list[bytes]:
    """The JSON, and then each raw tensor."""
    pieces, described = [b""], []
    for name, array in outputs.items():
        entry: dict[str, Any] = {
            "name": name,
            "datatype": datatype_of(array.dtype),
            "shape": array.shape,
        }
        if call.options and (part := call.shared_output(name)):
            entry["parameters"] = part.parameters()
        elif binary if isinstance(binary, bool) else binary.get(name):
            pieces.append(raw := to_raw(array))
            entry["parameters"] = {"binary_data_size": len(raw)}
        else:
            entry["data"] = to_json(name, array, _encode_values)
        described.append(entry)
    reply: dict[str, Any] = {
        "model_name": endpoint.model_name,
        "model_version": str(endpoint.version),
        "outputs": described,
    }
    if call.id:
        reply["id"] = call.id
    if parameters := parameters_of(outputs):
        reply["parameters"] = parameters
    pieces[0] = _encode(reply)
    return pieces


def _encode_values(values: list[Any]) -> bytes:
    """With NaN and Infinity, as Triton has them. Strict JSON turns those into null, in silence."""
    if b"n" in (text := _encode(values)) and type(values[0]) is float:
        return json.dumps(values).encode()
    return text


def is_slow_to_read(body: bytes, json_length: bytes | None) -> bool:
    """Whether many elements may have to go through Python. Raw numbers need only a copy."""
    if len(body) <= LARGE_BYTES:
        return False
    offset = len(body) if json_length is None else _json_length(json_length, len(body))
    return offset > LARGE_BYTES or b"BYTES" in body[:offset] or b"\\" in body[:offset]


def _json_length(header: bytes, body_length: int) -> int:
    if not (header.isdigit() and len(header) < 20 and 0 < (length := int(header)) <= body_length):
        raise InvalidRequest(
            f"Inference-Header-Content-Length must be the length of the JSON, from 0 to the "
            f"body's {body_length:,} bytes, not {header.decode('latin-1')!r:.80}."
        )
    return length
