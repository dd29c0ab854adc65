"""The blueprint of a model that takes and gives tensors."""

from greenroom_actors.blueprint import Blueprint
from greenroom_actors.collector.base import Collector
from greenroom_actors.collector.host import HostCollector
from greenroom_actors.collector.intake import TensorIntake
from greenroom_actors.collector.layout import Layout
from greenroom_actors.config import ModelConfig
from greenroom_actors.errors import ConfigError
from greenroom_actors.model import InstanceInfo, Model, is_generator


def tensor_blueprint(model: Model, config: ModelConfig) -> Blueprint:
    layout = Layout(config)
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
        from greenroom_actors.collector.device import DeviceCollector

        return DeviceCollector(layout, copy, instance)

    return Blueprint(model, config, TensorIntake(layout), make_collector)
