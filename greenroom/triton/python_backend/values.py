"""The tensors, errors and responses that a model.py handles, under Triton's names."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from greenroom_actors.core.errors import (
    Error,
    InvalidRequest,
    ModelError,
    NotLoaded,
    QueueFull,
    QueueTimeout,
    Unavailable,
)
from greenroom_runtime.tensors.dtypes import type_name
from greenroom_runtime.tensors.host import Array, as_tensor, on_host

# In the order of Triton's numbers for them, which start at 1.
TYPE_NAMES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
)


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = range(4)
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(4, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message = str(message)
        self._code = code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message


_ERRORS: dict[int, type[Error]] = {
    TritonError.NOT_FOUND: NotLoaded,
    TritonError.INVALID_ARG: InvalidRequest,
    TritonError.UNSUPPORTED: InvalidRequest,
    TritonError.ALREADY_EXISTS: InvalidRequest,
    TritonError.UNAVAILABLE: Unavailable,
}


def from_triton(error: TritonError) -> Error:
    return _ERRORS.get(error.code(), ModelError)(error.message())


def to_triton(error: Error) -> TritonError:
    if isinstance(error, QueueFull | QueueTimeout):
        return TritonError(str(error), TritonError.UNAVAILABLE)
    codes = (code for code, kind in _ERRORS.items() if isinstance(error, kind))
    return TritonError(str(error), next(codes, TritonError.INTERNAL))


class Tensor:
    """Always on the CPU."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if type(array) is not np.ndarray or array.dtype.char not in "?bBhHiIlLefd":
            array = _as_array(name, array)
        self._name = name
        self._array = array

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> Tensor:
        try:
            if not hasattr(tensor, "__dlpack__"):
                tensor = np.from_dlpack(_Capsule(tensor))
            return Tensor(name, on_host(as_tensor(tensor)))
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise TritonModelException(
                f"Tensor {name!r} cannot be read: {error}. For BF16 or a GPU, pass from_dlpack the "
                "tensor itself, not a capsule."
            ) from error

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
        # A capsule cannot say that it is read-only, so NumPy will not make one of such an array.
        return (self._array if self._array.flags.writeable else self._array.copy()).__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class InferenceResponse:
    __slots__ = ("_error", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | str | None = None,
        parameters: Any = None,
    ) -> None:
        if parameters:
            raise TritonModelException(
                "greenroom's responses carry no parameters. Return them as an output tensor."
            )
        self._tensors = checked_tensors("output_tensors", output_tensors or ())
        self._error = (
            error if error is None or type(error) is TritonError else TritonError(str(error))
        )

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps({})


def checked_tensors(what: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(given)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(
                f"{what} must be a list of pb_utils.Tensor, but holds a {type(tensor).__name__}."
            )
    return tensors


class _Capsule:
    """NumPy takes DLPack only from an object."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def _as_array(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray | np.generic):
        raise TritonModelException(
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
