"""Loads cuda-python on first use, and turns its status codes into exceptions."""

import functools
import importlib
from typing import Any

from greenroom_kernels.errors import ContextLost, CudaError, CudaUnavailable, OutOfMemory

# Those after which, says cuda.h, the context cannot be used, and the two for faulty hardware.
_STICKY = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "CONTAINED",
        "ECC_UNCORRECTABLE",
        "EXTERNAL_DEVICE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
        "MPS_CLIENT_TERMINATED",
        "NVLINK_UNCORRECTABLE",
        "TENSOR_MEMORY_LEAK",
    )
)

_INSTALL = "Install it: pip install '.[cuda]' in a checkout of greenroom."


def _import(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CudaUnavailable(
            f"Using a GPU needs the `cuda` extra, which is not installed. {_INSTALL}"
        ) from error


@functools.cache
def driver() -> Any:
    """The `cuda.bindings.driver` module, initialised."""
    module = _import("driver")
    remedy = "Check that `nvidia-smi` lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it."
    try:
        (status,) = module.cuInit(0)
    except RuntimeError as error:  # With no libcuda there is nothing to return a status.
        raise CudaUnavailable(f"No GPU was found: there is no NVIDIA driver. {remedy}") from error
    if status:
        raise CudaUnavailable(f"No GPU was found: cuInit gave {status.name}. {remedy}")
    return module


@functools.cache
def nvrtc() -> Any:
    """The `cuda.bindings.nvrtc` module. It works with no driver."""
    module = _import("nvrtc")
    try:
        module.nvrtcVersion()
    except RuntimeError as error:
        raise CudaUnavailable(
            f"Compiling kernels needs NVRTC, a part of the `cuda` extra. {_INSTALL}"
        ) from error
    return module


def call(function: str, *args: object) -> Any:
    """Calls the driver. Returns its result, if it has one, or raises a `CudaError`."""
    returned = getattr(driver(), function)(*args)
    if status := returned[0]:
        raise _error(function, status.name)
    return returned[1] if len(returned) > 1 else None


def _error(function: str, status: str) -> CudaError:
    message = f"{function} failed with {status}."
    if status in _STICKY:
        return ContextLost(f"{message} CUDA cannot recover from this: restart the process.")
    if status == "CUDA_ERROR_OUT_OF_MEMORY":
        return OutOfMemory(message)
    return CudaError(message)
