"""Published checkpoints in float32, against transformers' `generate`, token for token."""

import asyncio
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf

import greenroom as gr
from generation.chatting import tool
from generation.scripted import greedy, report
from generation.tiny import generate, loaded

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "llm"

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"

NEW_TOKENS = 10
TEXTS = [
    "The stage manager calls each actor five minutes before the entrance, and then",
    "Once upon a time, in a small town by the sea,",
]
WHISPER_START = [50258, 50259, 50359, 50363]  # Transcribe English, with no timestamps.


def sound(pitch):
    seconds = np.arange(32_000) / 16_000
    return (np.sin(pitch * seconds**2 * 1000) * np.sin(9 * seconds)).astype(np.float32)


@functools.cache
def cases(name):
    """(prompt, decoder prompt, beams, expected outputs) for each of a model's requests."""
    tokenizer, found = tf.AutoTokenizer.from_pretrained(name), []
    if name == WHISPER:
        model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        extract = tf.AutoFeatureExtractor.from_pretrained(name)
        inputs = [
            (audio, extract(audio, sampling_rate=16_000).input_features[0], WHISPER_START + words)
            for audio, words in zip(map(sound, (1, 3)), ([440, 3233, 6598], [3443, 3564]))
        ]
    elif name == T5:
        model = tf.AutoModelForSeq2SeqLM.from_pretrained(name)
        texts = [f"translate English to German: {text}" for text in TEXTS]
        inputs = [(text, tokenizer(text).input_ids, [0, 3, 2, 3, 2, 3]) for text in texts]
    else:
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        inputs = [(text, tokenizer(text).input_ids, None) for text in TEXTS]
    for prompt, encoded, start in inputs:
        options = {"decoder_input_ids": torch.tensor([start])} if start else {}
        for beams in 1, 3:
            expected = generate(model, encoded, NEW_TOKENS, beams, min_new_tokens=6, **options)
            found.append((prompt, start, beams, expected))
    return found


async def check(llm, case, **options):
    prompt, start, beams, expected = case
    sampling = greedy(NEW_TOKENS, beam_width=beams, min_new_tokens=6)
    result = await llm.generate(prompt, sampling, decoder_prompt=start, **options)
    assert [beam.token_ids for beam in result.beams] == expected
    return result


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, WHISPER])
async def test_alone_in_a_crowd_and_from_a_cached_prefix(name):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    async with loaded(name, dtype="float32", cache={"tokens_per_block": 4}) as (engine, llm):
        for salt, case in enumerate(cases(name)):
            result = await check(llm, case, cache_salt=str(salt))
            assert result.usage.cached_tokens == 0
            decoded = tokenizer.decode(result.token_ids, skip_special_tokens=True)
            assert result.text.strip() == decoded.strip()
        before = engine.stats().models["m"].batches
        await asyncio.gather(*(check(llm, case) for case in cases(name)))
        assert engine.stats().models["m"].batches - before < 3 * NEW_TOKENS
        cached = await asyncio.gather(*(check(llm, case) for case in cases(name)))
        assert all(r.usage.prompt_tokens - 4 <= r.usage.cached_tokens for r in cached)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", [SMOL, GPT2, T5, WHISPER])
async def test_chunked_and_preempted(name, backend):
    cache = {"tokens_per_block": 4, "max_tokens": 48, "reuse_prefixes": False}
    options = {"dtype": "float32", "backend": backend, "max_num_tokens": 5, "cache": cache}
    async with loaded(name, **options) as (engine, llm):
        results = await asyncio.gather(*(check(llm, case) for case in cases(name)))
        assert report(engine).preemptions
        for progress in (engine.explain(result.id).generation for result in results):
            assert progress.steps > progress.new_tokens, "its prompt took only one step"


