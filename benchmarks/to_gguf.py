"""Writes a Llama or Qwen checkpoint as a GGUF file, for benchmarks and tests.

python benchmarks/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct out.gguf
"""

import json
import sys

import gguf
import transformers


def write_gguf(path, model, tokenizer, kind="BF16", metadata=None, tensors=None, **options):
    """`metadata` and `tensors` add to the model's, or with None take from them."""
    config, name = model.config, model.config.model_type
    keys = _model_keys(config) | _tokenizer_keys(tokenizer) | (metadata or {})
    out = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        if value is not None:
            whole = gguf.GGUFValueType.UINT32 if type(value) is int else None
            out.add_key_value(key, value, whole or gguf.GGUFValueType.get_type(value))
    names = gguf.TensorNameMap(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    stored = {}
    for own, weight in model.named_parameters():
        if name == "llama" and ("q_proj" in own or "k_proj" in own):
            # llama.cpp rotates neighbouring channels of a head, and transformers its two halves.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        form = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.detach().float().numpy(), form)
        stored[names.get_name(own, try_suffixes=(".weight", ".bias"))] = data, form
    for own, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            out.add_tensor(own, tensor[0], raw_dtype=tensor[1])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _model_keys(config):
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    name = config.model_type
    return {"general.architecture": name} | {f"{name}.{key}": v for key, v in keys.items()}


def _tokenizer_keys(tokenizer):
    """For SmolLM2's kind."""
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary, special = tokenizer.get_vocab(), {token["id"] for token in saved["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [int(kinds[n in special]) for n in range(len(vocabulary))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


if __name__ == "__main__":
    source, path = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    write_gguf(path, model, transformers.AutoTokenizer.from_pretrained(source))
