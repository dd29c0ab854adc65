"""Tiny random models of each family, and transformers' own output to compare with."""

from contextlib import asynccontextmanager

import torch
import transformers as tf

import greenroom as gr

VOCABULARY = 211
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = _COMMON | {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
_BART = _COMMON | {"d_model": 48, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 40}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 40}
_T5 = _COMMON | {"d_model": 48, "d_kv": 16, "d_ff": 40, "num_layers": 2, "num_heads": 2}

CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**LLAMA, mlp_bias=True, tie_word_embeddings=True),
    "mistral": lambda: tf.MistralConfig(**LLAMA | {"head_dim": 10}, sliding_window=7),
    "qwen2": lambda: tf.Qwen2Config(
        **LLAMA, use_sliding_window=True, sliding_window=9, max_window_layers=1
    ),
    "qwen3": lambda: tf.Qwen3Config(**LLAMA | {"head_dim": 128}),
    "gpt2": lambda: tf.GPT2Config(**_COMMON, n_embd=48, n_layer=2, n_head=3),
    "t5": lambda: tf.T5Config(**_T5, decoder_start_token_id=0),
    "bart": lambda: tf.BartConfig(**_BART, forced_eos_token_id=None, scale_embedding=True),
}


def build(config, folder, kind=None):
    """Weights large enough that every token in sight, and its place, changes the output."""
    torch.manual_seed(0)
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    model = (kind(config) if kind else auto.from_config(config)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        gain = weight.ndim == 1 and name.endswith("weight")
        weight.normal_(float(gain), 0.2)
    model.save_pretrained(folder)
    return model


def prompts(*lengths):
    generator = torch.manual_seed(1)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def generate(model, inputs, count, beams=1, **options):
    """The new tokens of each output of transformers' `generate`, best first."""
    with torch.inference_mode():
        rows = tf.GenerationMixin.generate(
            model,
            torch.as_tensor(inputs)[None],
            max_new_tokens=count,
            do_sample=False,
            num_beams=beams,
            num_return_sequences=beams,
            **options,
        ).tolist()
    start = len(inputs)
    if model.config.is_encoder_decoder:
        start = len(options.get("decoder_input_ids", [[0]])[0])
    end = model.generation_config.eos_token_id
    end = end[0] if isinstance(end, list) else end
    rows = [row[start:] for row in rows]
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


@asynccontextmanager
async def loaded(source, *, cache=None, **options):
    """(engine, handle). At the end, every block must have come back."""
    async with gr.Engine() as engine:
        model = gr.LLM(source, kv_cache=gr.KVCache(**cache or {}), **options)
        yield engine, await engine.load("m", model)
        assert engine.stats().models["m"].generation.blocks_in_use == 0
