"""Who is in each step, on virtual time. A step takes 10 ms, and a block holds 4 tokens."""

import asyncio
import gc

import numpy as np
import pytest

import greenroom as gr
import probes
from generation.scripted import (
    Script,
    greedy,
    plain_beams,
    plain_greedy,
    random_logits,
    report,
    scripted,
    serving,
)
from greenroom_actors.schedulers.generation.policy import GenerationPolicy
from greenroom_actors.schedulers.generation.state import GenerationState
from support import at, outcomes, waits

pytestmark = pytest.mark.looptime


def prompt(name, length):
    """Its first token names the request in `script.steps`."""
    return [name, *range(100, 99 + length)]


def members(script):
    return [[name for name, _, _ in step] for step in script.steps]


def queueing(**options):
    return gr.ModelConfig(dynamic_batching=gr.DynamicBatching(**options))


async def test_requests_join_and_leave_at_every_step():
    async with serving() as (_, llm, script):
        ended = await outcomes(
            at(0, llm.generate, prompt(1, 3), greedy(4)),
            at(5, llm.generate, prompt(2, 5), greedy(1)),
            at(15, llm.generate, prompt(3, 2), greedy(3)),
        )
    assert ended == [(40, "ok"), (20, "ok"), (50, "ok")]
    assert script.steps == [
        [(1, 0, 3)],
        [(1, 3, 1), (2, 0, 5)],
        [(1, 4, 1), (3, 0, 2)],
        [(1, 5, 1), (3, 2, 1)],
        [(3, 3, 1)],
    ]


async def test_a_long_prompt_is_cut_to_the_budget_and_never_stalls_a_decode():
    async with serving(max_num_tokens=8) as (engine, llm, script):
        (_, first), (_, second), _ = await asyncio.gather(
            at(0, llm.generate, prompt(1, 2), greedy(4)),
            at(5, llm.generate, prompt(2, 17), greedy(2)),
            at(6, llm.generate, prompt(3, 3), greedy(1), request_id="third"),
        )
        assert waits(engine, "third") == [("instance_busy", 4), ("token_budget", 20)]
    assert script.steps == [
        [(1, 0, 2)],
        [(1, 2, 1), (2, 0, 7)],
        [(1, 3, 1), (2, 7, 7)],
        [(1, 4, 1), (2, 14, 3), (3, 0, 3)],
        [(2, 17, 1)],
    ]
    assert [len(buffers.token_ids) for buffers in script.buffers] == [2, 8, 8, 7, 1]
    assert first.token_ids == plain_greedy(prompt(1, 2), 4)
    assert second.token_ids == plain_greedy(prompt(2, 17), 2)


async def test_when_blocks_run_out_the_newest_is_preempted_and_resumes_with_the_same_output():
    async with serving(blocks=4, cache={"reuse_prefixes": False}) as (engine, llm, script):
        results = await asyncio.gather(
            llm.generate(prompt(1, 7), greedy(4)),
            llm.generate(prompt(2, 7), greedy(4), request_id="new"),
        )
        assert report(engine).preemptions == 1
        assert waits(engine, "new") == [("preempted", 20)]
        assert "Made 4 tokens in 4 steps" in (told := str(engine.explain("new")))
        assert "Pre-emptions: 1" in told
    assert script.steps == [
        [(1, 0, 7), (2, 0, 7)],
        [(1, 7, 1), (2, 7, 1)],
        [(1, 8, 1)],
        [(1, 9, 1)],
        [(2, 0, 9)],
        [(2, 9, 1)],
    ]
    assert [r.token_ids for r in results] == [plain_greedy(prompt(n, 7), 4) for n in (1, 2)]


async def test_a_request_waits_for_blocks_and_says_so():
    async with serving(blocks=4) as (engine, llm, _):
        await asyncio.gather(
            llm.generate(prompt(1, 9), greedy(3)),
            llm.generate(prompt(2, 9), greedy(1), request_id="second"),
        )
        assert waits(engine, "second") == [("kv_blocks", 30)]
        assert "for room in the KV cache" in str(engine.explain("second"))


async def test_an_urgent_request_displaces_a_running_one_at_the_next_step():
    async with serving(max_batch_size=2) as (_, llm, script):
        (_, first), (_, second), (urgent_ms, _) = await asyncio.gather(
            at(0, llm.generate, prompt(1, 3), greedy(20)),
            at(0, llm.generate, prompt(2, 3), greedy(20)),
            at(95, llm.generate, prompt(3, 3), greedy(2), priority=1),
        )
    assert members(script)[9:13] == [[1, 2], [3, 1], [3, 1], [1, 2]]
    assert script.steps[12][1] == (2, 12, 1), "its blocks were still in the cache"
    assert urgent_ms == 120
    assert [first.token_ids, second.token_ids] == [plain_greedy(prompt(n, 3), 20) for n in (1, 2)]


