"""Reads what a checkpoint says about itself, and loads its weights."""

import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import transformers
from transformers.utils.hub import cached_file

from greenroom.backends.hf.families import FAMILIES, Family, refusal
from greenroom.backends.hf.generation_config import (
    decoder_start,
    generation_config,
    read_settings,
    read_timestamps,
    token_ids,
)
from greenroom.backends.hf.layers.stored import StoredWeight
from greenroom.backends.hf.lora import find_adapter
from greenroom.backends.hf.rope import short_rope_lengths
from greenroom.backends.hf.safetensors_files import safetensors_weights
from greenroom.backends.hf.tokenizer import TransformersTokenizer
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.schedulers.generation.spec import EncoderSpec, ModelSpec
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from greenroom.backends.hf.gguf.checkpoint import GgufCheckpoint

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "*.model"
# Transformers patches its own classes while it loads, and two threads would leave them so.
_ONE_LOAD = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    source: str
    adapted: bool
    config: Any
    whole_config: Any = None  # If it also reads images or sound. `config` is then the text part's.
    family: Family
    dtype: torch.dtype
    kv_heads: int
    head_size: int
    spec: ModelSpec
    tokenizer: TransformersTokenizer
    bits: int | None = None  # To quantise its weights to.
    gguf: "GgufCheckpoint | None" = None


def read_checkpoint(
    source: str, dtype_name: str, *, on_cpu: bool, bits: int | None = None
) -> Checkpoint:
    """Raises ConfigError."""
    gguf = _open_gguf(source)
    if (bits or gguf) and not on_cpu:
        raise ConfigError(
            "LLM: quantize and GGUF files are for a CPU. Use device='cpu', or a Hugging Face "
            "checkpoint with no quantize."
        )
    adapter = None if gguf else find_adapter(source)
    base = adapter.base if adapter else source
    config, family = (gguf.config, FAMILIES[gguf.config.model_type]) if gguf else _read_config(base)
    settings = gguf.settings if gguf else read_settings(base)
    if dtype_name == "auto":
        dtype = torch.float32 if on_cpu else config.dtype or torch.float32
    else:
        dtype = getattr(torch, dtype_name)
    heads = _first(config, "decoder_attention_heads", "num_attention_heads")
    kv_heads = None if config.is_encoder_decoder else _declared(config, "num_key_value_heads")
    kv_heads = kv_heads or heads
    head_size = _first(config, "head_dim", "d_kv") or config.hidden_size // heads
    if _declared(config, "kv_lora_rank"):  # Latent attention, which expands to a key for each head.
        kv_heads, head_size = heads, config.qk_nope_head_dim + config.qk_rope_head_dim
    # An adapter may have been trained with a chat template of its own.
    text = source if adapter and has_file(source, "tokenizer_config.json") else base
    auto: Any = transformers
    vocabulary = gguf.tokenizer() if gguf else _read_tokenizer(text)
    ids = partial(token_ids, vocab_size=config.vocab_size)
    # A fine-tuned model often names the token that ends its turn only in its tokenizer.
    own_end = ids(getattr(vocabulary, "eos_token_id", None))
    end_ids = tuple(dict.fromkeys(ids(settings.get("eos_token_id")) + own_end))
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        max_positions=_first(config, "max_target_positions", "max_position_embeddings"),
        windows=_windows(config),
        token_bytes=2 * kv_heads * head_size * dtype.itemsize,
        end_ids=end_ids,
        suppressed=ids(settings.get("suppress_tokens")),
        suppressed_first=ids(settings.get("begin_suppress_tokens")),
        forced_bos=min(ids(settings.get("forced_bos_token_id")), default=None),
        generation_config=generation_config(settings, config, end_ids, audio=family.audio),
        largest_number=torch.finfo(dtype).max,
        short_rope_length=min(short_rope_lengths(config), default=None),
        glm_positions=family.glm_positions,
        encoder=_encoder(config, settings, family) if config.is_encoder_decoder else None,
    )
    tokenizer = TransformersTokenizer(
        vocabulary,
        auto.AutoFeatureExtractor.from_pretrained(base) if family.audio else None,
        spec,
    )
    text_part = not gguf and config.model_type != _config_fields(base)["model_type"]
    return Checkpoint(
        source=source,
        adapted=adapter is not None,
        config=config,
        whole_config=auto.AutoConfig.from_pretrained(base) if text_part else None,
        family=family,
        dtype=dtype,
        kv_heads=kv_heads,
        head_size=head_size,
        spec=spec,
        tokenizer=tokenizer,
        bits=bits,
        gguf=gguf,
    )


