"""Plain, blocking ways to get bytes to and from a device, to test the fast ways against."""

import ctypes

import numpy as np

import greenroom_kernels as gk


def upload(stream: gk.CudaStream, array: np.ndarray) -> gk.Allocation:
    array = np.ascontiguousarray(array)
    memory = gk.allocate_device(stream.device, array.nbytes)
    stream.copy(memory.address, array.ctypes.data, array.nbytes)
    stream.synchronize()
    return memory


def download(stream: gk.CudaStream, address: int, nbytes: int) -> np.ndarray:
    array = np.empty(nbytes, np.uint8)
    stream.copy(array.ctypes.data, address, nbytes)
    stream.synchronize()
    return array


def host_view(pinned: gk.Allocation) -> np.ndarray:
    memory = (ctypes.c_uint8 * pinned.nbytes).from_address(pinned.address)
    memory.owner = pinned
    return np.frombuffer(memory, np.uint8)


def build_kernel(device: gk.Device, name: str, parameters: str, source: str) -> gk.Kernel:
    cubin = gk.compile_cubin(f"{name}.cu", source, device.architecture)
    return gk.Kernel(device, cubin, name, parameters)
