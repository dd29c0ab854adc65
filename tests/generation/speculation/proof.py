"""What every kind of speculation must show. A test class inherits `Proof`, and gives two fixtures.

`folder` holds the target. `speculative` has `adaptive=False`, so that no timing decides what runs,
and must be right about some of the target's output and wrong about some.
"""

import asyncio
import dataclasses
import itertools
import math
import threading
from collections import Counter

import numpy as np
import pytest

import greenroom as gr
from generation import tiny
from generation.scripted import greedy, report
from greenroom.backends.llm.speculation import speculator

LENGTH = 24
SAMPLING = {"temperature": 1.3, "top_k": 3, "ignore_eos": True}


def long(count=LENGTH, **options):
    return greedy(count, **{"ignore_eos": "end_id" not in options} | options)


def said(result):
    return result.token_ids, result.finish_reason


async def exact_chances(llm, prompt, count):
    """The chance of each output under SAMPLING, from the logits of plain steps."""
    chances = {(): 1.0}
    sampling = gr.Sampling(max_new_tokens=1, logprobs=3, normalize_logprobs=True, **SAMPLING)
    for _ in range(count):
        results = await asyncio.gather(
            *(llm.generate([*prompt, *start], sampling, speculative=False) for start in chances)
        )
        chances = {
            (*start, token): chance * math.exp(logprob)
            for (start, chance), result in zip(chances.items(), results)
            for token, logprob in result.top_logprobs[0].items()
        }
    return chances


def surprise(outputs, chances):
    """Pearson's statistic, in standard deviations above its mean. Rare outputs count as one."""
    counts, total = Counter(map(tuple, outputs)), len(outputs)
    if counts.keys() - chances.keys():
        return math.inf
    cells = [(counts[key], total * chance) for key, chance in chances.items()]
    rare = [cell for cell in cells if cell[1] < 5]
    cells = [cell for cell in cells if cell[1] >= 5] + [tuple(map(sum, zip(*rare)))] * bool(rare)
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    return (statistic - (len(cells) - 1)) / math.sqrt(2 * (len(cells) - 1))


def seed_the_unseeded(monkeypatch):
    """Requests with no seed may take another way through the code, and must be repeatable too."""
    make, seeds = np.random.default_rng, itertools.count(10**6)
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: make(next(seeds) if seed is None else seed)
    )


