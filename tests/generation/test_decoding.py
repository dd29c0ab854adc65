"""A request's own rules: when it ends, what it may say, and how its text is streamed."""

import asyncio
import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import greenroom as gr
import probes
from generation.scripted import (
    END,
    VOCABULARY,
    Script,
    greedy,
    plain_greedy,
    random_logits,
    says,
    serving,
)
from greenroom.backends.llm.sampler import sample
from greenroom_actors.schedulers.generation.processor import GenerationInput
from greenroom_actors.schedulers.generation.sampling import NEUTRAL, SampleRequest, resolve

pytestmark = pytest.mark.looptime


def always(**chances):
    """Logits that give these letters these chances, whatever came before."""
    logits = np.full(VOCABULARY, -np.inf, np.float32)
    for letter, chance in chances.items():
        logits[END if letter == "end" else ord(letter)] = math.log(chance)
    return lambda seen: logits


async def generate(logits, sampling, prompt=(1,), **options):
    async with serving(Script(logits), **options) as (_, llm, _):
        return await llm.generate(list(prompt), sampling)


async def stream(logits, sampling):
    async with serving(Script(logits)) as (_, llm, _):
        async with llm.stream([1], sampling) as chunks:
            read = [chunk async for chunk in chunks]
        whole = await llm.generate([1], sampling)
    assert "".join(chunk.text for chunk in read) == whole.text
    assert [token for chunk in read for token in chunk.token_ids] == whole.token_ids
    assert all(chunk.finish_reason is None and chunk.usage is None for chunk in read[:-1])
    assert (read[-1].finish_reason, read[-1].usage) == (whole.finish_reason, whole.usage)
    return [chunk.text for chunk in read], whole.finish_reason


@pytest.mark.parametrize("stop", ["END", ["never", list(b"END")]], ids=["string", "tokens"])
@pytest.mark.parametrize(
    ("output", "limit", "texts", "reason"),
    [
        (b"aENDb", 9, ["a", "", "", ""], "stop"),
        (b"aENx", 9, ["a", "", "", "ENx", ""], "stop"),
        (b"aEND", 2, ["a", "E"], "length"),
        (b"EEND", 9, ["", "E", "", ""], "stop"),
        (b"aE", 9, ["a", "", "E"], "stop"),
    ],
)
async def test_no_part_of_a_stop_is_streamed(stop, output, limit, texts, reason):
    assert await stream(says(output), greedy(limit, stop=stop)) == (texts, reason)


async def test_the_earliest_of_overlapping_stops_wins():
    assert (await generate(says(b"xabcd"), greedy(stop=["bc", "abc"]))).text == "x"


async def test_a_character_is_never_split():
    texts, _ = await stream(says("a b 語".encode()), greedy())
    assert texts == ["a", " ", "b", " ", "", "", "語", ""]


async def test_the_default_length_is_what_max_seq_len_and_the_cache_leave():
    result = await generate(random_logits, greedy(), [1, 2, 3], max_seq_len=10)
    assert (len(result.token_ids), result.finish_reason) == (7, "length")
    assert result.usage.total_tokens == 10
    assert len((await generate(random_logits, greedy(), [1, 2, 3], blocks=2)).token_ids) == 6


@pytest.mark.parametrize(
    ("options", "tokens", "text"),
    [
        ({}, b"ab\0", "ab"),
        ({"end_id": ord("b")}, b"ab", "a"),
        ({"ignore_eos": True}, b"ab\0\0\0", "ab"),
    ],
)
async def test_the_end_id(options, tokens, text):
    result = await generate(says(b"ab"), greedy(5, **options))
    assert (result.token_ids, result.text) == (list(tokens), text)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "aaaa"),
        ({"bad_words": ["a"]}, "bbbb"),
        ({"bad_words": ["aa"]}, "abab"),
        ({"bad_words": [[1, ord("a")]]}, "baaa"),
        ({"logit_bias": {ord("c"): 1.0}}, "cccc"),
        ({"logit_bias": {ord("a"): -math.inf}}, "bbbb"),
        ({"logit_bias": np.eye(VOCABULARY, dtype=np.float16)[[ord("b")]]}, "bbbb"),
        ({"logit_bias": torch.eye(VOCABULARY, dtype=torch.bfloat16)[ord("c")]}, "cccc"),
        ({"logit_bias": {END: 9}}, ""),
        ({"logit_bias": {END: 9}, "min_new_tokens": 2}, "aa"),
        ({"repetition_penalty": 2}, "abca"),
        ({"presence_penalty": 0.5}, "abaa"),
        ({"frequency_penalty": 0.5}, "abac"),
    ],
)
async def test_what_steers_a_choice(options, text):
    logits = always(a=0.45, b=0.3, c=0.24, end=0.01)
    assert (await generate(logits, greedy(4, **options))).text == text


