"""The PyTorch adapter."""

import copy
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from greenroom.backends.contract import (
    DEFAULT_BATCH_SIZE,
    batch_size_is_open,
    empty_answers,
    has_no_work,
    returned_outputs,
    supplied_inputs,
)
from greenroom.backends.torch_call import Forward, name_outputs
from greenroom_actors.batch import Batch
from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.errors import ConfigError, InvalidRequest
from greenroom_actors.model import InstanceInfo, Model
from greenroom_runtime.extras import require
from greenroom_runtime.tensors import Home, filled, send_home

if TYPE_CHECKING:
    import torch

_TORCH = Home("torch")


class TorchModel(Model):
    """Serves a `torch.nn.Module`, which it puts in eval mode and runs in inference mode.

    Instances on the module's own device share it, and every other device gets a copy. Raises
    ImportError without the `torch` extra.
    """

    def __init__(self, module: "torch.nn.Module") -> None:
        self._torch: Any = require("torch", extra="torch", needed_for="gr.TorchModel")
        if not isinstance(module, self._torch.nn.Module):
            raise ConfigError(
                f"TorchModel takes a torch.nn.Module object, not a {type(module).__name__}. For a "
                "file, pass torch.export.load(path).module() or torch.jit.load(path)."
            )
        self.module = module
        self._lock = threading.Lock()
        self._copies: WeakValueDictionary[str, torch.nn.Module] = WeakValueDictionary()

    def configure(self, config: ModelConfig | None) -> ModelConfig:
        self._copies = WeakValueDictionary()  # A reload must copy the weights again.
        made = config or ModelConfig()
        # Recurrent and attention layers take time first by default. Joining requests along that
        # axis would mix them up without any error.
        layers = self.module.modules()
        if batch_size_is_open(config) and all(getattr(m, "batch_first", True) for m in layers):
            made = replace(made, max_batch_size=DEFAULT_BATCH_SIZE)
        if not made.instance_group and (device := self._device()).startswith("cuda"):
            made = replace(made, instance_group=[InstanceGroup(device=device)])
        if made.inputs:
            try:
                Forward(self.module, names := _input_names(made)).plan(names)
            except InvalidRequest as error:
                raise ConfigError(str(error)) from None
        return made

    def load(self, instance: InstanceInfo) -> None:
        self._config = config = instance.config
        self._forward = Forward(self.module, _input_names(config) if config.inputs else ())
        self._outputs = returned_outputs(config)
        with self._lock:
            with suppress(NotImplementedError):  # An exported module's mode is fixed.
                self.module.eval()
            self._placed: Any = self._place(instance.device)

    def execute(self, batch: Batch) -> Any:
        if not has_no_work(batch, self._config):
            return self._run(batch)
        if self._config.outputs:
            return empty_answers(batch, self._config)
        # Only a run can tell what the outputs look like, and many modules fail on no rows.
        outputs = self._run({name: _one_row(tensor) for name, tensor in batch.items()})
        return {name: tensor[:0] for name, tensor in outputs.items()}

    def unload(self) -> None:
        self._placed = None

    def __repr__(self) -> str:
        return f"TorchModel({type(self.module).__name__})"

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._torch.inference_mode():
            tensors = {name: self._as_torch(tensor) for name, tensor in inputs.items()}
            args, keywords = self._forward.arguments(tensors)
            return name_outputs(self._placed(*args, **keywords), self._outputs)

    def _as_torch(self, tensor: Any) -> Any:
        """BYTES stay an object array, since PyTorch has no such type."""
        if not isinstance(tensor, np.ndarray) or tensor.dtype.hasobject:
            return tensor
        # PyTorch has no read-only tensors, and warns of a read-only array.
        return send_home(tensor if tensor.flags.writeable else tensor.copy(), _TORCH)

    def _device(self) -> str:
        first = next(chain(self.module.parameters(), self.module.buffers()), None)
        return "cpu" if first is None else str(first.device)

    def _place(self, device: str) -> "torch.nn.Module":
        if device == self._device():
            return self.module
        if (placed := self._copies.get(device)) is None:
            # `to` moves a module in place, and its owner or another instance may be using it.
            placed = self._copies[device] = copy.deepcopy(self.module).to(device)
            if device != "cpu":
                self._torch.cuda.synchronize(device)  # Other streams will read these weights.
        return placed


def _input_names(config: ModelConfig) -> list[str]:
    return [*(spec.name for spec in config.inputs), *supplied_inputs(config)]


def _one_row(tensor: Any) -> Any:
    shape = tuple(max(size, 1) for size in tensor.shape)
    if isinstance(tensor, np.ndarray):
        return filled(shape, tensor.dtype)
    return tensor.new_zeros(shape)
