"""Runs every causal architecture of transformers in gr.LLM, as a tiny random model.

Each is compared with its own eager attention, and is either right or refused with a reason.
`make families` runs them all, and writes the list that gr.LLM goes by and its page in the manual.
With names as arguments, it only prints their verdicts.
"""

import asyncio
import copy
import dataclasses
import json
import os
import re
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import greenroom as gr
from generation.tiny import VOCABULARY, loaded, prompts
from greenroom.backends.hf import families
from greenroom.backends.hf.checkpoint import read_checkpoint
from greenroom.backends.hf.layers.low_rank import adapter_targets

PAGE = Path(__file__).parents[2] / "docs/reference/families.md"
ARCHITECTURES = sorted(
    {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"} - {"bart", "whisper"}  # Run with encoders.
)
RIGHT = "right"
TOLERANCE = 2e-4
_LAYERS, _MOST_WEIGHTS = 3, 5_000_000

# Each value, with the names that configs have for it. Whatever takes effect only from some length
# on, or on large scores, is made small enough to take effect here.
_SIZES = [
    (VOCABULARY, "vocab_size unpadded_vocab_size vocab_size_per_layer_input decoder_vocab_size"),
    (64, "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim"),
    (64, "input_embedding_size output_embedding_size"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads kv_n_heads"),
    (16, "head_dim swa_head_dim global_head_dim v_head_dim kv_channels query_pre_attn_scalar"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input index_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts"),
    (1, "n_group topk_group max_window_layers first_k_dense_replace"),
    (0, "num_kv_shared_layers"),
    (128, "max_position_embeddings n_positions max_seq_len"),
    (6, "sliding_window sliding_window_size window_size attention_window_size"),
    (12, "local_attention attention_chunk_size keep_window_size index_topk floor_scale"),
    (12, "log_scaling_n_floor indexer_budget"),
    (32, "original_max_position_embeddings"),
    (2.0, "attn_logit_softcapping final_logit_softcapping"),
    (True, "use_sliding_window"),
    (0, "pad_token_id"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
]
_SMALL = {name: value for value, names in _SIZES for name in names.split()}
_MLP_WIDTH = re.compile("intermediate_size|ffn_dim|ffn_hidden_size|^dff$|^dim_ff$|^d_inner$")
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_GRANITE |= {"attention_multiplier": 0.2}
# Where the defaults are not those of the published checkpoints, or do not shrink by the rules.
_OWN = {
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["full_attention"] * _LAYERS, "position_embedding_type": "rope"}
    | {"mamba_n_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "gemma3n_text": {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
}


def tiny_config(kind, **own):
    return _shrunk(tf.CONFIG_MAPPING[kind](), _OWN.get(kind, {}) | own)


def _shrunk(default, own):
    fields = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: 48 for name in fields if _MLP_WIDTH.search(name)}
    values |= {name: value for name, value in _SMALL.items() if name in fields}
    if "kv_lora_rank" in fields:  # Latent attention expands to a key for every head.
        values |= {"num_key_value_heads": 4, "head_dim": 8}
    for name in default.sub_configs:
        if (part := getattr(default, name)) is not None:
            values[name] = _shrunk(part, {})
    rope = getattr(default, "rope_parameters", None)
    if isinstance(rope, dict) and "original_max_position_embeddings" in rope:
        values["rope_parameters"] = rope | {"original_max_position_embeddings": 32, "factor": 4.0}
    # Of the lists with an entry for each layer, keep one layer of every kind.
    layers = getattr(default, "num_hidden_layers", 0)
    lists = {
        name: value
        for name in fields
        if isinstance(value := getattr(default, name, None), list | tuple)
        and len(value) == layers
        and (len(set(map(str, value))) > 1 or fields[name] is not None)
    }
    kinds = [str([value[layer] for value in lists.values()]) for layer in range(layers)]
    kept = list(dict.fromkeys([*map(kinds.index, kinds), *range(layers)]))
    kept = sorted(kept[: max(_LAYERS, len(set(kinds)))])
    if lists:
        values |= {name: [value[layer] for layer in kept] for name, value in lists.items()}
        values["num_hidden_layers"] = len(kept)
    return type(default)(**values | own)


def build(config, folder):
    """Saves it, and gives transformers' own reading of what was saved."""
    loader = getattr(tf, families.FAMILIES.get(config.model_type, families.Family()).loader)
    with torch.device("meta"):
        if (weights := loader.from_config(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"It has {weights} weights.")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2)
    config.architectures = [type(model).__name__]
    model.save_pretrained(folder)
    config.save_pretrained(folder)  # The whole, if the model is only its text part.
    return loader.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def logprobs(model, tokens):
    """[tokens, vocabulary], from one pass with no cache."""
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def adapt(model, folder, seed=0, **settings):
    """peft's own copy of the model, with nothing merged. By default every linear layer changes.

    Where there are experts, peft takes the names of an MLP's layers for theirs, which is refused.
    """
    torch.manual_seed(seed)
    names = [target.name for target in adapter_targets(model, families.Family())]
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        names = [name for name in names if "attn" in name or "attention" in name]
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": names} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.requires_grad_(False)


async def largest_error(model, folder, backend):
    """Prompts of mixed lengths share their steps, are read in chunks, and outgrow any window.

    The last two have a LoRA adapter.
    """
    texts, adapters = prompts(41, 1, 7, 18, 9, 2), [None] * 4 + ["lora"] * 2
    sampling = gr.Sampling(
        max_new_tokens=4, temperature=0, ignore_eos=True, logprobs=20, use_generation_config=False
    )
    options = {"max_num_tokens": 24, "cache": {"tokens_per_block": 4, "max_tokens": 256}}
    async with loaded(folder, backend=backend, threads=1, **options) as (_, llm):
        models = {None: model, "lora": adapt(model, folder / "lora")}
        await llm.load_adapter("lora", folder / "lora")
        calls = (llm.generate(text, sampling, adapter=name) for text, name in zip(texts, adapters))
        results = await asyncio.gather(*calls)
    errors = []
    for text, name, result in zip(texts, adapters, results):
        expected = logprobs(models[name], text + result.token_ids[:-1])[len(text) - 1 :]
        for row, top in zip(expected, result.top_logprobs, strict=True):
            errors += [abs(float(row[token]) - value) for token, value in top.items()]
    return float(torch.tensor(errors).max())


async def verdict(kind, folder, backends=("native", "torch"), **own):
    """RIGHT, or the reason to refuse it, and then the details."""
    with patch.dict(families.FAMILIES, {kind: families.FAMILIES.get(kind, families.Family())}):
        try:
            try:
                config = tiny_config(kind, **own)
            except Exception:  # Its full-size config may still show a cause.
                tf.CONFIG_MAPPING[kind]().save_pretrained(folder)
                read_checkpoint(str(folder), "auto", on_cpu=True)
                raise
            config.save_pretrained(folder)
            read_checkpoint(str(folder), "auto", on_cpu=True)
            model = build(config, folder)
            (text,) = prompts(3)
            moved = logprobs(model, text)[-1] - logprobs(model, [text[1], *text[1:]])[-1]
            if not moved.abs().max() > 20 * TOLERANCE:
                raise ValueError("Its output does not depend on the earlier tokens.")
        except Exception as error:
            return _cause(error, "it is unchecked, since no tiny model of it could be built")
        try:
            errors = [await largest_error(model, folder, backend) for backend in backends]
        except gr.Error as error:
            return _cause(error, "its code fails on packed tokens")
    if all(error < TOLERANCE for error in errors):
        return RIGHT, f"{errors}"
    return "on packed tokens, its log-probabilities are not those of transformers", f"{errors}"


def _cause(error, otherwise):
    """Numbers are those of the tiny model, so a cause that has any is put without them."""
    if not (named := re.search(r"which gr\.LLM cannot run: (.*)\.", str(error))):
        return otherwise, repr(error)
    if "KV heads" in named[1]:
        return "its layers' keys do not all have the shape that its config gives", named[1]
    if "mask of layer" in named[1]:
        return "its attention mask is not the causal one or the window of its config", named[1]
    return named[1], ""


def page(listed):
    def names(kinds, indent=""):
        return textwrap.fill(
            ", ".join(f"`{kind}`" for kind in kinds),
            100,
            initial_indent=indent,
            subsequent_indent=indent,
            break_on_hyphens=False,
        )

    refused = (
        f"- {reason[0].upper()}{reason[1:]}:\n{names(kinds, '  ')}"
        for reason, kinds in listed["refused"].items()
    )
    introduction = PAGE.read_text().partition("## Supported")[0]
    return (
        f"{introduction}## Supported\n\nWith transformers {listed['transformers']}:\n\n"
        f"{names(listed['supported'])}\n\n## Refused\n\n" + "\n".join(refused) + "\n"
    )


def main(asked):
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    by_reason = {}
    for kind in asked or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            reason, details = asyncio.run(verdict(kind, Path(folder)))
        print(f"{kind}: {reason} | {' '.join(details.split())[:300]}", flush=True)
        by_reason.setdefault(reason, []).append(kind)
    if not asked:
        listed = {"transformers": tf.__version__, "supported": by_reason.pop(RIGHT)}
        listed["refused"] = dict(sorted(by_reason.items()))
        families.SWEPT.write_text(json.dumps(listed, indent=1) + "\n")
        PAGE.write_text(page(listed))


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    main(sys.argv[1:])
