"""Tensors and memory on a GPU. Imported only once a model or a caller's tensor is on one."""

from greenroom_runtime.gpu.crossing import upload
from greenroom_runtime.gpu.pools import GpuPools
from greenroom_runtime.gpu.tensor import DeviceTensor, borrow
from greenroom_runtime.gpu.transfer import Transfer

__all__ = ["DeviceTensor", "GpuPools", "Transfer", "borrow", "upload"]
