"""The tensors, errors and responses that a model.py handles, under Triton's names."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from greenroom_runtime.tensors.dtypes import type_name
from greenroom_runtime.tensors.host import Array, as_tensor, on_host

from .wire import ErrorCode, Parameters, WireResponse, WireTensor, pack_tensor, unpack_array

# In the order of Triton's numbers for them, which start at 1.
TYPE_NAMES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
)
_ON_HOST = 1, 0  # DLPack's device type and number.


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = tuple(ErrorCode)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = tuple(ErrorCode)[4:]

    def __init__(self, message: object, code: int = ErrorCode.INTERNAL) -> None:
        self._message = message_text(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __str__(self) -> str:
        return self._message


class Tensor:
    """Always on the CPU."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if type(array) is not np.ndarray or array.dtype.char not in "?bBhHiIlLefd":
            array = _as_array(name, array)
        elif not array.dtype.isnative:
            array = on_host(as_tensor(array))
        self._name = name if type(name) is str and name else checked_name("A tensor's name", name)
        self._array = array

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> Tensor:
        name = checked_name("A tensor's name", name)
        try:
            array = _from_capsule(tensor) if type(tensor).__name__ == "PyCapsule" else tensor
            return Tensor(name, on_host(as_tensor(array)))
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise TritonModelException(f"Tensor {name!r} cannot be read: {error}.") from error

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return TYPE_NAMES.index(type_name(self._array.dtype)) + 1

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        from greenroom_runtime.tensors.gpu.dlpack import StridedView, make_capsule

        if self._array.dtype.hasobject:
            raise TritonModelException("DLPack does not support tensors with string type.")
        # A capsule cannot say that it is read-only.
        array = self._array = np.require(self._array, requirements=["C", "W"])
        view = StridedView(array.ctypes.data, array.dtype, array.shape, array.strides)
        return make_capsule(view, _ON_HOST, self)

    def __dlpack__(self, **_: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _ON_HOST


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._tensors = checked_tensors("output_tensors", output_tensors)
        self._error = error if error is None or type(error) is TritonError else TritonError(error)
        self._parameters = None if parameters is None else checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})

    def packed(self) -> WireResponse:
        if (error := self._error) is not None:
            return [], (error.message(), int(error.code())), None
        return pack_tensors(self._tensors), None, self._parameters


def pack_tensors(tensors: list[Tensor]) -> list[WireTensor]:
    return [pack_tensor(tensor.name(), tensor.as_numpy()) for tensor in tensors]


def unpack_tensors(packed: list[WireTensor]) -> list[Tensor]:
    return [Tensor(name, unpack_array(kind, shape, data)) for name, kind, shape, data in packed]


def unpack_response(packed: WireResponse) -> InferenceResponse:
    tensors, error, parameters = packed
    return InferenceResponse(unpack_tensors(tensors), error and TritonError(*error), parameters)


def checked_text(what: str, value: object) -> str:
    """Triton takes bytes wherever it takes text, and models pass it BYTES elements."""
    if not isinstance(value, str | bytes):
        raise TypeError(f"{what} must be a string, not {value!r:.80}.")
    return value.decode() if isinstance(value, bytes) else str(value)


def checked_name(what: str, value: object) -> str:
    if not (name := checked_text(what, value)):
        raise TritonModelException(f"{what} cannot be an empty string.")
    return name


def message_text(message: object) -> str:
    if message is None:
        raise TypeError("A message must be a string, not None.")
    return message.decode(errors="replace") if isinstance(message, bytes) else str(message)


def checked_tensors(what: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(given)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(
                f"{what} must be a list of pb_utils.Tensor, but holds a {type(tensor).__name__}."
            )
    return tensors


def checked_parameters(given: object) -> Parameters:
    """The errors are in Triton's words, since models pass them on to clients."""
    if not isinstance(given, dict):
        raise TritonModelException(f"Expect parameters to be a dict, got {type(given)}")
    for key, value in given.items():
        if not isinstance(key, str):
            raise TritonModelException(
                f"Expect parameters keys to have type str, found type {type(key)}"
            )
        if not isinstance(value, bool | int | str):
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, found type {type(value)}"
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise TritonModelException(f"The parameter {key!r} is {value}, which passes 64 bits.")
    plain: Parameters = json.loads(json.dumps(given, ensure_ascii=False).encode(errors="replace"))
    return plain


def _from_capsule(capsule: object) -> Array:
    from greenroom_runtime.tensors.gpu.dlpack import HOST, array_at, device_type, read_capsule

    if device_type(capsule) != HOST:
        # A capsule does not say which stream writes it, so a copy could not wait for that.
        raise ValueError("it is on a GPU, so pass from_dlpack the tensor itself, not a capsule")
    return array_at(read_capsule(capsule), capsule)


def _as_array(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(
            f"Tensor {name!r} needs a NumPy array, not a {type(value).__name__}. Convert it, or "
            "use Tensor.from_dlpack."
        )
    array = np.asarray(value)
    if array.dtype.hasobject:  # Triton writes any other object as its text.
        items = [item if isinstance(item, bytes | bytearray) else str(item) for item in array.flat]
        array = np.array(items, object).reshape(array.shape)
    try:
        return on_host(as_tensor(array))
    except (TypeError, ValueError) as error:
        raise TritonModelException(f"Tensor {name!r} cannot be used: {error}.") from None