async def test_a_reused_slot_carries_nothing_over():
    everything = gr.Sampling(
        max_new_tokens=6,
        beam_width=3,
        stop=["x"],
        bad_words=[[token] for token in plain_greedy([1], 6)],
        logit_bias={7: 3},
        logprobs=2,
        end_id=plain_greedy([1], 6)[1],
        repetition_penalty=3,
    )
    async with serving(max_batch_size=1) as (_, llm, _):
        before, _, after = [await llm.generate([1], s) for s in (greedy(6), everything, greedy(6))]
    assert after.beams == before.beams and after.token_ids == plain_greedy([1], 6)
    assert after.logprobs is after.cumulative_logprob is None


async def test_log_probabilities_and_their_sum():
    logits = always(a=0.5, b=0.3, c=0.2)
    result = await generate(logits, greedy(3, logprobs=2, bad_words="a", length_penalty=2))
    assert result.logprobs == pytest.approx([math.log(0.3)] * 3)
    assert result.top_logprobs[2] == pytest.approx({97: math.log(0.5), 98: math.log(0.3)})
    assert result.cumulative_logprob == pytest.approx(3 * math.log(0.3))
    assert result.score == pytest.approx(math.log(0.3) / 3)
    cut = gr.Sampling(max_new_tokens=8, top_k=2, seed=0, logprobs=True, normalize_logprobs=True)
    result = await generate(logits, cut)
    chances = {"a": 0.5 / 0.8, "b": 0.3 / 0.8}
    assert result.logprobs == pytest.approx([math.log(chances[letter]) for letter in result.text])


async def test_a_seed_fixes_the_output_whatever_the_neighbours():
    def seeded(seed):
        return gr.Sampling(max_new_tokens=12, seed=seed, top_p=0.9, temperature=1.5)

    alone = await generate(random_logits, seeded(7))
    async with serving(blocks=5) as (engine, llm, _):
        crowd = await asyncio.gather(*(llm.generate([1], seeded(s)) for s in (8, None, None, 7)))
        assert engine.explain(crowd[-1].id).generation.preemptions
    assert crowd[-1].token_ids == alone.token_ids
    assert len({tuple(result.token_ids) for result in crowd}) == 4


