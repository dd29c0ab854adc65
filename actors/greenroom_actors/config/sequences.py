"""How the steps of stateful sequences are placed and batched."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from greenroom_actors.config.checks import Fields

_FLAG_TYPES = ("INT32", "FP32", "BOOL")
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


@dataclass(frozen=True, kw_only=True)
class Direct:
    """Each sequence keeps one row of its instance's batches.

    With both settings, a batch waits up to `max_queue_delay` for that share of slots to be ready.
    """

    max_queue_delay: float = 0
    minimum_slot_utilization: float = 0

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.seconds("max_queue_delay")
        fields.share("minimum_slot_utilization")


@dataclass(frozen=True, kw_only=True)
class Oldest:
    """An instance holds `max_candidate_sequences`, and batches their next steps dynamically."""

    max_candidate_sequences: int = 16_384
    preferred_batch_size: Sequence[int] = ()
    max_queue_delay: float = 0
    preserve_ordering: bool = False

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.whole("max_candidate_sequences", 1)
        fields.wholes("preferred_batch_size", 1)
        fields.seconds("max_queue_delay")
        fields.flag("preserve_ordering")


@dataclass(frozen=True)
class Control:
    """An input that the scheduler fills for each row: a START, END or READY flag, or the CORRID.

    A flag is INT32 (the default), FP32 or BOOL, with the values `false_true`. CORRID is UINT64
    (the default), INT64, UINT32, INT32 or BYTES.
    """

    name: str
    kind: str
    data_type: Any = None
    _: KW_ONLY
    false_true: Sequence[float] = (0, 1)

    def __post_init__(self) -> None:
        fields = Fields(self, self.name)
        fields.text("name")
        fields.choice("kind", ("START", "END", "READY", "CORRID"), "CONTROL_SEQUENCE_")
        types = _ID_TYPES if self.kind == "CORRID" else _FLAG_TYPES
        if self.data_type is None:
            fields.store("data_type", types[0])
        fields.data_type()
        if self.data_type not in types:
            fields.refuse(f"{self.kind} must be one of {', '.join(types)}, not {self.data_type}")
        values = tuple(self.false_true) if isinstance(self.false_true, Sequence) else ()
        if len(values) != 2 or not all(isinstance(value, int | float) for value in values):
            fields.refuse(f"false_true must be two numbers, not {self.false_true!r}")
        if self.kind == "CORRID" and values != (0, 1):
            fields.refuse("CORRID takes no false_true")
        if self.data_type == "INT32" and not all(
            -(2**31) <= value < 2**31 and value == int(value) for value in values
        ):
            fields.refuse(f"false_true {list(values)} does not fit INT32; use data_type='FP32'")
        fields.store("false_true", values)


@dataclass(frozen=True)
class InitialState:
    """A sequence's first state, of shape `dims`: zeros, or the raw bytes of `data_file`."""

    dims: Sequence[int]
    data_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.wholes("dims", 0)
        if self.data_file is not None and not isinstance(self.data_file, str | os.PathLike):
            fields.refuse(f"data_file must be a path, not {self.data_file!r}")


@dataclass(frozen=True)
class State:
    """What a step writes to `output_name`, the sequence's next step reads from `input_name`."""

    input_name: str
    output_name: str
    data_type: Any
    dims: Sequence[int]
    _: KW_ONLY
    initial_state: InitialState | None = None

    def __post_init__(self) -> None:
        fields = Fields(self, self.input_name)
        fields.text("input_name")
        fields.text("output_name")
        fields.data_type()
        fields.wholes("dims", -1)
        fields.one("initial_state", InitialState)
        if self.initial_state is not None and not fits(self.initial_state.dims, self.dims):
            fields.refuse(
                f"the initial state's dims {list(self.initial_state.dims)} do not match "
                f"dims {list(self.dims)}"
            )


@dataclass(frozen=True, kw_only=True)
class SequenceBatching:
    """Makes a model stateful. The strategy is `oldest` unless `direct` is given.

    Where `max_sequence_idle` is None, a sequence held by `model.sequence()` never expires and any
    other expires after one second. `max_backlog` bounds the sequences that wait for a slot.
    """

    direct: Direct | None = None
    oldest: Oldest | None = None
    max_sequence_idle: float | None = None
    control_input: Sequence[Control] = ()
    state: Sequence[State] = ()
    iterative_sequence: bool = False
    max_backlog: int = 16_384

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.one("direct", Direct)
        fields.one("oldest", Oldest)
        if self.direct and self.oldest:
            fields.refuse("give direct or oldest, not both")
        fields.positive("max_sequence_idle")
        fields.many("control_input", Control)
        fields.many("state", State)
        fields.flag("iterative_sequence")
        fields.whole("max_backlog")
        fields.unique("control", [control.kind for control in self.control_input])
        fields.unique("state output", [state.output_name for state in self.state])


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """Whether `shape` is one that `dims` allows."""
    return len(shape) == len(dims) and all(want in (-1, got) for got, want in zip(shape, dims))
