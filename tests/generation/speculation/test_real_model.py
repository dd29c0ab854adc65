"""Speculation on published models: stop strings, a JSON schema, and sound."""

import json

import transformers as tf

import greenroom as gr
from generation.scripted import greedy, report
from generation.test_real_models import SMOL, WHISPER, sound
from generation.tiny import loaded

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
# The n-grams of the prompt go on with a key that the schema forbids.
PROMPT = '{"name": "Ada", "town": "Bath"}\n{"name": "Ada", "town": "Bath"}\n'


async def test_a_schema_and_a_stop_string_hold_inside_drafts():
    ngrams = gr.Lookahead(window=0, ngram=5, verification_set=1, adaptive=False)
    async with loaded(SMOL, speculative=ngrams) as (engine, llm):
        sampling = greedy(24, json_schema=SCHEMA)
        plain = await llm.generate(PROMPT, sampling, speculative=False)
        result = await llm.generate(PROMPT, sampling)
        assert (result.token_ids, result.finish_reason) == (plain.token_ids, "stop")
        assert list(json.loads(result.text)) == ["name", "age"]
        assert 0 < report(engine).accepted_tokens < report(engine).draft_tokens

        forbidden = tf.AutoTokenizer.from_pretrained(SMOL).encode(PROMPT)
        lossy = gr.Draft(forbidden, acceptance_threshold=1e-30, adaptive=False)
        result = await llm.generate(PROMPT, sampling, speculative=lossy)
        assert list(json.loads(result.text)) == ["name", "age"]

        async with llm.stream(PROMPT, greedy(24, stop="da"), speculative=lossy) as chunks:
            (only,) = [chunk async for chunk in chunks]
        assert (only.text, only.finish_reason) == ('{"name": "A', "stop")


async def test_whisper_checks_drafts_against_its_sound():
    async with loaded(WHISPER) as (engine, llm):
        audio, sampling = sound(1), greedy(10, ignore_eos=True)
        plain = await llm.generate(audio, sampling)
        for own in gr.Draft(plain.token_ids, adaptive=False), gr.Lookahead(ngram=3, adaptive=False):
            result = await llm.generate(audio, sampling, speculative=own)
            assert result.token_ids == plain.token_ids
        assert 9 <= report(engine).accepted_tokens < report(engine).draft_tokens