async def test_equal_priorities_never_displace_each_other():
    async with serving(max_batch_size=1) as (engine, llm, script):
        await asyncio.gather(
            at(0, llm.generate, prompt(1, 3), greedy(3), priority=1),
            at(10.5, llm.generate, prompt(2, 3), greedy(1), priority=1, request_id="b"),
        )
        assert waits(engine, "b") == [("instance_busy", 9.5), ("no_free_slot", 10)]
    assert members(script) == [[1], [1], [1], [2]]


async def test_an_urgent_request_takes_the_blocks_it_needs():
    async with serving(blocks=4) as (_, llm, script):
        await asyncio.gather(
            at(0, llm.generate, prompt(1, 12), greedy(3)),
            at(5, llm.generate, prompt(2, 12), greedy(1), priority=1),
        )
    assert members(script) == [[1], [2], [1], [1]]


@pytest.mark.parametrize(("aging", "order"), [(None, [1, 3, 4, 2]), (0.015, [1, 3, 2, 4])])
async def test_ageing_lets_a_low_priority_through(aging, order):
    config = queueing(priority_levels=2, priority_aging=aging)
    async with serving(config=config, max_batch_size=1) as (_, llm, script):
        arrivals = (0, 1, 1), (1, 2, 2), (2, 3, 1), (19, 4, 1)
        await asyncio.gather(
            *(at(ms, llm.generate, [n], greedy(1), priority=level) for ms, n, level in arrivals)
        )
    assert members(script) == [[name] for name in order]


async def test_the_queue_limit_caps_the_backlog():
    config = queueing(default_queue_policy=gr.QueuePolicy(max_queue_size=3))
    async with serving(config=config, max_batch_size=2) as (engine, llm, _):
        calls = [at(10 * n + 1, llm.generate, prompt(n + 1, 2), greedy(30)) for n in range(10)]
        await asyncio.sleep(0.105)
        stats = engine.stats().models["m"]
        assert (stats.running, stats.pending, stats.refused) == (2, 3, {"QueueFull": 5})
        assert [kind for _, kind in await outcomes(*calls)] == ["ok"] * 5 + [gr.QueueFull] * 5


async def test_a_queue_timeout_fires_on_time_and_only_before_the_first_step():
    async with serving(max_batch_size=1) as (_, llm, script):
        ended = await outcomes(
            at(0, llm.generate, [1], greedy(5), queue_timeout=0.015),
            at(1, llm.generate, [2], greedy(5), queue_timeout=0.015),
        )
    assert ended == [(50, "ok"), (16, gr.QueueTimeout)]
    assert members(script) == [[1]] * 5


async def test_a_timeout_may_delay_instead():
    config = queueing(default_queue_policy=gr.QueuePolicy(timeout_action="DELAY"))
    async with serving(config=config, max_batch_size=1) as (_, llm, script):
        await asyncio.gather(
            at(0, llm.generate, [1], greedy(1)),
            at(1, llm.generate, [2], greedy(1), queue_timeout=0.002),
            at(2, llm.generate, [3], greedy(1)),
        )
    assert members(script) == [[1], [3], [2]]


async def test_a_request_that_can_never_fit_is_refused_at_once():
    async with serving(blocks=4) as (engine, llm, script):
        with pytest.raises(gr.InvalidRequest, match=r"10 prompt \+ 8 new .* 20 tokens.* holds 16"):
            await llm.generate(prompt(1, 10), greedy(8))
        with pytest.raises(gr.InvalidRequest, match="in 3 beams"):
            await llm.generate(prompt(1, 10), greedy(4, beam_width=3))
        assert script.steps == []
        assert engine.stats().models["m"].refused == {"InvalidRequest": 2}
        assert len((await llm.generate(prompt(1, 10), greedy(7))).token_ids) == 7


async def test_cancelling_frees_the_blocks_by_the_next_step():
    async with serving() as (engine, llm, script):
        stays = at(0, llm.generate, prompt(1, 2), greedy(8))
        leaves = at(0, llm.generate, prompt(2, 20), greedy(200))
        await asyncio.sleep(0.045)
        leaves.cancel()
        await asyncio.sleep(0.001)
        assert report(engine).blocks_in_use == 2 + 6, "the model is still writing to them"
        await asyncio.sleep(0.005)
        assert report(engine).blocks_in_use == 2
        assert (await stays)[1].token_ids == plain_greedy(prompt(1, 2), 8)
    assert members(script) == [[1, 2]] * 5 + [[1]] * 3


