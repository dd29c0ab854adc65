"""Takes a step's buffers to the model's device."""

from collections.abc import Mapping
from contextlib import suppress

from greenroom_actors.core.errors import DeviceLost
from greenroom_actors.schedulers.generation.buffers import Buffer, SparseRows
from greenroom_kernels import DEFAULT_STREAM, CudaError, CudaStream, Event, get_device
from greenroom_runtime.tensors.gpu import DeviceTensor, GpuPools, Transfer
from greenroom_runtime.tensors.gpu.transfer import copy_kernels

POOL_BYTES = 64 * 2**20
"""For each of pinned and device memory. A larger step allocates the rest."""


class Uploader:
    """Stages a step's buffers in pinned memory, and places them all with one kernel launch.

    The model computes on the default stream. A step's memory is reused only after that has
    finished with it, so no table is rewritten while it is being copied or read.
    """

    def __init__(self, gpu: int) -> None:
        self._device = get_device(gpu)
        copy_kernels(self._device)  # Compile now, not in the first step.
        self._pools = GpuPools(self._device, pinned_bytes=POOL_BYTES, device_bytes=POOL_BYTES)
        self._stream = CudaStream(self._device)
        self._last: Transfer | None = None

    def upload(self, buffers: Mapping[str, Buffer]) -> dict[str, DeviceTensor]:
        """The tensors of the step before must have been dropped."""
        self._end_last_step()
        self._last = transfer = Transfer(self._pools, self._stream, kernel_threshold=2)
        tensors = {}
        for name, buffer in buffers.items():
            if isinstance(buffer, SparseRows):
                tensor = transfer.on_device(buffer.fill.dtype, buffer.shape)
                transfer.fill(tensor, buffer.fill)
                for row, patch in buffer.patches:
                    transfer.copy(tensor[row : row + len(patch), : patch.shape[1]], patch)
            else:
                tensor = transfer.on_device(buffer.dtype, buffer.shape)
                transfer.copy(tensor, buffer)
            tensors[name] = tensor
        ready = transfer.submit()
        for error in transfer.failed.values():
            raise error
        for tensor in tensors.values():
            tensor.ready = ready
        return tensors

    def check_device(self) -> None:
        """After an error, raise DeviceLost if it was one that the device cannot recover from."""
        with suppress(CudaError):
            self._device.synchronize()
        if self._device.fault is not None:
            raise DeviceLost(f"{self._device} was lost. {self._device.fault}")

    def close(self) -> None:
        with suppress(CudaError):
            self._end_last_step()
        self._pools.close()
        self._stream.close()

    def _end_last_step(self) -> None:
        if (last := self._last) is not None:
            self._last = None
            try:
                Event(self._device, DEFAULT_STREAM).synchronize()
            finally:
                last.close()
