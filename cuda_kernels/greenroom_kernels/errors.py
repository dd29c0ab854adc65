"""CUDA failures, sorted by what a caller can do about them."""


class CudaError(RuntimeError):
    """A CUDA call failed. Unless a subclass says otherwise, the device is still usable."""


class CudaUnavailable(CudaError):
    """The `cuda` extra, the NVIDIA driver or the requested GPU is missing."""


class CompileError(CudaError):
    """NVRTC rejected a kernel, or does not know this GPU."""


class OutOfMemory(CudaError, MemoryError):
    """An allocation failed. A smaller one, or a later one, may succeed."""


class ContextLost(CudaError):
    """A sticky error: every later call on the device fails, until the process restarts."""
