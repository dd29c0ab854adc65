"""All that a GPU instance needs from the library in which its model computes."""

import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from greenroom_kernels import CudaStream
from greenroom_runtime.tensors.gpu.tensor import DeviceTensor


class Framework(Protocol):
    def problem(self) -> str | None:
        """Why it cannot use a GPU, and what to do about that."""

    def wrap(self, tensor: DeviceTensor) -> object:
        """Its own tensor over the same memory."""

    def use(self, stream: CudaStream) -> AbstractContextManager[object]:
        """Send the work that this thread starts to `stream`."""


class PyTorch:
    def problem(self) -> str | None:
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            return "PyTorch is not installed. Install a CUDA build of it."
        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} cannot use this GPU. Install a CUDA build of it."
        return None

    def wrap(self, tensor: DeviceTensor) -> object:
        return sys.modules["torch"].from_dlpack(tensor)

    def use(self, stream: CudaStream) -> AbstractContextManager[object]:
        torch: Any = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_available():  # The model takes host arrays only.
            return nullcontext()
        external = torch.cuda.ExternalStream(stream.handle, device=stream.device.index)
        scope: AbstractContextManager[object] = torch.cuda.stream(external)
        return scope
