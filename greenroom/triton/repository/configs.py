"""Where a model's config comes from, and how its file completes it."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from greenroom.backends.onnx.model import OnnxModel
from greenroom.triton.repository import folders
from greenroom_actors.config import DynamicBatching, InstanceGroup, ModelConfig, QueuePolicy
from greenroom_actors.config.export import Json, triton_config
from greenroom_actors.config.pbtxt import PartialConfig

# As `dynamic_batching { }` in a pbtxt.
_DEFAULT_BATCHING = DynamicBatching(
    needs_priority_levels=True, default_queue_policy=QueuePolicy(allow_timeout_override=False)
)

log = logging.getLogger("greenroom")


class ConfigSource(Struct, frozen=True):
    """`outline` says which files to load. Where no config was `written`, it is all there is."""

    folder: Path
    outline: ModelConfig
    written: PartialConfig | None = None
    lone_file: bool = False  # In no repository, so Triton's defaults do not bind it.

    @classmethod
    def of(cls, folder: Path, override: str = "") -> ConfigSource:
        """The folder's config.pbtxt, unless an `override` in Triton's JSON takes its place."""
        if override:
            written = PartialConfig.from_json(override, folder)
        elif (file := folders.find_config(folder)) is not None:
            written = PartialConfig.from_file(file)
        else:
            anywhere = [InstanceGroup(device="auto")]
            return cls(folder, ModelConfig(dynamic_batching=False, instance_group=anywhere))
        return cls(folder, written.outline(), written)

    def document(self, name: str) -> Json:
        return self._partial().document() | {"name": name} | self._files()

    def parameters(self) -> dict[str, str]:
        given = self.written.document()["parameters"] if self.written else {}
        return {key: value.get("string_value", "") for key, value in given.items()}

    def read(self, completed: Json | None = None) -> ModelConfig:
        if self.written is None and completed is None:
            return self.outline
        config, ignored = (partial := self._partial()).read(completed)
        if ignored:
            fields = ", ".join(ignored)
            log.warning("%s: these fields have no effect in greenroom: %s.", partial.file, fields)
        if self.written is None and not (completed or {}).get("instance_group"):
            config = replace(config, instance_group=self.outline.instance_group)
        if self.written is None and self.outline.dynamic_batching and config.dynamic_batching:
            # The command's flags, which Triton's JSON may have no field for.
            config = replace(config, dynamic_batching=self.outline.dynamic_batching)
        return replace(config, **self._files())

    def final(self, config: ModelConfig) -> ModelConfig:
        """A lone file batches as it would in Triton, but its priorities and timeouts count."""
        if self.lone_file and (config.dynamic_batching or not config.max_batch_size):
            return replace(config, dynamic_batching=self.outline.dynamic_batching or None)
        return config

    def _files(self) -> Json:
        outline = self.outline
        return {
            "backend": outline.backend,
            "default_model_filename": outline.default_model_filename,
        }

    def _partial(self) -> PartialConfig:
        if self.written is not None:
            return self.written
        whole = triton_config(self.outline, "")
        given = {key: whole[key] for key in ("max_batch_size", "dynamic_batching") if key in whole}
        return PartialConfig.from_json(json.dumps(given), self.folder)


def onnx_config(graph: OnnxModel, source: ConfigSource, name: str) -> ModelConfig:
    """As in Triton, batching is turned on for a config that the graph has to complete."""
    document = source.document(name) if source.written else None
    if document is None or not _needs_graph_first(document):
        config = source.read()
        is_whole = bool(config.inputs and config.outputs)
    else:
        config, is_whole = source.read(_filled_in(document, graph, source.outline)), False
    if not is_whole and config.dynamic_batching is False:
        config = graph.configure(replace(config, dynamic_batching=_DEFAULT_BATCHING))
        return config if config.max_batch_size else replace(config, dynamic_batching=False)
    return graph.configure(config)


def _needs_graph_first(document: Json) -> bool:
    """Whether the config cannot be checked, or would be misread, before the graph is known."""
    tensors = document["input"] + document["output"]
    if not all(tensor["dims"] and tensor["data_type"] != "TYPE_INVALID" for tensor in tensors):
        return True
    if document["max_batch_size"] or (document["input"] and document["output"]):
        return False
    batching = document.get("dynamic_batching", {})
    return bool(tensors or document["model_warmup"] or batching.get("preferred_batch_size"))


def _filled_in(document: Json, graph: OnnxModel, outline: ModelConfig) -> Json:
    size = document["max_batch_size"]
    # A sequence's batch is its slots, which are not ours to guess.
    batching = None if "sequence_batching" in document else _DEFAULT_BATCHING
    guess = graph.configure(replace(outline, max_batch_size=size, dynamic_batching=batching))
    found = triton_config(guess, "")
    pairs = [
        (given, known)
        for side in ("input", "output")
        for given in document[side]
        for known in found[side]
        if given["name"] == known["name"]
    ]
    # Dims that include the first axis say that it is no batch.
    with_first_axis = bool(guess.max_batch_size and not size) and any(
        len(given["dims"]) > len(known["dims"]) and "reshape" not in given for given, known in pairs
    )
    document["max_batch_size"] = 0 if with_first_axis else guess.max_batch_size
    for given, known in pairs:
        given["dims"] = given["dims"] or [-1] * with_first_axis + known["dims"]
        if given["data_type"] == "TYPE_INVALID":
            given["data_type"] = known["data_type"]
    return document
