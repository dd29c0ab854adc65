"""Tensors as the protocol writes them: raw bytes, or a list of values."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from math import prod
from struct import Struct
from struct import error as StructError
from typing import Any

import msgspec
import numpy as np

from greenroom.server.errors import TooLarge
from greenroom.server.frontend import LARGE_VALUES
from greenroom.server.limits import ServerLimits
from greenroom_actors.core.errors import InvalidRequest
from greenroom_runtime.tensors.dtypes import numpy_type, type_name
from greenroom_runtime.tensors.host import Array

MAX_RANK = 32
# Each datatype, with the field that holds its values in a gRPC message, if one does.
DATATYPES = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["FP16", "BF16"]),
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}

_FEW_VALUES = 256
_STRUCT_CODES = {
    **dict(zip(["UINT8", "UINT16", "UINT32", "UINT64", "FP32", "FP64"], "BHIQfd")),
    **dict(zip(["INT8", "INT16", "INT32", "INT64", "BOOL"], "bhiq?")),
}
_LENGTH = Struct("<I")  # In front of each BYTES element.
_VALUE_TYPES: dict[str, tuple[set[type], str]] = {
    "b": ({bool}, "true or false"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "O": ({str, bytes}, "strings"),
}
_NUMBERS: tuple[set[type], str] = {int, float}, "numbers"


def from_raw(
    name: str, datatype: str, shape: Sequence[int], raw: bytes, limits: ServerLimits
) -> Array:
    """Little-endian and row-major. The array borrows `raw`."""
    dtype, count = measure(name, datatype, shape, limits)
    if datatype == "BYTES":
        return _strings(_unpack_strings(name, count, raw)).reshape(shape)
    if len(raw) != count * dtype.itemsize:
        raise InvalidRequest(
            f"Input {name!r} is {datatype} {list(shape)}, which takes {count * dtype.itemsize:,} "
            f"bytes, but {len(raw):,} came."
        )
    if datatype == "BOOL":
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
    return np.ndarray(shape, dtype, raw)


def from_values(
    name: str, datatype: str, shape: Sequence[int], values: Sequence[Any], limits: ServerLimits
) -> Array:
    """From a flat or nested list. No value is rounded to a whole number, or wrapped to fit."""
    # For a few numbers, `struct` checks and converts in a fifth of NumPy's time.
    if len(values) <= _FEW_VALUES and len(shape) <= MAX_RANK and datatype in _STRUCT_CODES:
        dtype, allowed, packer = _packing(datatype, len(values))
        fits = len(values) <= limits.max_values and packer.size <= limits.max_tensor_bytes
        if fits and 0 < len(values) == prod(shape) and allowed.issuperset(map(type, values)):
            try:
                return np.ndarray(shape, dtype, packer.pack(*values))
            except (StructError, OverflowError, ValueError):
                pass  # The rest finds the words for it.
    flat = flattened(values)
    slices = (flat[at : at + LARGE_VALUES] for at in range(0, len(flat) or 1, LARGE_VALUES))
    return from_slices(name, datatype, shape, slices, limits)


def from_slices(
    name: str,
    datatype: str,
    shape: Sequence[int],
    slices: Iterable[Sequence[Any]],
    limits: ServerLimits,
) -> Array:
    """From one or more flat lists, none so long that converting it would keep the GIL for long."""
    dtype, count = measure(name, datatype, shape, limits)
    if count > limits.max_values:
        raise _too_many(name, limits)
    parts = [_converted(name, datatype, dtype, each) for each in slices]
    if len(flat := parts[0] if len(parts) == 1 else np.concatenate(parts)) != count:
        raise InvalidRequest(
            f"Input {name!r} has the shape {list(shape)}, which takes {count:,} values, but "
            f"{len(flat):,} came."
        )
    return flat.reshape(shape)


def _converted(name: str, datatype: str, dtype: np.dtype[Any], values: Sequence[Any]) -> Array:
    allowed, wanted = _VALUE_TYPES.get(dtype.kind, _NUMBERS)
    if not allowed.issuperset(map(type, values)):
        wrong = next(value for value in values if type(value) not in allowed)
        raise InvalidRequest(
            f"Input {name!r} is {datatype}, so its values must be {wanted}, not {wrong!r:.80}."
        )
    if datatype == "BYTES":
        return _strings([v.encode() if type(v) is str else v for v in values])
    try:
        with np.errstate(over="raise"):
            array = np.array(values, np.float32 if datatype == "BF16" else dtype)
    except (OverflowError, FloatingPointError):
        raise InvalidRequest(f"Input {name!r} has a value that {datatype} cannot hold.") from None
    return array.astype(dtype, copy=False)


def flattened(values: Sequence[Any]) -> Sequence[Any]:
    while values and type(values[0]) is list and set(map(type, values)) == {list}:
        values = list(chain.from_iterable(values))
    return values


def measure(
    name: str, datatype: str, shape: Sequence[int], limits: ServerLimits
) -> tuple[np.dtype[Any], int]:
    """A tensor's type and its number of elements, once they are known to be within the limits."""
    try:
        dtype = _dtype(datatype)
    except (ValueError, ImportError) as error:
        raise InvalidRequest(f"Input {name!r} cannot be used: {error}.") from None
    if len(shape) > MAX_RANK or (shape and min(shape) < 0):
        raise InvalidRequest(
            f"Input {name!r} needs a shape of up to {MAX_RANK} sizes, each 0 or more, not "
            f"{list(shape[: MAX_RANK + 1])}."
        )
    # An empty tensor is padded to its neighbours in a batch, so its other sizes still count.
    reach = (count := prod(shape)) or prod(filter(None, shape))
    if datatype == "BYTES":
        if reach > limits.max_values:
            raise _too_many(name, limits)
    elif reach * dtype.itemsize > limits.max_tensor_bytes:
        raise TooLarge(
            f"Input {name!r} is {datatype} {list(shape)}, which passes max_tensor_bytes "
            f"({limits.max_tensor_bytes:,}). Send less, or raise the limit."
        )
    return dtype, count


