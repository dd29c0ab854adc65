"""Single, blocking copies, for a tensor that is on a GPU when its model is not, or the reverse."""

import functools
from contextlib import closing
from typing import Any

import numpy as np

from greenroom_kernels import CudaStream, Device, get_device
from greenroom_runtime.tensors.gpu.pools import GpuPools
from greenroom_runtime.tensors.gpu.tensor import DeviceTensor
from greenroom_runtime.tensors.gpu.transfer import Transfer
from greenroom_runtime.tensors.host import Array

POOL_BYTES = 32 * 2**20
"""For each GPU, and for each of pinned and device memory."""


def download(tensor: DeviceTensor) -> Array:
    """A new host array with the tensor's contents."""
    if tensor.ready is not None:
        tensor.ready.synchronize()  # Here, since on the shared stream it would hold others up.
    array = np.empty(tensor.shape, tensor.dtype)
    with closing(Transfer(*shared_resources(tensor.device))) as transfer:
        _copy(transfer, array, tensor)
    return array


def upload(array: Array, gpu: int) -> DeviceTensor:
    """A new tensor on that GPU, which any stream may read at once."""
    with closing(Transfer(*shared_resources(get_device(gpu)))) as transfer:
        tensor = transfer.new_tensor(array.dtype, array.shape)
        _copy(transfer, tensor, array)
    return tensor


def empty(gpu: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> DeviceTensor:
    """A new, unset tensor on that GPU, which any stream may write at once."""
    with closing(Transfer(*shared_resources(get_device(gpu)))) as transfer:
        return transfer.new_tensor(dtype, shape)


@functools.cache
def shared_resources(device: Device) -> tuple[GpuPools, CudaStream]:
    """The memory and the stream that all blocking copies on a device share."""
    return GpuPools(device, pinned_bytes=POOL_BYTES, device_bytes=POOL_BYTES), CudaStream(device)


def _copy(transfer: Transfer, to: DeviceTensor | Array, source: DeviceTensor | Array) -> None:
    transfer.copy(to, source)
    transfer.submit()
    transfer.finish()
    for error in transfer.failed.values():
        raise error