async def test_leaving_a_stream_frees_the_blocks_by_the_next_step():
    async with serving() as (engine, llm, script):
        async with llm.stream(prompt(1, 9), greedy(200)) as chunks:
            for _ in range(5):
                await anext(chunks)
        await asyncio.sleep(0.011)
        assert (report(engine).blocks_in_use, len(script.steps)) == (0, 6)
        assert engine.stats().models["m"].cancelled == 1


async def test_a_slow_reader_pauses_only_itself_and_gives_up_its_place():
    config = gr.ModelConfig(stream_window=2)
    async with serving(config=config, max_batch_size=1) as (engine, llm, script):
        async with llm.stream(prompt(1, 3), greedy(5), request_id="slow") as chunks:
            assert await outcomes(at(50, llm.generate, [2], greedy(2))) == [(70, "ok")]
            read = [token async for chunk in chunks for token in chunk.token_ids]
        assert waits(engine, "slow") == [("slow_reader", 50)]
    assert members(script) == [[1], [1], [2], [2], [1], [1], [1]]
    assert read == plain_greedy(prompt(1, 3), 5)


async def test_a_stream_that_no_one_reads_fails_after_its_limit():
    config = gr.ModelConfig(stream_window=2, stream_timeout=1)
    async with serving(config=config) as (engine, llm, _), llm.stream([1], greedy(9)) as chunks:
        await asyncio.sleep(1.03)
        assert report(engine).blocks_in_use == 0
        with pytest.raises(gr.QueueTimeout, match="stream_timeout"):
            _ = [chunk async for chunk in chunks]


async def test_a_prefix_is_computed_once_and_shared():
    async with serving() as (engine, llm, script):
        first = at(0, llm.generate, prompt(1, 10), greedy(4))
        second = at(5, llm.generate, [*prompt(1, 9), 7, 7], greedy(2))
        await asyncio.sleep(0.015)
        assert report(engine).blocks_in_use == 2 + 1 + 1
        (_, first), (_, second) = await asyncio.gather(first, second)
        assert script.steps[1] == [(1, 10, 1), (1, 8, 3)]
        assert second.token_ids == plain_greedy([*prompt(1, 9), 7, 7], 2)
        next_turn = await llm.generate([*prompt(1, 10), *first.token_ids], greedy(1))
        salted = await llm.generate(prompt(1, 10), greedy(1), cache_salt="another tenant")
        whole = await llm.generate(prompt(1, 8), greedy(1))
        cached = [r.usage.cached_tokens for r in (first, second, next_turn, salted, whole)]
        assert cached == [0, 8, 12, 0, 4]
        assert (report(engine).cached_tokens, report(engine).generated_tokens) == (24, 9)


async def test_a_block_is_shared_only_once_it_is_computed():
    async with serving() as (_, llm, script):
        await asyncio.gather(*(llm.generate(prompt(1, 9), greedy(1)) for _ in range(2)))
    assert script.steps == [[(1, 0, 9), (1, 0, 9)]]


async def test_a_window_keeps_memory_bounded_however_long_the_request():
    cache = {"attention_windows": [6], "sink_tokens": 2}
    async with serving(blocks=4, cache=cache) as (_, llm, script):
        result = await llm.generate(prompt(1, 100), greedy(300))
    assert result.token_ids == plain_greedy(prompt(1, 100), 300, windows=[6], sinks=2)
    assert max(buffers.tables[0].blocks.shape[1] for buffers in script.buffers) == 4


async def test_each_window_has_a_pool_and_only_used_columns_are_sent():
    cache = {"attention_windows": [4, None]}
    async with serving(Script(layers=4), cache=cache) as (engine, llm, script):
        result = await llm.generate(prompt(1, 21), greedy(2))
        assert [pool.window for pool in report(engine).pools] == [4, None]
    assert [pool.layers for pool in script.limits.pools] == [(0, 2), (1, 3)]
    assert [table.blocks.shape for table in script.buffers[1].tables] == [(1, 2), (1, 6)]
    assert result.token_ids == plain_greedy(prompt(1, 21), 2, windows=[4, None])


@pytest.mark.parametrize("widths", [[3], [2, 4, 3], [4, 1, 1, 3]])
async def test_beams_share_steps_with_greedy_requests(widths):
    async with serving() as (_, llm, script):
        left, beamed, right = await asyncio.gather(
            llm.generate(prompt(1, 5), greedy(9)),
            llm.generate(prompt(2, 6), greedy(9, beam_width=widths)),
            llm.generate(prompt(3, 7), greedy(9)),
        )
    assert [step.count(2) for step in members(script)[1 : len(widths) + 1]] == widths
    assert [(beam.token_ids, beam.cumulative_logprob) for beam in beamed.beams] == [
        (tokens, pytest.approx(total)) for tokens, total in plain_beams(prompt(2, 6), 9, widths)
    ]
    assert left.token_ids == plain_greedy(prompt(1, 5), 9)
    assert right.token_ids == plain_greedy(prompt(3, 7), 9)


