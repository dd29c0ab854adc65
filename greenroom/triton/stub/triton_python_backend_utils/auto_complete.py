"""What a model.py's `auto_complete_config` is given."""

import json
from collections.abc import Mapping
from typing import Any

_TENSOR_KEYS = "name", "data_type", "dims"
_UNSET: tuple[object, ...] = "TYPE_INVALID", [], None


class AutoCompleteConfig:
    """Triton's JSON, before it is checked. Adding to it is allowed; contradicting it raises."""

    def __init__(self, model_config: str) -> None:
        # Models in the wild reach for this name.
        self._model_config: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        """The config itself, so changes to it count."""
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < (given := self._model_config["max_batch_size"]):
            raise ValueError(
                f"the config's max_batch_size is {given}, but the model takes {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise ValueError("the config has sequence_batching, but the model asks for dynamic")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        _check_keys(transaction_policy_dict, (), optional=("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _merge("model_transaction_policy", policy, transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        _check_keys(input, _TENSOR_KEYS, optional=("optional",))
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        _check_keys(output, _TENSOR_KEYS)
        self._add("output", output)

    def _add(self, field: str, tensor: Mapping[str, Any]) -> None:
        listed, tensor = self._model_config[field], {**tensor, "dims": list(tensor["dims"])}
        if given := next((other for other in listed if other["name"] == tensor["name"]), None):
            _merge(f"{field} {tensor['name']!r}", given, tensor)
        else:
            listed.append(tensor)


def _merge(what: str, given: dict[str, Any], wanted: Mapping[str, Any]) -> None:
    for key, value in wanted.items():
        if given.get(key) not in (*_UNSET, value):
            raise ValueError(
                f"{what} has the {key} {given[key]} in the config, but {value} in the model"
            )
        given[key] = value


def _check_keys(
    given: Mapping[str, Any], required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> None:
    if not {*required} <= given.keys() <= {*required, *optional}:
        also = f", and may have {list(optional)}" if optional else ""
        raise ValueError(f"{dict(given)} must have the keys {list(required)}{also}")