def load_model(
    loader: str,
    source: str,
    dtype: torch.dtype | str,
    *,
    subfolder: str = "",
    unused: Collection[str] = (),
    **options: Any,
) -> Any:
    """Load with this class of transformers, and merge a LoRA adapter. Raises ConfigError.

    Weights may be missing only from the modules that are `unused`, such as "pooler".
    """
    adapter = find_adapter(source, subfolder)
    files = adapter.base_files() if adapter else nullcontext((source, subfolder))
    with _ONE_LOAD, files as (base, subfolder):
        _refuse_quantized(source, _config_fields(base, subfolder))
        model, report = getattr(transformers, loader).from_pretrained(
            base,
            subfolder=subfolder,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            **options,
        )
        _check_loaded(
            source,
            model,
            report,
            lambda name: (
                not set(name.split(".")).isdisjoint(unused)
                or (adapter is not None and adapter.replaces(name))
            ),
        )
        model = adapter.merge_into(model) if adapter else model
    return model.eval().requires_grad_(False)


def empty_model(checkpoint: Checkpoint) -> Any:
    """Its modules and their shapes, with no weights."""
    config = deepcopy(checkpoint.whole_config or checkpoint.config)
    with _ONE_LOAD, torch.device("meta"):
        return getattr(transformers, checkpoint.family.loader).from_config(config)


def load_for_packing(checkpoint: Checkpoint) -> Any:
    """As `load_model`, but matrices may be stand-ins until `replace_layers`. Raises ConfigError."""
    source, dtype, loader = checkpoint.source, checkpoint.dtype, checkpoint.family.loader
    unused = checkpoint.family.unused
    plain = not checkpoint.adapted and checkpoint.whole_config is None
    gguf = checkpoint.gguf
    stored = safetensors_weights(source, checkpoint.config) if plain and not gguf else None
    if not (stored or gguf):
        return load_model(loader, source, dtype, unused=unused)
    empty = empty_model(checkpoint)
    stored = gguf.weights(empty) if gguf else stored or {}
    with _ONE_LOAD:
        stand_ins = _stand_ins(empty, stored, dtype)
        model, report = type(empty).from_pretrained(
            None,
            config=deepcopy(checkpoint.config),
            state_dict={
                name: stand_ins[name] if name in stand_ins else weight.read()
                for name, weight in stored.items()
            },
            dtype=dtype,
            output_loading_info=True,
        )
    _check_loaded(source, model, report)
    parameters = {
        weight.data_ptr(): weight for weight in model.parameters() if not any(weight.stride())
    }
    if not all(s.data_ptr() in parameters and s[0, 0].isnan() for s in stand_ins.values()):
        # Transformers converts this family's weights, or writes to them.
        return load_model(loader, source, dtype, unused=unused)
    for name, stand_in in stand_ins.items():
        stored[name].attach(parameters[stand_in.data_ptr()])
    if gguf:
        gguf.scale_rope(model)
    return model.eval().requires_grad_(False)


def refuse_architecture(source: str, architecture: str, cause: str) -> NoReturn:
    raise ConfigError(f"{source!r} is a {architecture}, which gr.LLM cannot run: {cause}.")


