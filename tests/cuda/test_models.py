"""Whole models in half precision take every fast path, and answer as the plain paths do.

`make gpu-check` runs this on a GPU. Elsewhere the GPU is emulated.
"""

import asyncio
import os

import numpy as np
import pytest
import torch
import transformers as tf

import greenroom as gr

DEVICE = os.environ.get("GREENROOM_TEST_DEVICE", "cpu")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 205}
WORDS = [f"w{number}" for number in range(200)]


@pytest.fixture(autouse=True)
def emulated(request):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        request.getfixturevalue("gpu")


def paths(engine, name):
    return set(engine.stats().models[name].fast_paths.values())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_language_model(dtype, tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = tf.LlamaConfig(**SIZES, **heads, eos_token_id=None, initializer_range=0.1)
    (model := tf.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    prompts = [torch.randint(1, 200, (length,)).tolist() for length in (150, 1, 17)]
    options = {"max_num_tokens": 64, "kv_cache": gr.KVCache(max_tokens=512)}

    async def run():
        async with gr.Engine() as engine:
            llm = await engine.load("m", gr.LLM(tmp_path, device=DEVICE, dtype=dtype, **options))
            sampling = gr.Sampling(max_new_tokens=20, seed=1, logprobs=True)
            results = await asyncio.gather(*(llm.generate(p, sampling) for p in prompts))
            assert paths(engine, "m") == {"used"}, engine.stats().models["m"].fast_paths
            return results

    for prompt, result in zip(prompts, asyncio.run(run())):
        logits = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(20), result.token_ids].tolist()
        assert result.logprobs == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_embedder(dtype, tmp_path):
    config = tf.BertConfig(**SIZES, num_attention_heads=2, initializer_range=0.1)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    for part in tf.BertModel(config), tf.BertTokenizer({w: n for n, w in enumerate(vocabulary)}):
        part.save_pretrained(tmp_path)
    texts = [" ".join(WORDS[length : 2 * length]) for length in (1, 90, 7, 33)]
    with gr.Engine().sync as engine:
        plain = engine.load("plain", gr.Embedder(tmp_path, dtype="float32", backend="torch"))
        fast = engine.load("fast", gr.Embedder(tmp_path, device=DEVICE, dtype=dtype))
        assert paths(engine, "fast") == {"used"}, engine.stats().models["fast"].fast_paths
        np.testing.assert_allclose(fast.embed(texts), plain.embed(texts), atol=0.06)
