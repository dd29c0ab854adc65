"""Reads a LoRA adapter for requests to name.

peft puts it on a copy of the model that has no weights, and so decides its layers and its scales.
"""

import dataclasses
import hashlib
from typing import Any, NoReturn

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint, empty_model, has_file
from greenroom.backends.hf.generation_config import token_ids
from greenroom.backends.hf.layers.low_rank import LoraWeights, adapter_targets
from greenroom.backends.hf.tokenizer import TransformersTokenizer
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.schedulers.generation.adapters import LoraAdapter
from greenroom_actors.schedulers.generation.spec import ModelSpec, Tokenizer
from greenroom_runtime.extras import require

# Any other setting that is not at its default is refused, and so are those of a later peft.
_APPLIED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
_APPLIED |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_INERT = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"}
_INERT |= {"inference_mode", "lora_dropout", "eva_config", "qalora_group_size", "runtime_config"}
_INERT |= {"megatron_core", "ensure_weight_tying"}
# The others, such as PiSSA, change the base model's own weights.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_MERGE = "To merge it into a model of its own, load it as gr.LLM(folder)"


def read_adapter(checkpoint: Checkpoint, device: str, backend: str, source: str) -> LoraAdapter:
    """Raises ConfigError."""
    if checkpoint.spec.encoder is not None:
        _refuse(source, f"the model has an encoder. {_MERGE}")
    peft = require("peft", extra="llm", needed_for="An adapter")
    config, model = _read_config(peft, source), empty_model(checkpoint)
    targets = adapter_targets(model, checkpoint.family)
    factors = _read_factors(peft, source, config, model, checkpoint.family.unused)
    if others := sorted(factors.keys() - {target.name for target in targets}):
        _refuse(source, f"it changes {others[0]}, which is not one of the decoder's linear layers")
    digest = hashlib.sha256()
    for name, pair in sorted(factors.items()):
        for factor in pair:
            digest.update(f"{name}{tuple(factor.shape)}".encode())
            digest.update(factor.numpy().data)
    weights = LoraWeights(targets, factors, device, native=backend == "native")
    return LoraAdapter(digest.digest(), weights, _own_text(source, checkpoint))


def _read_config(peft: Any, source: str) -> Any:
    if not has_file(source, "adapter_config.json"):
        _refuse(source, "it has no adapter_config.json. Name a folder from peft's save_pretrained")
    try:
        config = peft.PeftConfig.from_pretrained(source)
    except (KeyError, TypeError, ValueError) as error:
        _refuse(source, f"peft could not read adapter_config.json: {error!r}")
    if config.peft_type != "LORA":
        _refuse(source, f"its peft_type is {config.peft_type.value}, and only LORA is supported")
    if config.init_lora_weights not in _PLAIN_STARTS:
        _refuse(source, f"it sets init_lora_weights={config.init_lora_weights!r}. {_MERGE}")
    config.init_lora_weights, default = True, peft.LoraConfig()
    for name in sorted({field.name for field in dataclasses.fields(config)} - _APPLIED - _INERT):
        if (value := getattr(config, name)) and value != getattr(default, name):
            _refuse(source, f"it sets {name}={value!r}. {_MERGE}")
    return config


def _read_factors(
    peft: Any, source: str, config: Any, model: Any, unused: tuple[str, ...]
) -> dict[str, tuple[Tensor, Tensor]]:
    """By layer: A as [rank, inputs], and B with its scale as [rank, outputs]."""
    try:
        stored = peft.load_peft_weights(source, device="cpu")
    except Exception as error:  # Each format has errors of its own.
        _refuse(source, f"its weights are missing, damaged or cut off ({error})")
    if others := sorted(key for key in stored if ".lora_A." not in key and ".lora_B." not in key):
        _refuse(source, f"it holds {others[0]}, which is no linear layer's A or B. {_MERGE}")
    try:
        with torch.device("meta"):
            adapted = peft.PeftModel(model, config)
        kind = peft.tuners.lora.LoraLayer
        layers = {name: each for name, each in model.named_modules() if isinstance(each, kind)}
        for layer in layers.values():
            for factor in layer.lora_A, layer.lora_B:  # What is not loaded stays NaN.
                for weight in factor.float().to_empty(device="cpu").parameters():
                    weight.requires_grad_(False).fill_(torch.nan)
        strays = peft.set_peft_model_state_dict(adapted, stored).unexpected_keys
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        _refuse(source, f"it does not fit {type(model).__name__}: {error!s:.400}")
    if strays:
        _refuse(source, f"it does not fit {type(model).__name__}, at {strays[0]}")
    factors = {}
    for name, layer in layers.items():
        if not set(unused).isdisjoint(name.split(".")):
            continue
        if type(layer) is not peft.tuners.lora.Linear:
            _refuse(source, f"it changes {name}, which is not a linear layer. {_MERGE}")
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        factors[name] = a.data, (b.data.T * layer.scaling["default"]).contiguous()
        if not all(factor.isfinite().all() for factor in factors[name]):
            _refuse(source, f"its weights for {name} are missing, or are not finite numbers")
    return factors


def _own_text(source: str, checkpoint: Checkpoint) -> tuple[ModelSpec, Tokenizer] | None:
    """Trainers save their tokenizer beside an adapter. Nearly always it is the base model's."""
    base = checkpoint.tokenizer.wrapped
    if base is None or not has_file(source, "tokenizer_config.json"):
        return None
    try:
        own = transformers.AutoTokenizer.from_pretrained(source, config=checkpoint.config)
    except Exception as error:
        _refuse(source, f"its tokenizer cannot be read ({error!s:.200})")
    if own.get_vocab() != base.get_vocab():
        _refuse(source, f"its tokenizer has other tokens than the model's. {_MERGE}")
    own.chat_template = own.chat_template or base.chat_template
    spec = checkpoint.spec
    end_ids = tuple(dict.fromkeys(spec.end_ids + token_ids(own.eos_token_id, spec.vocab_size)))
    if own.chat_template == base.chat_template and end_ids == spec.end_ids:
        return None
    spec = replace(spec, end_ids=end_ids)
    return spec, TransformersTokenizer(own, None, spec)


def refuse_for_ranks(source: str) -> NoReturn:
    _refuse(source, f"the model is split by tensor_parallel or pipeline_parallel. {_MERGE}")


def _refuse(source: str, cause: str) -> NoReturn:
    raise ConfigError(f"{source!r} cannot be an adapter for requests: {cause}.")
