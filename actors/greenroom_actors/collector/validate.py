"""Checks a request's tensors against the config, once for each combination of shapes."""

from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

from numpy import ndarray

from greenroom_actors.collector.layout import BatchLayout, variable_sizes
from greenroom_actors.config import Input
from greenroom_actors.config.sequences import fits
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import InputSpec, Options, Signature
from greenroom_runtime.tensors.dtypes import describe
from greenroom_runtime.tensors.host import Home, Tensor, as_tensor, byte_size, home_of, on_host

_MAX_SPECS = 4096


class TensorValidator:
    def __init__(self, layout: BatchLayout) -> None:
        self.pads = bool(layout.padded)
        self._layout = layout
        self._specs: dict[Hashable, InputSpec] = {}
        # Two shortcuts for requests of plain arrays: the latest shapes, and any seen before.
        self._last: tuple[int, Signature, InputSpec] = (-1, (), InputSpec())
        self._plain: dict[Signature, tuple[int, Signature, InputSpec]] = {}

    def check(self, inputs: Any, options: Options | None) -> tuple[dict[str, Tensor], InputSpec]:
        count, signature, spec = self._last
        if type(inputs) is dict and len(inputs) == count:
            try:
                for name, dtype, shape in signature:
                    value = inputs[name]
                    if type(value) is not ndarray or value.dtype is not dtype:
                        break
                    if value.shape != shape:
                        break
                else:
                    if options is None or options.outputs is None:
                        return inputs.copy(), spec
            except KeyError:
                pass
        outputs = options.outputs if options else None
        if type(inputs) is dict and outputs is None:
            arrays = [(n, a.dtype, a.shape) for n, a in inputs.items() if type(a) is ndarray]
            if len(arrays) == len(inputs) and (known := self._plain.get(tuple(arrays))):
                self._last = known
                return inputs.copy(), known[2]
        return self._check_anew(inputs, outputs)

    def _check_anew(
        self, inputs: Any, outputs: tuple[str, ...] | None
    ) -> tuple[dict[str, Tensor], InputSpec]:
        if not isinstance(inputs, Mapping):
            raise InvalidRequest(
                f"Inputs must be a mapping of name to array, not a {type(inputs).__name__}. "
                "Write model.infer({'name': array})."
            )
        payload = {name: _borrow(name, value) for name, value in inputs.items()}
        signature = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in payload.items()])
        home = home_of(next(iter(inputs.values()), None))
        plain = all(type(tensor) is ndarray for tensor in payload.values())
        # With these, two requests of the same shapes can still differ.
        contents = tuple(
            byte_size(tensor) if tensor.dtype.hasobject else on_host(tensor).tobytes()
            for name, tensor in payload.items()
            if tensor.dtype.hasobject or name in self._layout.shape_tensors
        )
        key = signature, outputs, home, plain, contents
        if (spec := self._specs.get(key)) is None:
            if len(self._specs) >= _MAX_SPECS:
                self._specs.clear()
                self._plain.clear()
            spec = self._specs[key] = self._make_spec(payload, signature, outputs, home, plain)
        if plain and outputs is None and home is None and not contents:
            self._last = self._plain[signature] = len(signature), signature, spec
        return payload, spec

    def _make_spec(
        self,
        payload: dict[str, Tensor],
        signature: Signature,
        outputs: tuple[str, ...] | None,
        home: Home | None,
        plain: bool,
    ) -> InputSpec:
        layout = self._layout
        self._check_names(payload, outputs)
        for name, tensor in payload.items():
            if spec := layout.inputs.get(name):
                self._check_tensor(spec, tensor)
        rows = self._count_rows(payload)
        extent: tuple[int, ...] = ()
        if (measured := layout.measured) and measured.name in payload:
            extent = variable_sizes(measured, payload[measured.name].shape)
        values = tuple(
            (name, tuple(on_host(payload[name]).ravel().tolist()))
            for name in sorted(layout.shape_tensors & payload.keys())
        )
        key = values, *(self._key_part(name, payload[name]) for name in sorted(payload))
        nbytes = sum(map(byte_size, payload.values()))
        cost = rows * prod(extent)
        return InputSpec(
            rows, rows, key, nbytes, extent, cost, outputs, home, plain, signature, values
        )

    def _check_names(self, payload: dict[str, Tensor], outputs: tuple[str, ...] | None) -> None:
        layout = self._layout
        for name in payload:
            if not isinstance(name, str):
                raise InvalidRequest(f"An input's name must be a string, not {name!r}.")
            if name in layout.supplied:
                raise InvalidRequest(f"The scheduler supplies input {name!r}. Leave it out.")
            if layout.inputs and name not in layout.inputs:
                raise InvalidRequest(
                    f"There is no input {name!r}. The inputs are {list(layout.inputs)}."
                )
        for name, spec in layout.inputs.items():
            if name not in payload and not spec.optional:
                raise InvalidRequest(f"Input {name!r} is missing; the request has {list(payload)}.")
        check_output_names(outputs, list(layout.outputs))

    def _check_tensor(self, spec: Input, tensor: Tensor) -> None:
        if (given := describe(tensor.dtype)) != spec.data_type:
            raise InvalidRequest(
                f"Input {spec.name!r} must be {spec.data_type}, but it is {given}. Convert it."
            )
        batched = self._layout.has_rows(spec.name)
        if not fits(tensor.shape, dims := [-1, *spec.dims] if batched else list(spec.dims)):
            raise InvalidRequest(
                f"Input {spec.name!r} must have the shape {dims} (-1 is any size"
                f"{', and the first counts rows' if batched else ''}), but it has "
                f"{list(tensor.shape)}."
            )

    def _count_rows(self, payload: dict[str, Tensor]) -> int:
        layout = self._layout
        if not layout.max_rows:
            return 1
        counts = {
            name: tensor.shape[0] if tensor.shape else 0
            for name, tensor in payload.items()
            if layout.has_rows(name)
        }
        if len(set(counts.values())) > 1:
            raise InvalidRequest(f"Every input needs the same number of rows, but found {counts}.")
        rows = next(iter(counts.values()), 1 if layout.inputs else 0)
        if not 1 <= rows <= layout.max_rows:
            raise InvalidRequest(
                f"The request has {rows} rows, and max_batch_size allows 1 to {layout.max_rows}. "
                "The first dimension of each input counts rows"
                + ("; split the request." if rows else "; add one with array[None].")
            )
        return rows

    def _key_part(self, name: str, tensor: Tensor) -> Hashable:
        layout = self._layout
        if name in layout.shape_tensors:
            return name, tensor.shape
        if name in layout.ragged or name in layout.padded:
            return name
        return name, tensor.dtype.name, tensor.shape[1:] if layout.max_rows else tensor.shape


def check_output_names(requested: tuple[str, ...] | None, declared: list[str]) -> None:
    for name in requested or ():
        if declared and name not in declared:
            raise InvalidRequest(f"There is no output {name!r}. The outputs are {declared}.")


def _borrow(name: object, value: object) -> Tensor:
    if type(value) is ndarray and value.dtype.isbuiltin == 1 and value.dtype.char in "?bBhHiIlLefd":
        return value
    try:
        return as_tensor(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidRequest(f"Input {name!r} cannot be used: {error}.") from error
