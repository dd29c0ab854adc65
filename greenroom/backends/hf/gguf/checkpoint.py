"""A GGUF file's model as transformers would have it: config, tokenizer, settings and weights.

Transformers builds the tokenizer. Its own mapping of the config drops rotary scaling, biases and
head sizes without a word, so that is done here, and a key that is not applied is refused.
"""

import json
from functools import partial
from typing import Any, NoReturn

import gguf
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from torch import Tensor
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    convert_gguf_tokenizer,
    get_gguf_tokenizer,
)

from greenroom.backends.hf.gguf.file import GgufTensor, read_gguf, refuse_file
from greenroom.backends.hf.layers.quantization import Weight, combine_rows
from greenroom.backends.hf.layers.stored import StoredWeight

_ARCHITECTURES = {  # Mistral's files say llama.
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_REQUIRED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_YARN = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling, as a divisor for each frequency.
# As in llama.cpp, these end a reply whether or not the file says so.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}
# How text is cut before merging, by `tokenizer.ggml.pre`. Transformers takes any name that it does
# not know for GPT-2's.
_LIKE_LLAMA3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}
_SINGLE_DIGITS = {"smollm", "starcoder", "refact", "minerva-7b"}
_SPLITS = {*_LIKE_LLAMA3, *_SINGLE_DIGITS, "gpt-2", "qwen2", "deepseek-r1-qwen", "smaug-bpe"}


