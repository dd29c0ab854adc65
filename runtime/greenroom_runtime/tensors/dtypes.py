"""Triton's data type names and their NumPy types."""

from typing import Any

import numpy as np

from greenroom_runtime.extras import require

_NUMPY_NAMES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    "BF16": "bfloat16",
    "BYTES": "object",
}
_TRITON_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}


def type_name(data_type: object) -> str:
    """Triton's name for a type given by its Triton, NumPy or torch name, or as a NumPy type."""
    if isinstance(data_type, str):
        name = data_type.upper().removeprefix("TYPE_")
        if name in _NUMPY_NAMES:
            return name
        if name == "STRING":
            return "BYTES"
    if (name := str(data_type).lower().removeprefix("torch.")) in _TRITON_NAMES:
        return _TRITON_NAMES[name]
    try:
        dtype = np.dtype(data_type) if data_type is not None else None  # type: ignore[call-overload]
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and dtype.kind in "SUT":
        return "BYTES"
    if dtype is not None and dtype.name in _TRITON_NAMES:
        return _TRITON_NAMES[dtype.name]
    raise ValueError(f"{data_type!r} is not a data type; use one of {', '.join(_NUMPY_NAMES)}")


def numpy_type(name: str) -> np.dtype[Any]:
    """The NumPy type for a name that `type_name` gave."""
    if name == "BF16":
        require("ml_dtypes", extra="bf16", needed_for="The BF16 data type")
    return np.dtype(_NUMPY_NAMES[name])


def describe(dtype: np.dtype[Any]) -> str:
    return _TRITON_NAMES.get(dtype.name, dtype.name)
