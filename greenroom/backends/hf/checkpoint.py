"""Reads what a checkpoint says about itself, without loading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from greenroom.backends.hf.families import FAMILIES, Family
from greenroom.backends.hf.tokenizer import TransformersTokenizer
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.schedulers.generation.spec import EncoderSpec, ModelSpec

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "*.model"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    source: str
    config: Any
    family: Family
    dtype: torch.dtype
    kv_heads: int
    head_size: int
    spec: ModelSpec
    tokenizer: TransformersTokenizer


def read_checkpoint(source: str, dtype_name: str, *, on_cpu: bool) -> Checkpoint:
    """Raises ConfigError."""
    config, family = _read_config(source)
    try:
        defaults = transformers.GenerationConfig.from_pretrained(source)
    except OSError:
        defaults = transformers.GenerationConfig.from_model_config(config)
    if dtype_name == "auto":
        dtype = torch.float32 if on_cpu else config.dtype or torch.float32
    else:
        dtype = getattr(torch, dtype_name)
    heads = _first(config, "decoder_attention_heads", "num_attention_heads")
    kv_heads = None if config.is_encoder_decoder else _first(config, "num_key_value_heads")
    kv_heads = kv_heads or heads
    head_size = _first(config, "head_dim", "d_kv") or config.hidden_size // heads
    end_ids = _ids(defaults.eos_token_id, config.vocab_size)
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        max_positions=_first(config, "max_target_positions", "max_position_embeddings"),
        windows=_windows(config, family),
        token_bytes=2 * kv_heads * head_size * dtype.itemsize,
        end_ids=end_ids,
        suppressed=_ids(defaults.suppress_tokens, config.vocab_size),
        suppressed_first=_ids(defaults.begin_suppress_tokens, config.vocab_size),
        largest_number=torch.finfo(dtype).max,
        glm_positions=family.glm_positions,
        encoder=_encoder(config, defaults, family) if config.is_encoder_decoder else None,
    )
    folder = Path(source)
    has_tokenizer = not folder.is_dir() or any(any(folder.glob(f)) for f in _TOKENIZER_FILES)
    auto: Any = transformers
    tokenizer = TransformersTokenizer(
        auto.AutoTokenizer.from_pretrained(source) if has_tokenizer else None,
        auto.AutoFeatureExtractor.from_pretrained(source) if family.audio else None,
        spec,
    )
    return Checkpoint(
        source=source,
        config=config,
        family=family,
        dtype=dtype,
        kv_heads=kv_heads,
        head_size=head_size,
        spec=spec,
        tokenizer=tokenizer,
    )


def _read_config(source: str) -> tuple[Any, Family]:
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(source)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{source!r} is no folder or Hugging Face model: {error}") from error
    if not fields:
        raise ConfigError(f"{source!r} has no config.json. Name a folder from save_pretrained.")
    if (family := FAMILIES.get(kind := fields.get("model_type", ""))) is None:
        named = ", ".join(fields.get("architectures") or [kind])
        raise ConfigError(
            f"{source!r} is a {named} (model_type {kind!r}), which gr.LLM cannot run. It runs "
            f"{', '.join(sorted(FAMILIES))}."
        )
    head = "CausalLM" if family.loader.endswith("CausalLM") else "ConditionalGeneration"
    for name in fields.get("architectures") or ():
        if name.partition("For")[2] not in ("", head) or name.endswith("EncoderModel"):
            raise ConfigError(
                f"{source!r} is a {name}, which gr.LLM cannot run. Use a checkpoint for {head}."
            )
    if "quantization_config" in fields:
        raise ConfigError(f"{source!r} is quantised, which gr.LLM cannot run. Use its original.")
    config = transformers.AutoConfig.from_pretrained(source)
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope in ("dynamic", "longrope"):
        raise ConfigError(
            f"{source!r} has {rope} rotary scaling, by which a request's output would depend on "
            "the longest in its step. gr.LLM runs the fixed kinds, such as llama3 and yarn."
        )
    return config, family


def _windows(config: Any, family: Family) -> tuple[int | None, ...]:
    layers = _first(config, "num_decoder_layers", "decoder_layers", "num_hidden_layers")
    window = getattr(config, "sliding_window", None) if family.windows else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _encoder(config: Any, defaults: Any, family: Family) -> EncoderSpec:
    start = _first(defaults, "decoder_start_token_id", "bos_token_id", "pad_token_id")
    prompt = [start, getattr(defaults, "forced_bos_token_id", None)]
    if getattr(defaults, "is_multilingual", False):
        prompt += [defaults.lang_to_id["<|en|>"], defaults.task_to_id["transcribe"]]
    prompt.append(getattr(defaults, "no_timestamps_token_id", None))
    return EncoderSpec(
        max_length=getattr(config, family.encoder_positions) if family.encoder_positions else None,
        decoder_prompt=tuple(token for token in prompt if token is not None),
        audio=family.audio,
        optional=family.skip_keyword is not None,
    )


def _first(config: Any, *names: str) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def _ids(value: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    ids = [value] if isinstance(value, int) else value or []
    return tuple(token for token in ids if 0 <= token < vocab_size)
