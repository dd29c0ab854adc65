"""The tensors that a model takes and gives."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import prod
from typing import Any

import numpy as np

from greenroom_actors.config.checks import Fields
from greenroom_runtime.tensors.dtypes import numpy_type

BATCH_INPUT_KINDS = (
    "BATCH_ELEMENT_COUNT",
    "BATCH_ACCUMULATED_ELEMENT_COUNT",
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE",
    "BATCH_ITEM_SHAPE",
    "BATCH_ITEM_SHAPE_FLATTEN",
)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    data_type: Any
    dims: Sequence[int]
    _: KW_ONLY
    reshape: Sequence[int] | None = None
    is_shape_tensor: bool = False

    def _check(self) -> Fields:
        fields = Fields(self, self.name)
        fields.text("name")
        fields.data_type()
        fields.wholes("dims", -1)
        fields.flag("is_shape_tensor")
        if self.reshape is not None:
            fields.wholes("reshape", -1)
            if _fixed_runs(self.dims) != _fixed_runs(self.reshape):
                fields.refuse(
                    f"dims {list(self.dims)} and reshape {list(self.reshape)} must hold the same "
                    "number of elements, before, between and after their variable dimensions"
                )
        return fields


@dataclass(frozen=True, kw_only=True)
class Input(TensorSpec):
    """One input. `dims` leaves out the batch dimension, and -1 allows any size.

    Requests share a batch only if their shapes agree, unless the input has a `pad_value` (it is
    padded to the longest) or `allow_ragged_batch` (it is flattened and joined). `format` only
    tells an image client where the channels are.
    """

    optional: bool = False
    allow_ragged_batch: bool = False
    pad_value: float | bytes | None = None
    format: str = "NONE"

    def __post_init__(self) -> None:
        fields = self._check()
        fields.flag("optional", "allow_ragged_batch")
        fields.choice("format", ("NONE", "NHWC", "NCHW"), "FORMAT_")
        if self.is_shape_tensor and self.allow_ragged_batch:
            fields.refuse("a shape tensor cannot be ragged")
        if self.pad_value is None:
            return
        if self.allow_ragged_batch or self.is_shape_tensor:
            fields.refuse("a ragged input or a shape tensor cannot have a pad_value")
        if -1 not in self.dims:
            fields.refuse(f"pad_value needs a variable dimension (-1) in dims {list(self.dims)}")
        if not _holds(self.data_type, self.pad_value):
            fields.refuse(f"pad_value {self.pad_value!r} is not a value of type {self.data_type}")


@dataclass(frozen=True, kw_only=True)
class Output(TensorSpec):
    """One output. Where inputs are padded, its variable dimensions are trimmed back.

    `trim` is True to follow the first padded input, another padded input's name, or False.
    `labels` names each class, for a client that asks for a classification. `label_filename` only
    records where a pbtxt's came from.
    """

    trim: bool | str = True
    labels: Sequence[str] = field(default=(), repr=False)
    label_filename: str = ""

    def __post_init__(self) -> None:
        fields = self._check()
        if isinstance(self.labels, str) or not all(isinstance(each, str) for each in self.labels):
            fields.refuse("labels must be a list of strings")
        fields.store("labels", tuple(self.labels))
        fields.text("label_filename", empty=True)
        if not isinstance(self.trim, bool):
            fields.text("trim")


@dataclass(frozen=True)
class BatchInput:
    """An extra input, made for each batch, that describes the shapes of `source_input` in it."""

    kind: str
    target_name: str
    data_type: Any
    source_input: str

    def __post_init__(self) -> None:
        fields = Fields(self, self.target_name)
        fields.choice("kind", BATCH_INPUT_KINDS)
        fields.text("target_name")
        fields.text("source_input")
        fields.data_type()
        if self.data_type not in ("INT32", "FP32"):
            fields.refuse(f"data_type must be INT32 or FP32, not {self.data_type}")


@dataclass(frozen=True)
class BatchOutput:
    """A flat output that is cut up so that each request gets the shape of its `source_input`."""

    target_name: str
    source_input: str

    def __post_init__(self) -> None:
        fields = Fields(self, self.target_name)
        fields.text("target_name")
        fields.text("source_input")


def _fixed_runs(dims: Sequence[int]) -> list[int]:
    runs: list[list[int]] = [[]]
    for size in dims:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return [prod(run) for run in runs]


def _holds(data_type: str, value: object) -> bool:
    if data_type == "BYTES":
        return isinstance(value, bytes)
    if not isinstance(value, int | float | np.number | np.bool_):
        return False
    if data_type == "BOOL":
        return value in (0, 1)
    if "INT" not in data_type:
        return True
    limits = np.iinfo(numpy_type(data_type))
    return bool(limits.min <= value <= limits.max and value == int(value))