def to_raw(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    raw = bytearray()
    for item in array.flat:
        raw += _LENGTH.pack(len(item))
        raw += item
    return bytes(raw)


def is_slow_to_write(arrays: Iterable[Array], *, as_json: bool) -> bool:
    """Whether many elements must go through Python. Raw numbers need only a copy."""
    count = 0
    for array in arrays:
        if as_json or array.dtype.hasobject:
            count += array.size
    return count > LARGE_VALUES


def to_json(
    name: str, array: Array, encode: Callable[[list[Any]], bytes] = msgspec.json.encode
) -> msgspec.Raw:
    """A flat list of its values."""
    if array.size <= LARGE_VALUES:
        return msgspec.Raw(encode(to_values(name, array)))
    flat = array.ravel()
    slices = (flat[at : at + LARGE_VALUES] for at in range(0, flat.size, LARGE_VALUES))
    parts = [part for each in slices for part in (b",", encode(to_values(name, each))[1:-1])]
    return msgspec.Raw(b"".join([b"[", *parts[1:], b"]"]))


def to_values(name: str, array: Array) -> list[Any]:
    if not array.dtype.hasobject:
        return array.ravel().tolist()
    try:
        return [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        raise InvalidRequest(
            f"Output {name!r} holds bytes that are not UTF-8 text, so JSON cannot carry it. Ask "
            "the infer route for it as binary data."
        ) from None


def text_tensor(text: str | bytes) -> Array:
    return _strings([text.encode() if isinstance(text, str) else text])


@cache
def datatype_of(dtype: np.dtype[Any]) -> str:
    return type_name(dtype)


@cache
def _dtype(datatype: str) -> np.dtype[Any]:
    if datatype not in DATATYPES:
        raise ValueError(f"its datatype {datatype!r:.80} is not one of {', '.join(DATATYPES)}")
    return numpy_type(datatype)


@cache
def _packing(datatype: str, count: int) -> tuple[np.dtype[Any], set[type], Struct]:
    allowed, _ = _VALUE_TYPES.get((dtype := _dtype(datatype)).kind, _NUMBERS)
    return dtype, allowed, Struct(f"<{count}{_STRUCT_CODES[datatype]}")


def _strings(items: list[bytes]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def _unpack_strings(name: str, count: int, raw: bytes) -> list[bytes]:
    items: list[bytes] = []
    end, size = 0, len(raw)
    while len(items) < count and (start := end + _LENGTH.size) <= size:
        end = start + _LENGTH.unpack_from(raw, end)[0]
        items.append(raw[start:end])
    if len(items) != count or end != size:
        raise InvalidRequest(
            f"Input {name!r} is BYTES with {count:,} elements, each a 4-byte length and then its "
            f"bytes, but the {size:,} bytes that came do not divide that way."
        )
    return items


def _too_many(name: str, limits: ServerLimits) -> TooLarge:
    return TooLarge(
        f"Input {name!r} has more than {limits.max_values:,} values, which is max_values. Send "
        "less, send numbers as binary data, or raise the limit."
    )
