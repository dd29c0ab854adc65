"""One engine prefills and another decodes, and the output is that of one engine."""

import asyncio
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import transformers as tf
from msgspec.structs import replace

import greenroom as gr
from generation import tiny
from generation.scaling.calls import (
    SCHEMA,
    UNEVEN,
    assert_same,
    exact_model,
    generate_all,
    hand_over,
    mixed_calls,
)
from generation.scripted import greedy, report
from greenroom.backends.llm.runner import ModelRunner
from greenroom_actors.schedulers.generation.handover.format import Array, FirstToken, pack, unpack
from support import until

FIXTURE = Path(__file__).with_name("handover-v1.bin")
FIXTURE_CALL = (
    [5, 17, 99, 3, 42],
    gr.Sampling(
        max_new_tokens=8, seed=7, top_k=20, logprobs=2, logit_bias={4: -np.inf}, stop=[[9]]
    ),
)


@pytest.mark.parametrize("family", tiny.CONFIGS)
async def test_every_family_between_unlike_engines_and_into_a_crowded_cache(family, tmp_path):
    tiny.build(tiny.CONFIGS[family](), tmp_path)
    calls = mixed_calls()
    small = {"max_tokens": 28 if family == "mistral" else 44, "tokens_per_block": 4}
    async with (
        tiny.loaded(tmp_path, backend="torch", max_num_tokens=7) as (_, prefill),
        tiny.loaded(tmp_path, backend="native", cache=small) as (engine, decode),
    ):
        handovers = await asyncio.gather(*(prefill.prefill(*call) for call in calls))
        results = await asyncio.gather(*map(decode.generate, handovers))
        assert_same(results, await generate_all(prefill, calls))
        assert report(engine).preemptions and not report(engine).prompt_tokens


@pytest.mark.parametrize(("windows", "sinks"), [([5], 3), ([17, None], 5), ([1], 0), ([1], 4)])
async def test_only_what_a_window_still_sees_is_handed_over(windows, sinks, uneven):
    cache = {"attention_windows": windows, "sink_tokens": sinks}
    calls = [*mixed_calls(), (tiny.prompts(150)[0], greedy(9, logprobs=True))]
    async with (
        tiny.loaded(uneven, cache=cache | {"tokens_per_block": 3}, max_num_tokens=40) as (
            _,
            prefill,
        ),
        tiny.loaded(uneven, cache=cache | {"tokens_per_block": 4}) as (_, decode),
    ):
        results = await asyncio.gather(*(hand_over(prefill, decode, *call) for call in calls))
        assert_same(results, await generate_all(decode, calls))
        kept = [window - 1 + sinks if window else 150 for window in (windows * 4)[:4]]
        assert len(unpack(await prefill.prefill(*calls[-1]))[1]) == sum(kept) * 2 * 3 * 16 * 4


async def test_every_rule_of_a_request_carries_over(uneven):
    async with tiny.loaded(uneven) as (_, prefill), tiny.loaded(uneven) as (_, decode):
        plain = await prefill.generate(
            "Hello", greedy(12, logit_bias=dict.fromkeys(range(67, 93), 9))
        )
        letters, (first, second, *_) = dict.fromkeys(range(67, 93), 9), plain.token_ids
        kinds = [
            greedy(12, logit_bias=letters, stop=plain.text[:3]),
            greedy(12, logit_bias=letters, stop=[[first, second]]),
            greedy(12, logit_bias=letters, stop=[[first]]),
            greedy(12, logit_bias=letters, end_id=first),
            greedy(12, logit_bias=letters, end_id=first, min_new_tokens=5),
            greedy(12, logit_bias=letters, bad_words=[[first, second]], frequency_penalty=3),
            greedy(1, logprobs=0),
            greedy(1, beam_width=2),
            greedy(8, beam_width=[4, 2, 3], length_penalty=0.5, logprobs=1),
            greedy(40, beam_width=2, json_schema=SCHEMA),
            gr.Sampling(json_schema=SCHEMA, seed=2**80),
            gr.Sampling(max_new_tokens=4, seed=3, top_p=np.float32(0.9), stop=np.array(["ab"])),
            gr.Sampling(max_new_tokens=9, seed=1, top_k=2, logprobs=4, normalize_logprobs=True),
            gr.Sampling(max_new_tokens=9, seed=0, logit_bias=np.linspace(-9, 9, 259)),
        ]
        calls = [(p, kind) for p in ("Hello", [{"role": "user", "content": "é"}]) for kind in kinds]
        results = await asyncio.gather(*(hand_over(prefill, decode, *call) for call in calls))
        assert_same(results, await generate_all(prefill, calls))
    assert [len(result.token_ids) for result in results[:4]] == [3, 2, 1, 1]
    assert results[10].text.startswith('{"z": ') and results[10].finish_reason == "stop"


