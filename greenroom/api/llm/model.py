"""`gr.LLM`: which language model to load, and the limits to run it with."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from msgspec.structs import replace

from greenroom.api.handle import Loadable
from greenroom.api.llm.handle import LLMHandle
from greenroom_actors.config import DynamicBatching, InstanceGroup, ModelConfig
from greenroom_actors.config.checks import Fields
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.core.model import Model
from greenroom_actors.instance.pool import placements
from greenroom_actors.registry import read_off_loop
from greenroom_actors.schedulers.generation.adapters import check_adapter, check_count
from greenroom_actors.schedulers.generation.collector import StepCollector
from greenroom_actors.schedulers.generation.handover.processor import HandoverValidator
from greenroom_actors.schedulers.generation.limits import KVCache, Limits, plan_limits
from greenroom_actors.schedulers.generation.scheduler import GenerationDefinition
from greenroom_actors.schedulers.generation.spec import ModelSpec, Tokenizer
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_runtime.extras import require

_DTYPES = "auto", "float32", "bfloat16", "float16"
_QUANTIZED_BITS = {"int8": 8, "int4": 4}
MODEL_LIMITS = (
    "execution_timeout",
    "max_pending_requests",
    "max_pending_bytes",
    "stream_window",
    "stream_timeout",
    "max_stream_bytes",
)
"""The limits of `ModelConfig` that apply to a language model. Each is a flag of `serve`."""
_CONFIG_FIELDS = "name", "dynamic_batching", *MODEL_LIMITS
_BATCHING_FIELDS = (
    "priority_levels",
    "default_priority_level",
    "priority_aging",
    "default_queue_policy",
    "priority_queue_policy",
)

log = logging.getLogger("greenroom")


@dataclass(frozen=True)
class LLM(Loadable[LLMHandle]):
    """A Hugging Face name or folder, or a GGUF file, for `engine.load`. Needs the `llm` extra.

    docs/reference/llm.md describes each field. Raises ConfigError.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    dtype: str = "auto"
    quantize: str | None = None
    adapters: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict, hash=False)
    device: str = "cpu"
    threads: int | None = None
    backend: str = "auto"
    max_batch_size: int = 64
    max_num_tokens: int = 512
    max_seq_len: int | None = None
    max_beam_width: int = 8
    kv_cache: KVCache = field(default_factory=KVCache)
    speculative: Speculation | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1

    handle_type = LLMHandle

    def __post_init__(self) -> None:
        fields = Fields(self)
        if isinstance(self.source, os.PathLike):
            fields.store("source", os.fspath(self.source))
        fields.text("source")
        fields.text("backend")
        fields.store("dtype", str(self.dtype).removeprefix("torch."))
        if self.dtype not in _DTYPES:
            fields.refuse(f"dtype must be one of {', '.join(_DTYPES)}, not {self.dtype!r}")
        fields.device("device")
        if self.quantize is not None and str(self.quantize) not in _QUANTIZED_BITS:
            fields.refuse(f"quantize must be 'int8', 'int4' or None, not {self.quantize!r}")
        if self.device == "cuda:all":
            fields.refuse("name one device, such as 'cuda:0'. Further ranks take those after it")
        for name in (
            "max_batch_size",
            "max_num_tokens",
            "max_beam_width",
            "tensor_parallel",
            "pipeline_parallel",
        ):
            fields.whole(name, 1)
        for name in "threads", "max_seq_len":
            if getattr(self, name) is not None:
                fields.whole(name, 1)
        if not isinstance(adapters := self.adapters, Mapping):
            fields.refuse(f"adapters must be a dict from name to folder, not {adapters!r}")
        check_count(len(adapters))
        fields.store("adapters", {name: check_adapter(name, adapters[name]) for name in adapters})
        if not isinstance(self.kv_cache, KVCache):
            fields.refuse(f"kv_cache must be a gr.KVCache, not {self.kv_cache!r}")
        if not isinstance(self.speculative, Speculation | None):
            fields.refuse(
                "speculative must be a kind of speculation, such as gr.Lookahead() or "
                f"gr.DraftModel(source), not {self.speculative!r}"
            )

    async def define(self, name: str, config: ModelConfig | None) -> GenerationDefinition:
        definition = await read_off_loop(name, lambda: self._definition(config))
        limits = definition.limits
        tokens = max(pool.blocks for pool in limits.pools) * limits.block_tokens
        log.info(
            f"The KV cache of {name!r} holds {tokens:,} tokens. One request may have "
            f"{limits.max_seq_len:,} (max_seq_len), if they fit."
        )
        return definition

    def _definition(self, config: ModelConfig | None) -> GenerationDefinition:
        """Reads files, so it runs on a thread."""
        config = _checked(config or ModelConfig())
        device = placements([InstanceGroup(device=self.device)])[0].device
        model, spec, limits, tokenizer = self._open(device)
        config = dataclasses.replace(
            config,
            max_batch_size=self.max_batch_size,
            instance_group=[InstanceGroup(device=device)],
            dynamic_batching=(config.dynamic_batching or DynamicBatching()).with_priority_levels(),
        )
        drafters, identity = getattr(model, "drafters", None), getattr(model, "identity", {})
        validator = HandoverValidator(spec, limits, tokenizer, drafters, identity)
        if read := getattr(model, "adapter_reader", lambda _: None)(device):
            validator.adapters = {name: read(source) for name, source in self.adapters.items()}
        return GenerationDefinition(
            model, config, validator, lambda *_: StepCollector(spec, limits), limits, read
        )

    def _open(self, device: str) -> tuple[Model, ModelSpec, Limits, Tokenizer]:
        for module in "torch", "transformers", "llguidance", "psutil":
            require(module, extra="llm", needed_for="gr.LLM")
        from greenroom.backends.hf import fast_paths
        from greenroom.backends.hf.checkpoint import read_checkpoint
        from greenroom.backends.hf.layers.replace import choose_backend
        from greenroom.backends.llm.memory import cache_budget
        from greenroom.backends.llm.model import LanguageModel

        bits = None if self.quantize is None else _QUANTIZED_BITS[self.quantize]
        checkpoint = read_checkpoint(
            str(self.source), self.dtype, on_cpu=device == "cpu", bits=bits
        )
        backend = choose_backend(self.backend, checkpoint.dtype, on_cpu=device == "cpu")
        layout = None
        if (ranks := self.tensor_parallel * self.pipeline_parallel) > 1:
            from greenroom.backends.llm.parallel.model import ParallelLanguageModel, plan_layout

            layout = plan_layout(checkpoint, self.tensor_parallel, self.pipeline_parallel, device)
        limits = self._limits(checkpoint.spec, cache_budget(checkpoint, device, ranks))
        if layout is None and self.backend == "auto" and fast_paths.is_gpu(device):
            limits = replace(limits, runs_ahead=True)
        options = checkpoint, limits, backend, self.threads, self.speculative
        model = (
            LanguageModel(*options) if layout is None else ParallelLanguageModel(*options, layout)
        )
        return model, checkpoint.spec, limits, checkpoint.tokenizer

    def _limits(self, spec: ModelSpec, budget: int = 0) -> Limits:
        return plan_limits(
            spec,
            self.kv_cache,
            max_batch_size=self.max_batch_size,
            max_num_tokens=self.max_num_tokens,
            max_seq_len=self.max_seq_len,
            max_beam_width=self.max_beam_width,
            budget=budget,
        )


def _checked(config: ModelConfig) -> ModelConfig:
    if not isinstance(config, ModelConfig):
        raise ConfigError(f"config must be a gr.ModelConfig, not a {type(config).__name__}.")
    if config.dynamic_batching is False:
        raise ConfigError(
            "A language model is always batched. For one at a time: max_batch_size=1."
        )
    _only(config, _CONFIG_FIELDS)
    if config.dynamic_batching is not None:
        _only(config.dynamic_batching, _BATCHING_FIELDS)
    return config


def _only(config: ModelConfig | DynamicBatching, allowed: tuple[str, ...]) -> None:
    default = type(config)()
    for name in vars(config):
        if name not in allowed and getattr(config, name) != getattr(default, name):
            raise ConfigError(
                f"{type(config).__name__}.{name} does not apply to a language model, which takes "
                f"{', '.join(allowed)}. Its sizes and its device are gr.LLM's own options."
            )
