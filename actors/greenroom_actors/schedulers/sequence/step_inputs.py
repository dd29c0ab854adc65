"""The inputs that the scheduler adds to a step: controls and implicit state, or a blank row.

They become part of the step's payload, so collectors gather them like any other input.
"""

from itertools import product
from typing import Any

import numpy as np
from msgspec.structs import replace

from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import InputSpec, Request, SequenceId, SequenceStep
from greenroom_actors.schedulers.sequence.initial_state import initial_state
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, Tensor, filled

_MAX_SPECS = 1024


class StepInputs:
    def __init__(self, config: ModelConfig) -> None:
        sequences = config.sequence_batching
        assert sequences is not None
        self.adds_any = bool(sequences.control_input or sequences.state)
        self._batched = config.max_batch_size > 0
        self._direct = sequences.direct is not None
        self._control_shape = (1, 1) if self._batched else (1,)
        self._id = next((c for c in sequences.control_input if c.kind == "CORRID"), None)
        self._flags = {
            values: {
                control.name: np.full(
                    self._control_shape,
                    control.false_true[values[("START", "END", "READY").index(control.kind)]],
                    numpy_type(control.data_type),
                )
                for control in sequences.control_input
                if control.kind != "CORRID"
            }
            for values in product((False, True), repeat=3)
        }
        self.initial: dict[str, Tensor] = {
            spec.input_name: initial_state(spec)[None] if self._batched else initial_state(spec)
            for spec in sequences.state
        }
        self._shapes_vary = any(-1 in spec.dims for spec in sequences.state)
        rows = (1,) if self._batched else ()
        self._declared = InputSpec(
            key="no inputs yet",
            signature=tuple(
                (s.name, numpy_type(s.data_type), (*rows, *(max(size, 0) for size in s.dims)))
                for s in config.inputs
                if not s.optional and not s.is_shape_tensor
            ),
        )
        self._specs: dict[tuple[Any, ...], InputSpec] = {}
        self._filler: tuple[InputSpec, Request] | None = None

    @property
    def ids_are_text(self) -> bool:
        return self._id is not None and self._id.data_type == "BYTES"

    @property
    def largest_id(self) -> int:
        if self._id is None or self._id.data_type in ("BYTES", "UINT64"):
            return 2**63 - 1
        return int(np.iinfo(numpy_type(self._id.data_type)).max)

    def id_tensor(self, sequence_id: SequenceId) -> Array | None:
        """The CORRID control. Raises InvalidRequest for an id that it cannot hold."""
        if self._id is None:
            return None
        dtype = numpy_type(self._id.data_type)
        if dtype.hasobject:
            if not isinstance(sequence_id, str):  # Or 7 and "7" would be two sequences with one id.
                raise InvalidRequest(
                    f"Control {self._id.name!r} is BYTES, so a sequence id must be a string, "
                    f"not {sequence_id!r}."
                )
            return filled(self._control_shape, dtype, sequence_id.encode(errors="surrogatepass"))
        if isinstance(sequence_id, str) or sequence_id > np.iinfo(dtype).max:
            raise InvalidRequest(
                f"The sequence id {sequence_id!r} does not fit control {self._id.name!r}, which is "
                f"{self._id.data_type}. Use a whole number from 1 to {np.iinfo(dtype).max}."
            )
        return np.full(self._control_shape, sequence_id, dtype)

    def complete(
        self,
        request: Request,
        step: SequenceStep,
        id_tensor: Array | None,
        state: dict[str, Tensor],
    ) -> None:
        """Give a step, whose turn has come, the payload and spec with which it is batched."""
        spec = step.spec or self._declared
        ready = not (step.rowless and self._direct)
        added: dict[str, Any] = self._flags[step.start, step.end, ready] | state
        if self._id is not None:
            added[self._id.name] = id_tensor
        plain = True
        for tensor in state.values():
            plain = plain and type(tensor) is np.ndarray
        shapes = tuple([tensor.shape for tensor in state.values()]) if self._shapes_vary else ()
        if step.rowless:
            rows = int(self._direct or not self._batched)  # With Direct, its slot keeps its row.
            inputs = _blank(spec, rows if self._batched else 0)
            if not rows:
                added = {name: filled((0, *t.shape[1:]), t.dtype) for name, t in added.items()}
            request.payload = inputs | added
            key = (spec.key, shapes) if shapes else spec.key
            request.spec = replace(
                spec,
                rows=rows,
                key=key,
                nbytes=0,
                cost=0,
                outputs=request.spec.outputs,
                plain=plain,
            )
            return
        request.payload = request.payload | added
        request.spec = self._with_state(spec, shapes, plain) if shapes or not plain else spec

    def filler_like(self, request: Request) -> Request:
        """A row of zeros in the shapes of a step, with every control false."""
        if self._filler is None or self._filler[0] is not request.spec:
            payload = {name: filled(t.shape, t.dtype) for name, t in request.payload.items()}
            payload |= _blank(request.spec, 1) | self._flags[False, False, False]
            filler = Request(0, payload, InputSpec(key=request.spec.key), None, "", 0, 0)
            self._filler = request.spec, filler
        return self._filler[1]

    def _with_state(self, spec: InputSpec, shapes: tuple[Any, ...], plain: bool) -> InputSpec:
        if (made := self._specs.get((spec, shapes, plain))) is None:
            if len(self._specs) >= _MAX_SPECS:
                self._specs.clear()
            key = (spec.key, shapes) if shapes else spec.key
            made = replace(spec, key=key, plain=plain and spec.plain)
            self._specs[spec, shapes, plain] = made
        return made


def _blank(spec: InputSpec, rows: int) -> dict[str, Array]:
    values = dict(spec.shape_values)
    return {
        name: np.array(values[name], dtype).reshape(shape)
        if name in values
        else filled((rows, *shape[1:]), dtype)
        for name, dtype, shape in spec.signature
    }
