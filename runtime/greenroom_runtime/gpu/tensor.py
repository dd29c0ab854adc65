"""Tensors in GPU memory: borrowed through DLPack, and lent out the same way."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_kernels import DEFAULT_STREAM, Device, Event, Stream, get_device
from greenroom_runtime.gpu.dlpack import CUDA, Layout, dense_strides, make_capsule, read_capsule
from greenroom_runtime.tensors import Array, Remote

MAX_RUNS = 2**20
"""The most separate stretches of memory that a borrowed tensor may lie in."""


class DeviceTensor(Remote):
    """A view of GPU memory, which `owner` keeps valid. Its contents are set once `ready` fires."""

    def __init__(
        self, device: Device, layout: Layout, owner: object, ready: Event | None = None
    ) -> None:
        self.device = device
        self.address, self.dtype, self.shape, self.strides = layout
        self.owner = owner
        self.ready = ready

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
            device, Layout(address, dtype, shape, dense_strides(shape, dtype.itemsize)), owner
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
        layout = Layout(address, self.dtype, tuple(shape), tuple(strides))
        return DeviceTensor(self.device, layout, self.owner, self.ready)

    def reshape(self, shape: tuple[int, ...]) -> DeviceTensor:
        """A view of a contiguous tensor."""
        if prod(shape) != prod(self.shape) or not self.contiguous:
            raise ValueError(f"{self} with strides {self.strides} has no view of shape {shape}")
        layout = Layout(self.address, self.dtype, shape, dense_strides(shape, self.dtype.itemsize))
        return DeviceTensor(self.device, layout, self.owner, self.ready)

    @property
    def contiguous(self) -> bool:
        return self._run_split()[0] == 0

    def runs(self) -> tuple[NDArray[np.int64], int]:
        """The addresses of its unbroken stretches, in row-major order, and the size of each."""
        outer, run_bytes = self._run_split()
        addresses = np.array([self.address], np.int64)
        for size, stride in zip(self.shape[:outer], self.strides):
            addresses = (addresses[:, None] + np.arange(size) * stride).ravel()
        return addresses, run_bytes

    def to_host(self) -> Array:
        from greenroom_runtime.gpu.crossing import download

        return download(self)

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
        layout = Layout(self.address, self.dtype, self.shape, self.strides)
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


def borrow(value: Any, stream: Stream | None = None) -> DeviceTensor:
    """View another library's CUDA tensor, without waiting for the work that produces it.

    Later work on `stream` may read it. Any other stream must first wait for its `ready` event.
    Raises ValueError with the cause.
    """
    if isinstance(value, DeviceTensor):
        return value
    try:
        device = get_device(int(value.__dlpack_device__()[1]))
        if stream is not None and stream.device is not device:
            stream = None
        with device:  # PyTorch exports only from its current device.
            if hasattr(value, "is_contiguous") and hasattr(value, "detach"):
                value = value.detach().contiguous()  # It transposes faster than we could.
            capsule = value.__dlpack__(stream=stream.handle if stream else DEFAULT_STREAM)
        ready = None if stream else Event(device, DEFAULT_STREAM)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"it is on a GPU, and cannot be read there: {error}") from error
    tensor = DeviceTensor(device, read_capsule(capsule), capsule, ready)
    if (runs := prod(tensor.shape[: tensor._run_split()[0]])) > MAX_RUNS:
        raise ValueError(
            f"its strides break it into {runs:,} pieces, and the limit is {MAX_RUNS:,}; "
            "make it contiguous first"
        )
    return tensor
