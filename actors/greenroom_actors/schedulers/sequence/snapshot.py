"""A sequence's state as bytes. docs/reference/formats.md describes the format."""

import zlib
from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from greenroom_actors.config import State
from greenroom_actors.config.sequences import fits
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import Signature
from greenroom_actors.schedulers.sequence.initial_state import MAX_STATE_BYTES
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.dtypes import describe, numpy_type, type_name
from greenroom_runtime.tensors.host import (
    Array,
    Home,
    Tensor,
    as_bytes,
    as_tensor,
    home_of,
    on_host,
    send_home,
)

FORMAT_VERSION = 1
MAX_DEPTH = 32

_MAGIC = b"greenroom sequence\n"
_HEADER_BYTES = len(_MAGIC) + 8


class _Tensor(Struct, tag="tensor"):
    data_type: str
    shape: list[int]
    data: bytes | list[bytes]
    kind: Literal["array", "scalar", "torch"] = "array"


class _Bytes(Struct, tag="bytes"):
    data: bytes


class _Items(Struct, tag="items"):
    kind: Literal["list", "tuple", "set", "dict"]
    items: "list[_Value]"  # A dict's keys and values alternate.


_Value = None | bool | int | float | str | _Bytes | _Tensor | _Items


class _Body(Struct):
    tensors: dict[str, _Tensor]
    state: _Items
    inputs: list[tuple[str, str, tuple[int, ...]]]
    shape_values: tuple[tuple[str, tuple[int, ...]], ...]


class Snapshot(Struct, frozen=True):
    """`tensors` is the implicit state, with no batch dimension; `state` is the state dict."""

    tensors: dict[str, Array]
    state: dict[Any, Any]
    # The last step's inputs, in whose likeness a last step with no rows is made.
    signature: Signature = ()
    shape_values: tuple[tuple[str, tuple[int, ...]], ...] = ()

    def check(self, specs: Sequence[State]) -> None:
        if self.tensors.keys() != (names := {spec.input_name for spec in specs}):
            raise InvalidRequest(
                f"The snapshot holds the implicit state {sorted(self.tensors)}, but this model's "
                f"is {sorted(names)}."
            )
        for spec in specs:
            tensor = self.tensors[spec.input_name]
            if describe(tensor.dtype) != spec.data_type or not fits(tensor.shape, spec.dims):
                raise InvalidRequest(
                    f"The snapshot's state {spec.input_name!r} is {describe(tensor.dtype)} of "
                    f"shape {list(tensor.shape)}, but this model's is {spec.data_type} of shape "
                    f"{list(spec.dims)}."
                )


def encode(snapshot: Snapshot) -> bytes:
    """Raises InvalidRequest for a value that the format cannot hold."""
    try:
        tensors = {name: _pack_tensor(tensor) for name, tensor in snapshot.tensors.items()}
        inputs = [(name, type_name(dtype), shape) for name, dtype, shape in snapshot.signature]
        packed = _Body(tensors, _pack(snapshot.state, 0), inputs, snapshot.shape_values)
        body = msgspec.msgpack.encode(packed)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(
            f"The sequence's state cannot be saved: {error}. A snapshot holds None, bool, 64-bit "
            "int, float, str, bytes, arrays and tensors, in lists, tuples, sets and dicts."
        ) from None
    numbers = (number.to_bytes(4, "little") for number in (FORMAT_VERSION, zlib.crc32(body)))
    return b"".join([_MAGIC, *numbers, body])


def decode(data: object) -> Snapshot:
    """Raises InvalidRequest. Decoding runs no code from the data."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidRequest(f"A snapshot is bytes, not a {type(data).__name__}.")
    data = bytes(data)
    if not data.startswith(_MAGIC) or len(data) < _HEADER_BYTES:
        raise InvalidRequest(
            "This is not a sequence snapshot. Pass the bytes that snapshot() gave, and store them "
            "in binary mode."
        )
    version, checksum = map(int, np.frombuffer(data, "<u4", 2, len(_MAGIC)))
    if version != FORMAT_VERSION:
        raise InvalidRequest(
            f"The snapshot has format version {version}, and this greenroom reads version "
            f"{FORMAT_VERSION}. Upgrade greenroom."
        )
    if zlib.crc32(body := data[_HEADER_BYTES:]) != checksum:
        raise InvalidRequest("The snapshot is damaged or cut short: its checksum does not match.")
    try:
        decoded = msgspec.msgpack.decode(body, type=_Body)
        tensors = {n: _unpack_array(t) for n, t in decoded.tensors.items()}
        signature = tuple((n, numpy_type(type_name(t)), shape) for n, t, shape in decoded.inputs)
        sizes, values = {name: shape for name, _, shape in signature}, decoded.shape_values
        if any(min(s, default=0) < 0 or prod(s) > MAX_STATE_BYTES for s in sizes.values()) or any(
            name not in sizes or prod(sizes[name]) != len(items) for name, items in values
        ):
            raise ValueError("its last step has impossible shapes")
        return Snapshot(tensors, dict(_unpack(decoded.state)), signature, values)
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The snapshot is damaged: {error}.") from None


def _pack(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return _Bytes(value)
    if type(value) in (list, tuple, set, dict):
        items = [part for pair in value.items() for part in pair] if type(value) is dict else value
        return _Items(type(value).__name__, [_pack(item, depth + 1) for item in items])  # type: ignore[arg-type]
    home = home_of(value)
    numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "SUT"
    if not numeric and not (home and home.library == "torch"):
        raise TypeError(f"it holds a {type(value).__name__}")
    packed = _pack_tensor(as_tensor(value))
    packed.kind = "torch" if home else "scalar" if isinstance(value, np.generic) else "array"
    return packed


def _pack_tensor(tensor: Tensor) -> _Tensor:
    array = on_host(tensor)
    data = array.ravel().tolist() if array.dtype.hasobject else as_bytes(array).tobytes()
    return _Tensor(type_name(array.dtype), list(array.shape), data)


def _unpack(value: Any) -> Any:
    if isinstance(value, _Items):
        items = [_unpack(item) for item in value.items]
        if value.kind == "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        return {"list": list, "tuple": tuple, "set": set}[value.kind](items)
    if isinstance(value, _Bytes):
        return value.data
    if not isinstance(value, _Tensor):
        return value
    array = _unpack_array(value)
    if value.kind == "torch":
        require("torch", extra="torch", needed_for="A snapshot that holds torch tensors")
        return send_home(array, Home("torch"))
    return array[()] if value.kind == "scalar" else array


def _unpack_array(packed: _Tensor) -> Array:
    dtype = numpy_type(type_name(packed.data_type))
    size = 1 if dtype.hasobject else dtype.itemsize
    matches = isinstance(packed.data, list) == dtype.hasobject and min(packed.shape, default=0) >= 0
    if not matches or len(packed.data) != prod(packed.shape) * size:
        raise ValueError(f"a tensor's data does not match its shape {packed.shape}")
    if isinstance(packed.data, list):
        return np.array(packed.data, object).reshape(packed.shape)
    return np.frombuffer(packed.data, dtype).reshape(packed.shape).copy()