class Proof:
    @pytest.fixture
    def prompts(self):
        return tiny.prompts(21, 3, 9, 14)

    async def asked(self, llm, prompt, sampling):
        """A request's own `speculative`."""

    async def generate(self, llm, prompt, sampling):
        asked = await self.asked(llm, prompt, sampling)
        return await llm.generate(prompt, sampling, speculative=asked)

    async def same_as_plain(self, llm, calls):
        results = await asyncio.gather(*(self.generate(llm, *call) for call in calls))
        plain = await asyncio.gather(*(llm.generate(*call, speculative=False) for call in calls))
        for result, expected in zip(results, plain):
            assert said(result) == said(expected)
            assert result.logprobs == (
                expected.logprobs and pytest.approx(expected.logprobs, 0, 2e-3)
            )
        return results

    async def longest_run(self, llm, prompts):
        """(prompt, output, where the most tokens that one step gave begin and end)."""
        runs = []
        for prompt in prompts:
            asked = await self.asked(llm, prompt, long())
            async with llm.stream(prompt, long(), speculative=asked) as chunks:
                steps = [chunk.token_ids async for chunk in chunks]
            output, ends = [*itertools.chain(*steps)], [0, *itertools.accumulate(map(len, steps))]
            runs += [(prompt, output, *run) for run in itertools.pairwise(ends[:-1])]
        prompt, output, start, stop = max(runs, key=lambda run: run[3] - run[2])
        assert stop - start > 1
        return prompt, output, start, stop

    @pytest.mark.parametrize("backend", ["native", "torch"])
    async def test_a_mixed_batch_in_a_crowded_cache_gives_plain_decodings_output(
        self, folder, speculative, prompts, backend
    ):
        kinds = [
            long(logprobs=True),
            long(repetition_penalty=1.2, presence_penalty=0.1, frequency_penalty=0.05),
            gr.Sampling(max_new_tokens=LENGTH, seed=5, top_p=0.9, temperature=0.6),
        ]
        calls = [(prompt, sampling) for sampling in kinds for prompt in prompts]
        cache = {"max_tokens": 128, "tokens_per_block": 4}
        options = {"speculative": speculative, "backend": backend, "max_num_tokens": 40}
        async with tiny.loaded(folder, cache=cache, **options) as (engine, llm):
            beams = prompts[0], long(6, beam_width=2)
            _, beside = await asyncio.gather(
                self.same_as_plain(llm, calls), llm.generate(*beams, speculative=False)
            )
            assert said(beside) == said(await llm.generate(*beams, speculative=False))
            stats = report(engine)
        assert stats.preemptions and stats.cached_tokens
        assert 0 < stats.accepted_tokens < stats.draft_tokens
        assert stats.accepted_length == 1 + stats.accepted_tokens / stats.draft_steps

    async def test_rules_and_cancelling_that_fall_inside_an_accepted_run(
        self, folder, speculative, prompts
    ):
        options = {"speculative": speculative, "cache": {"tokens_per_block": 2}}
        async with tiny.loaded(folder, **options) as (engine, llm):
            prompt, output, start, stop = await self.longest_run(llm, prompts)
            asked = await self.asked(llm, prompt, long())
            for end in range(start + 1, min(stop, start + 4)):
                rules = [
                    long(stop=[output[:end]]),
                    long(end),
                    long(bad_words=[output[: end + 1]]),
                    long(end_id=output[end - 1]),
                    long(end_id=output[end - 1], min_new_tokens=end + 1),
                ]
                together = await asyncio.gather(
                    *(
                        llm.generate(prompt, rule, speculative=own)
                        for rule in rules
                        for own in (asked, False)
                    )
                )
                quick, plain = [*map(said, together[::2])], [*map(said, together[1::2])]
                assert quick == plain
                assert quick[:2] == [(output[:end], "stop"), (output[:end], "length")]
                assert output not in [tokens for tokens, _ in quick]

            async with llm.stream(prompt, long(), speculative=asked) as chunks:
                read = []
                while len(read) <= start:
                    read += (await anext(chunks)).token_ids
            # What it left in the cache, the accepted drafts too, serves as a prefix.
            resumed = await llm.generate([*prompt, *read], long(LENGTH - stop), speculative=False)
            assert read + resumed.token_ids == output
            assert resumed.usage.cached_tokens >= len(prompt) + stop - 2
            assert report(engine).slots_in_use == 0

    async def test_cancelling_during_the_step_that_accepts_a_run_harms_no_neighbour(
        self, folder, speculative, prompts, monkeypatch
    ):
        loop, plan_moves = asyncio.get_running_loop(), speculator.plan_moves
        accepted, cancelled = loop.create_future(), threading.Event()

        def hold(walks, limits):
            runs = [walk.scheduled.state.prompt for walk in walks if walk.path]
            if runs and not cancelled.is_set():
                loop.call_soon_threadsafe(accepted.set_result, prompts.index(runs[0]))
                cancelled.wait(30)
            return plan_moves(walks, limits)

        options = {"speculative": speculative, "cache": {"tokens_per_block": 2}}
        async with tiny.loaded(folder, **options) as (engine, llm):
            plain = await asyncio.gather(
                *(llm.generate(p, long(), speculative=False, cache_salt="x") for p in prompts)
            )
            asked = [await self.asked(llm, prompt, long()) for prompt in prompts]
            monkeypatch.setattr(speculator, "plan_moves", hold)
            calls = [
                asyncio.create_task(llm.generate(prompt, long(), speculative=own))
                for prompt, own in zip(prompts, asked)
            ]
            victim = await asyncio.wait_for(accepted, 60)
            calls[victim].cancel()
            await asyncio.wait([calls[victim]])
            cancelled.set()
            assert calls[victim].cancelled()
            calls[victim] = self.generate(llm, prompts[victim], long())
            assert [*map(said, await asyncio.gather(*calls))] == [*map(said, plain)]
            assert report(engine).slots_in_use == 0

    async def test_sampled_output_keeps_the_targets_distribution(
        self, folder, speculative, prompts, monkeypatch
    ):
        async with tiny.loaded(folder, speculative=speculative) as (engine, llm):
            assert await self.sampled_surprise(llm, prompts[0], monkeypatch) < 4
            assert 0 < report(engine).accepted_tokens < report(engine).draft_tokens

    async def sampled_surprise(self, llm, prompt, monkeypatch):
        seed_the_unseeded(monkeypatch)
        sampling = gr.Sampling(max_new_tokens=3, **SAMPLING)
        results = []
        for _ in range(8):  # Few enough at once that the step's budget leaves room for drafts.
            results += await asyncio.gather(
                *(self.generate(llm, prompt, sampling) for _ in range(50))
            )
        return surprise([r.token_ids for r in results], await exact_chances(llm, prompt, 3))

    async def test_adapting_changes_no_token_and_beams_are_refused(
        self, folder, speculative, prompts
    ):
        adapting = speculative and dataclasses.replace(speculative, adaptive=True)
        async with tiny.loaded(folder, speculative=adapting) as (_, llm):
            await self.same_as_plain(llm, [(prompt, long()) for prompt in prompts])
            with pytest.raises(gr.InvalidRequest, match="beam_width is 2, and speculation"):
                await self.generate(llm, prompts[0], long(beam_width=2))
