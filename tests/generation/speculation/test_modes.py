"""The proof for each kind of speculation that needs no trained heads, and its own behaviour."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers as tf

import greenroom as gr
from generation import tiny
from generation.scripted import report
from generation.speculation.models import FEW_TOKENS, small_prompts
from generation.speculation.proof import Proof, long
from greenroom.backends.llm import sampler
from greenroom.backends.llm.runner import ModelRunner
from greenroom.backends.llm.sampler import rejection_sample
from greenroom.backends.llm.speculation import lookahead
from greenroom_actors.schedulers.generation.speculation.planner import Planner
from greenroom_actors.schedulers.generation.speculation.tree import Tree


class SmallProof(Proof):
    @pytest.fixture
    def folder(self, small_pair):
        return small_pair[0]

    @pytest.fixture
    def prompts(self):
        return small_prompts(21, 3, 9, 14)


class TestLookahead(SmallProof):
    @pytest.fixture
    def speculative(self):
        return gr.Lookahead(window=2, ngram=4, verification_set=3, adaptive=False)

    async def test_the_statistical_test_fails_if_the_walk_follows_a_draft_that_was_not_drawn(
        self, folder, speculative, prompts, monkeypatch
    ):
        monkeypatch.setattr(Tree, "child", lambda tree, node, _: tree.children.get(node, [None])[0])
        async with tiny.loaded(folder, speculative=speculative) as (_, llm):
            assert await self.sampled_surprise(llm, prompts[0], monkeypatch) > 4

    async def test_one_request_can_ask_for_its_own_sizes(self, folder, prompts):
        async with tiny.loaded(folder) as (engine, llm):
            plain = await llm.generate(prompts[0], long())
            assert report(engine).accepted_length is None
            widest = []
            for window, ngram, count in (0, 2, 1), (0, 3, 2), (3, 3, 2):
                before = report(engine)
                own = gr.Lookahead(
                    window=window, ngram=ngram, verification_set=count, adaptive=False
                )
                result = await llm.generate(prompts[0], long(), speculative=own)
                assert result.token_ids == plain.token_ids
                after = report(engine)
                mean = (after.draft_tokens - before.draft_tokens) / (
                    after.draft_steps - before.draft_steps
                )
                assert mean <= (window + count) * (ngram - 1)
                widest.append(mean)
        assert widest[0] == 1 < widest[1] < 4 < widest[2]


async def test_the_model_extends_each_guess_of_the_window(small_pair, monkeypatch):
    learnt, learn = [], lookahead._Pool.learn

    def record(pool, picks, ngram):
        nonlocal known
        for index, tip in enumerate(pool.tips):
            before = "".join(column[0] for column in pool.columns[:index])
            learnt.append((known + before + pool.columns[index], picks[tip]))
        learn(pool, picks, ngram)
        known = pool.text

    known = ""
    monkeypatch.setattr(lookahead._Pool, "learn", record)
    own = gr.Lookahead(window=3, ngram=4, verification_set=1, adaptive=False)
    async with tiny.loaded(small_pair[0]) as (_, llm):
        await llm.generate(small_prompts(7)[0], long(14), speculative=own)
        assert len(learnt) > 6
        for seen, pick in learnt:
            assert (await llm.generate([*map(ord, seen)], long(1))).token_ids == [pick]


def test_the_pool_offers_what_followed_the_longest_match_first():
    pool = lookahead._Pool()
    pool.text = "abcXYZ bcPQR cMN abc"
    assert list(pool.continuations(3, 3)) == [("XYZ", 3), ("PQR", 2), ("MN ", 1)]
    pool.text = "xababa"
    assert next(pool.continuations(1, 5)) == ("babab", 3)
    pool.text = "abc"
    assert not list(pool.continuations(3, 3))


def test_the_windows_guesses_grow_into_ngrams_of_the_pool():
    pool, trees = lookahead._Pool(), []
    pool.text = "ab"
    for picks in "XP", "YQ":
        tokens, parents = [], []
        lookahead._add_window(pool, 2, 9, tokens, parents)
        trees.append(("".join(map(chr, tokens)), parents))
        pool.learn(dict(zip(pool.tips, map(ord, picks))), 3)
    assert trees == [("ba", [-1, 0]), ("bXaP", [-1, 0, 0, 2])]
    assert pool.columns == ["XY", "PQ"]
    assert list(pool.continuations(2, 2)) == [("XY", 1)]


class TestDraftModel(SmallProof):
    @pytest.fixture
    def speculative(self, small_pair):
        return gr.DraftModel(small_pair[1], num_draft_tokens=3, adaptive=False)

    @pytest.mark.parametrize("windows", [(), (6,)])
    async def test_a_model_that_drafts_for_itself_is_always_right(
        self, folder, prompts, windows, tmp_path
    ):
        config = tf.MistralConfig(**tiny.LLAMA, sliding_window=windows[0] if windows else None)
        tiny.build(config, tmp_path)
        own = gr.DraftModel(tmp_path, num_draft_tokens=3, adaptive=False)
        options = {"max_num_tokens": 8, "cache": {"tokens_per_block": 2}}
        async with tiny.loaded(tmp_path, speculative=own, **options) as (engine, llm):
            for sampling in long(21), gr.Sampling(max_new_tokens=21, top_p=0.8, ignore_eos=True):
                await llm.generate(prompts[0], sampling)
            assert (report(engine).draft_steps, report(engine).accepted_length) == (10, 4)
            await llm.generate(
                prompts[0], long(21), speculative=dataclasses.replace(own, num_draft_tokens=1)
            )
            assert (report(engine).draft_steps, report(engine).acceptance_rate) == (20, 1)

    async def test_it_tells_the_planner_how_far_behind_it_is(
        self, folder, speculative, prompts, monkeypatch
    ):
        told = []

        def pause_for_three_steps(planner, kind, walks, reaches, unread, free):
            told.extend(unread)
            return [0 if 2 <= len(told) <= 4 else 1]

        monkeypatch.setattr(Planner, "depths", pause_for_three_steps)
        options = {"speculative": speculative, "cache": {"tokens_per_block": 4}}
        async with tiny.loaded(folder, **options) as (_, llm):
            await llm.generate(prompts[0], long(10))
            assert told[:2] == [21, 0] and told[4] == told[3] + 1 > 1 and told[5] == 0
            told.clear()
            await llm.generate(prompts[0], long(2))
            assert told == [1]  # The other 20 are a cached prefix.
            told.clear()
            await llm.generate(await llm.prefill(prompts[0], long(3)))
            assert told == [22]

    async def test_its_logits_reach_the_target_without_a_copy(
        self, folder, speculative, prompts, monkeypatch
    ):
        made, weighed, run = [], [], ModelRunner.forward
        monkeypatch.setattr(
            ModelRunner, "forward", lambda *args: made.append(run(*args)) or made[-1]
        )
        monkeypatch.setattr(
            sampler,
            "rejection_sample",
            lambda p, guess: weighed.append(guess) or rejection_sample(p, guess),
        )
        async with tiny.loaded(folder, speculative=speculative) as (_, llm):
            await llm.generate(prompts[0], gr.Sampling(max_new_tokens=8, ignore_eos=True))
        storages = {logits.untyped_storage().data_ptr() for logits in made}
        assert weighed
        assert {guess.logits.untyped_storage().data_ptr() for guess in weighed} <= storages


class TestExternalDraft(SmallProof):
    """A greedy request drafts its plain output with a fault. A sampled one drafts at random."""

    @pytest.fixture
    def speculative(self):
        self.random = np.random.default_rng(0)

    async def asked(self, llm, prompt, sampling):
        if sampling.temperature and sampling.seed is None:
            logits = self.random.normal(0, 1, (3, FEW_TOKENS))
            tokens = (logits + self.random.gumbel(size=logits.shape)).argmax(1)
            return gr.Draft(tokens, logits=logits, adaptive=False)
        tokens = (await llm.generate(prompt, sampling, speculative=False)).token_ids
        tokens[len(tokens) // 2] = (tokens[len(tokens) // 2] + 1) % FEW_TOKENS
        return gr.Draft(tokens, adaptive=False)

    @pytest.mark.parametrize(
        "rule",
        [
            rejection_sample,
            lambda p, guess: None if p[guess.token] > 0 else p,
            lambda p, guess: None if rejection_sample(p, guess) is None else p,
        ],
        ids=["sound", "accepts all that is possible", "draws again from the target's own chances"],
    )
    async def test_the_statistical_test_fails_just_when_the_rule_is_broken(
        self, folder, speculative, prompts, monkeypatch, rule
    ):
        # A draft that is far too sure of the target's third choice.
        logits = torch.zeros(1, FEW_TOKENS)
        async with tiny.loaded(folder) as (_, llm):
            first = await llm.generate(prompts[0], long(1, logprobs=3))
            logits[0, list(first.top_logprobs[0])[2]] = 3

            async def asked(*_):
                noisy = logits + torch.from_numpy(self.random.gumbel(size=logits.shape))
                return gr.Draft(noisy.argmax(1), logits=logits, adaptive=False)

            self.asked = asked
            monkeypatch.setattr(sampler, "rejection_sample", rule)
            surprise = await self.sampled_surprise(llm, prompts[0], monkeypatch)
        assert (surprise < 4) == (rule is rejection_sample)

    async def test_a_right_draft_is_checked_in_the_step_that_reads_the_prompt(
        self, folder, prompts
    ):
        async with tiny.loaded(folder) as (engine, llm):
            plain = await llm.generate(prompts[0], long())
            whole = gr.Draft(plain.token_ids, adaptive=False)
            result = await llm.generate(prompts[0], long(), speculative=whole)
            assert result.token_ids == plain.token_ids
            assert (report(engine).draft_steps, report(engine).accepted_length) == (1, 24)
            careful = gr.Draft(plain.token_ids)
            result = await llm.generate(prompts[0], long(), speculative=careful)
            assert result.token_ids == plain.token_ids
            assert report(engine).accepted_tokens < 2 * 23

    async def test_a_threshold_is_lossy_and_only_its_own_requests(self, folder, prompts):
        async with tiny.loaded(folder) as (_, llm):
            plain = await llm.generate(prompts[0], long(4, logprobs=2))
            _, (second, logprob) = plain.top_logprobs[0].items()
            chance = float(np.exp(logprob))

            async def first(sampling=None, **options):
                draft = gr.Draft([second], **options)
                result = await llm.generate(prompts[0], sampling or long(4), speculative=draft)
                return result.token_ids[0]

            assert await first(acceptance_threshold=chance * 0.99) == second
            assert await first(acceptance_threshold=chance * 1.01) == plain.token_ids[0]
            assert await first() == plain.token_ids[0]
            assert await first(long(4, bad_words=[[second]]), acceptance_threshold=1e-99) != second
            unsure = np.zeros((1, FEW_TOKENS), np.float32)  # So the ratio is nine times the chance.
            assert await first(logits=unsure, acceptance_threshold=min(chance * 8.9, 1)) == second
            for seed in range(8):
                sampling = gr.Sampling(max_new_tokens=1, seed=seed)
                assert await first(sampling, acceptance_threshold=chance * 0.99) == second
                # A draft that falls short has no say, so the model may still draw that token.
                own = (await llm.generate(prompts[0], sampling)).token_ids
                strict = gr.Draft(own, acceptance_threshold=1)
                assert (
                    await llm.generate(prompts[0], sampling, speculative=strict)
                ).token_ids == own

    async def test_a_seed_fixes_the_output_however_the_draft_is_cut(self, folder, prompts):
        outputs = []
        for budget in 2, 64:
            async with tiny.loaded(folder, max_num_tokens=budget) as (_, llm):
                likeliest = (await llm.generate(prompts[0], long(8))).token_ids
                draft = gr.Draft(likeliest, logits=np.zeros((8, FEW_TOKENS)), adaptive=False)
                for seed in range(4):
                    sampling = gr.Sampling(max_new_tokens=10, seed=seed, ignore_eos=True)
                    outputs.append(
                        (await llm.generate(prompts[0], sampling, speculative=draft)).token_ids
                    )
        assert outputs[:4] == outputs[4:]
        assert len(set(map(tuple, outputs))) > 1
