"""CUDA for greenroom: a thin driver wrapper, and copy kernels that NVRTC compiles on first use.

Importing this package needs neither a GPU nor cuda-python; using it raises `CudaUnavailable` when
one is missing.
"""

from greenroom_kernels.allocations import (
    Allocation,
    OrderedAllocator,
    allocate_device,
    allocate_pinned,
    is_pinned,
    within_one_allocation,
)
from greenroom_kernels.compiler import compile_cubin
from greenroom_kernels.copies import CopyKernels, Launch, compile_copy_kernel
from greenroom_kernels.device import Device, device_count, get_device
from greenroom_kernels.errors import (
    CompileError,
    CudaError,
    CudaUnavailable,
    DeviceLost,
    OutOfMemory,
)
from greenroom_kernels.kernel import Kernel
from greenroom_kernels.streams import DEFAULT_STREAM, Event, Stream

__all__ = [
    "DEFAULT_STREAM",
    "Allocation",
    "CompileError",
    "CopyKernels",
    "CudaError",
    "CudaUnavailable",
    "Device",
    "DeviceLost",
    "Event",
    "Kernel",
    "Launch",
    "OrderedAllocator",
    "OutOfMemory",
    "Stream",
    "allocate_device",
    "allocate_pinned",
    "compile_copy_kernel",
    "compile_cubin",
    "device_count",
    "get_device",
    "is_pinned",
    "within_one_allocation",
]
