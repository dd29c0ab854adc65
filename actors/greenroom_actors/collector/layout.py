"""Where each request's elements lie in a batch. Shapes only: the collectors move the bytes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct

from greenroom_actors.config import ModelConfig, Output
from greenroom_actors.config.sequences import fits
from greenroom_actors.config.tensors import TensorSpec
from greenroom_actors.core.errors import ConfigError, WrongReturn
from greenroom_actors.core.job import Job
from greenroom_runtime.tensors.dtypes import describe, numpy_type

Shape = tuple[int, ...]
OutputKey = tuple[str, str]  # An output's name, and its key in the response.


class OutputSlice(Struct, frozen=True):
    """One request's part of an output: index the output with `window`, and reshape to `shape`."""

    window: tuple[slice, ...]
    shape: Shape


class BatchLayout:
    def __init__(self, config: ModelConfig) -> None:
        self.max_rows = config.max_batch_size
        self.read_only = config.read_only
        self.inputs = {spec.name: spec for spec in config.inputs}
        self.outputs = {spec.name: spec for spec in config.outputs}
        self.batch_inputs = config.batch_input
        self.padded = {s.name: s.pad_value for s in config.inputs if s.pad_value is not None}
        self.ragged = {s.name for s in config.inputs if s.allow_ragged_batch and self.max_rows}
        self.shape_tensors = {spec.name for spec in config.inputs if spec.is_shape_tensor}
        self.reshaped = {spec.name for spec in config.inputs if spec.reshape is not None}
        self.scattered = {spec.target_name: spec.source_input for spec in config.batch_output}
        self.supplied = {spec.target_name for spec in config.batch_input}
        # State outputs, which go to the scheduler and so stay on the instance's device.
        self.kept: dict[str, Output] = {}
        if sequences := config.sequence_batching:
            self.supplied |= {control.name for control in sequences.control_input}
            for state in sequences.state:
                self.supplied.add(state.input_name)
                self.kept[state.output_name] = Output(
                    state.output_name, state.data_type, state.dims, trim=False
                )
        variable = [spec for spec in config.inputs if -1 in spec.dims]
        variable.sort(key=lambda spec: (spec.name not in self.padded, spec.name not in self.ragged))
        self.measured = variable[0] if variable else None  # The input whose size is the cost.
        for name in self.kept.keys() & self.outputs.keys():
            self.outputs[name] = _as_both(self.outputs[name], self.kept[name])
        self._specs = self.kept | self.outputs
        self._dtypes = {name: numpy_type(spec.data_type) for name, spec in self._specs.items()}
        for spec in config.inputs:
            numpy_type(spec.data_type)  # A missing extra should fail the load, not a request.
        self._allowed: dict[str, tuple[np.dtype[Any], Shape]] = {}
        # Whether every input is joined along its rows, and every output cut along them.
        self.simple = bool(self.max_rows) and not (
            self.padded
            or self.ragged
            or self.shape_tensors
            or self.reshaped
            or self.scattered
            or self.batch_inputs
            or any(s.reshape is not None or s.is_shape_tensor for s in config.outputs)
        )

    def has_rows(self, name: str) -> bool:
        return self.max_rows > 0 and name not in self.shape_tensors

    def gathered_shape(self, name: str, shapes: Sequence[Shape]) -> Shape:
        """The shape of an input, joined. One without rows is the first request's alone."""
        if not self.has_rows(name):
            return shapes[0]
        if name in self.ragged:
            return (sum(map(prod, shapes)),)
        rows = sum(shape[0] for shape in shapes)
        if name in self.padded:
            return (rows, *map(max, zip(*(shape[1:] for shape in shapes))))
        return (rows, *shapes[0][1:])

    def model_shape(self, name: str, gathered: Shape) -> Shape:
        """The shape in which the model sees a gathered input."""
        if name not in self.reshaped or name in self.ragged:
            return gathered
        spec = self.inputs[name]
        return _reshape(gathered, spec.dims, spec.reshape or ())

    def wanted(
        self, names: Any, requested: tuple[str, ...] | None, partial: bool
    ) -> list[OutputKey]:
        """Which of the returned `names` a request gets, each with its key in the response.

        Raises WrongReturn for a missing one.
        """
        if requested is None and not self.outputs:
            if not names and not partial:
                raise WrongReturn("returned no outputs.")
            return self._with_kept([name for name in names if name not in self.kept], names)
        needed = requested or self.outputs
        if not partial and (missing := [name for name in needed if name not in names]):
            raise WrongReturn(f"returned {list(names)}, without the output {missing[0]!r}.")
        return self._with_kept([name for name in needed if name in names], names)

    def check_output(self, name: str, dtype: np.dtype[Any], shape: Shape) -> Shape:
        """Check an output's type and dims, and give its shape as callers see it."""
        if (spec := self._specs.get(name)) is None or self._allowed.get(name) == (dtype, shape):
            return shape
        self._check_type(name, dtype)
        dims = list(spec.dims if spec.reshape is None else spec.reshape)
        if self.max_rows and not spec.is_shape_tensor:
            dims.insert(0, -1)
        if not fits(shape, dims):
            raise WrongReturn(f"returned output {name!r} with the shape {list(shape)}, not {dims}.")
        if spec.reshape is not None:
            return _reshape(shape, spec.reshape, spec.dims)
        self._allowed[name] = dtype, shape
        return shape

    def cuts(
        self, job: Job, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> tuple[Shape, list[OutputSlice]]:
        """The shape to view a batch's output in, and each request's part. Raises WrongReturn."""
        if name in self.scattered:
            self._check_type(name, dtype)
            return (prod(shape),), self._scatter(job, name, shape)
        shape = self.check_output(name, dtype, shape)
        spec = self._specs.get(name)
        if not self.max_rows or (spec and spec.is_shape_tensor):
            return shape, [OutputSlice((), shape)] * len(job.requests)
        cuts, row = [], 0
        trims = self._trims(job, spec, shape) if spec and self.padded else None
        for position, rows in enumerate(self.output_rows(job, name, shape)):
            sizes = trims[position] if trims else shape[1:]
            window = (slice(row, row + rows), *(map(slice, sizes) if trims else ()))
            cuts.append(OutputSlice(window, (rows, *sizes)))
            row += rows
        return shape, cuts

    def output_rows(self, job: Job, name: str, shape: Shape) -> list[int]:
        if shape and shape[0] == job.record.rows:
            return [request.spec.rows for request in job.requests]
        if shape and job.steps is not None and shape[0] == len(job.requests):
            return [1] * shape[0]  # So that a last step with no rows can be answered.
        raise WrongReturn(
            f"returned output {name!r} with the shape {list(shape)} for a batch of "
            f"{job.record.rows} rows. Its first dimension must be {job.record.rows}."
        )

    def _with_kept(self, visible: list[str], names: Any) -> list[OutputKey]:
        kept = [(name, kept_key(name)) for name in self.kept if name in names]
        return [(name, name) for name in visible] + kept

    def _check_type(self, name: str, dtype: np.dtype[Any]) -> None:
        if dtype != self._dtypes[name]:
            raise WrongReturn(
                f"returned output {name!r} as {describe(dtype)}, but its config says "
                f"{self._specs[name].data_type}."
            )

    def _trims(self, job: Job, spec: Output, shape: Shape) -> list[Shape] | None:
        """Each request's sizes: the output's nth variable dimension follows the input's nth."""
        source = next(iter(self.padded)) if spec.trim is True else spec.trim
        if not source or -1 not in spec.dims or source not in job.payloads[0]:
            return None
        extents = [variable_sizes(self.inputs[source], p[source].shape) for p in job.payloads]
        widths = [max(sizes) for sizes in zip(*extents)]
        axes = [axis for axis, size in enumerate(spec.dims) if size == -1]
        follows = {axis: min(nth, len(widths) - 1) for nth, axis in enumerate(axes)}
        if any(shape[1 + axis] != widths[nth] for axis, nth in follows.items()):
            raise WrongReturn(
                f"returned output {spec.name!r} with the shape {list(shape)}, which does not "
                f"follow the padded sizes {widths} of input {source!r}, so it cannot be trimmed. "
                "Give that output fixed dims, or trim=False."
            )
        return [
            tuple(extent[follows[a]] if a in follows else size for a, size in enumerate(shape[1:]))
            for extent in extents
        ]

    def _scatter(self, job: Job, name: str, shape: Shape) -> list[OutputSlice]:
        source = self.scattered[name]
        dims = [-1] * bool(self.max_rows) + list(self.outputs[name].dims)
        cuts, offset = [], 0
        for payload in job.payloads:
            given = payload[source].shape if source in payload else (0,) * len(dims)
            own = given
            if len(given) == len(dims):
                own = tuple(got if want == -1 else want for got, want in zip(given, dims))
            cuts.append(OutputSlice((slice(offset, offset + prod(own)),), own))
            offset += prod(own)
        if offset != prod(shape):
            raise WrongReturn(
                f"returned {prod(shape)} elements in output {name!r}, but the shapes of input "
                f"{source!r} call for {offset}."
            )
        return cuts


def kept_key(name: str) -> str:
    """The key under which a state output travels, until the scheduler takes it out."""
    return "\0" + name


def _as_both(output: Output, state: Output) -> Output:
    """An output that is also state must meet both specifications."""
    dims = [max(sizes) for sizes in zip(output.dims, state.dims)]
    if output.data_type != state.data_type or not (
        fits(dims, output.dims) and fits(dims, state.dims)
    ):
        raise ConfigError(
            f"{output.name!r} is an output of {output.data_type} {list(output.dims)}, but state of "
            f"{state.data_type} {list(state.dims)}. Make them agree."
        )
    return replace(output, dims=dims)


def variable_sizes(spec: TensorSpec, shape: Shape) -> Shape:
    """The sizes of the -1 dimensions, whether or not `shape` begins with rows."""
    return tuple(n for n, dim in zip(shape[len(shape) - len(spec.dims) :], spec.dims) if dim == -1)


def _reshape(shape: Shape, old: Sequence[int], new: Sequence[int]) -> Shape:
    split = len(shape) - len(old)
    variable = (size for size, dim in zip(shape[split:], old) if dim == -1)
    return (*shape[:split], *(next(variable) if dim == -1 else dim for dim in new))
