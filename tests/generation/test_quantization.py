"""Quantised weights: their values, their kernels, and models that run on them."""

import asyncio

import pytest
import torch
from torch import nn

import greenroom as gr
from generation.scripted import greedy
from generation.tiny import CONFIGS, build, generate, loaded, prompts
from greenroom.backends.hf.layers.linear import DENSE_LAYERS, dense_weights
from greenroom.backends.hf.layers.quantization import quantize


def round_weights(model, bits):
    """What `quantize=` should run: the output layer and the embedding stay at 8 bits."""
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = {id(weight): (weight, 8) for weight in ends}
    for layer in model.modules():
        if type(layer) in DENSE_LAYERS:
            weights.setdefault(id(layer.weight), (dense_weights(layer)[0], bits))
    for weight, own in weights.values():
        weight.copy_(quantize(weight, own).float())
    return model


def test_rounding_is_no_coarser_than_that_of_gguf():
    import gguf

    weight = torch.randn(64, 256, generator=torch.manual_seed(0)) ** 3
    weight[0] = 0
    for bits, kind, share in (8, "Q8_0", 1.001), (4, "Q4_0", 0.97):
        kind = gguf.GGMLQuantizationType[kind]
        theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
        ours = quantize(weight, bits).float()
        assert (ours - weight).square().sum() < share * (theirs - weight).square().sum()
        assert not ours[0].any()


@pytest.mark.parametrize(
    ("family", "bits", "backend"),
    [
        ("llama", 8, "native"),
        ("llama", 4, "torch"),
        ("qwen2", 4, "native"),
        ("qwen3", 8, "torch"),
        ("gpt2", 4, "native"),
        ("t5", 8, "native"),
        ("bart", 4, "native"),
    ],
)
async def test_a_model_gives_what_transformers_does_with_those_weights(
    family, bits, backend, tmp_path
):
    model, inputs = round_weights(build(CONFIGS[family](), tmp_path), bits), prompts(3, 40, 21)
    async with loaded(tmp_path, quantize=f"int{bits}", backend=backend) as (_, llm):
        results = await asyncio.gather(*(llm.generate(prompt, greedy(12)) for prompt in inputs))
    assert [[result.token_ids] for result in results] == [generate(model, p, 12) for p in inputs]


async def test_prefixes_beams_and_speculation_run_on_them(tmp_path):
    model, (prompt,) = round_weights(build(CONFIGS["llama"](), tmp_path), 4), prompts(50)
    (expected,) = generate(model, prompt, 16)
    drafter = gr.DraftModel(tmp_path, adaptive=False)
    async with loaded(tmp_path, quantize="int4", speculative=drafter) as (_, llm):
        first = await llm.generate(prompt, greedy(16))
        again = await llm.generate(
            prompt, greedy(16), speculative=gr.Draft(expected, adaptive=False)
        )
    assert first.token_ids == again.token_ids == expected
    assert again.usage.cached_tokens > 0
    async with loaded(tmp_path, quantize="int4") as (_, llm):
        beams = await llm.generate(prompt, greedy(8, beam_width=3))
    assert [beam.token_ids for beam in beams.beams] == generate(model, prompt, 8, beams=3)


@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"quantize": "int4", "dtype": "bfloat16"}]
)
async def test_no_bit_of_a_result_depends_on_neighbours_chunks_or_drafts(options, tmp_path):
    build(CONFIGS["llama"](), tmp_path)
    prompt, *others = prompts(70, 3, 41, 18)
    sampling, cache = greedy(12, logprobs=True), {"reuse_prefixes": False}
    async with loaded(tmp_path, cache=cache, **options) as (_, llm):
        alone = await llm.generate(prompt, sampling)
        draft = gr.Draft(alone.token_ids, adaptive=False)
        drafted = await llm.generate(prompt, sampling, speculative=draft)
    async with loaded(tmp_path, cache=cache, max_num_tokens=7, **options) as (_, llm):
        *_, among = await asyncio.gather(*(llm.generate(p, sampling) for p in (*others, prompt)))
    assert len(alone.logprobs) == 12
    assert alone.logprobs == drafted.logprobs == among.logprobs


async def test_an_adapter_is_merged_before_its_weights_are_rounded(tmp_path):
    import peft

    base, (prompt,) = build(CONFIGS["llama"](), tmp_path / "base"), prompts(20)
    config = peft.LoraConfig(init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    config.base_model_name_or_path = str(tmp_path / "base")
    adapted.save_pretrained(tmp_path / "tuned")
    model = round_weights(adapted.merge_and_unload().requires_grad_(False), 8)
    async with loaded(tmp_path / "tuned", quantize="int8") as (_, llm):
        assert [(await llm.generate(prompt, greedy(12))).token_ids] == generate(model, prompt, 12)


async def test_a_tied_weight_that_is_saved_twice_may_differ(tmp_path):
    from safetensors.torch import load_file, save_file

    model, (prompt,) = build(CONFIGS["llama"](), tmp_path), prompts(20)
    weights = load_file(tmp_path / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    for head in table.clone(), table.flip(0):
        save_file(weights | {"lm_head.weight": head}, tmp_path / "new", {"format": "pt"})
        (tmp_path / "new").replace(tmp_path / "model.safetensors")
        model.lm_head.weight = nn.Parameter(head)
        async with loaded(tmp_path) as (_, llm):
            assert [(await llm.generate(prompt, greedy(8))).token_ids] == generate(model, prompt, 8)


def test_other_kinds_are_refused():
    with pytest.raises(gr.ConfigError, match="'int8', 'int4' or None, not 'awq'"):
        gr.LLM("model", quantize="awq")
