"""`gr.Embedder`, `gr.Reranker` and `gr.Classifier`: which checkpoint to load, and how to run it."""

import os
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, TypeVar

from greenroom.api.encoders.handles import (
    ClassifierHandle,
    EmbedderHandle,
    EncoderHandle,
    RerankerHandle,
)
from greenroom.api.handle import Loadable
from greenroom.backends.encoder.validator import INPUTS, OUTPUTS, EncoderInfo, TextValidator
from greenroom_actors.collector.host import HostCollector
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.config import DynamicBatching, InstanceGroup, ModelConfig
from greenroom_actors.config.checks import Fields
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.instance.pool import placements
from greenroom_actors.registry import read_off_loop
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_runtime.extras import require
from greenroom_runtime.threads import usable_cores

H = TypeVar("H", bound=EncoderHandle)

_CONFIG_FIELDS = (
    "name",
    "dynamic_batching",
    "instance_group",
    "response_cache",
    "isolate_failures",
    "execution_timeout",
    "max_pending_requests",
    "max_pending_bytes",
)


@dataclass(frozen=True)
class Encoder(Loadable[H]):
    """A Hugging Face checkpoint, by name or folder, for `engine.load`. Needs the `encoders` extra.

    docs/guide/encoders.md describes each field. Raises ConfigError.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    dtype: str = "auto"
    device: str = "cpu"
    threads: int | None = None
    backend: str = "auto"
    max_batch_size: int = 128
    max_num_tokens: int | None = None
    max_seq_len: int | None = None

    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        fields = Fields(self)
        if isinstance(self.source, os.PathLike):
            fields.store("source", os.fspath(self.source))
        fields.text("source")
        fields.store("dtype", str(self.dtype).removeprefix("torch."))
        for name, known in (
            ("dtype", ("auto", "float32", "bfloat16", "float16")),
            ("backend", ("auto", "native", "torch")),
        ):
            if (given := getattr(self, name)) not in known:
                fields.refuse(f"{name} must be one of {', '.join(known)}, not {given!r}")
        fields.device("device")
        fields.whole("max_batch_size", 1)
        for name in "threads", "max_num_tokens", "max_seq_len":
            if getattr(self, name) is not None:
                fields.whole(name, 1)

    async def define(self, name: str, config: ModelConfig | None) -> ModelDefinition:
        checked = self._checked(ModelConfig() if config is None else config)
        return await read_off_loop(name, lambda: self._definition(checked), "while loading")

    def _checked(self, config: ModelConfig) -> ModelConfig:
        title, default = f"gr.{type(self).__name__}", ModelConfig()
        if not isinstance(config, ModelConfig):
            raise ConfigError(f"config must be a gr.ModelConfig, not a {type(config).__name__}.")
        for name, value in vars(config).items():
            if name not in _CONFIG_FIELDS and value != getattr(default, name):
                raise ConfigError(
                    f"ModelConfig.{name} does not apply to {title}, which takes "
                    f"{', '.join(_CONFIG_FIELDS)}. Its sizes are {title}'s own options."
                )
        if (batching := config.dynamic_batching) is False:
            raise ConfigError(f"{title} is always batched. For one at a time: max_batch_size=1.")
        if batching and batching.max_batch_cost:
            raise ConfigError(f"In place of max_batch_cost, give {title} its max_num_tokens.")
        return config

    def _definition(self, config: ModelConfig) -> ModelDefinition:
        for module in "transformers", "safetensors":
            require(module, extra="encoders", needed_for=f"gr.{type(self).__name__}")
        from greenroom.backends.encoder.checkpoint import CheckpointReader
        from greenroom.backends.encoder.model import EncoderModel, choose_network

        groups = [
            replace(group, device=self.device) if group.device == "cpu" else group
            for group in config.instance_group or [InstanceGroup()]
        ]
        on_cpu = all(placement.device == "cpu" for placement in placements(groups))
        reader = CheckpointReader(str(self.source), self._kind, self.max_seq_len)
        checkpoint, threads = reader.checkpoint, self.threads or usable_cores()
        backend, dtype = choose_network(checkpoint, self.backend, self.dtype, on_cpu=on_cpu)
        if backend == "native" and not config.instance_group:
            # In a crowd, cores do best on batches of their own. A lone batch borrows the others.
            groups = [InstanceGroup(min(threads, max(4, threads // 4)))]
        labels = checkpoint.config.id2label if self._kind == "classifier" else {}
        info = EncoderInfo(
            kind=self._kind,
            source=str(self.source),
            revision=checkpoint.files.revision,
            architecture=checkpoint.config.model_type,
            backend=backend,
            dtype=dtype,
            max_seq_len=checkpoint.max_tokens,
            max_batch_size=self.max_batch_size,
            max_num_tokens=self.max_num_tokens
            or (512 if backend == "native" else 2048 if on_cpu else 16384),
            dimensions=reader.dimensions,
            max_dimensions=checkpoint.width,
            pooling=checkpoint.pooling,
            prompts=reader.prompts,
            default_prompt=reader.default_prompt,
            labels=tuple(labels[index] for index in range(len(labels))),
        )
        batching = (config.dynamic_batching or DynamicBatching()).with_priority_levels()
        if batching.group_by_length is None:
            batching = replace(batching, group_by_length=backend == "torch")
        config = replace(
            config,
            max_batch_size=self.max_batch_size,
            inputs=INPUTS,
            outputs=OUTPUTS,
            dynamic_batching=replace(batching, max_batch_cost=info.max_num_tokens),
            instance_group=groups,
        )
        layout = BatchLayout(config)
        return ModelDefinition(
            EncoderModel(checkpoint, info, threads),
            config,
            TextValidator(info, reader.tokenizer, reader.activation),
            lambda *_: HostCollector(layout),
        )


class Embedder(Encoder[EmbedderHandle]):
    """Turns a text into a vector, as sentence-transformers' `SentenceTransformer` does."""

    handle_type = EmbedderHandle
    _kind = "embedder"


class Reranker(Encoder[RerankerHandle]):
    """Scores documents against a query, as sentence-transformers' `CrossEncoder` does."""

    handle_type = RerankerHandle
    _kind = "reranker"


class Classifier(Encoder[ClassifierHandle]):
    """Labels a text, as transformers' text-classification pipeline does."""

    handle_type = ClassifierHandle
    _kind = "classifier"
