"""Tensors in GPU memory: borrowed through DLPack, and lent out the same way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_kernels import DEFAULT_STREAM, CudaStream, Device, Event, get_device
from greenroom_runtime.tensors.gpu.dlpack import (
    CUDA,
    StridedView,
    dense_strides,
    make_capsule,
    read_capsule,
)
from greenroom_runtime.tensors.host import IndirectTensor

MAX_RUNS = 2**20
"""The most separate stretches of memory that a borrowed tensor may lie in."""

_reader: ContextVar[CudaStream | None] = ContextVar("reader", default=None)


class DeviceTensor(IndirectTensor):
    """A view of GPU memory, which `owner` keeps valid. Its contents are set once `ready` fires."""

    def __init__(
        self, device: Device, layout: StridedView, owner: object, ready: Event | None = None
    ) -> None:
        self.device = device
        self.address, self.dtype, self.shape, self.strides = layout
        self.owner = owner
        self.ready = ready
        # Worked out once, since a gather reads them for every buffer.
        self._nbytes = prod(self.shape) * self.dtype.itemsize
        self.outer_dims, self._run_bytes = self._run_split()
        self.contiguous = self.outer_dims == 0

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @classmethod
    def dense(
        cls,
        device: Device,
        address: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        owner: object,
    ) -> DeviceTensor:
        return cls(
            device, StridedView(address, dtype, shape, dense_strides(shape, dtype.itemsize)), owner
        )

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}, {list(self.shape)}, {self.device})"

    def __getitem__(self, key: slice | tuple[slice, ...]) -> DeviceTensor:
        """A view, by slices of the leading dimensions."""
        address, shape, strides = self.address, list(self.shape), list(self.strides)
        for axis, part in enumerate(key if isinstance(key, tuple) else (key,)):
            chosen = range(*part.indices(shape[axis]))
            address += chosen.start * strides[axis]
            shape[axis] = len(chosen)
            strides[axis] *= chosen.step
        layout = StridedView(address, self.dtype, tuple(shape), tuple(strides))
        return DeviceTensor(self.device, layout, self.owner, self.ready)

    def reshape(self, shape: tuple[int, ...]) -> DeviceTensor:
        """A view of a contiguous tensor."""
        if prod(shape) != prod(self.shape) or not self.contiguous:
            raise ValueError(f"{self} with strides {self.strides} has no view of shape {shape}")
        layout = StridedView(
            self.address, self.dtype, shape, dense_strides(shape, self.dtype.itemsize)
        )
        return DeviceTensor(self.device, layout, self.owner, self.ready)

    def runs(self) -> tuple[NDArray[np.int64], int]:
        """The addresses of its unbroken stretches, in row-major order, and the size of each."""
        addresses = np.array([self.address], np.int64)
        for size, stride in zip(self.shape[: self.outer_dims], self.strides):
            addresses = (addresses[:, None] + np.arange(size) * stride).ravel()
        return addresses, self._run_bytes

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # Whatever the consumer's `max_version`, the protocol allows the unversioned capsule.
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"{self} can be exported only in place; copy it afterwards.")
        if self.ready is not None and stream != -1:
            self.device.call("cuStreamWaitEvent", stream or DEFAULT_STREAM, self.ready.handle, 0)
        layout = StridedView(self.address, self.dtype, self.shape, self.strides)
        return make_capsule(layout, self.__dlpack_device__(), self.owner)

    def _run_split(self) -> tuple[int, int]:
        """How many leading dimensions break the memory up, and the bytes in the rest."""
        if 0 in self.shape:
            return 0, 0
        run_bytes = self.dtype.itemsize
        for axis in reversed(range(len(self.shape))):
            if self.shape[axis] != 1 and self.strides[axis] != run_bytes:
                return axis + 1, run_bytes
            run_bytes *= self.shape[axis]
        return 0, run_bytes


@contextmanager
def reading_on(stream: CudaStream) -> Iterator[None]:
    """Make `borrow` hand tensors over on this stream, so the default one does not wait for it."""
    token = _reader.set(stream)
    try:
        yield
    finally:
        _reader.reset(token)


def borrow(value: Any) -> DeviceTensor:
    """View another library's CUDA tensor, without waiting for the work that produces it.

    Raises ValueError with the cause.
    """
    try:
        device = get_device(int(value.__dlpack_device__()[1]))
        stream = _reader.get()
        handle = stream.handle if stream and stream.device is device else DEFAULT_STREAM
        with device:  # PyTorch exports only from its current device.
            if hasattr(value, "is_contiguous") and hasattr(value, "detach"):
                value = value.detach().contiguous()  # It transposes faster than we could.
            capsule = value.__dlpack__(stream=handle)
        ready = Event(device, handle)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"it is on a GPU, and cannot be read there: {error}") from error
    tensor = DeviceTensor(device, read_capsule(capsule), capsule, ready)
    if (runs := prod(tensor.shape[: tensor.outer_dims])) > MAX_RUNS:
        raise ValueError(
            f"its strides break it into {runs:,} pieces, and the limit is {MAX_RUNS:,}; "
            "make it contiguous first"
        )
    return tensor
