"""The model that a generation scheduler's instance runs: a step in, tokens out."""

import ctypes
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from greenroom.backends.llm.checkpoint import Checkpoint
from greenroom.backends.llm.network import Network
from greenroom.backends.llm.sampler import sample
from greenroom_actors.generation.buffers import Buffer, Patchwork
from greenroom_actors.generation.collector import Step
from greenroom_actors.generation.draws import Drawn
from greenroom_actors.generation.limits import Limits
from greenroom_actors.model import InstanceInfo, Model

if TYPE_CHECKING:
    from greenroom.backends.llm.upload import Uploader


class LanguageModel(Model):
    def __init__(
        self, checkpoint: Checkpoint, limits: Limits, backend: str, threads: int | None
    ) -> None:
        self._checkpoint = checkpoint
        self._limits = limits
        self._backend = backend
        self._threads = threads
        self._uploader: Uploader | None = None
        self._network: Network | None = None

    def load(self, instance: InstanceInfo) -> None:
        if self._threads is not None:
            torch.get_num_threads()  # A thread's first use of PyTorch would undo the next line.
            torch.set_num_threads(self._threads)
        if instance.device != "cpu":
            from greenroom.backends.llm.upload import Uploader

            torch.cuda.set_device(instance.device)
            self._uploader = Uploader(torch.cuda.current_device())
        self._network = Network(self._checkpoint, self._limits, instance.device, self._backend)
        _return_freed_memory()

    def execute(self, batch: Any) -> list[Drawn]:
        step: Step = batch
        network = self._network
        assert network is not None
        try:
            with torch.inference_mode():
                named = step.buffers.named(packed_mask=network.attention.reads_packed_mask)
                return sample(network.logits(step.buffers, self._place(named)), step.draws)
        except Exception:
            if self._uploader is not None:
                self._uploader.check_device()
            raise

    def unload(self) -> None:
        self._network = None
        _return_freed_memory()
        if self._uploader is not None:
            self._uploader.close()
            torch.cuda.empty_cache()

    def _place(self, buffers: dict[str, Buffer]) -> dict[str, Tensor]:
        if self._uploader is None:
            return on_host(buffers)
        uploaded = self._uploader.upload(buffers)
        return {name: from_dlpack(tensor) for name, tensor in uploaded.items()}


def _return_freed_memory() -> None:
    """Left to itself, glibc keeps the space of the weights that were repacked or unloaded."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def on_host(buffers: dict[str, Buffer]) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(buffer.dense() if isinstance(buffer, Patchwork) else buffer)
        for name, buffer in buffers.items()
    }