def _stand_ins(
    model: Any, stored: Mapping[str, StoredWeight], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """For the stored matrices that the model takes as they are."""
    shapes = {
        name: weight.shape
        for root in (model, model.base_model)
        for name, weight in root.named_parameters(remove_duplicate=False)
    }
    return {
        name: weight.stand_in(dtype)
        for name, weight in stored.items()
        if len(weight.shape) == 2 and shapes.get(name) == weight.shape
    }


def _check_loaded(
    source: str,
    model: Any,
    report: Mapping[str, Collection[str]],
    may_lack: Callable[[str], bool] = lambda _: False,
) -> None:
    # Transformers leaves them random.
    if missing := sorted(name for name in report["missing_keys"] if not may_lack(name)):
        raise ConfigError(
            f"{source!r} lacks {len(missing)} of the weights of {type(model).__name__}, such "
            f"as {missing[0]}."
        )
    if dropped := sorted(name for name in report["unexpected_keys"] if _in_layer(model, name)):
        raise ConfigError(
            f"{source!r} has {len(dropped)} weights that {type(model).__name__} would leave "
            f"out of its layers, such as {dropped[0]}. Check that config.json belongs to them."
        )


def _in_layer(model: Any, weight: str) -> bool:
    """True of a stray bias or scale. The head of another task changes nothing, and may stay."""
    for root, path in (model, weight), (model.base_model, weight.partition(".")[2]):
        for name in path.split(".")[:-1]:
            root = getattr(root, name, None)
            if isinstance(getattr(root, "weight", None), torch.Tensor):
                return True
    return False


def _config_fields(source: str, subfolder: str = "") -> dict[str, Any]:
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(source, subfolder=subfolder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{source!r} is no folder or Hugging Face model: {error}") from error
    if not fields:
        raise ConfigError(f"{source!r} has no config.json. Name a folder from save_pretrained.")
    return fields


def _open_gguf(source: str) -> "GgufCheckpoint | None":
    """Any file is taken for one, since some tools keep them under names with no suffix."""
    path = Path(source)
    if path.is_dir() or not (path.is_file() or path.suffix.lower() == ".gguf"):
        return None
    require("gguf", extra="llm", needed_for="A GGUF file")
    from greenroom.backends.hf.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(source)


def _read_tokenizer(source: str) -> Any:
    folder = Path(source)
    if folder.is_dir() and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(source)


def has_file(source: str, name: str) -> bool:
    try:
        return cached_file(source, name) is not None
    except OSError:
        return False


def _refuse_quantized(source: str, fields: dict[str, Any]) -> None:
    for part in fields, fields.get("text_config") or {}:
        if settings := part.get("quantization_config"):
            method = str(settings.get("quant_method") or "an unnamed method")
            raise ConfigError(
                f"{source!r} is quantised with {method.upper() if len(method) < 5 else method} "
                "(its quantization_config), which is not supported. Use the checkpoint that it was "
                "made from. gr.LLM can quantise that on a CPU, or load a GGUF file."
            )


def _read_config(source: str) -> tuple[Any, Family]:
    """Of a model that also reads images, the config of its text part."""
    fields = _config_fields(source)
    kind, names = fields.get("model_type", ""), fields.get("architectures") or ()

    def refuse(cause: str) -> NoReturn:
        refuse_architecture(source, f"{', '.join(names) or kind} (model_type {kind!r})", cause)

    if (family := FAMILIES.get(kind)) is None:
        refuse(refusal(kind))
    _refuse_quantized(source, fields)
    whole = transformers.AutoConfig.from_pretrained(source)
    config = whole if whole.is_encoder_decoder else whole.get_text_config()
    if whole.is_encoder_decoder and family.loader.endswith("CausalLM"):
        refuse("it has an encoder, and the only such models that run are bart, t5 and whisper")
    # A decoder saved from such a family says that it has no encoder, but its loader builds one.
    encodes = not family.loader.endswith("CausalLM") and config is whole
    heads = ["ConditionalGeneration"] if encodes or config is not whole else []
    heads += [] if encodes else ["CausalLM"]
    for name in names:
        if name.partition("For")[2] not in ("", *heads) or name.endswith("EncoderModel"):
            refuse(f"it was saved for another task than {heads[0]}")
    if getattr(config, "is_heterogeneous", False):
        refuse("its layers differ in their sizes")
    if other := set(_declared(config, "layer_types") or ()) - _LAYER_TYPES:
        refuse(f"it has {min(other)} layers, and only full and sliding attention run")
    if not _first(config, "decoder_attention_heads", "num_attention_heads"):
        refuse("it has no attention heads")
    if len(short_rope_lengths(config)) > 1:
        refuse("its layers change their rotary factors at different lengths")
    return config, family


def _windows(config: Any) -> tuple[int | None, ...]:
    layers = _first(config, "num_decoder_layers", "decoder_layers", "num_hidden_layers")
    window = _declared(config, "sliding_window")
    kinds = _declared(config, "layer_types") or ["sliding_attention"] * layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _encoder(config: Any, settings: dict[str, Any], family: Family) -> EncoderSpec:
    prompt, languages = decoder_start(settings, config, audio=family.audio)
    return EncoderSpec(
        max_length=getattr(config, family.encoder_positions) if family.encoder_positions else None,
        decoder_prompt=prompt,
        languages=languages,
        timestamps=read_timestamps(settings),
        audio=family.audio,
        optional=family.skip_keyword is not None,
    )


def _declared(config: Any, name: str) -> Any:
    """A config keeps any key of its file, and its model ignores those of other architectures."""
    return getattr(config, name, None) if hasattr(type(config)(), name) else None


def _first(config: Any, *names: str) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), None)
