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

from greenroom.backends.batch_check import ProbeInput, batching_problem, can_differ, warn_unbatched
from greenroom.backends.contract import (
    DEFAULT_BATCH_SIZE,
    ZERO_PADDED,
    batch_size_is_open,
    empty_answers,
    has_no_work,
    ones,
    returned_outputs,
    state_outputs,
    supplied_inputs,
)
from greenroom.backends.pytorch.call import ForwardSignature, name_outputs
from greenroom_actors.collector.gather import make_batch_input
from greenroom_actors.config import BatchInput, Input, InstanceGroup, ModelConfig, Output
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, Home, as_tensor, filled, on_host, send_home

if TYPE_CHECKING:
    import torch

_TORCH = Home("torch")
_TRIAL_LENGTHS = (8, 13)
_MASK = "attention_mask"
_UNPADDED_SHAPES = "__unpadded_shapes"  # A batch input, from which a missing mask is made.
_GUESSED = "batch_axis_is_guessed"  # Among the config's parameters, which every copy is given.
_MAX_VERDICTS = 256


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
        # axis would mix them up. `execute` checks other modules, once it has seen their inputs.
        layers = self.module.modules()
        if batch_size_is_open(config) and all(getattr(m, "batch_first", True) for m in layers):
            parameters = {**made.parameters, _GUESSED: "true"}
            made = replace(made, max_batch_size=DEFAULT_BATCH_SIZE, parameters=parameters)
        if not made.instance_group and (device := self._device()).startswith("cuda"):
            made = replace(made, instance_group=[InstanceGroup(device=device)])
        if made.inputs:
            made = _with_companions(made, ForwardSignature(self.module, ()))
            try:
                ForwardSignature(self.module, names := _input_names(made)).plan(names)
            except InvalidRequest as error:
                raise ConfigError(str(error)) from None
        if not made.outputs and any(spec.pad_value is not None for spec in made.inputs):
            made = replace(made, outputs=self._trial_outputs(made))
        return made

    def load(self, instance: InstanceInfo) -> None:
        self._config = config = instance.config
        self._forward = ForwardSignature(self.module, _input_names(config) if config.inputs else ())
        self._outputs = returned_outputs(config)
        self._guessed = bool(config.max_batch_size) and _GUESSED in config.parameters
        self._may_join: dict[
            frozenset[tuple[str, int]], bool
        ] = {}  # By the inputs' names and ranks.
        with self._lock:
            with suppress(NotImplementedError):  # An exported module's mode is fixed.
                self.module.eval()
            self._placed: Any = self._place(instance.device)
        self._placed_on = instance.device

    def execute(self, batch: Batch) -> Any:
        if not has_no_work(batch, self._config):
            return self._run_if_independent(batch) if self._guessed else self._run(batch)
        if self._config.outputs or batch.size or not batch:
            return empty_answers(batch, self._config)
        # Only a run can tell what the outputs look like, and many modules fail on no rows.
        outputs = self._run({name: _one_row(tensor) for name, tensor in batch.items()})
        return {name: tensor[:0] for name, tensor in outputs.items()}

    def unload(self) -> None:
        self._placed = None

    def __repr__(self) -> str:
        return f"TorchModel({type(self.module).__name__})"

    def _run_if_independent(self, batch: Batch) -> Any:
        """Run the batch whole if its first axis passes the check, and else each request alone."""
        ranks = frozenset([(name, tensor.ndim) for name, tensor in batch.items()])
        if self._may_join.get(ranks):
            return self._run(batch)
        if ranks in self._may_join:
            return self._run_singly(batch)
        inputs = {name: _probe_input(tensor) for name, tensor in batch.items()}
        if not can_differ(inputs.values()):
            return self._run_singly(batch)
        problem = batching_problem(self._run_on_host, inputs)
        # If this raises, the fault may be in one request's shapes, and says nothing of the module.
        outputs = self._run_singly(batch) if problem else self._run(batch)
        if len(self._may_join) >= _MAX_VERDICTS:
            self._may_join.clear()
        self._may_join[ranks] = problem is None
        if problem:
            warn_unbatched(self, problem)
        return outputs

    def _run_singly(self, batch: Batch) -> list[dict[str, Any]]:
        results = []
        for request in batch.requests:
            outputs = self._run({name: tensor[request.rows] for name, tensor in batch.items()})
            # The next run may write to the same buffers.
            results.append({name: _own_copy(tensor) for name, tensor in outputs.items()})
        return results

    def _run_on_host(self, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs = self._run(self._to_device(inputs))
        return {name: _as_array(_own_copy(tensor)) for name, tensor in outputs.items()}

    def _to_device(self, inputs: dict[str, Array]) -> dict[str, Any]:
        return {
            name: array if array.dtype.hasobject else self._as_torch(array).to(self._placed_on)
            for name, array in inputs.items()
        }

    def _trial_outputs(self, config: ModelConfig) -> list[Output]:
        """Trimming must know which dimensions follow the padding. Two lengths show that."""
        trial = copy.copy(self)
        trial.load(InstanceInfo(0, self._device(), config))
        try:
            short, long = (trial._run_on_host(_trial_inputs(config, n)) for n in _TRIAL_LENGTHS)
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

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._torch.inference_mode():
            tensors = {name: self._as_torch(tensor) for name, tensor in inputs.items()}
            if (shapes := tensors.pop(_UNPADDED_SHAPES, None)) is not None and _MASK not in tensors:
                tensors[_MASK] = self._make_mask(tensors, shapes)
            args, keywords = self._forward.arguments(tensors)
            return name_outputs(self._placed(*args, **keywords), self._outputs)

    def _make_mask(self, tensors: dict[str, Any], shapes: Any) -> Any:
        """Without one, the module would take the padding for input."""
        spec = _padded_sequence(self._config)
        assert spec is not None
        axis = spec.dims.index(-1)
        positions = self._torch.arange(tensors[spec.name].shape[1 + axis], device=shapes.device)
        return (positions < shapes[:, axis, None]).long()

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
    supplied = [name for name in supplied_inputs(config) if name != _UNPADDED_SHAPES]
    return [*(spec.name for spec in config.inputs), *supplied]


def _padded_sequence(config: ModelConfig) -> Input | None:
    """The first input that is padded along one dimension, such as a tokenizer's ids."""
    padded = (spec for spec in config.inputs if spec.pad_value is not None and spec.reshape is None)
    return next((spec for spec in padded if spec.dims.count(-1) == 1 and not spec.optional), None)


def _with_companions(config: ModelConfig, forward: ForwardSignature) -> ModelConfig:
    """Add a padded input's mask and token types, where `forward` takes them."""
    if (padded := _padded_sequence(config)) is None:
        return config
    listed, inputs, supplied = _input_names(config), [*config.inputs], [*config.batch_input]
    data_type = "INT32" if padded.data_type == "INT32" else "INT64"
    for name in ZERO_PADDED:
        if name not in listed and forward.can_take(name, listed):
            made = name == _MASK and name in forward.names
            optional = made or name not in forward.required
            inputs.append(Input(name, data_type, [-1], optional=optional, pad_value=0))
            if made:
                supplied += [BatchInput("BATCH_ITEM_SHAPE", _UNPADDED_SHAPES, "INT32", padded.name)]
    return replace(config, inputs=inputs, batch_input=supplied)


def _trial_inputs(config: ModelConfig, length: int) -> dict[str, Array]:
    inputs = {}
    for spec in config.inputs:
        if not (spec.optional and spec.name in ZERO_PADDED):
            dims = spec.dims if spec.reshape is None else spec.reshape
            shape = [1] * (not spec.is_shape_tensor) + [length if n == -1 else n for n in dims]
            inputs[spec.name] = ones(shape, numpy_type(spec.data_type))
    return inputs | {s.target_name: make_batch_input(s, [inputs]) for s in config.batch_input}


def _probe_input(tensor: Any) -> ProbeInput:
    """Whole numbers come from the batch: on a GPU, an index out of range would lose the device."""
    array = _as_array(tensor)
    seen, zero = array.flat[:1024].tolist(), filled([1], array.dtype).tolist()
    return ProbeInput(array.dtype, array.shape[1:], seen, zero)


def _as_array(tensor: Any) -> Array:
    return on_host(as_tensor(tensor.cpu() if hasattr(tensor, "cpu") else tensor))


def _own_copy(tensor: Any) -> Any:
    return tensor.clone() if hasattr(tensor, "clone") else copy.copy(tensor)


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