async def test_an_encoders_mask_and_a_decoder_prompt_carry_over(tmp_path):
    tiny.build(tiny.CONFIGS["bart"](), tmp_path)
    call = tiny.prompts(6)[0], greedy(6, logprobs=True)
    options = {"decoder_prompt": [2, 8, 9], "cross_attention_mask": np.tri(5, 6, dtype=bool)}
    async with tiny.loaded(tmp_path) as (_, prefill), tiny.loaded(tmp_path) as (_, decode):
        result = await hand_over(prefill, decode, *call, **options)
        assert_same([result], [await prefill.generate(*call, **options)])
        assert result.logprobs != (await prefill.generate(*call, decoder_prompt=[2, 8, 9])).logprobs


async def test_the_decoder_computes_no_prompt_token_and_shares_none(uneven, monkeypatch):
    (prompt,), computed, logits = tiny.prompts(40), [], ModelRunner.forward
    async with tiny.loaded(uneven) as (first, prefill), tiny.loaded(uneven) as (second, decode):
        await prefill.prefill(prompt)
        handover = await prefill.prefill(prompt, greedy(5, ignore_eos=True))
        monkeypatch.setattr(
            ModelRunner, "forward", lambda r, s: computed.append(len(s.token_ids)) or logits(r, s)
        )
        result = await decode.generate(handover)
        assert computed == [1] * 4
        assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (40, 32)
        assert [report(engine).generated_tokens for engine in (first, second)] == [2, 4]
        assert (await decode.generate(handover)).token_ids == result.token_ids
        assert (await decode.generate(prompt, greedy(1))).usage.cached_tokens == 0


async def test_the_decoder_may_speculate(uneven):
    call = tiny.prompts(20)[0], greedy(12, logprobs=True)
    drafting = gr.DraftModel(uneven, adaptive=False)
    async with tiny.loaded(uneven, speculative=drafting) as (engine, llm):
        expected = await llm.generate(*call, speculative=False)
        handover = await llm.prefill(*call)
        for asked in None, gr.Draft(expected.token_ids[:8], adaptive=False):
            before = report(engine).accepted_tokens
            assert_same([await llm.generate(handover, speculative=asked)], [expected])
            assert before < report(engine).accepted_tokens == report(engine).draft_tokens


class Gate:
    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()
        self.opened.set()

    def close(self):
        self.opened.clear()
        self.entered.clear()


@pytest.fixture
def gate(monkeypatch):
    """While it is closed, steps wait inside the model. `entered` says that one does."""
    gate, logits = Gate(), ModelRunner.forward

    def wait(*args):
        gate.entered.set()
        assert gate.opened.wait(30)
        return logits(*args)

    monkeypatch.setattr(ModelRunner, "forward", wait)
    return gate


async def test_a_stream_starts_with_the_first_token_before_any_step(uneven, gate):
    async with tiny.loaded(uneven) as (_, llm):
        expected, handover = await llm.generate("Hi", greedy(6)), await llm.prefill("Hi", greedy(6))
        gate.close()
        async with llm.stream(handover) as stream:
            chunks = [await anext(stream)]
            await until(gate.entered.is_set)
            with pytest.raises(gr.QueueTimeout):
                async with llm.stream(handover, queue_timeout=0.05) as behind:
                    await anext(behind)
            gate.opened.set()
            chunks += [chunk async for chunk in stream]
    assert [chunk.token_ids for chunk in chunks] == [[token] for token in expected.token_ids]
    assert "".join(chunk.text for chunk in chunks) == expected.text


async def test_cancelling_at_any_point_frees_both_sides(uneven, gate):
    def held(engine):
        stats = engine.stats().models["m"]
        return (
            stats.pending,
            stats.running,
            stats.generation.slots_in_use,
            report(engine).blocks_in_use,
        )

    async def cancel_in_a_step(engine, *calls):
        gate.close()
        tasks = [asyncio.create_task(call) for call in calls]
        await until(gate.entered.is_set)
        assert report(engine).blocks_in_use
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        gate.opened.set()
        await until(lambda: held(engine) == (0, 0, 0, 0))

    call = tiny.prompts(40)[0], greedy(50, beam_width=2, ignore_eos=True)
    async with (
        tiny.loaded(uneven) as (first, prefill),
        tiny.loaded(uneven, max_batch_size=1) as (second, decode),
    ):
        await cancel_in_a_step(first, prefill.prefill(*call))
        handover = await prefill.prefill(*call)
        assert held(first) == held(second) == (0, 0, 0, 0)  # So it may just be dropped.
        await cancel_in_a_step(second, decode.generate(handover), decode.generate(handover))
        assert_same([await decode.generate(handover)], [await prefill.generate(*call)])


