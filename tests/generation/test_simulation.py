"""Seeded random loads on a small cache: blocks are conserved, and no output is disturbed."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

import greenroom as gr
import probes
from generation.scripted import Script, greedy, plain_beams, plain_greedy, report, scripted, serving
from greenroom_actors.schedulers.generation.kv_cache.blocks import NO_BLOCK
from simulation.faults import Planted, on_virtual_time, with_one_fault
from simulation.waterfalls import check_waterfalls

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


def random_setting(seed):
    """(dice, options for `serving`, the prompts' stems, what attention sees)"""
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
    return rng, options, stems, {"windows": windows, "sinks": sinks}


@pytest.mark.looptime
@pytest.mark.parametrize("seed", range(30))
async def test_a_random_load(seed):
    rng, options, stems, sight = random_setting(seed)
    async with serving(Script(layers=2), **options) as (engine, llm, script):
        calls = [call(llm, random.Random(rng.random()), stems, sight) for _ in range(40)]
        ended = asyncio.gather(*calls)
        async with asyncio.timeout(60):
            while not ended.done():
                audit(probes.policy(probes.scheduler(llm)), script.limits)
                await asyncio.sleep(0.01)
                if rng.random() < 0.1:
                    check_waterfalls(engine, live=True, exact=True)
        check_waterfalls(engine, live=False, exact=True)
        assert Counter(ended.result())["finished"] >= 15
        assert report(engine).preemptions and report(engine).cached_tokens
    assert max(len(step.token_ids) for step in script.buffers) <= options["max_num_tokens"]


async def load_with_a_fault(seed, fault):
    rng, options, stems, sight = random_setting(seed)
    async with serving(Script(layers=2), **options) as (engine, llm, script):

        async def swap():
            await asyncio.sleep(rng.random() / 2)
            with suppress(gr.ModelError):
                await engine.load("m", scripted(Script(layers=2), **model), options["config"])

        model = {name: value for name, value in options.items() if name != "config"}
        calls = [call(llm, random.Random(rng.random()), stems, sight) for _ in range(10)]
        with fault.armed():
            tasks = [*map(asyncio.create_task, calls + [swap() for _ in range(seed % 2)])]
            _, waiting = await asyncio.wait(tasks, timeout=60)
        assert not waiting, "a call never ended"
        for task in tasks:
            with suppress(*[Planted, gr.ModelError] * fault.raised):
                task.result()  # Whoever did get an answer has compared it with the right one.
        await asyncio.sleep(1)
        check_waterfalls(engine, live=False, exact=False)
        audit(probes.policy(probes.scheduler(llm)), script.limits)
        async with asyncio.timeout(5):
            later = await llm.generate(stems[0][:6], greedy(4))
        assert later.token_ids == plain_greedy(stems[0][:6], 4, **sight)


@pytest.mark.parametrize("first", range(0, 100, 50))
def test_generation_survives_any_one_call_inside_the_actors_raising(first, monkeypatch):
    async def on_the_loop(name, read):  # Virtual time would not wait for a thread.
        return read()

    monkeypatch.setattr("greenroom_actors.registry.run_off_loop", on_the_loop)
    for seed in range(first, first + 50):
        fault = with_one_fault(lambda it: on_virtual_time(load_with_a_fault(seed, it)), seed)  # noqa: B023
        assert fault.raised
