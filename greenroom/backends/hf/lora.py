"""Merges a checkpoint's LoRA adapter into its base weights, through peft."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import transformers
from torch import nn
from transformers.utils.hub import cached_file

from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require

_CONFIG = "adapter_config.json"
# With these, the adapter is more than a change to the weights.
_UNMERGEABLE = "alora_invocation_tokens", "arrow_config", "layer_replication"


@dataclass(frozen=True)
class Adapter:
    source: str
    subfolder: str
    config: Any  # peft's LoraConfig.
    base: str  # As for transformers: the same folder if it has a config.json, or else as named.

    @contextmanager
    def base_files(self) -> Iterator[tuple[str, str]]:
        """The base's source and subfolder, with no adapter in sight for transformers to attach."""
        if self.base != self.source:
            yield self.base, ""
            return
        with tempfile.TemporaryDirectory() as links:
            for file in Path(self.source, self.subfolder).absolute().iterdir():
                if file.name != _CONFIG:
                    Path(links, file.name).symlink_to(file)
            yield links, ""

    def replaces(self, weight: str) -> bool:
        """Whether it brings this weight whole, as it does a classifier's head."""
        return any(f".{module}." in f".{weight}" for module in self.config.modules_to_save or ())

    def merge_into(self, model: Any) -> Any:
        """Raises ConfigError."""
        peft = _peft()
        try:
            adapted = peft.PeftModel(model, self.config)
            report = adapted.load_adapter(
                self.source, "default", torch_device="cpu", subfolder=self.subfolder or None
            )
        except (OSError, KeyError, ValueError, RuntimeError) as error:
            _refuse(self.source, f"peft could not load it: {error}")
        if strays := [*report.missing_keys, *report.unexpected_keys]:
            _refuse(self.source, f"its weights do not match {type(model).__name__}, at {strays[0]}")
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                base = layer.get_base_layer()
                if hasattr(base, "weight"):  # A tied weight must change for this layer alone.
                    base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
        try:
            return adapted.merge_and_unload(safe_merge=True)
        except (ValueError, RuntimeError) as error:
            _refuse(self.source, f"peft could not merge it: {error}")


def find_adapter(source: str, subfolder: str = "") -> Adapter | None:
    """Raises ConfigError."""
    try:
        file = cached_file(source, _CONFIG, subfolder=subfolder)
    except (OSError, ValueError):  # Whoever reads the model's config says what else is wrong.
        return None
    if file is None:
        return None
    try:
        config = _peft().PeftConfig.from_pretrained(str(Path(file).parent))
    except (KeyError, TypeError, ValueError) as error:
        _refuse(source, f"peft could not read {_CONFIG}: {error!r}")
    if config.peft_type != "LORA":
        _refuse(source, f"its peft_type is {config.peft_type.value}, and only LORA is supported")
    for setting in _UNMERGEABLE:
        if getattr(config, setting, None):
            _refuse(source, f"it sets {setting}")
    beside = Path(source, subfolder, transformers.CONFIG_NAME).is_file()
    if not (beside or config.base_model_name_or_path):
        _refuse(source, "it has no base model beside it, and no base_model_name_or_path")
    return Adapter(source, subfolder, config, source if beside else config.base_model_name_or_path)


def _peft() -> Any:
    return require("peft", extra="llm", needed_for="A checkpoint with an adapter")


def _refuse(source: str, cause: str) -> NoReturn:
    raise ConfigError(f"The adapter in {source!r} cannot be merged: {cause.rstrip('.')}.")
