"""Every family and both backends against transformers, on tiny random models."""

import asyncio
import gc
import json
import subprocess
import sys

import pytest
import torch
import transformers as tf

import greenroom as gr
from generation.scripted import greedy, report
from generation.tiny import CONFIGS, LLAMA, build, generate, loaded, prompts
from greenroom.backends.llm.paging import KVMemory

BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])


@pytest.fixture(autouse=True)
def poisoned_cache(monkeypatch):
    """Reading a slot that was never written spoils the output, even at a weight of zero."""
    allocate = KVMemory.__init__

    def poison(memory, *args):
        allocate(memory, *args)
        for cache in *(cache for _, cache in memory.layers.values()), *memory.cross_layers.values():
            cache.keys.fill_(torch.nan)
            cache.values.fill_(torch.nan)

    monkeypatch.setattr(KVMemory, "__init__", poison)


@BACKENDS
@pytest.mark.parametrize("family", CONFIGS)
async def test_output_equals_transformers_in_a_crowded_small_cache(family, backend, tmp_path):
    model = build(CONFIGS[family](), tmp_path)
    calls = [(prompt, beams) for prompt in prompts(21, 1, 9, 14) for beams in (1, 3)]
    cache = {"max_tokens": 72, "tokens_per_block": 4}
    if family == "mistral":  # Its window needs so few blocks.
        cache["max_tokens"] = 40
    async with loaded(tmp_path, backend=backend, max_num_tokens=11, cache=cache) as (engine, llm):
        results = await asyncio.gather(
            *(llm.generate(prompt, greedy(12, beam_width=beams)) for prompt, beams in calls)
        )
        assert report(engine).preemptions
    for (prompt, beams), result in zip(calls, results):
        assert [beam.token_ids for beam in result.beams] == generate(model, prompt, 12, beams)


def dense_logprobs(model, tokens, windows, sinks):
    """One pass over all the tokens, with a mask for each layer and no cache."""
    places = torch.arange(len(tokens))
    age = places[:, None] - places
    for layer, window in zip(model.model.layers, windows):
        seen = (age >= 0) & ((age < (window or len(tokens))) | (places < sinks))
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs, seen=seen: (
                args,
                kwargs | {"attention_mask": seen[None, None]},
            ),
            with_kwargs=True,
        )
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


@BACKENDS
@pytest.mark.parametrize(
    ("pattern", "windows", "sinks"),
    [([6], [6, 6, 6], 0), ([5], [5, 5, 5], 3), ([17, None], [17, None, 17], 5), ([1], [1] * 3, 4)],
)
async def test_windows_and_sinks_equal_a_dense_mask(pattern, windows, sinks, backend, tmp_path):
    model = build(tf.LlamaConfig(**LLAMA), tmp_path)
    (prompt,) = prompts(150)
    cache = {"attention_windows": pattern, "sink_tokens": sinks, "tokens_per_block": 4}
    sampling = greedy(20, logprobs=True, ignore_eos=True)
    async with loaded(tmp_path, backend=backend, max_num_tokens=90, cache=cache) as (_, llm):
        result, again = [await llm.generate(prompt, sampling) for _ in range(2)]
    expected = dense_logprobs(model, prompt + result.token_ids, windows, sinks)[149:-1].max(-1)
    assert result.token_ids == again.token_ids == expected.indices.tolist()
    assert result.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert again.usage.cached_tokens == 148


@BACKENDS
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
async def test_bfloat16_stays_close_to_float32(family, backend, tmp_path):
    build(CONFIGS[family](), tmp_path)
    found = []
    for dtype in "float32", "bfloat16":
        async with loaded(tmp_path, backend=backend, dtype=dtype) as (_, llm):
            sampling = greedy(6, logprobs=True, logit_bias={9: 100})
            found.append((await llm.generate(prompts(30)[0], sampling)).logprobs)
    assert found[1] == pytest.approx(found[0], abs=0.3) and found[1] != found[0]


