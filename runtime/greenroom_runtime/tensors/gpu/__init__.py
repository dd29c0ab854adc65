"""Tensors and memory on a GPU. Imported only once a model or a caller's tensor is on one.

A `DeviceTensor` is a view of device memory, borrowed from any library through `dlpack`. A
`Transfer` plans a batch's copies and runs them together, with memory from `pools`. `blocking` has
single copies for everyone else, and `framework` is all that depends on PyTorch.
"""

from greenroom_runtime.tensors.gpu.blocking import download, upload
from greenroom_runtime.tensors.gpu.pools import GpuPools
from greenroom_runtime.tensors.gpu.tensor import DeviceTensor, borrow
from greenroom_runtime.tensors.gpu.transfer import Transfer

__all__ = ["DeviceTensor", "GpuPools", "Transfer", "borrow", "download", "upload"]