async def test_logits_that_are_not_numbers_fail_only_their_request():
    def logits(seen):
        return random_logits(seen) * np.float32(np.nan if seen[0][0] == 2 else 1)

    async with serving(Script(logits)) as (_, llm, _):
        calls = [at(0, llm.generate, [name], gr.Sampling(max_new_tokens=2)) for name in (1, 2, 3)]
        assert await outcomes(*calls) == [(20, "ok"), (10, gr.ModelError), (20, "ok")]


async def test_a_step_that_raises_fails_its_members_and_no_others():
    async with serving(max_batch_size=2) as (_, llm, script):
        script.faults[1] = RuntimeError("out of memory")
        calls = [at(0, llm.generate, [name], greedy(3)) for name in (1, 2, 3)]
        assert await outcomes(*calls) == [(10, gr.ModelError), (10, gr.ModelError), (40, "ok")]


async def test_the_cache_of_a_hung_instance_is_forgotten():
    async with serving(config=gr.ModelConfig(execution_timeout=1)) as (_, llm, script):
        script.faults[1] = 60
        assert await outcomes(at(0, llm.generate, prompt(1, 9), greedy(3))) == [
            (1010, gr.ModelError)
        ]
        again = await llm.generate(prompt(1, 9), greedy(3))
    assert (again.usage.cached_tokens, again.token_ids) == (0, plain_greedy(prompt(1, 9), 3))


@pytest.mark.crashes
async def test_a_crash_of_the_scheduler_fails_what_it_holds_and_loses_no_block(monkeypatch):
    decide, calls = GenerationPolicy.decide, iter(range(1000))

    def crash_once(self, *args, **options):
        decision = decide(self, *args, **options)
        assert next(calls) != 3, "a bug"
        return decision

    monkeypatch.setattr(GenerationPolicy, "decide", crash_once)
    async with serving(max_batch_size=2) as (engine, llm, _):
        held = [llm.generate(prompt(n, 5), greedy(6)) for n in (1, 2, 3)]
        errors = await asyncio.gather(*held, return_exceptions=True)
        assert [type(error) for error in errors] == [gr.ModelError] * 3
        assert [a.name for a in engine.stats().actors if a.restarts] == ["m/1/load 1"]
        later = await llm.generate(prompt(1, 5), greedy(6))
        assert later.token_ids == plain_greedy(prompt(1, 5), 6)


async def test_a_reload_lets_running_requests_finish_and_shares_no_prefix():
    async with serving() as (engine, llm, old):
        running = at(0, llm.generate, prompt(1, 9), greedy(50))
        await asyncio.sleep(0.015)
        assert await engine.load("m", scripted(new := Script())) is llm is engine["m"]
        assert (await llm.generate(prompt(1, 9), greedy(1))).usage.cached_tokens == 0
        assert (await running)[1].token_ids == plain_greedy(prompt(1, 9), 50)
        with pytest.raises(gr.ConfigError, match="cannot share the name"):
            await engine.load("m", lambda batch: batch)
    assert (len(old.steps), len(new.steps)) == (50, 1)


async def test_closing_finishes_what_it_can_within_the_grace():
    async with gr.Engine() as engine:
        llm = await engine.load("m", scripted(Script()))
        calls = [at(0, llm.generate, [1], greedy(3)), at(0, llm.generate, [2], greedy(99))]
        calls.append(at(20, llm.generate, [3], greedy(1)))
        await asyncio.sleep(0.005)
        await engine.aclose(grace=0.05)
    assert await outcomes(*calls) == [(30, "ok"), (55, gr.Unavailable), (20, gr.Unavailable)]


async def test_nothing_is_kept_of_cancelled_requests():
    def states():
        gc.collect()
        return {id(found): found for found in gc.get_objects() if type(found) is GenerationState}

    earlier = states()  # Other tests share this process. Holding theirs keeps the ids apart.
    async with serving(max_batch_size=4) as (engine, llm, _):
        for _ in range(10):
            calls = [
                asyncio.create_task(llm.generate([1 + n % 9], greedy(1 + n % 3), request_id=n))
                for n in range(1000)
            ]
            await asyncio.sleep(0.035)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
        del calls, call
        await asyncio.sleep(0.02)
        stats = engine.stats().models["m"]
        assert stats.succeeded > 10 and stats.succeeded + stats.cancelled == 10_000
        assert not states().keys() - earlier.keys()
        assert len(probes.trace(engine)) <= 16_384
