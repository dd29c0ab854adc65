"""Plays another library's CUDA tensor, since PyTorch's own CUDA calls need a real GPU."""

import functools
import threading
from contextlib import contextmanager

import numpy as np
from raw_memory import build_kernel, download, upload

import greenroom_kernels as gk
from greenroom_runtime.tensors.gpu import DeviceTensor
from greenroom_runtime.tensors.gpu.dlpack import StridedView, make_capsule, read_capsule


class Foreign:
    """Its contents arrive late, on a stream of its own, so a consumer that does not wait races."""

    def __init__(self, stream, layout, owner):
        self.stream, self.layout, self.owner = stream, layout, owner
        self.address, self.dtype, self.shape, _ = layout
        self.nbytes = int(np.prod(self.shape)) * self.dtype.itemsize

    def __dlpack_device__(self):
        return 2, self.stream.device.index

    def __dlpack__(self, *, stream=None):
        written = self.stream.record()
        self.stream.device.call("cuStreamWaitEvent", stream or 1, written.handle, 0)
        return make_capsule(self.layout, self.__dlpack_device__(), self)

    def view(self, array, pick):
        """The same view of this tensor as `pick` takes of `array`, which has its layout."""
        picked = pick(array)
        address = self.layout.address + picked.ctypes.data - array.ctypes.data
        return Foreign(
            self.stream, StridedView(address, array.dtype, picked.shape, picked.strides), self
        )

    def numpy(self):
        return download(self.stream, self.address, self.nbytes).view(self.dtype).reshape(self.shape)


class _Memory:
    def __init__(self, stream, array):
        self.stream = stream
        self.early = upload(stream, array)
        self.late = gk.allocate_device(stream.device, array.nbytes)
        stream.copy(self.late.address, self.early.address, array.nbytes)

    def __del__(self):
        if not self.stream.device.fault:
            self.stream.synchronize()


def on_gpu(array, gpu=0):
    array = np.array(array, order="C")
    memory = _Memory(gk.CudaStream(gk.get_device(gpu)), array)
    layout = StridedView(memory.late.address, array.dtype, array.shape, array.strides)
    return Foreign(memory.stream, layout, memory)


def from_dlpack(tensor):
    stream = gk.CudaStream(gk.get_device(tensor.__dlpack_device__()[1]))
    capsule = tensor.__dlpack__(stream=stream.handle)
    return Foreign(stream, read_capsule(capsule), capsule)


def read(tensor: DeviceTensor) -> np.ndarray:
    """A contiguous tensor's contents, by way of none of the code under test but its export."""
    return from_dlpack(tensor).numpy()


class ForeignFramework:
    """Stands where PyTorch does: models get `Foreign` tensors, on the thread's current stream."""

    def __init__(self):
        self._local = threading.local()

    def problem(self):
        return None

    def wrap(self, tensor):
        capsule = tensor.__dlpack__(stream=-1)
        return Foreign(CurrentStream(self._local, tensor.device), read_capsule(capsule), capsule)

    @contextmanager
    def use(self, stream):
        self._local.handle = stream.handle
        try:
            yield
        finally:
            del self._local.handle


class CurrentStream(gk.CudaStream):
    def __init__(self, local, device):
        self._local, self.device = local, device

    @property
    def handle(self):
        return getattr(self._local, "handle", gk.DEFAULT_STREAM)


INCREMENT = """
extern "C" __global__ void increment(unsigned char* bytes, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) bytes[i] += 1;
}
"""


@functools.cache
def _increment(device):
    return build_kernel(device, "increment", "QI", INCREMENT)


def increment(tensor):
    """A model's work: queues a kernel that adds one to every byte, in place, and does not wait."""
    if nbytes := tensor.nbytes:
        stream = tensor.stream
        _increment(stream.device).launch(stream, -(-nbytes // 64), 64, tensor.address, nbytes)
    return tensor


def incremented(array):
    """What `increment` makes of an array."""
    return (np.ascontiguousarray(array).view(np.uint8) + 1).view(array.dtype)
