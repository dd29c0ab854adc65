"""Where an output ends, by vLLM's rules, and what its caller gets of it."""

import string

import pytest
import tokenizers
import transformers as tf
from msgspec.structs import replace

import greenroom as gr
from generation import tiny
from generation.scripted import Bytes, Script, greedy, says, serving

CHAT = [{"role": "user", "content": "?"}]


@pytest.mark.parametrize(
    ("stop", "least", "text"),
    [
        ("ab", 0, ""),
        ("ab", 1, ""),  # It ends past the minimum.
        ("ab", 2, "ab-"),
        ("ab", 5, "ab-ab-"),
        (["b", "long one"], 3, "ab-a"),  # The first "b" must not be found late.
        ([list(b"ab")], 1, ""),
        ([list(b"ab")], 2, "ab-"),
    ],
)
async def test_the_minimum_length_holds_a_stop_back(stop, least, text):
    async with serving(Script(says(b"ab-ab-ab-"))) as (_, llm, _):
        async with llm.stream([1], greedy(20, stop=stop, min_new_tokens=least)) as chunks:
            chunks = [chunk async for chunk in chunks]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, "stop")


@pytest.mark.parametrize("names_it", [True, False])
async def test_a_special_token_ends_a_turn_if_the_tokenizer_or_the_caller_says(names_it, tmp_path):
    names = ["<unk>", "<s>", "</s>", "<|end|>", *string.ascii_lowercase]
    model = tokenizers.models.BPE({name: n for n, name in enumerate(names)}, [], unk_token="<unk>")
    (core := tokenizers.Tokenizer(model)).add_special_tokens(names[:4])
    end = "<|end|>" if names_it else "</s>"
    tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end).save_pretrained(tmp_path)
    tiny.build(tiny.CONFIGS["llama"](), tmp_path)
    stop = None if names_it else "<|end|>"
    async with tiny.loaded(tmp_path) as (_, llm):
        for least in 0, 2:
            sampling = greedy(9, stop=stop, logit_bias={3: 100, 4: 50}, min_new_tokens=least)
            result = await llm.generate("hi", sampling)
            assert (result.token_ids, result.finish_reason) == ([4] * least + [3], "stop")
        # A character that the vocabulary lacks is spelt as <unk>, and is not that token.
        result = await llm.generate("hi", greedy(2, stop="?", logit_bias={0: 100}))
        assert result.finish_reason == "length"


async def test_no_two_results_share_a_list_or_a_dict():
    async with serving() as (_, llm, _):
        async with llm.stream([1, 2], greedy(4, logprobs=2)) as chunks:
            results = [chunk async for chunk in chunks]
        results.append(await llm.generate([1, 2], greedy(4, logprobs=2, beam_width=3)))
    results += [beam for result in results for beam in result.beams]
    parts = [p for r in results for p in (r.token_ids, r.logprobs, r.top_logprobs, *r.top_logprobs)]
    assert len(results) == 9
    assert len(set(map(id, parts))) == len(parts)


async def test_a_chats_reply_goes_through_its_output_parser(monkeypatch):
    class Shouting:
        markers = ()

        def parse(self, delta):
            return replace(delta, text=delta.text.upper())

    monkeypatch.setattr(Bytes, "output_parser", lambda *_: Shouting())
    async with serving(Script(says(b"hi"))) as (_, llm, _):
        async with llm.stream(CHAT, greedy()) as chunks:
            assert [chunk.text async for chunk in chunks] == ["H", "I", ""]
        assert (await llm.generate(CHAT, greedy())).text == "HI"
        assert (await llm.generate("?", greedy())).text == "hi"


async def test_only_whisper_takes_a_language():
    async with serving() as (_, llm, _):
        with pytest.raises(gr.InvalidRequest, match="multilingual Whisper"):
            await llm.generate([1], greedy(1, language="es"))
