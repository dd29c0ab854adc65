"""Speculation that cannot work is refused with the cause, and harms no one else."""

import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers as tf

import greenroom as gr
from generation import tiny
from generation.speculation.models import FEW_TOKENS
from generation.speculation.proof import long


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: gr.Lookahead(ngram=1), gr.ConfigError, "ngram must be a whole number, 2 or more"),
        (lambda: gr.Lookahead(window=30, ngram=10), gr.ConfigError, "= 297 tokens, and the limit"),
        (lambda: gr.Lookahead(adaptive=1), gr.ConfigError, "adaptive must be True or False"),
        (lambda: gr.DraftModel("m", num_draft_tokens=0), gr.ConfigError, "1 or more, not 0"),
        (lambda: gr.DraftModel("m", num_draft_tokens=256), gr.ConfigError, "the limit is 255"),
        (lambda: gr.LLM("m", speculative="ngram"), gr.ConfigError, "such as gr.Lookahead"),
        (lambda: gr.Draft("some text"), gr.InvalidRequest, "tokens must be a list of whole"),
        (lambda: gr.Draft([1] * 1025), gr.InvalidRequest, "1024 tokens, and it has 1025"),
        (lambda: gr.Draft([1], logits=[[1]]), gr.InvalidRequest, "array of floats"),
        (lambda: gr.Draft([1], logits="x"), gr.InvalidRequest, "array of floats"),
        (lambda: gr.Draft([1], logits=[torch.ones(9)]), gr.InvalidRequest, "stack any rows"),
        (lambda: gr.Draft([1], logits=torch.ones(1, 9).to_sparse()), gr.InvalidRequest, "dense"),
        (lambda: gr.Draft([1], acceptance_threshold=0), gr.InvalidRequest, "share above 0"),
        (lambda: gr.Draft([1], acceptance_threshold=1.5), gr.InvalidRequest, "from 0 to 1"),
    ],
)
def test_bad_options(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


def test_logits_are_borrowed_unless_pytorch_cannot_take_them_as_they_are():
    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    received = np.frombuffer(rows.tobytes(), np.float32).reshape(2, 3)
    for given in rows, received, rows[::-1]:
        logits = gr.Draft([1, 2], logits=given).logits.numpy()
        assert (logits == given).all() and np.shares_memory(logits, given) == (given is rows)


async def test_a_bad_request_fails_alone(small_pair):
    row, first = np.zeros((1, FEW_TOKENS), np.float32), np.arange(FEW_TOKENS) == 0
    refused = {
        "the token 9, and the model's vocabulary has 9": gr.Draft([1, 9]),
        r"shape \[1, 8\]. Give \[1, 9\]": gr.Draft([1], logits=row[:, 1:]),
        "Row 0 of the draft's logits has a NaN": gr.Draft([1], logits=np.where(first, np.nan, row)),
        "rules out its own token": gr.Draft([0], logits=np.where(first, -np.inf, row)),
        "gr.DraftModel, whose weights this model has not loaded": gr.DraftModel(small_pair[1]),
        "must be False or a kind of speculation": True,
    }
    async with tiny.loaded(small_pair[0]) as (_, llm):
        expected = await llm.generate([1, 2], long())
        async with llm.stream([1, 2], long(), speculative=gr.Lookahead()) as neighbour:
            for cause, asked in refused.items():
                with pytest.raises(gr.InvalidRequest, match=cause):
                    await llm.generate([1, 2], long(), speculative=asked)
            # Its rules leave no token after the first two, which are accepted drafts.
            start = expected.token_ids[:2]
            dead_end = long(bad_words=[[1, 2, *start, token] for token in range(FEW_TOKENS)])
            with pytest.raises(gr.InvalidRequest, match="No token can come next"):
                await llm.generate(
                    [1, 2], dead_end, speculative=gr.Draft(expected.token_ids, adaptive=False)
                )
            assert [t async for chunk in neighbour for t in chunk.token_ids] == expected.token_ids
        nothing = await llm.generate([1, 2], long(), speculative=gr.Draft([]))
        assert nothing.token_ids == expected.token_ids


def with_tokenizer(source, folder, letters):
    shutil.copytree(source, folder)
    model = tokenizers.models.WordLevel({c: n for n, c in enumerate(letters)}, unk_token="a")
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model)).save_pretrained(folder)
    return folder


async def test_a_draft_model_must_match_its_target(small_pair, tmp_path):
    target = with_tokenizer(small_pair[0], tmp_path / "target", "abcdefghi")
    shuffled = with_tokenizer(small_pair[1], tmp_path / "shuffled", "abcdefgih")
    tiny.CONFIGS["llama"]().save_pretrained(tmp_path / "larger")
    tf.T5Config(vocab_size=FEW_TOKENS, decoder_start_token_id=0).save_pretrained(tmp_path / "t5")
    refused = {
        "its vocabulary has 211 tokens, and the target's 9": gr.DraftModel(tmp_path / "larger"),
        "give 'h' different ids": gr.DraftModel(shuffled),
        "the same kind of encoder": gr.DraftModel(tmp_path / "t5"),
        "belongs to one request": gr.Draft([1]),
    }
    async with gr.Engine() as engine:
        for cause, speculative in refused.items():
            with pytest.raises(gr.ConfigError, match=cause):
                await engine.load("m", gr.LLM(target, speculative=speculative))
        llm = await engine.load("m", gr.LLM(target, speculative=gr.DraftModel(small_pair[1])))
        with pytest.raises(gr.InvalidRequest, match="but the one loaded is"):
            await llm.generate([1], long(), speculative=gr.DraftModel(shuffled))
