"""What a scheduler is built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from greenroom_actors.collector.base import Collector
from greenroom_actors.collector.host import HostCollector
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import ConfigError, Error
from greenroom_actors.core.model import InstanceInfo, Model, is_generator
from greenroom_actors.core.request import InputSpec, InputValidator
from greenroom_actors.messages import EndpointRef, LimiterRef, SchedulerRef


class TokenInputs(Struct, frozen=True, gc=False):
    """A request's texts as the model's inputs."""

    payload: Any
    spec: InputSpec  # The one that was admitted, but with the true cost.
    truncated: int  # How many of the texts were cut.


class TokenizingValidator(ABC):
    """Its requests are admitted as text, and join the dynamic batcher's queue as tokens.

    The payload from `check` is a frozen Struct, which the response cache hashes.
    """

    @abstractmethod
    def tokenize(self, payloads: list[Any]) -> Sequence[TokenInputs | Error]:
        """Called off the loop, on several threads at once."""


class ModelDefinition(Struct, frozen=True):
    model: Model
    config: ModelConfig
    validator: InputValidator
    make_collector: Callable[[Model, InstanceInfo], Collector]

    def make_scheduler(
        self, name: str, endpoint: EndpointRef, limiter: LimiterRef
    ) -> SchedulerRef | None:
        """A kind of model with its own scheduler overrides this. With None, the config chooses."""
        return None


def tensor_definition(model: Model, config: ModelConfig) -> ModelDefinition:
    layout = BatchLayout(config)
    if layout.padded and not layout.outputs:  # Not checked earlier: `configure` may add them.
        raise ConfigError(
            f"Input {next(iter(layout.padded))!r} has a pad_value, so list the outputs too: their "
            "variable dimensions (-1) say what to trim."
        )
    if config.response_cache and is_generator(model.execute):
        raise ConfigError("A streaming model cannot have a response_cache. Leave it out.")

    def make_collector(copy: Model, instance: InstanceInfo) -> Collector:
        if instance.device == "cpu":
            return HostCollector(layout)
        from greenroom_actors.collector.gpu.collector import DeviceCollector

        return DeviceCollector(layout, copy, instance)

    return ModelDefinition(model, config, TensorValidator(layout), make_collector)
