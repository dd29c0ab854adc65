"""Tensors as callers give them, and the way back to the library and device they came from."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_runtime.tensors.dtypes import describe, numpy_type, type_name

Array: TypeAlias = NDArray[Any]

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.


class Home(Struct, frozen=True):
    """Where a request's outputs go: the library and the GPU (None: the host) of its first input."""

    library: str
    gpu: int | None = None


class IndirectTensor:
    """A tensor that is not one host array: it is on a GPU, or in several buffers."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


Tensor: TypeAlias = Array | IndirectTensor


class Buffers(IndirectTensor):
    """One input whose bytes lie in several buffers, in order, such as the chunks of an upload.

    A part is anything with the buffer protocol or DLPack, on the host or a GPU. The parts are
    copied straight into the batch. If their sizes do not add up to `shape`, the request is refused.
    """

    def __init__(self, parts: Iterable[object], data_type: object, shape: Sequence[int]) -> None:
        self.parts = [_as_part(part) for part in parts]
        self.dtype = numpy_type(type_name(data_type))
        self.shape = tuple(int(size) for size in shape)

    def check(self) -> None:
        if self.dtype.hasobject:
            raise ValueError("BYTES cannot come as Buffers; pass an object array of bytes")
        given = sum(part.nbytes for part in self.parts)
        if given != self.nbytes or any(size < 0 for size in self.shape):
            raise ValueError(
                f"its buffers hold {given} bytes, but {describe(self.dtype)} of shape "
                f"{list(self.shape)} needs {self.nbytes}"
            )

    def copy_into(self, destination: Array) -> None:
        """Write the bytes into a contiguous host array of the same size."""
        flat, offset = as_bytes(destination), 0
        for part in self.parts:
            flat[offset : offset + part.nbytes] = as_bytes(on_host(part))
            offset += part.nbytes


def as_tensor(value: object) -> Tensor:
    """Borrow a caller's or a model's value. Raises ValueError or TypeError with the cause."""
    if isinstance(value, IndirectTensor):
        if isinstance(value, Buffers):
            value.check()
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _native(np.asarray(value))
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(
            f"it is a {type(value).__name__}; pass a NumPy array, or a tensor with DLPack"
        )
    if value.__dlpack_device__()[0] in _DLPACK_CUDA:
        from greenroom_runtime.tensors.gpu import borrow

        return borrow(value)
    if _library(value) == "torch":
        return _from_torch(value)
    return _native(np.from_dlpack(value))  # type: ignore[arg-type]


def home_of(value: object) -> Home | None:
    """None stands for NumPy on the host."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    return Home(_library(value), int(index) if kind in _DLPACK_CUDA else None)


def send_home(array: Array, home: Home | None) -> object:
    """Hand an array that no one else holds to its home. BYTES stay NumPy."""
    if home is None or array.dtype.hasobject:
        return array
    if home.gpu is not None:
        from greenroom_runtime.tensors.gpu import upload

        return to_library(upload(array, home.gpu), home.library)
    if home.library == "torch":
        torch = sys.modules["torch"]
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    return to_library(array, home.library)


def to_library(tensor: object, library: str) -> object:
    """Wrap a DLPack tensor in `library`'s type, or leave it where that has no `from_dlpack`."""
    module = sys.modules.get("jax.numpy" if library in ("jax", "jaxlib") else library)
    convert = getattr(module, "from_dlpack", None)
    return convert(tensor) if convert else tensor


def on_host(tensor: Tensor) -> Array:
    """The array itself, or else a copy in a new one. It may block on a device."""
    if not isinstance(tensor, IndirectTensor):
        return tensor
    if isinstance(tensor, Buffers):
        array = np.empty(tensor.shape, tensor.dtype)
        tensor.copy_into(array)
        return array
    from greenroom_runtime.tensors.gpu import DeviceTensor, download

    assert isinstance(tensor, DeviceTensor)
    return download(tensor)


def as_bytes(array: Array) -> Array:
    """A flat view of the bytes of a contiguous array, or of a copy of any other."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def byte_size(tensor: Tensor) -> int:
    """BYTES count their contents, and four bytes of length each."""
    if isinstance(tensor, np.ndarray) and tensor.dtype.hasobject:
        return sum(map(len, tensor.flat)) + 4 * tensor.size
    return tensor.nbytes


def filled(shape: Sequence[int], dtype: np.dtype[Any], value: object = 0) -> Array:
    """An array of one value, where zero is the empty string for BYTES."""
    return np.full(shape, b"" if dtype.hasobject and value == 0 else value, dtype)


def _library(value: object) -> str:
    # A subclass, such as a torchvision image, belongs to the library of the class it extends.
    bases = [cls for cls in type(value).__mro__ if "__dlpack__" in vars(cls)]
    return (bases[-1] if bases else type(value)).__module__.partition(".")[0]


def _native(array: Array) -> Array:
    kind = array.dtype.kind
    if kind in "OSUT":
        return _as_byte_strings(array)
    if kind not in "biuf" or array.dtype.itemsize > 8:
        type_name(array.dtype)  # Raises, unless it is BF16.
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_byte_strings(array: Array) -> Array:
    items = array.ravel().tolist()
    if array.dtype.hasobject and set(map(type, items)) == {bytes}:  # Far quicker than the loop.
        return array.copy()
    for index, item in enumerate(items):
        if isinstance(item, str):
            items[index] = item.encode()
        elif isinstance(item, bytes | bytearray | memoryview):
            items[index] = bytes(item)
        else:
            raise TypeError(f"BYTES elements are bytes or str, but one is a {type(item).__name__}")
    strings = np.empty(len(items), object)
    strings[:] = items
    return strings.reshape(array.shape)


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    array: Array
    if tensor.dtype == torch.bfloat16:
        array = tensor.view(torch.int16).numpy().view(numpy_type("BF16"))
    else:
        array = tensor.numpy(force=True)
    return _native(array)


def _as_part(part: object) -> Tensor:
    if isinstance(part, np.ndarray | IndirectTensor) or hasattr(part, "__dlpack_device__"):
        tensor = as_tensor(part)
        if tensor.dtype.hasobject:
            raise TypeError("A part of Buffers must hold numbers or raw bytes, not objects.")
        return tensor
    return np.frombuffer(part, np.uint8)  # type: ignore[call-overload, no-any-return]
