"""Seeded random loads on a small cache: blocks are conserved, and no output is disturbed."""

import asyncio
import random
from collections import Counter

import pytest

import greenroom as gr
import probes
from generation.scripted import Script, greedy, plain_beams, plain_greedy, report, serving
from greenroom_actors.schedulers.generation.kv_cache.blocks import NO_BLOCK

pytestmark = pytest.mark.looptime

SIGHTS = [([None], 0), ([5], 0), ([7], 3), ([3, None], 6), ([1, 9], 1)]


def audit(policy, limits):
    """Each block's count of holders is the number of tables that name it."""
    allocations = [generation.allocation for generation in policy.running.values()]
    assert len(allocations) <= limits.max_batch_size
    for index, pool in enumerate(policy.cache.pools):
        beams = [beam for allocation in allocations for beam in allocation.tables[index].beams]
        held = Counter(block for beam in beams for block in beam if block != NO_BLOCK)
        assert held == {block: count for block, count in enumerate(pool._holders) if count}
        unused = range(len(pool._holders), pool.size + 1)
        assert sorted([*held, *pool._free, *pool._idle, *unused]) == list(range(1, pool.size + 1))


async def call(llm, rng, stems, sight):
    prompt = rng.choice(stems)[: rng.randint(1, 24)] + [rng.randint(1, 255)] * rng.randint(0, 3)
    count, widths = rng.randint(1, 14), rng.choice([[1], [1], [1], [2], [3, 1, 2]])
    sampling, priority = greedy(count, beam_width=widths), rng.choice([0, 0, 1, 2])
    pause, patience = rng.choice([0, 0, 0.07]), rng.choice([None, None, rng.random() / 5])
    await asyncio.sleep(rng.random() / 2)
    tokens = []
    try:
        async with asyncio.timeout(patience), llm.stream(prompt, sampling, priority=priority) as it:
            async for chunk in it:
                tokens += chunk.token_ids
                await asyncio.sleep(pause)
    except TimeoutError:
        return "cancelled"
    except gr.InvalidRequest as error:
        assert "can never fit" in str(error)
        return "refused"
    if widths == [1]:
        assert tokens == plain_greedy(prompt, count, **sight)
    else:
        expected = [beam for beam, _ in plain_beams(prompt, count, widths, **sight)]
        assert [beam.token_ids for beam in chunk.beams] == expected
    return "finished"


@pytest.mark.parametrize("seed", range(30))
async def test_a_random_load(seed):
    rng = random.Random(seed)
    windows, sinks = SIGHTS[seed % len(SIGHTS)]
    options = {
        "config": gr.ModelConfig(stream_window=2),
        "blocks": rng.randint(8, 11),
        "cache": {"attention_windows": windows, "sink_tokens": sinks},
        "max_batch_size": rng.randint(3, 8),
        "max_num_tokens": rng.choice([3, 7, 16, 64]),
    }
    stems = [[rng.randint(1, 255) for _ in range(24)] for _ in range(3)]
    sight = {"windows": windows, "sinks": sinks}
    async with serving(Script(layers=2), **options) as (engine, llm, script):
        calls = [call(llm, random.Random(rng.random()), stems, sight) for _ in range(40)]
        ended = asyncio.gather(*calls)
        async with asyncio.timeout(60):
            while not ended.done():
                audit(probes.policy(probes.scheduler(llm)), script.limits)
                await asyncio.sleep(0.01)
        assert Counter(ended.result())["finished"] >= 15
        assert report(engine).preemptions and report(engine).cached_tokens
    assert max(len(step.token_ids) for step in script.buffers) <= options["max_num_tokens"]
