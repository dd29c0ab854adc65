"""Plays another library's CUDA tensor, since PyTorch's own CUDA calls need a real GPU."""

import numpy as np
from raw_memory import download, upload

import greenroom_kernels as gk
from greenroom_runtime.gpu import DeviceTensor
from greenroom_runtime.gpu.dlpack import Layout, make_capsule, read_capsule


class Foreign:
    """Its contents arrive late, on a stream of its own, so a consumer that does not wait races."""

    def __init__(self, stream, layout, owner):
        self.stream, self.layout, self.owner = stream, layout, owner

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
            self.stream, Layout(address, array.dtype, picked.shape, picked.strides), self
        )

    def numpy(self):
        address, dtype, shape, _ = self.layout
        nbytes = int(np.prod(shape)) * dtype.itemsize
        return download(self.stream, address, nbytes).view(dtype).reshape(shape)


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
    memory = _Memory(gk.Stream(gk.get_device(gpu)), array)
    layout = Layout(memory.late.address, array.dtype, array.shape, array.strides)
    return Foreign(memory.stream, layout, memory)


def from_dlpack(tensor):
    stream = gk.Stream(gk.get_device(tensor.__dlpack_device__()[1]))
    capsule = tensor.__dlpack__(stream=stream.handle)
    return Foreign(stream, read_capsule(capsule), capsule)


def read(tensor: DeviceTensor) -> np.ndarray:
    """A contiguous tensor's contents, by way of none of the code under test but its export."""
    return from_dlpack(tensor).numpy()
