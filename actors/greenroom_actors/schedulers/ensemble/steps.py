"""The models of an ensemble's steps, found afresh for each call so that they may be reloaded."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.config import EnsembleStep, ModelConfig
from greenroom_actors.core.errors import (
    Error,
    InvalidRequest,
    ModelError,
    NotLoaded,
    QueueFull,
    QueueTimeout,
    Unavailable,
)
from greenroom_actors.core.request import Options, Request
from greenroom_actors.messages import EndpointRef
from greenroom_actors.schedulers.ensemble.fit import check_fit, with_rank

Find = Callable[[str, int | None], EndpointRef]  # By name and version. Raises NotLoaded.

_KINDS: tuple[type[Error], ...] = InvalidRequest, QueueFull, QueueTimeout, Unavailable


class LeftOut(ModelError):
    """A step lacks a tensor that an earlier one should have made."""


class StepModels:
    def __init__(self, name: str, config: ModelConfig, find: Find) -> None:
        self._name = name
        self._config = config
        self._find = find
        self._made = {t for step in config.ensemble_scheduling for t in step.output_map.values()}

    def endpoint(self, step: EnsembleStep) -> EndpointRef:
        return self._find(step.model_name, None if step.model_version == -1 else step.model_version)

    def loaded(self, config: ModelConfig | None = None) -> Iterator[EndpointRef]:
        """Every step's model that is loaded, through the ensembles among them too."""
        for step in (config or self._config).ensemble_scheduling:
            try:
                endpoint = self.endpoint(step)
            except NotLoaded:
                continue
            yield endpoint
            yield from self.loaded(endpoint.scheduler.config)

    def all_ready(self) -> bool:
        try:
            return all(self.endpoint(s).scheduler.ready for s in self._config.ensemble_scheduling)
        except NotLoaded:
            return False

    def check(self) -> None:
        """Raises ValueError or NotLoaded."""
        steps = self._config.ensemble_scheduling
        nested = [
            s for endpoint in self.loaded() for s in endpoint.scheduler.config.ensemble_scheduling
        ]
        if any(step.model_name == self._name for step in (*steps, *nested)):
            raise ValueError("its steps lead back to itself")
        schedulers = [self.endpoint(step).scheduler for step in steps]
        for step, scheduler in zip(steps, schedulers):
            if not isinstance(scheduler.validator, TensorValidator):
                raise ValueError(f"{step.model_name!r} does not take and give tensors")
        check_fit(self._config, [scheduler.config for scheduler in schedulers])

    def otherwise_batched(self) -> set[str]:
        """The tensors whose maker batches while the ensemble does not, or the other way round."""
        batches = bool(self._config.max_batch_size)
        return {
            tensor
            for step in self._config.ensemble_scheduling
            if bool(self.endpoint(step).scheduler.config.max_batch_size) != batches
            for tensor in step.output_map.values()
        }

    def is_stateful(self, config: ModelConfig) -> bool:
        inner = (endpoint.scheduler.config for endpoint in self.loaded(config))
        return bool(config.sequence_batching) or any(c.sequence_batching for c in inner)

    def submit(
        self, step: EnsembleStep, tensors: Mapping[str, Any], options: Options
    ) -> tuple[EndpointRef, Request]:
        endpoint = self.endpoint(step)
        if endpoint.scheduler.streams and not options.stream:
            raise Unavailable("Its model now answers many times. Load the ensemble again.")
        config, inputs = endpoint.scheduler.config, {}
        for name, key in step.input_map.items():
            if key in tensors:
                inputs[name] = tensors[key]
            elif key in self._made and not any(s.optional for s in config.inputs if s.name == name):
                raise LeftOut(f"The step before it did not return the tensor {key!r}.")
        for spec in config.inputs:
            if spec.name in inputs:
                inputs[spec.name] = with_rank(inputs[spec.name], spec, config.max_batch_size)
        if len(step.output_map) != len(config.outputs):
            options = replace(options, outputs=tuple(step.output_map))
        if options.sequence_id and not self.is_stateful(config):
            options = replace(options, sequence_id=None, start=False, end=False)
        scheduler = endpoint.scheduler
        if options.sequence_id and not options.start:
            scheduler = endpoint.scheduler_for(options.sequence_id)
        return endpoint, scheduler.submit(inputs, options)

    def failure(self, step: EnsembleStep, error: Error) -> Error:
        """A step's error as the ensemble's: of the same kind, and naming the step."""
        if isinstance(error, InvalidRequest) and type(error) is not InvalidRequest:
            return error  # The model's own class, which its callers may catch.
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), ModelError)
        made = kind(f"In step {step.model_name!r} of ensemble {self._name!r}: {error}")
        made.__cause__ = error.__cause__
        return made
