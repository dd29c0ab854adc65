"""Completes a config from an ONNX graph's inputs and outputs, and checks it against them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from msgspec import Struct

from greenroom.backends.contract import (
    ZERO_PADDED,
    state_outputs,
    supplied_inputs,
)
from greenroom_actors.config import Input, ModelConfig, Output
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.tensors.dtypes import type_name

Dim = int | str | None

_TYPE = re.compile(r"(optional\()?tensor\((\w+)\)\)?")
_C_TYPES = {"float": "FP32", "double": "FP64"}
# Exporters name a dimension like this when they could not trace it to an input.
_UNTRACED = re.compile(r"unk__\d+|.*_dim_\d+")


class GraphTensor(Struct, frozen=True):
    """A graph's input or output. ONNX Runtime reports an unknown rank as a scalar's shape."""

    name: str
    onnx_type: str
    shape: tuple[Dim, ...]

    @property
    def data_type(self) -> str | None:
        """None for what is not a tensor that NumPy holds: a sequence, a map, FP8 and so on."""
        match = _TYPE.fullmatch(self.onnx_type)
        try:
            return type_name(_C_TYPES.get(match[2], match[2])) if match else None
        except ValueError:
            return None

    @property
    def optional(self) -> bool:
        return self.onnx_type.startswith("optional")

    @property
    def dims(self) -> list[int]:
        return [dim if isinstance(dim, int) and dim >= 0 else -1 for dim in self.shape]

    @property
    def symbols(self) -> list[str]:
        """The names of the variable dimensions after the first."""
        return [dim for dim in self.shape[1:] if isinstance(dim, str)]


class GraphSignature(Struct, frozen=True):
    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]
    defaults: dict[str, GraphTensor]  # Inputs with an initializer, which a request may override.

    @classmethod
    def of(cls, session: Any) -> Self:
        def ports(nodes: Iterable[Any]) -> dict[str, GraphTensor]:
            return {
                node.name: GraphTensor(node.name, node.type, tuple(node.shape)) for node in nodes
            }

        return cls(
            ports(session.get_inputs()),
            ports(session.get_outputs()),
            ports(session.get_overridable_initializers()),
        )

    def fixed_rows(self, config: ModelConfig) -> dict[str, int]:
        """The batched inputs whose first dimension is a number, with that number."""
        return {
            spec.name: port.dims[0]
            for spec in config.inputs
            if config.max_batch_size and not (spec.is_shape_tensor or spec.allow_ragged_batch)
            if (port := self.inputs.get(spec.name)) and port.dims and port.dims[0] != -1
        }


def complete(config: ModelConfig, graph: GraphSignature) -> ModelConfig:
    """Add the inputs that are not listed, and the outputs if none is. Raises ConfigError."""
    _check_names("input", [*(s.name for s in config.inputs), *supplied_inputs(config)], graph)
    _check_names("output", [*(s.name for s in config.outputs), *state_outputs(config)], graph)
    scattered = {spec.target_name for spec in config.batch_output}
    for spec in config.inputs:
        port = (graph.inputs | graph.defaults)[spec.name]
        _check_spec(spec, port, config, flat=spec.allow_ragged_batch)
    for output in config.outputs:
        _check_spec(output, graph.outputs[output.name], config, flat=output.name in scattered)
    inputs = _inputs(config, graph)
    outputs = config.outputs or _outputs(config, graph, inputs)
    config = replace(config, inputs=inputs, outputs=outputs, read_only=True)
    _check_fixed_rows(config, graph)
    return config


def first_axis_looks_like_batch(graph: GraphSignature) -> bool:
    """Whether every tensor starts with a variable dimension, which is used for nothing else."""
    ports, names = _tensors_with_rows(graph), first_axis_names(graph)
    return any(port.shape for port in graph.inputs.values()) and all(
        port.dims[:1] == [-1] and not names.intersection(port.symbols) for port in ports
    )


def first_axis_names(graph: GraphSignature) -> set[str]:
    firsts = {dim for port in _tensors_with_rows(graph) for dim in port.shape[:1]}
    return {dim for dim in firsts if isinstance(dim, str) and not _UNTRACED.fullmatch(dim)}


def _tensors_with_rows(graph: GraphSignature) -> list[GraphTensor]:
    inputs = [port for port in graph.inputs.values() if port.shape]
    return inputs + [port for port in graph.outputs.values() if port.data_type]


def _inputs(config: ModelConfig, graph: GraphSignature) -> list[Input]:
    inputs = list(config.inputs)
    known = {*(spec.name for spec in inputs), *supplied_inputs(config)}
    padded = [port.symbols for port in _padded(inputs, graph)]
    for port in graph.inputs.values():
        if port.name in known:
            continue
        if port.data_type is None:
            raise ConfigError(
                f"The graph's input {port.name!r} is a {port.onnx_type}, which requests cannot "
                "carry. Export the model with tensors of ordinary types as its inputs."
            )
        follows = port.name in ZERO_PADDED and port.symbols and port.symbols in padded
        inputs.append(
            Input(
                port.name,
                port.data_type,
                port.dims[bool(config.max_batch_size) :],
                optional=port.optional,
                # A scalar holds for the whole batch, so only requests that agree on it share one.
                is_shape_tensor=bool(config.max_batch_size) and not port.shape,
                pad_value=0 if follows else None,
            )
        )
    return inputs


def _outputs(config: ModelConfig, graph: GraphSignature, inputs: Sequence[Input]) -> list[Output]:
    states = state_outputs(config)
    ports = [port for port in graph.outputs.values() if port.data_type and port.name not in states]
    if not ports and not states:
        types = {port.name: port.onnx_type for port in graph.outputs.values()}
        raise ConfigError(
            f"None of the graph's outputs is a tensor of an ordinary type: {types}. Export the "
            "model with tensor outputs (for scikit-learn, with zipmap=False)."
        )
    if shapeless := [port.name for port in ports if not port.shape]:
        if not config.max_batch_size:
            return []  # It may be of unknown rank, so promise callers no shapes.
        raise ConfigError(
            f"The graph's output {shapeless[0]!r} is a scalar or has no known shape, so it cannot "
            "be split among requests. List the outputs to serve, or set max_batch_size=0."
        )
    padded = _padded(inputs, graph)
    return [
        Output(
            port.name,
            port.data_type,
            port.dims[bool(config.max_batch_size) :],
            trim=next((p.name for p in padded if set(p.symbols) & set(port.symbols)), True),
        )
        for port in ports
    ]


def _padded(inputs: Sequence[Input], graph: GraphSignature) -> list[GraphTensor]:
    ports = graph.inputs | graph.defaults
    return [ports[spec.name] for spec in inputs if spec.pad_value is not None]


def _check_names(kind: str, names: Iterable[str], graph: GraphSignature) -> None:
    ports = graph.inputs | graph.defaults if kind == "input" else graph.outputs
    for name in names:
        if name not in ports:
            raise ConfigError(
                f"The config names the {kind} {name!r}, but the graph's {kind}s are "
                f"{list(graph.inputs if kind == 'input' else ports)}. Use one of those."
            )


def _check_spec(
    spec: Input | Output, port: GraphTensor, config: ModelConfig, *, flat: bool
) -> None:
    what = f"{type(spec).__name__} {spec.name!r}"
    if spec.data_type != port.data_type:
        raise ConfigError(
            f"{what} is {spec.data_type} in the config, but {port.data_type or port.onnx_type} in "
            "the graph. Correct it, or leave it out of the config."
        )
    if flat or not port.shape:
        return
    batched = config.max_batch_size > 0 and not spec.is_shape_tensor
    dims = [-1] * batched + list(spec.dims if spec.reshape is None else spec.reshape)
    if len(dims) != len(port.dims) or any(-1 != a != b != -1 for a, b in zip(dims, port.dims)):
        raise ConfigError(
            f"{what} has the shape {dims} in the config, but {port.dims} in the graph (-1 is any "
            f"size). With max_batch_size={config.max_batch_size}, dims "
            f"{'leave out' if batched else 'include'} the graph's first dimension."
        )


def _check_fixed_rows(config: ModelConfig, graph: GraphSignature) -> None:
    """A fixed batch dimension can be filled up, but not stretched."""
    fixed = graph.fixed_rows(config)
    for name, rows in fixed.items():
        if rows < config.max_batch_size:
            raise ConfigError(
                f"max_batch_size is {config.max_batch_size}, but the graph fixes the first "
                f"dimension of input {name!r} at {rows}. Set max_batch_size to {rows} or to 0, or "
                "export the model with a dynamic batch axis."
            )
    if len(set(fixed.values())) > 1:
        raise ConfigError(
            f"The graph's inputs have different fixed first dimensions, {fixed}, so they cannot "
            "count a batch's rows. Set max_batch_size=0."
        )
