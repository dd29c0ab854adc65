"""Requests and checkpoints that could harm the process, its other requests, or the output."""

import json
import random

import numpy as np
import pytest
import transformers as tf

import greenroom as gr
from generation.tiny import CONFIGS, LLAMA, build, generate, loaded, prompts
from greenroom.backends.hf.grammar import check_schema
from greenroom_actors.schedulers.generation.chat import read_chat
from greenroom_actors.schedulers.generation.kv_cache.blocks import BlockPool
from greenroom_actors.schedulers.generation.output.detokenizer import Detokenizer, starts_one_of


def chain(length):
    links = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(length)
    }
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


async def test_a_schema_that_would_overflow_the_stack_fails_alone():
    async with loaded("distilbert/distilgpt2") as (_, llm):
        for schema in chain(1600), json.dumps(chain(1600)).replace('"$ref', '"\\u0024ref'):
            with pytest.raises(gr.InvalidRequest, match="1601 different"):
                await llm.generate("A", gr.Sampling(json_schema=schema))
        result = await llm.generate("A", gr.Sampling(json_schema=chain(298), max_new_tokens=1))
        assert result.text.startswith("{")


def wide(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(count)}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"description": "x" * 2**18}, "limit is 262144"),
        (wide(1025), "1025 of them in one object"),
        ({"required": list(map(str, range(1025)))}, "1025 of them in one object"),
        ({"allOf": [wide(1000)] * 6}, "6000 properties"),
    ],
)
def test_a_schema_past_a_limit_is_refused_before_it_is_compiled(schema, message):
    with pytest.raises(gr.InvalidRequest, match=message):
        check_schema("json_schema", json.dumps(schema))


@pytest.mark.parametrize(
    "options",
    [
        {"stop": ["x" * 256] * 65},
        {"bad_words": [[1] * 256] * 65},
        {"beam_width": np.array(2)},
        {"temperature": 10**400},
        {"temperature": float("nan")},
        {"top_p": 10**400},
        {"no_repeat_ngram_size": 65},
        {"early_stopping": "yes"},
        {"language": 5},
    ],
)
def test_an_extreme_setting_is_an_invalid_request(options):
    with pytest.raises(gr.InvalidRequest):
        gr.Sampling(**options)


def test_every_field_of_a_chat_message_counts_toward_its_size():
    assert read_chat([{"role": "x" * 1000, "content": "y"}]).nbytes == 1001 + 64


def test_the_search_for_a_begun_word_equals_trying_each():
    dice = random.Random(0)

    def word():
        return "".join(dice.choices("ab", k=dice.randint(1, 4)))

    for _ in range(2000):
        words, start = sorted(word() for _ in range(4)), word()
        assert starts_one_of(start, words) == any(w != start and w.startswith(start) for w in words)


def test_the_first_space_survives_a_context_that_starts_inside_a_character():
    def decode(tokens):
        return bytes(tokens).decode(errors="replace").removeprefix(" ")

    detokenizer = Detokenizer(decode, [], list("語語".encode()[-4:]))
    for token in b" a":
        detokenizer.add(token)
    assert detokenizer.text == " a"


def test_a_pool_costs_nothing_for_blocks_that_were_never_used():
    pool = BlockPool(10**15)
    assert [pool.take(), pool.take(), pool.available] == [1, 2, 10**15 - 2]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", tf.LlamaForSequenceClassification),
        ("bart", tf.BartForCausalLM),
        ("t5", tf.T5EncoderModel),
    ],
)
async def test_a_checkpoint_with_another_head_is_refused_by_name(family, kind, tmp_path):
    build(CONFIGS[family](), tmp_path, kind)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=kind.__name__):
            await engine.load("m", gr.LLM(tmp_path))


async def test_missing_weights_and_an_impossible_cache_fail_the_load(tmp_path):
    build(CONFIGS["llama"](), tmp_path)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ModelError, match="allocate"):
            await engine.load("m", gr.LLM(tmp_path, kv_cache=gr.KVCache(max_tokens=10**15)))
        tf.LlamaConfig(**LLAMA | {"num_hidden_layers": 4}).save_pretrained(tmp_path)
        with pytest.raises(gr.ModelError, match=r"lacks \d+ of the weights"):
            await engine.load("m", gr.LLM(tmp_path))


async def test_a_window_in_the_config_of_a_family_that_has_none_is_not_applied(tmp_path):
    (prompt,) = prompts(30)
    expected = generate(build(tf.LlamaConfig(**LLAMA), tmp_path), prompt, 8)[0]
    tf.LlamaConfig(**LLAMA, sliding_window=4).save_pretrained(tmp_path)
    async with loaded(tmp_path) as (_, llm):
        result = await llm.generate(prompt, gr.Sampling(max_new_tokens=8, temperature=0))
    assert list(result.token_ids) == expected
