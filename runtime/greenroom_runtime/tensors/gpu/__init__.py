"""Tensors and memory on a GPU. Imported only once a model or a caller's tensor is on one."""

from greenroom_runtime.tensors.gpu.crossing import upload
from greenroom_runtime.tensors.gpu.pools import GpuPools
from greenroom_runtime.tensors.gpu.tensor import DeviceTensor, borrow
from greenroom_runtime.tensors.gpu.transfer import Transfer

__all__ = ["DeviceTensor", "GpuPools", "Transfer", "borrow", "upload"]
