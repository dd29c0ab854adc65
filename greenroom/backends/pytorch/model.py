"""The PyTorch adapter."""

import copy
import threading
from collections.abc import Sequence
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
    state_outputs,
    supplied_inputs,
)
from greenroom.backends.pytorch.call import Forward, name_outputs
from greenroom_actors.config import InstanceGroup, ModelConfig, Output
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Home, filled, send_home

if TYPE_CHECKING:
    import torch

_TORCH = Home("torch")
_TRIAL_LENGTHS = (8, 13)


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
        self.module: torch.nn.Module = module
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
        if not made.outputs and any(spec.pad_value is not None for spec in made.inputs):
            made = replace(made, outputs=self._trial_outputs(made))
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
        if self._config.outputs or batch.size or not batch:
            return empty_answers(batch, self._config)
        # Only a run can tell what the outputs look like, and many modules fail on no rows.
        outputs = self._run({name: _one_row(tensor) for name, tensor in batch.items()})
        return {name: tensor[:0] for name, tensor in outputs.items()}

    def unload(self) -> None:
        self._placed = None

    def __repr__(self) -> str:
        return f"TorchModel({type(self.module).__name__})"

    def _trial_outputs(self, config: ModelConfig) -> list[Output]:
        """Trimming must know which dimensions follow the padding. Two lengths show that."""
        trial, device = copy.copy(self), self._device()
        trial.load(InstanceInfo(0, device, config))
        try:
            short, long = (trial._run(self._ones(config, n, device)) for n in _TRIAL_LENGTHS)
            return [
                Output(name, tensor.dtype, _trial_dims(name, tensor.shape, long[name].shape))
                for name, tensor in short.items()
                if name not in state_outputs(config)
            ]
        except Exception as error:
            raise ConfigError(
                f"An input has a pad_value, and a trial run on ones of lengths {_TRIAL_LENGTHS} "
                f"could not show which outputs to trim: {error}. List the outputs in the config."
            ) from error

    def _ones(self, config: ModelConfig, length: int, device: str) -> dict[str, Any]:
        inputs = {}
        for spec in config.inputs:
            dims = spec.dims if spec.reshape is None else spec.reshape
            shape = [1] * (not spec.is_shape_tensor) + [length if n == -1 else n for n in dims]
            dtype = numpy_type(spec.data_type)
            array = filled(shape, dtype, b"1" if dtype.hasobject else 1)
            inputs[spec.name] = array if dtype.hasobject else self._as_torch(array).to(device)
        return inputs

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
        placed: torch.nn.Module | None = self._copies.get(device)
        if placed is None:
            # `to` moves a module in place, and its owner or another instance may be using it.
            placed = self._copies[device] = copy.deepcopy(self.module).to(device)
            if device.startswith("cuda"):
                self._torch.cuda.synchronize(device)  # Other streams will read these weights.
        return placed


def _input_names(config: ModelConfig) -> list[str]:
    return [*(spec.name for spec in config.inputs), *supplied_inputs(config)]


def _trial_dims(name: str, short: Sequence[int], long: Sequence[int]) -> list[int]:
    sizes = list(zip(short[1:], long[1:], strict=True))
    if any(pair[0] != pair[1] and pair != _TRIAL_LENGTHS for pair in sizes):
        raise ValueError(f"output {name!r} had the shapes {list(short)} and {list(long)}")
    return [first if first == second else -1 for first, second in sizes]


def _one_row(tensor: Any) -> Any:
    shape = tuple(max(size, 1) for size in tensor.shape)
    if isinstance(tensor, np.ndarray):
        return filled(shape, tensor.dtype)
    return tensor.new_zeros(shape)
