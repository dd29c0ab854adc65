"""CUDA for greenroom: a thin driver wrapper, and kernels that NVRTC compiles on first use.

Importing this package needs neither a GPU nor cuda-python; using it raises `CudaUnavailable` when
one is missing.

`bindings` calls the driver and turns its codes into `errors`. A `Device` makes calls in its own
context, for `streams`, `allocations` and `kernel`. `copies` launches the two copy kernels, and
`attention` those of paged attention.
"""

from greenroom_kernels.allocations import (
    Allocation,
    OrderedAllocator,
    allocate_device,
    allocate_pinned,
    is_pinned,
    within_one_allocation,
)
from greenroom_kernels.attention import (
    AttentionKernels,
    AttentionShape,
    CacheAddresses,
    compile_attention,
)
from greenroom_kernels.copies import CopyKernels, Launch, compile_copy_kernel
from greenroom_kernels.device import Device, device_count, get_device
from greenroom_kernels.errors import (
    CompileError,
    ContextLost,
    CudaError,
    CudaUnavailable,
    OutOfMemory,
)
from greenroom_kernels.kernel import Kernel, compile_cubin
from greenroom_kernels.streams import DEFAULT_STREAM, BorrowedStream, CudaStream, Event

__all__ = [
    "DEFAULT_STREAM",
    "Allocation",
    "AttentionKernels",
    "AttentionShape",
    "BorrowedStream",
    "CacheAddresses",
    "CompileError",
    "ContextLost",
    "CopyKernels",
    "CudaError",
    "CudaStream",
    "CudaUnavailable",
    "Device",
    "Event",
    "Kernel",
    "Launch",
    "OrderedAllocator",
    "OutOfMemory",
    "allocate_device",
    "allocate_pinned",
    "compile_attention",
    "compile_copy_kernel",
    "compile_cubin",
    "device_count",
    "get_device",
    "is_pinned",
    "within_one_allocation",
]
