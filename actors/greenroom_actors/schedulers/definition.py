"""What a scheduler is built from."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct

from greenroom_actors.collector.base import Collector
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_actors.core.request import Form, Options


class Intake(Protocol):
    pads: bool  # A batch costs as much as if every request were its longest.

    def check(self, inputs: Any, options: Options | None) -> tuple[Any, Form]:
        """The payload to queue and its form. Raises InvalidRequest."""


class ModelDefinition(Struct, frozen=True):
    model: Model
    config: ModelConfig
    intake: Intake
    make_collector: Callable[[Model, InstanceInfo], Collector]