async def test_an_unsupported_architecture_is_refused_by_name(tmp_path):
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=r"MambaForCausalLM.*cannot run: it has "):
            await engine.load("m", gr.LLM(tmp_path))
        with pytest.raises(gr.ConfigError, match="no folder or Hugging Face model"):
            await engine.load("m", gr.LLM(tmp_path / "missing"))


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"max_seq_len": 257}, None, "the model has 256 positions"),
        ({"kv_cache": gr.KVCache(attention_windows=[4] * 4)}, None, "has 3 layers"),
        ({"kv_cache": gr.KVCache(sink_tokens=2)}, None, "Set attention_windows too"),
        ({"kv_cache": gr.KVCache(max_encoder_tokens=64)}, None, "has no encoder"),
        ({"max_seq_len": 2}, None, "no room for any request"),
        ({"backend": "flash"}, None, "backend must be"),
        ({"backend": "native", "dtype": "float16"}, None, "float32 and bfloat16 on a CPU"),
        ({"dtype": "int4"}, None, "dtype must be"),
        ({"max_num_tokens": 0}, None, "max_num_tokens must be"),
        ({}, gr.ModelConfig(max_batch_size=4), "max_batch_size does not apply"),
        (
            {},
            gr.ModelConfig(dynamic_batching=gr.DynamicBatching(max_queue_delay=1)),
            "max_queue_delay does not apply",
        ),
    ],
)
async def test_an_option_that_cannot_be_met_is_refused(options, config, message, tmp_path):
    build(CONFIGS["llama"](), tmp_path)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=message):
            await engine.load("m", gr.LLM(tmp_path, **options), config)


async def test_a_model_that_fails_its_warm_up_is_not_swapped_in(tmp_path):
    model = build(CONFIGS["gpt2"](), tmp_path / "good")
    spoilt = build(CONFIGS["gpt2"](), tmp_path / "spoilt")
    spoilt.transformer.ln_f.weight.fill_(torch.nan)
    spoilt.save_pretrained(tmp_path / "spoilt")
    async with loaded(tmp_path / "good") as (engine, llm):
        with pytest.raises(gr.ModelError, match=r"warm-up failed.*not numbers"):
            await engine.load("m", gr.LLM(tmp_path / "spoilt"))
        assert [(await llm.generate([5], greedy(3))).token_ids] == generate(model, [5], 3)


async def test_a_folder_with_no_tokenizer_takes_only_token_ids(tmp_path):
    build(CONFIGS["gpt2"](), tmp_path)
    async with loaded(tmp_path) as (_, llm):
        for prompt, sampling in ("hello", None), ([5], gr.Sampling(stop="a")):
            with pytest.raises(gr.InvalidRequest, match="no tokenizer"):
                await llm.generate(prompt, sampling)
        with pytest.raises(gr.InvalidRequest, match="no encoder"):
            await llm.generate([5], decoder_prompt=[1])


async def test_threads_apply_to_the_instance_and_unloading_frees_the_cache(tmp_path, monkeypatch):
    build(CONFIGS["llama"](), tmp_path)
    seen, before = set(), torch.get_num_threads()
    forward = tf.LlamaModel.forward

    def note_threads(*args, **kwargs):
        seen.add(torch.get_num_threads())
        return forward(*args, **kwargs)

    monkeypatch.setattr(tf.LlamaModel, "forward", note_threads)
    gc.collect()
    async with loaded(tmp_path, threads=3) as (_, llm):
        await llm.generate([5], greedy(2))
    torch.set_num_threads(before)
    assert seen == {3}
    assert not [found for found in gc.get_objects() if type(found) is KVMemory]


def test_a_missing_extra_is_named():
    script = (
        "import asyncio, sys, greenroom as gr\n"
        "sys.modules['torch'] = None\n"
        "async def main():\n"
        "    async with gr.Engine() as engine: await engine.load('m', gr.LLM('any'))\n"
        "asyncio.run(main())"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "gr.LLM needs torch" in ran.stderr and "'llm' extra" in ran.stderr
