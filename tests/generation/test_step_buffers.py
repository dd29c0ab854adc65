"""Cross-attention masks, and the buffers that only unusual models read."""

import asyncio
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf

import greenroom as gr
from generation.scripted import greedy, report
from generation.tiny import CONFIGS, build, generate, loaded, prompts
from greenroom.backends.hf import checkpoint
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.families import FAMILIES, Family
from greenroom.backends.hf.layers.replace import ATTENTION

SMALL_BLOCKS = {"tokens_per_block": 4}


class PackedMaskAttention(TorchAttention):
    """Reads the mask as a fused kernel would: bit by bit, at the documented places."""

    reads_packed_mask = True

    def __init__(self, context):
        if not context.causal:
            assert context.mask is None
            words, columns = context.packed_mask.view(-1), context.packed_mask.shape[1] * 32
            starts, lengths = context.packed_row_starts.tolist(), np.diff(context.query_starts)
            assert columns % 256 == 0 and all(start % 128 == 0 for start in starts)
            r = torch.cat([start + torch.arange(n) for start, n in zip(starts, lengths)])[:, None]
            c = torch.arange(columns)
            tile = r // 64 * (columns // 64) + c // 64
            word = tile * 128 + r % 64 // 16 * 32 + r % 8 * 4 + c % 8 // 2
            mask = (words[word] >> (c % 64 // 8 * 4 + r % 16 // 8 * 2 + c % 2) & 1).bool()
            assert mask.sum() == np.unpackbits(words.numpy().view(np.uint8)).sum(), "stray bits"
            context = dataclasses.replace(context, mask=mask)
        super().__init__(context)


def masked_logprobs(model, source, tokens, mask):
    rows = np.ones((1, len(source)), bool) if mask is None else np.asarray(mask, bool)
    repeated = np.concatenate([rows, rows[-1:].repeat(len(tokens), 0)])[: len(tokens)]
    hidden = model.model.decoder(
        input_ids=torch.tensor([tokens]),
        encoder_hidden_states=model.get_encoder()(torch.tensor([source]))[0],
        encoder_attention_mask=torch.from_numpy(repeated)[None, None],
    )[0]
    return model.lm_head(hidden)[0].log_softmax(-1)


@pytest.mark.parametrize("backend", ["native", "torch", "packed"])
async def test_each_request_has_its_own_mask_through_chunks(backend, tmp_path, monkeypatch):
    monkeypatch.setitem(ATTENTION, "packed", PackedMaskAttention)
    model = build(CONFIGS["bart"](), tmp_path)
    rng = np.random.default_rng(0)
    short, long, start, long_start = prompts(30, 300, 9, 200)
    calls = [
        (short, start, None),  # First, since a request with none must not drop the others'.
        (short, start, rng.random((15, 30)) < 0.5),
        (short, start, torch.from_numpy(rng.random((3, 30)) < 0.5)),
        (long, long_start, (rng.random((400, 300)) < 0.1).astype(np.int32)),
        (long, start, None),
    ]
    sampling = greedy(6, logprobs=True, ignore_eos=True)
    options = {"backend": backend, "max_num_tokens": 150, "cache": SMALL_BLOCKS}
    async with loaded(tmp_path, **options) as (_, llm):
        results = await asyncio.gather(
            *(
                llm.generate(source, sampling, decoder_prompt=tokens, cross_attention_mask=mask)
                for source, tokens, mask in calls
            )
        )
    for (source, tokens, mask), result in zip(calls, results):
        rows = masked_logprobs(model, source, tokens + result.token_ids, mask)
        expected = rows[len(tokens) - 1 : -1].max(-1)
        assert result.token_ids == expected.indices.tolist()
        assert result.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert len({result.cumulative_logprob for result in results}) == len(calls)


async def test_a_prefix_is_shared_only_with_the_same_source(tmp_path):
    model = build(CONFIGS["t5"](), tmp_path)
    one, other, start = prompts(10, 10, 9)
    async with loaded(tmp_path, cache=SMALL_BLOCKS) as (_, llm):
        sources = one, other, one
        results = [await llm.generate(s, greedy(5), decoder_prompt=[0, *start]) for s in sources]
    assert [result.usage.cached_tokens for result in results] == [0, 0, 10 + 8]
    for source, result in zip(sources, results):
        expected = generate(model, source, 5, decoder_input_ids=torch.tensor([[0, *start]]))
        assert [result.token_ids] == expected


async def test_requests_take_turns_in_a_small_cross_cache(tmp_path):
    model = build(CONFIGS["t5"](), tmp_path)
    sources = prompts(12, 11, 10)
    async with loaded(tmp_path, cache=SMALL_BLOCKS | {"max_encoder_tokens": 16}) as (engine, llm):
        results = await asyncio.gather(*(llm.generate(source, greedy(20)) for source in sources))
        assert "kv_blocks" in [wait.reason for wait in engine.explain(results[2].id).waits]
        assert [(pool.kind, pool.blocks) for pool in report(engine).pools][1] == ("cross", 4)
        with pytest.raises(gr.InvalidRequest, match=r"17 positions.*holds 16"):
            await llm.generate([5] * 17)
        for mask, message in [
            (np.ones((2, 4), bool), r"shape \[2, 4\].*the 3 positions"),
            (np.ones((1, 3)), "must hold booleans"),
            ([[1, 1, 1], [0, 0, 0]], "Each row"),
        ]:
            with pytest.raises(gr.InvalidRequest, match=message):
                await llm.generate([5, 6, 7], cross_attention_mask=mask)
    assert [[r.token_ids] for r in results] == [generate(model, source, 20) for source in sources]


class TwoRowModel(tf.GPT2LMHeadModel):
    """As GLM does, it embeds each row of positions with a table of its own."""

    from_config = classmethod(lambda cls, config: cls(config))  # As a loader has.

    def forward(self, input_ids, position_ids, **options):
        first, second = position_ids.unbind(1)
        embedded = self.transformer.wte(input_ids) + self.transformer.wpe(512 + second)
        return super().forward(inputs_embeds=embedded, position_ids=first, **options)


async def test_glm_positions(tmp_path, monkeypatch):
    model = build(CONFIGS["gpt2"](), tmp_path, TwoRowModel)
    monkeypatch.setattr(checkpoint.transformers, "TwoRowModel", TwoRowModel, raising=False)
    monkeypatch.setitem(FAMILIES, "gpt2", Family(loader="TwoRowModel", glm_positions=True))
    (stem,) = prompts(14)
    async with loaded(tmp_path, max_num_tokens=5, cache=SMALL_BLOCKS) as (_, llm):
        sampling = greedy(6, logprobs=True, ignore_eos=True)
        results = await asyncio.gather(*(llm.generate(stem[:n], sampling) for n in (8, 2)))
        # Its eighth token has other positions here than at the end of the first prompt.
        results.append(await llm.generate(stem, sampling))
    assert results[2].usage.cached_tokens == 4
    for n, result in zip((8, 2, 14), results):
        rows = [[*range(n - 1), *[n - 2] * 6], [*[0] * (n - 1), *range(1, 7)]]
        tokens = torch.tensor([stem[:n] + result.token_ids[:-1]])
        logits = model(tokens, torch.tensor([rows]), attention_mask=torch.ones_like(tokens)).logits
        expected = logits[0, n - 1 :].log_softmax(-1).max(-1)
        assert result.token_ids == expected.indices.tolist()
        assert result.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


class OptionalSourceModel(tf.T5ForConditionalGeneration):
    """As a vision-language model does, it runs its cross-attention only if there is an image."""

    from_config = TwoRowModel.__dict__["from_config"]

    skips = []  # noqa: RUF012

    def forward(self, decoder_input_ids, encoder_outputs, skip_cross_attention, **options):
        self.skips.append(skip_cross_attention)
        states = None if skip_cross_attention else encoder_outputs[0]
        hidden = self.decoder(decoder_input_ids, encoder_hidden_states=states, **options)[0]
        return SimpleNamespace(logits=self.lm_head(hidden))


@pytest.mark.parametrize("backend", ["native", "torch"])
async def test_cross_attention_is_skipped_when_no_one_has_a_source(backend, tmp_path, monkeypatch):
    model = build(CONFIGS["t5"](), tmp_path)
    family = dataclasses.replace(
        FAMILIES["t5"], loader="OptionalSourceModel", skip_keyword="skip_cross_attention"
    )
    monkeypatch.setattr(
        checkpoint.transformers, "OptionalSourceModel", OptionalSourceModel, raising=False
    )
    monkeypatch.setitem(FAMILIES, "t5", family)
    source, start = prompts(7, 5)
    async with loaded(tmp_path, backend=backend) as (_, llm):
        OptionalSourceModel.skips.clear()
        sampling = greedy(100, logprobs=True, ignore_eos=True)
        async with llm.stream([], sampling, decoder_prompt=start) as chunks:
            await anext(chunks)
            sourced = await llm.generate(source, greedy(3))
            (plain,) = [chunk async for chunk in chunks][-1].beams
    skips = OptionalSourceModel.skips
    assert (skips.count(False), skips.count(True)) == (3, 97)
    assert [sourced.token_ids] == generate(model, source, 3)
    tokens = torch.tensor([start + plain.token_ids[:-1]])
    logits = model.lm_head(model.decoder(tokens)[0])[0, 4:]
    assert plain.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4)