async def test_encoder_models_start_their_decoders_as_transformers_does():
    model = tf.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    extract = tf.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extract(sound(1), sampling_rate=16_000, return_tensors="pt").input_features
    (expected,) = model.generate(features, max_new_tokens=8).tolist()
    async with loaded(WHISPER) as (_, llm):
        result = await llm.generate(features, greedy(8))
        assert [token for token in result.token_ids if token != 50257] == expected
        for audio in "text", np.zeros((2, 9), np.float32), np.full(9, np.nan):
            with pytest.raises(gr.InvalidRequest, match="sound"):
                await llm.generate(audio)
        for start in "<|startoftranscript|><|xx|><|transcribe|>", "<|es|>":
            with pytest.raises(gr.InvalidRequest, match=r"has <\|(xx|es)\|>, which"):
                await llm.generate(features, decoder_prompt=start)
    async with loaded(T5) as (_, llm):
        sampling = greedy(20, beam_width=2)
        async with llm.stream("translate English to German: The house is big.", greedy()) as chunks:
            assert "".join([chunk.text async for chunk in chunks]) == "Das Haus ist groß."
        prompt = "translate English to German: The house is big."
        assert (
            await llm.generate(prompt, sampling, decoder_prompt="Das Haus")
        ).text == " ist groß."


async def test_chat_and_json_and_words():
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 12}, "big": {"type": "boolean"}},
        "required": ["city", "big"],
        "additionalProperties": False,
    }
    async with loaded(SMOL) as (_, llm):
        plain, cut, censored, beamed, sampled, wrong = await asyncio.gather(
            llm.generate(question, greedy(16)),
            llm.generate(question, greedy(16, stop="ance i")),
            llm.generate(question, greedy(16, bad_words="Paris")),
            llm.generate(question, greedy(40, json_schema=schema, beam_width=2)),
            llm.generate(question, gr.Sampling(json_schema=json.dumps(schema), seed=0)),
            llm.generate(question, greedy(json_schema={"type": "colour"})),
            return_exceptions=True,
        )
        async with llm.stream("語 語 語 語 語 語", greedy(12)) as chunks:
            read = [chunk async for chunk in chunks]
        forced = {"tools": [tool("f", big={"type": "boolean"})], "tool_choice": "required"}
        handed = await llm.generate(await llm.prefill(question, greedy(40), **forced))
        assert [(c.name, list(json.loads(c.arguments))) for c in handed.tool_calls] == [
            ("f", ["big"])
        ]
        for prompt in [{"content": "no role"}], [{"role": "user", "content": 1}], "\ud800":
            with pytest.raises(gr.InvalidRequest):
                await llm.generate(prompt)
    templated = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert plain.usage.prompt_tokens == len(templated)
    assert (plain.text, plain.finish_reason) == ("The capital of France is Paris.", "stop")
    assert cut.text == "The capital of Fr" and "Paris" not in censored.text
    for output in *beamed.beams, sampled:
        assert {k: type(v) for k, v in json.loads(output.text).items()} == {
            "city": str,
            "big": bool,
        }
    assert isinstance(wrong, gr.InvalidRequest) and "colour" in str(wrong)
    whole = tokenizer.decode([token for chunk in read for token in chunk.token_ids])
    assert "".join(chunk.text for chunk in read) == whole and "語" in whole
    assert not any("\ufffd" in chunk.text for chunk in read[:-1])


@pytest.mark.skipif(not SHARED.is_dir(), reason="the workload's files are in ../shared/llm")
async def test_the_benchmarks_workload_gives_the_reference_tokens():
    requests = json.loads((SHARED / "workload.json").read_text())["requests"]
    async with loaded(SMOL, dtype="float32") as (_, llm):
        results = await asyncio.gather(
            *(
                llm.generate(request["prompt"], greedy(request["max_new_tokens"], ignore_eos=True))
                for request in requests
            )
        )
    assert [r.token_ids for r in results] == json.loads((SHARED / "reference.json").read_text())


def test_the_chat_example():
    ran = subprocess.run(
        [sys.executable, ROOT / "examples" / "chat.py", "--temperature", "0"],
        input="What is the capital of France?\nAnd of Italy?\n",
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ran.returncode == 0, ran.stderr
    assert "Paris" in ran.stdout and "Rome" in ran.stdout