async def test_each_side_needs_room_only_for_its_own_part(uneven):
    small, call = {"max_tokens": 32}, (tiny.prompts(30)[0], greedy(40, ignore_eos=True))
    async with tiny.loaded(uneven, cache=small, max_beam_width=2) as (engine, llm):
        handover = await llm.prefill(*call)
        with pytest.raises(gr.InvalidRequest, match=r"can never fit: 30 prompt \+ 40 new"):
            await llm.generate(handover)
        limited = await engine.load(
            "limited", gr.LLM(uneven), gr.ModelConfig(max_pending_bytes=9000)
        )
        with pytest.raises(gr.Error, match="max_pending_bytes"):
            await limited.generate(handover)
        narrow = await engine.load("narrow", gr.LLM(uneven, max_beam_width=1))
        assert len((await narrow.generate(handover)).token_ids) == 40
        with pytest.raises(gr.InvalidRequest, match="max_beam_width=1"):
            await narrow.generate(await llm.prefill([3], greedy(2, beam_width=2)))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "layers: 4 there, and 3 here"),
        ({"rope_theta": 500.0}, {}, "rope_parameters"),
        ({}, {"dtype": "bfloat16"}, "dtype: float32 there, and bfloat16 here"),
        ({}, {"cache": {"attention_windows": [8]}}, "attention_windows"),
        ({}, {}, "weights"),
    ],
)
async def test_another_model_is_refused_with_what_differs(
    config, options, message, uneven, tmp_path
):
    model = tiny.build(tf.LlamaConfig(**UNEVEN | config), tmp_path)
    if message == "weights":
        model.model.layers[2].self_attn.v_proj.weight.mul_(1.01)
        model.save_pretrained(tmp_path)
    async with tiny.loaded(uneven) as (_, prefill), tiny.loaded(tmp_path, **options) as (_, decode):
        with pytest.raises(gr.InvalidRequest, match=f"differs in its {message}"):
            await hand_over(prefill, decode, [3, 4], greedy(3))


async def test_bad_bytes_are_refused_with_the_cause_and_fail_alone(uneven):
    async with tiny.loaded(uneven) as (_, llm):
        good = await llm.prefill([3, 4, 5], greedy(6))
        data, (header, cache) = good.data, unpack(good)

        def changed(cache=cache, **fields):
            return pack(replace(header, **fields), cache).data

        words = Array.of(np.array([1]))
        cases = [
            (b"", "0 bytes are not a hand-over"),
            (b"x" + data, "not a hand-over"),
            (data[:8] + struct.pack("<I", 2) + data[12:], "version 2, and this greenroom reads"),
            (data[:-1], f"it has {len(data) - 1} bytes, and should have {len(data)}"),
            (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
            (data[:40] + bytes([data[40] ^ 1]) + data[41:], "checksum"),
            (changed(prompt="text"), "header cannot be read"),
            (changed(prompt=[3, 4]), "needs 3072 bytes of cache, and it has 4608"),
            (changed(prompt=[3, 4, 259]), "token id 259"),
            (changed(sampling={"colour": 1}), "sampling cannot be read"),
            (changed(sampling={"top_k": -1}), "top_k"),
            (changed(sampling={"beam_width": 2}), "first tokens do not fit"),
            (changed(first=FirstToken([259], None, None)), "first tokens do not fit"),
            (changed(first=FirstToken([], None, None)), "first tokens do not fit"),
            (changed(bias=(words, replace(words, shape=[7]))), "arrays cannot be read"),
            (changed(memoryview(b"\xff" * len(cache))), "not numbers"),
        ]
        expected = await llm.generate(good)
        calls = [llm.generate(gr.Handover(bad)) for bad, _ in cases]
        *errors, beside = await asyncio.gather(*calls, llm.generate(good), return_exceptions=True)
        assert_same([beside], [expected])
        for error, (_, message) in zip(errors, cases):
            assert isinstance(
                error, gr.ModelError if message == "not numbers" else gr.InvalidRequest
            )
            assert message in str(error)

        for options in {"sampling": gr.Sampling()}, {"cache_salt": "a"}, {"decoder_prompt": [1]}:
            with pytest.raises(gr.InvalidRequest, match="holds its whole request"):
                await llm.generate(good, **options)
        with pytest.raises(gr.InvalidRequest, match="already prefilled"):
            await llm.prefill(good)
        with pytest.raises(gr.InvalidRequest, match=r"gr\.Handover"):
            await llm.generate(data)
        with pytest.raises(gr.InvalidRequest, match="bytes, not str"):
            gr.Handover("text")


async def test_both_sides_may_load_at_once(uneven):
    async with gr.Engine() as engine:
        sides = await asyncio.gather(*(engine.load(name, gr.LLM(uneven)) for name in "abcd"))
        assert len({(await llm.prefill([3], greedy(2))).data for llm in sides}) == 1


async def test_version_1_still_opens(tmp_path):
    exact_model(tmp_path)
    async with tiny.loaded(tmp_path) as (_, llm):
        result = await llm.generate(gr.Handover(FIXTURE.read_bytes()))
        assert_same([result], [await llm.generate(*FIXTURE_CALL)])
    assert len(set(result.token_ids)) > 4