def test_each_row_is_drawn_from_its_own_distribution():
    cases = [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.5, "temperature": 0.7},
        {"top_p": 0.98, "temperature": 3},  # Its nucleus is too large for the first search.
        {"min_p": 0.2},
        {"top_k": 400, "top_p": 0.8, "min_p": 0.01, "temperature": 1.3},
    ]
    logits, evenly = 2 * torch.randn(1, 600, generator=torch.manual_seed(0)), np.arange(0.5, 1000)
    draws = [
        SampleRequest(sampling, [], [], None, [], None, uniform / 1000, 0)
        for sampling in [resolve(gr.Sampling(**case), NEUTRAL) for case in cases]
        for uniform in evenly
    ]
    tokens = np.array([row.tokens for row in sample(logits.repeat(len(draws), 1), draws)])
    warpers = {
        "temperature": lambda value: transformers.TemperatureLogitsWarper(float(value)),
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    for case, drawn in zip(cases, tokens.reshape(len(cases), -1)):
        scores = logits
        for name in (name for name in warpers if name in case):
            scores = warpers[name](case[name])(None, scores)
        expected = scores[0].softmax(0).numpy()
        assert expected[drawn].all(), case
        assert np.abs(np.bincount(drawn, minlength=600) - 1000 * expected).max() <= 1.01, case


async def test_a_bias_is_cast_to_the_models_type():
    async with serving() as (_, llm, _):
        validator = probes.endpoint(llm).scheduler.validator
    draws = validator.make_state(
        GenerationInput([1], greedy(1, logit_bias={1: 1.0, 2: 1.001}))
    ).sample_requests()
    assert sample(torch.zeros(1, 4), draws)[0].tokens == [2]
    assert sample(torch.zeros(1, 4, dtype=torch.bfloat16), draws)[0].tokens == [1]


async def test_beams_that_end_are_ranked_by_their_length_penalty():
    logits = always(a=0.6, end=0.4)
    short = await generate(logits, greedy(4, beam_width=2, length_penalty=0))
    long = await generate(logits, greedy(4, beam_width=2, length_penalty=2))
    assert [(beam.text, beam.finish_reason) for beam in short.beams] == [
        ("", "stop"),
        ("a", "stop"),
    ]
    assert [beam.text for beam in long.beams] == ["aaaa", "aaa"]


async def test_beams_stop_at_strings_and_stream_only_their_end():
    sampling = greedy(6, beam_width=2, stop="ab", length_penalty=0)
    assert await stream(always(a=0.55, b=0.45), sampling) == ([""], "stop")


async def test_a_request_with_no_token_left_fails_alone():
    async with serving(Script(always(a=1))) as (_, llm, _):
        calls = [greedy(2, bad_words="a"), greedy(2), greedy(2, bad_words="a", beam_width=2)]
        ended = await asyncio.gather(*(llm.generate([1], s) for s in calls), return_exceptions=True)
    assert Counter(map(type, ended))[gr.InvalidRequest] == 2 and ended[1].text == "aa"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "has 0 tokens"),
        ("", {}, "has 0 tokens"),
        (None, {}, "must be text, a flat list"),
        ([[1], [2]], {}, r"shape \[2, 1\]"),
        ([1, [2]], {}, "cannot be read"),
        ([1.5], {}, "must be text"),
        ([1, 256], {}, "token id 256.* 0 to 255"),
        ([-1], {}, "token id -1"),
        ("x" * 10**6, {}, "more than the 512 tokens"),
        ([1] * 500, {"max_new_tokens": 13}, r"513 tokens \(500 prompt \+ 13 new\).* 512"),
        ([1], {"beam_width": [2, 9]}, "max_beam_width=8"),
        ([1], {"end_id": 999}, "end_id has the token id 999"),
        ([1], {"stop": [[999]]}, "stop has the token id 999"),
        ([1], {"logit_bias": np.zeros(255)}, r"shape \[255\].* 256 tokens"),
        ([1], {"logit_bias": {300: 1}}, "token id 300"),
        ([1], {"logit_bias": {"a": 1}}, "whole token ids"),
        ([1], {"logit_bias": {1: "a"}}, "to numbers"),
        ([1], {"logit_bias": {1: math.nan}}, "must be within"),
        ([1], {"logit_bias": {1: 1e39}}, "must be within"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_a_bad_request_is_refused_on_entry(prompt, options, message):
    async with serving() as (_, llm, script):
        with pytest.raises(gr.InvalidRequest, match=message):
            async with llm.stream(prompt, gr.Sampling(**options)):
                pytest.fail("it was admitted")
        with pytest.raises(gr.InvalidRequest, match=message):
            await llm.generate(prompt, gr.Sampling(**options))
    assert script.steps == []


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"repetition_penalty": 0},
        {"min_new_tokens": 5, "max_new_tokens": 4},
        {"beam_width": []},
        {"beam_width": 2, "top_k": 3},
        {"stop": [""]},
        {"bad_words": [["a"]]},
        {"logprobs": 21},
        {"normalize_logprobs": True},
        {"json_schema": {}, "ignore_eos": True},
    ],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises(gr.InvalidRequest, match=next(iter(options))):
        gr.Sampling(**options)