class GgufCheckpoint:
    """It and its methods raise ConfigError."""

    def __init__(self, path: str) -> None:
        self._path = path
        metadata, self._tensors = read_gguf(path)
        self._architecture = name = str(metadata.get("general.architecture"))
        if (kind := metadata.get("general.type", "model")) != "model":
            self._refuse(f"its type is {kind!r}, not a whole model")
        if name not in _ARCHITECTURES:
            self._refuse(
                f"its architecture is {name!r}, and GGUF files run for {', '.join(_ARCHITECTURES)}."
                " Use the Hugging Face checkpoint that it was made from, with quantize='int8'"
            )
        if not (tokens := metadata.get("tokenizer.ggml.tokens")):
            self._refuse("it has no vocabulary")
        self.config = self._config(_section(metadata, name), len(tokens))
        self.settings = self._settings(metadata)

    def tokenizer(self) -> Any:
        try:
            architecture, parts, options = get_gguf_tokenizer(self._path)
            backend, _ = convert_gguf_tokenizer(architecture, parts)
        except Exception as error:  # The tokenizers library raises this very class.
            self._refuse(f"its tokenizer cannot be read: {error}")
        # Transformers may add an end token of its own, which the model does not have.
        if backend.get_vocab_size() > (size := self.config.vocab_size):
            saved = json.loads(backend.to_str())
            saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < size]
            backend = Tokenizer.from_str(json.dumps(saved))
        if parts["tokenizer_type"] == "llama":
            if not parts.get("add_prefix_space", True):
                backend.pre_tokenizer.prepend_scheme = "never"
                steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
                backend.decoder = decoders.Sequence(list(steps))
        elif (split := parts.get("pre_tokenizer_type")) not in _SPLITS:
            self._refuse(
                f"its tokenizer.ggml.pre is {split!r}, and text can be split only as "
                f"{', '.join(sorted(_SPLITS))}. Use the checkpoint that it was made from"
            )
        elif split in _LIKE_LLAMA3:
            backend.model.ignore_merges = True
            options.setdefault("add_bos_token", True)
        elif split in _SINGLE_DIGITS:
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        auto: Any = transformers
        return auto.PreTrainedTokenizerFast(tokenizer_object=backend, **options)

    def weights(self, empty: Any) -> dict[str, StoredWeight]:
        """By their names in this model, which need have no weights of its own."""
        config, left = self.config, dict(self._tensors)
        names = gguf.TensorNameMap(_ARCHITECTURES[self._architecture], config.num_hidden_layers)
        weights = {}
        for name, parameter in empty.named_parameters():
            own = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
            if (tensor := left.pop(own, None)) is None:
                self._refuse(f"it lacks the tensor {own}")
            if tensor.shape != (shape := tuple(parameter.shape)):
                self._refuse(f"{own} has the shape {tensor.shape}, and its metadata gives {shape}")
            rotated = self._architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
            read = partial(_pairs_to_halves, tensor, config.head_dim) if rotated else tensor.read
            weights[name] = StoredWeight(shape, tensor.mapped, read, tensor.quantized)
        if strays := left.keys() - {_ROPE_FACTORS}:
            self._refuse(
                f"it has the tensor {min(strays)}, which is no part of {config.model_type}"
            )
        return weights

    def scale_rope(self, model: Any) -> None:
        if (factors := self._tensors.get(_ROPE_FACTORS)) is not None:
            rotary = model.get_decoder().rotary_emb
            if factors.shape != rotary.inv_freq.shape:
                self._refuse(f"{_ROPE_FACTORS} has the shape {factors.shape}, unlike its heads")
            rotary.inv_freq = rotary.inv_freq / factors.read().float()

    def _config(self, keys: dict[str, Any], vocab_size: int) -> Any:
        name, tensors = self._architecture, self._tensors
        for key in _REQUIRED:
            if not isinstance(value := keys.get(key), int | float) or not value > 0:
                self._refuse(f"its {name}.{key} is {value!r}, and must be one positive number")
        fields = {field: keys.pop(key) for key, field in _REQUIRED.items()}
        heads = fields["num_attention_heads"]
        head_size = keys.pop("attention.key_length", fields["hidden_size"] // heads)
        fields |= {
            "num_key_value_heads": keys.pop("attention.head_count_kv", heads),
            "head_dim": head_size,
            "vocab_size": vocab_size,
            "rope_parameters": self._rope(keys, fields["max_position_embeddings"]),
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        }
        usual = {"attention.value_length": head_size, "rope.dimension_count": head_size}
        usual |= {"attention.causal": True, "vocab_size": vocab_size}
        for key, value in keys.items():
            if value != usual.get(key, 0):
                self._refuse(f"it sets {name}.{key} to {value!r}, which is not supported")
        try:
            return transformers.AutoConfig.for_model(
                name, **fields, bos_token_id=None, eos_token_id=None
            )
        except Exception as error:  # Its checks raise classes of another library.
            self._refuse(f"its metadata does not describe a {name} model: {error}")

    def _rope(self, keys: dict[str, Any], length: int) -> dict[str, Any]:
        """Takes its keys out."""
        rope = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base", 10000.0)}
        kind = keys.pop("rope.scaling.type", "linear")
        factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0))
        yarn = {field: keys.pop(key) for key, field in _YARN.items() if key in keys}
        keys.pop("rope.scaling.finetuned", None)
        if kind not in ("none", "linear", "yarn"):
            self._refuse(f"its rotary scaling is {kind!r}, and only linear and yarn are supported")
        if kind == "none" or factor in (0, 1):
            return rope
        if kind == "yarn":
            rope |= {"original_max_position_embeddings": length, **yarn}
        return rope | {"rope_type": kind, "factor": factor}

    def _settings(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """As generation_config.json would have them."""
        sampling, text = (
            _section(metadata, "general.sampling"),
            _section(metadata, "tokenizer.ggml"),
        )
        for key in "mirostat", "xtc_probability":
            if sampling.get(key):
                self._refuse(f"it sets general.sampling.{key}, which is not supported")
        ends = [text[key] for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in text]
        ends += [n for n, token in enumerate(text["tokens"]) if token in _END_TOKENS]
        settings = {field: sampling[key] for key, field in _SAMPLING.items() if key in sampling}
        return settings | {"eos_token_id": ends}

    def _refuse(self, cause: str) -> NoReturn:
        refuse_file(self._path, cause)


def _section(metadata: dict[str, Any], name: str) -> dict[str, Any]:
    prefix = f"{name}."
    return {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}


def _pairs_to_halves(tensor: GgufTensor, head_size: int) -> Weight:
    """llama.cpp rotates neighbouring channels of a head, and transformers its two halves."""

    def reorder(parts: list[Tensor]) -> Tensor:
        return torch.unflatten(parts[0], 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)

    return combine_rows(reorder, [tensor.read()])
