"""A model's whole config, and the checks that span its parts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from greenroom_actors.config.batching import DynamicBatching
from greenroom_actors.config.checks import Fields
from greenroom_actors.config.ensembles import EnsembleStep, in_running_order
from greenroom_actors.config.instances import InstanceGroup
from greenroom_actors.config.sequences import SequenceBatching
from greenroom_actors.config.tensors import BatchInput, BatchOutput, Input, Output

# Triton's older name for each backend that has one.
PLATFORMS = {
    "onnxruntime": "onnxruntime_onnx",
    "pytorch": "pytorch_libtorch",
    "tensorrt": "tensorrt_plan",
}
_NOT_FOR_ENSEMBLES = (
    "batch_input",
    "batch_output",
    "dynamic_batching",
    "sequence_batching",
    "instance_group",
    "response_cache",
    "model_warmup",
    "execution_timeout",
    "backend",
    "default_model_filename",
)


@dataclass(frozen=True, kw_only=True)
class ResponseCache:
    """Answers repeated requests from memory, and drops the least recently used past `max_bytes`."""

    max_bytes: int = 64 * 2**20

    def __post_init__(self) -> None:
        Fields(self).whole("max_bytes", 1)


@dataclass(frozen=True, eq=False)
class Warmup:
    """A request that every instance runs `count` times before it serves."""

    inputs: Mapping[str, Any] = field(repr=False)
    _: KW_ONLY
    count: int = 1

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.mapping("inputs")
        fields.whole("count", 1)


@dataclass(frozen=True, kw_only=True)
class VersionPolicy:
    """The `specific` versions if any are listed, or else the `latest` so many (None for all)."""

    latest: int | None = 1
    specific: Sequence[int] = ()

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.wholes("specific", 1)
        if self.latest is not None:
            fields.whole("latest", 1)
        if self.specific and self.latest != 1:
            fields.refuse("give latest or specific, not both")


def chosen_versions(policy: VersionPolicy, present: Iterable[int]) -> list[int]:
    if policy.specific:
        return sorted(set(policy.specific))
    return sorted(present)[-(policy.latest or 0) :]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """How a model is served; docs/reference/config.md describes each field. Raises ConfigError.

    With `max_batch_size > 0`, tensors carry a batch dimension and requests are batched with no
    delay, unless a scheduler is named or `dynamic_batching=False`.
    """

    name: str = ""
    max_batch_size: int = 0
    inputs: Sequence[Input] = ()
    outputs: Sequence[Output] = ()
    batch_input: Sequence[BatchInput] = ()
    batch_output: Sequence[BatchOutput] = ()
    dynamic_batching: DynamicBatching | Literal[False] | None = None
    sequence_batching: SequenceBatching | None = None
    instance_group: Sequence[InstanceGroup] = ()
    response_cache: ResponseCache | None = None
    model_warmup: Sequence[Warmup] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)
    decoupled: bool = False
    read_only: bool = False
    isolate_failures: bool = True
    execution_timeout: float | None = None
    max_pending_requests: int = 131_072
    max_pending_bytes: int = 4 * 2**30
    stream_window: int = 32
    stream_timeout: float = 60
    max_stream_bytes: int = 64 * 2**20
    ensemble_scheduling: Sequence[EnsembleStep] = ()
    # These three tell `engine.load_repository` which files to load.
    backend: str = ""
    default_model_filename: str = ""
    version_policy: VersionPolicy = field(default_factory=VersionPolicy)

    @classmethod
    def from_pbtxt(cls, path: str | os.PathLike[str]) -> ModelConfig:
        """Read Triton's `config.pbtxt`. Needs the `triton` extra.

        A mistake raises ConfigError with its line. Fields with no effect here are named in one
        UserWarning.
        """
        from greenroom_actors.config.pbtxt import read_config

        return read_config(path)

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.text("name", empty=True)
        fields.whole("max_batch_size")
        fields.many("inputs", Input)
        fields.many("outputs", Output)
        fields.many("batch_input", BatchInput)
        fields.many("batch_output", BatchOutput)
        if self.dynamic_batching is not False:
            fields.one("dynamic_batching", DynamicBatching)
        fields.one("sequence_batching", SequenceBatching)
        fields.many("instance_group", InstanceGroup)
        fields.one("response_cache", ResponseCache)
        fields.many("model_warmup", Warmup)
        fields.mapping("parameters")
        fields.flag("decoupled", "read_only", "isolate_failures")
        fields.positive("execution_timeout")
        fields.seconds("stream_timeout")
        for limit in "max_pending_requests", "max_pending_bytes", "stream_window":
            fields.whole(limit, 1)
        fields.whole("max_stream_bytes", 1)
        fields.many("ensemble_scheduling", EnsembleStep)
        fields.text("backend", empty=True)
        fields.text("default_model_filename", empty=True)
        if not isinstance(self.version_policy, VersionPolicy):
            fields.refuse(f"version_policy must be a gr.VersionPolicy, not {self.version_policy!r}")
        if self.ensemble_scheduling:
            self._check_ensemble(fields)
        self._check_tensors(fields)
        self._check_padding(fields)
        self._check_scheduling(fields)

    def _check_tensors(self, fields: Fields) -> None:
        inputs = [spec.name for spec in self.inputs]
        outputs = [spec.name for spec in self.outputs]
        made = [spec.target_name for spec in self.batch_input]
        if sequences := self.sequence_batching:
            made += [control.name for control in sequences.control_input]
            made += [state.input_name for state in sequences.state]
        fields.unique("input", inputs + made)
        fields.unique("output", outputs)
        fields.unique("batch output", [spec.target_name for spec in self.batch_output])
        derived: list[BatchInput | BatchOutput] = [*self.batch_input, *self.batch_output]
        for spec in derived:
            if spec.source_input not in inputs:
                fields.refuse(
                    f"{spec.target_name!r} has the source_input {spec.source_input!r}, which is "
                    f"not one of the inputs {inputs}"
                )
        for spec in self.batch_output:
            if spec.target_name not in outputs:
                fields.refuse(f"batch output {spec.target_name!r} is not one of {outputs}")

    def _check_ensemble(self, fields: Fields) -> None:
        for name in _NOT_FOR_ENSEMBLES:
            if getattr(self, name):
                fields.refuse(f"an ensemble has no {name}; set it on the models of its steps")
        if not (self.inputs and self.outputs):
            fields.refuse("an ensemble must list its inputs and outputs")
        if padded := [spec.name for spec in self.inputs if spec.pad_value is not None]:
            fields.refuse(f"an ensemble cannot pad {padded[0]!r}; give its step the pad_value")
        if reshaped := [s.name for s in (*self.inputs, *self.outputs) if s.reshape is not None]:
            fields.refuse(f"an ensemble cannot reshape {reshaped[0]!r}; give its step the reshape")
        inputs, outputs = [s.name for s in self.inputs], [s.name for s in self.outputs]
        try:
            in_running_order(self.ensemble_scheduling, inputs, outputs)
        except ValueError as error:
            fields.refuse(str(error))

    def _check_padding(self, fields: Fields) -> None:
        padded = [spec.name for spec in self.inputs if spec.pad_value is not None]
        if padded and not self.max_batch_size:
            fields.refuse(f"input {padded[0]!r} has a pad_value, which needs max_batch_size > 0")
        for spec in self.outputs:
            if isinstance(spec.trim, str) and spec.trim not in padded:
                fields.refuse(
                    f"output {spec.name!r} is trimmed like {spec.trim!r}, which is not one of the "
                    f"padded inputs {padded}"
                )

    def _check_scheduling(self, fields: Fields) -> None:
        sequences = self.sequence_batching
        if self.dynamic_batching and sequences:
            fields.refuse("give dynamic_batching or sequence_batching, not both")
        if self.response_cache and (sequences or self.decoupled):
            fields.refuse("a stateful or streaming model cannot have a response_cache")
        batching = self.dynamic_batching or (sequences and sequences.oldest)
        largest = max(batching.preferred_batch_size, default=0) if batching else 0
        if largest > self.max_batch_size:
            fields.refuse(
                f"preferred_batch_size {largest} is above max_batch_size {self.max_batch_size}"
            )
