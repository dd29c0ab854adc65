"""A prompt's log-probabilities, against transformers' own forward pass."""

import asyncio

import pytest
import torch

import greenroom as gr
from generation.scripted import Script, greedy, serving
from generation.tiny import CONFIGS, build, generate, loaded, prompts
from greenroom_actors.schedulers.generation.policy import MAX_SCORED_TOKENS


def check(result, logits, prompt):
    expected = logits[0, :-1].log_softmax(1)
    assert result.prompt_token_ids == prompt
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
    own = expected[range(len(prompt) - 1), prompt[1:]].tolist()
    assert result.prompt_logprobs[1:] == pytest.approx(own, abs=1e-3)
    assert [list(top) for top in result.prompt_top_logprobs[1:]] == expected.topk(
        2
    ).indices.tolist()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"backend": "torch", "speculative": gr.Lookahead(adaptive=False)}),
        ("mistral", {"max_num_tokens": 5}),
        ("gpt2", {"max_num_tokens": 7, "cache": {"max_tokens": 48}}),
    ],
    ids=["whole", "speculating", "chunked", "preempted"],
)
async def test_in_a_crowd_and_with_the_prefix_in_the_cache(tmp_path, family, options):
    model, texts = build(CONFIGS[family](), tmp_path), prompts(1, 2, 23, 37)
    options = options | {"cache": {"tokens_per_block": 4, **options.get("cache", {})}}
    async with loaded(tmp_path, **options) as (_, llm):
        await llm.generate(texts[-1], greedy(1))
        samplings = greedy(6, prompt_logprobs=2), greedy(6)
        results = await asyncio.gather(*(llm.generate(t, s) for t in texts for s in samplings))
    for text, scored, plain in zip(texts, results[::2], results[1::2]):
        check(scored, model(torch.tensor([text])).logits, text)
        assert [scored.token_ids] == [plain.token_ids] == generate(model, text, 6)
        assert plain.prompt_logprobs is None


async def test_a_stream_a_beam_search_and_a_handover_have_them_once(tmp_path):
    model, (text,) = build(CONFIGS["llama"](), tmp_path), prompts(9)
    async with loaded(tmp_path) as (_, llm):
        async with llm.stream(text, greedy(3, prompt_logprobs=2)) as deltas:
            first, *rest = [delta async for delta in deltas]
        beams = await llm.generate(text, greedy(3, prompt_logprobs=2, beam_width=2))
        handed = await llm.generate(await llm.prefill(text, greedy(3, prompt_logprobs=2)))
    assert [delta.prompt_logprobs for delta in rest] == [None, None]
    for result in first, beams, handed:
        check(result, model(torch.tensor([text])).logits, text)


async def test_with_an_encoder_the_decoders_prompt_is_scored(tmp_path):
    model, (source, target) = build(CONFIGS["t5"](), tmp_path), prompts(7, 5)
    async with loaded(tmp_path) as (_, llm):
        sampling, target = greedy(1, prompt_logprobs=2), [0, *target]
        result = await llm.generate(source, sampling, decoder_prompt=target)
        with pytest.raises(gr.InvalidRequest, match="scores the decoder_prompt"):
            await llm.generate(source, sampling)
    logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits
    check(result, logits, target)


async def test_a_step_holds_few_rows_of_logits_however_long_the_prompts():
    async with serving(script := Script(), blocks=256, max_num_tokens=4096) as (_, llm, _):
        sampling = greedy(1, prompt_logprobs=True)
        results = await asyncio.gather(*(llm.generate([n] * 300, sampling) for n in (1, 2)))
    assert [len(result.prompt_logprobs) for result in results] == [300, 300]
    rows = [len(buffers.logit_rows) for buffers in script.buffers]
    assert rows == [MAX_SCORED_TOKENS, MAX_SCORED_TOKENS + 1, 600 - 2 * MAX_SCORED_TOKENS - 1]
