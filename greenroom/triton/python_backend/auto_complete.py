"""What a model.py's `auto_complete_config` is given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from greenroom_actors import config as configs
from greenroom_actors.config.export import triton_config

# As `dynamic_batching { }` in a pbtxt.
DEFAULT_BATCHING = configs.DynamicBatching(
    needs_priority_levels=True,
    default_queue_policy=configs.QueuePolicy(allow_timeout_override=False),
)


class AutoCompleteConfig:
    """The model may add to its config file. Contradicting it raises ValueError."""

    def __init__(self, config: configs.ModelConfig, name: str) -> None:
        self.config = config
        self._name = name

    def as_dict(self) -> dict[str, Any]:
        return triton_config(self.config, self._name)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < (given := self.config.max_batch_size):
            raise ValueError(
                f"the config's max_batch_size is {given}, but the model takes {max_batch_size}"
            )
        self.config = replace(self.config, max_batch_size=max_batch_size)

    def set_dynamic_batching(self) -> None:
        if self.config.sequence_batching:
            raise ValueError("the config has sequence_batching, but the model asks for dynamic")
        self.config = replace(
            self.config, dynamic_batching=self.config.dynamic_batching or DEFAULT_BATCHING
        )

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        _check_keys(transaction_policy_dict, ("decoupled",))
        if self.config.decoupled and not transaction_policy_dict["decoupled"]:
            raise ValueError("the config says that the model is decoupled, but the model does not")
        self.config = replace(self.config, decoupled=transaction_policy_dict["decoupled"])

    def add_input(self, input: Mapping[str, Any]) -> None:
        _check_keys(input, ("name", "data_type", "dims"), optional=("optional",))
        self._add("inputs", configs.Input(**input))

    def add_output(self, output: Mapping[str, Any]) -> None:
        _check_keys(output, ("name", "data_type", "dims"))
        self._add("outputs", configs.Output(**output))

    def _add(self, field: str, spec: configs.Input | configs.Output) -> None:
        listed = getattr(self.config, field)
        given = next((other for other in listed if other.name == spec.name), None)
        if given is None:
            changes: dict[str, Any] = {field: [*listed, spec]}
            self.config = replace(self.config, **changes)
        elif (given.data_type, given.dims) != (spec.data_type, spec.dims):
            raise ValueError(
                f"{spec.name!r} is {given.data_type} {list(given.dims)} in the config, but "
                f"{spec.data_type} {list(spec.dims)} in the model"
            )


def _check_keys(
    given: Mapping[str, Any], required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> None:
    if not {*required} <= given.keys() <= {*required, *optional}:
        also = f", and may have {list(optional)}" if optional else ""
        raise ValueError(f"{dict(given)} must have the keys {list(required)}{also}")
