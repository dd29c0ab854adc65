"""The model that a generation scheduler's instance runs: a step in, tokens out."""

import ctypes
import sys
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.llm.runner import Network, on_host
from greenroom.backends.llm.sampler import sample
from greenroom.backends.llm.speculation.modes import Modes
from greenroom.backends.llm.speculation.speculator import Speculator, describe_target
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_actors.schedulers.generation.buffers import Buffer
from greenroom_actors.schedulers.generation.collector import StepInput
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation

if TYPE_CHECKING:
    from greenroom.backends.llm.upload import Uploader


class LanguageModel(Model):
    def __init__(
        self,
        checkpoint: Checkpoint,
        limits: Limits,
        backend: str,
        threads: int | None,
        speculative: Speculation | None = None,
    ) -> None:
        self.drafters = Modes(speculative, checkpoint)
        self.identity: dict[str, str] = {}  # Its copies share it, and fill it as they load.
        self._checkpoint = checkpoint
        self._limits = limits
        self._backend = backend
        self._threads = threads
        self._uploader: Uploader | None = None
        self._network: Network | None = None
        self._speculator: Speculator | None = None

    def load(self, instance: InstanceInfo) -> None:
        if self._threads is not None:
            torch.get_num_threads()  # A thread's first use of PyTorch would undo the next line.
            torch.set_num_threads(self._threads)
        if instance.device != "cpu":
            from greenroom.backends.llm.upload import Uploader

            torch.cuda.set_device(instance.device)
            self._uploader = Uploader(torch.cuda.current_device())
        self._network = network = self._make_network(instance)
        self.identity.update(network.identity)
        target = describe_target(
            network, self._checkpoint, self._limits, instance.device, self._backend
        )
        self._speculator = Speculator(self.drafters, network, target)
        _return_freed_memory()

    def execute(self, batch: Any) -> list[Any]:
        step: StepInput = batch
        network, speculator, began = self._network, self._speculator, perf_counter()
        assert network is not None and speculator is not None
        try:
            with torch.inference_mode():
                for payload in step.arriving:
                    network.unpack(payload)
                named = step.buffers.named(packed_mask=network.attention.reads_packed_mask)
                logits = network.logits(step.buffers, self._place(named))
                for payload in step.departing.values():
                    network.fill(payload)
                if step.speculates:
                    return speculator.finish(step, logits, began)
                return sample(logits, step.draws)
        except Exception:
            if self._uploader is not None:
                self._uploader.check_device()
            raise

    def unload(self) -> None:
        self._network = self._speculator = None
        _return_freed_memory()
        if self._uploader is not None:
            self._uploader.close()
            torch.cuda.empty_cache()

    def _make_network(self, instance: InstanceInfo) -> Network:
        return Network(self._checkpoint, self._limits, instance.device, self._backend)

    def _place(self, buffers: dict[str, Buffer]) -> dict[str, Tensor]:
        if self._uploader is None:
            return on_host(buffers)
        uploaded = self._uploader.upload(buffers)
        return {name: from_dlpack(tensor) for name, tensor in uploaded.items()}


def _return_freed_memory() -> None:
    """Left to itself, glibc keeps the space of the weights that were repacked or unloaded."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
