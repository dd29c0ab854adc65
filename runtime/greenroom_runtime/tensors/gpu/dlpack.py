"""Reads and makes DLPack capsules.

NumPy makes ours, over an address that it never reads, and we then correct the device and the type
in them. So a capsule's deleter is NumPy's C function. One written in Python would be called on any
thread, while an exception is pending, and after the interpreter has shut down.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from greenroom_runtime.tensors.dtypes import numpy_type, type_name

HOST, CUDA = 1, 2
"""DLPack's device types."""

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_CODES = {kind: code for code, kind in _KINDS.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class StridedView(NamedTuple):
    """Where a tensor's elements are. `strides` are in bytes."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def device_type(capsule: object) -> int:
    return int(_DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")).device_type)


def read_capsule(capsule: object) -> StridedView:
    """The memory stays valid while the capsule lives. Raises ValueError for an unknown type."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = _KINDS.get(tensor.code) if tensor.lanes == 1 else None
    if kind is None:
        raise ValueError(f"its DLPack type (code {tensor.code}, {tensor.bits} bits) is not served")
    dtype = numpy_type(type_name(kind if kind == "bool" else f"{kind}{tensor.bits}"))
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if shape and tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    else:
        strides = dense_strides(shape, dtype.itemsize)
    return StridedView(tensor.data + tensor.byte_offset, dtype, shape, strides)


def make_capsule(layout: StridedView, device: tuple[int, int], owner: object) -> object:
    """A capsule that keeps `owner` alive for as long as its consumer needs the memory."""
    capsule = array_at(layout, owner).view(f"u{layout.dtype.itemsize}").__dlpack__()
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[layout.dtype.name.rstrip("0123456789")]
    return capsule


class _Interface:
    def __init__(self, layout: StridedView, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            # An empty tensor may have no address, which NumPy refuses.
            "data": (layout.address or layout.dtype.itemsize, False),
            "typestr": f"=u{layout.dtype.itemsize}",
            "shape": layout.shape,
            "strides": layout.strides,
        }


def array_at(layout: StridedView, owner: object) -> np.ndarray[Any, np.dtype[Any]]:
    """An array over memory that `owner` keeps valid. Reading it crashes unless it is the host's."""
    return np.asarray(_Interface(layout, owner)).view(layout.dtype)
