"""Ensembles, on virtual time."""

import asyncio
import random

import numpy as np
import pytest
import torch

import greenroom as gr
from support import Recorder, at, batching, now_ms, outcomes, rows, waits

pytestmark = pytest.mark.looptime


def step(model, reads, writes, **options):
    return gr.EnsembleStep(model, {"x": reads}, {"y": writes}, **options)


def ensemble(*steps, outputs="y", max_batch_size=1, **options):
    return gr.ModelConfig(
        max_batch_size=max_batch_size,
        inputs=[gr.Input("x", "FP32", [1])],
        outputs=[gr.Output(name, "FP32", [1]) for name in outputs],
        ensemble_scheduling=steps,
        **options,
    )


TWO_STEPS = ensemble(step("b", "t", "y"), step("a", "x", "t"))


async def two_steps(engine, a=None, b=None, a_config=None, b_config=None):
    await engine.load("a", a or Recorder(), a_config or batching())
    await engine.load("b", b or Recorder(), b_config or batching())
    return await engine.load("both", TWO_STEPS)


async def count_to(batch):
    for number in range(int(batch["x"].item())):
        await asyncio.sleep(0.01)
        yield {"y": np.full((1, 1), number, np.float32)}


async def running_total(batch):
    for request in batch.requests:
        request.state["sum"] = request.state.get("sum", 0) + batch["x"][request.rows]
    return {"y": np.concatenate([request.state["sum"] for request in batch.requests])}


def assert_nothing_is_left(engine):
    for stats in engine.stats().models.values():
        assert (stats.pending, stats.running, stats.pending_bytes) == (0, 0, 0)


async def test_each_step_is_batched_by_its_own_model_with_its_direct_callers(engine):
    a, b = Recorder(), Recorder()
    both = await two_steps(engine, a, b, batching(2), batching(8, max_queue_delay=0.15))
    calls = [at(0, both.infer, rows(value)) for value in (1, 2, 3)]
    direct = at(120, engine["b"].infer, rows(9))
    assert [(ms, r["y"].item()) for ms, r in await asyncio.gather(*calls, direct)] == [
        (350, 4),
        (350, 8),
        (350, 12),
        (350, 18),
    ]
    assert a.batches == [(0, [1, 2]), (100, [3])]
    assert b.batches == [(250, [2, 4, 9, 6])]


async def test_branches_run_side_by_side_and_only_for_the_outputs_asked_for(engine):
    a, b = Recorder(), Recorder(300)
    await two_steps(engine, a, b)

    async def add(batch):
        return {"y": batch["p"] + batch["q"]}

    await engine.load("add", add, batching())
    join = gr.EnsembleStep("add", {"p": "p", "q": "q"}, {"y": "y"})
    fork = await engine.load(
        "f", ensemble(step("a", "x", "p"), step("b", "x", "q"), join, outputs="yp")
    )
    assert {k: v.item() for k, v in (await fork.infer(rows(1), outputs=["p"])).items()} == {"p": 2}
    assert (a.batches, b.batches) == ([(0, [1])], [])
    assert {k: v.item() for k, v in (await fork.infer(rows(2))).items()} == {"y": 8, "p": 4}
    assert (a.batches[1:], b.batches) == ([(100, [2])], [(100, [2])])


async def test_priority_reaches_every_step(engine):
    levels = {"priority_levels": 2, "default_priority_level": 2}
    b = Recorder()
    both = await two_steps(engine, Recorder(10), b, batching(**levels), batching(1, **levels))
    waiting = [at(0, engine["b"].infer, rows(value)) for value in range(100, 106)]
    await asyncio.gather(*waiting, at(1, both.infer, rows(1), priority=1, request_id="urgent"))
    assert b.members[:3] == [[100], [2], [101]]
    explained = engine.explain("urgent")
    assert [(s.model, s.priority) for s in explained.steps] == [("a", 1), ("b", 1)]
    assert waits(engine, "urgent") == [("ensemble_steps", 199)]
    assert [(w.reason, w.seconds) for w in explained.steps[1].waits] == [("lower_priority", 0.089)]
    assert "to 'b': succeeded" in str(explained)


async def test_a_timeout_applies_in_each_steps_queue_and_names_the_step(engine):
    both = await two_steps(engine, Recorder(10), Recorder(500), b_config=batching(1))
    busy = at(0, engine["b"].infer, rows(9))
    ended_ms, error = await at(0, both.infer, rows(1), queue_timeout=0.05)
    assert (ended_ms, type(error)) == (60, gr.QueueTimeout)
    assert str(error).startswith("In step 'b' of ensemble 'both': ")
    await busy


async def test_cancelling_takes_the_step_out_of_its_queue(engine):
    b = Recorder(500)
    both = await two_steps(engine, Recorder(10), b, b_config=batching(1))
    busy, call = at(0, engine["b"].infer, rows(9)), at(0, both.infer, rows(1))
    await asyncio.sleep(0.1)
    stats = engine.stats().models
    assert (stats["b"].pending, stats["both"].running, stats["both"].pending) == (1, 1, 0)
    call.cancel()
    await busy
    stats = engine.stats().models
    assert (b.members, stats["b"].cancelled, stats["both"].cancelled) == ([[9]], 1, 1)
    assert_nothing_is_left(engine)


async def test_a_bad_request_fails_alone_and_its_other_branch_is_cancelled(engine):
    await two_steps(engine, Recorder(10, poison=[2]), Recorder(500))
    fork = await engine.load("f", ensemble(step("a", "x", "y"), step("b", "x", "z"), outputs="yz"))
    ended = await asyncio.gather(*(at(0, fork.infer, rows(value)) for value in (1, 2)))
    (good_ms, good), (bad_ms, bad) = ended
    assert (good_ms, good["y"].item(), good["z"].item()) == (500, 2, 2)
    assert (bad_ms, type(bad), type(bad.__cause__)) == (30, gr.ModelError, ValueError)
    stats = engine.stats().models
    assert (stats["f"].failed, stats["b"].cancelled) == ({"ModelError": 1}, 1)


async def test_closing_the_engine_lets_a_request_reach_its_later_steps(engine):
    await two_steps(engine)
    outer = await engine.load("outer", ensemble(step("both", "x", "t"), step("a", "t", "y")))
    call, late = at(0, outer.infer, rows(1)), at(60, engine["b"].infer, rows(1))
    await asyncio.sleep(0.05)
    await engine.aclose()
    assert (now_ms(), (await call)[1]["y"].item()) == (300, 8)
    assert await outcomes(late) == [(60, gr.Unavailable)]


async def test_what_outlasts_the_grace_ends_as_unavailable(engine):
    call = at(0, (await two_steps(engine)).infer, rows(1))
    await asyncio.sleep(0.05)
    await engine.aclose(grace=0.1)
    assert await outcomes(call) == [(150, gr.Unavailable)]


async def test_steps_follow_reloads_and_versions_and_report_a_missing_model(engine):
    both = await two_steps(engine)
    pinned = await engine.load("pinned", ensemble(step("b", "x", "y", model_version=1)))

    async def negate(batch):
        return {"y": -batch["x"]}

    await engine.load("b", negate, batching(), version=2)
    assert [(await model.infer(rows(1)))["y"].item() for model in (both, pinned)] == [-2, 2]
    stats = engine.stats().models["both"]
    assert (stats.ready, stats.steps, stats.succeeded) == (True, ("b", "a"), 1)
    await engine.unload("b")
    assert not engine.stats().models["both"].ready
    with pytest.raises(gr.Unavailable, match=r"In step 'b' .* No model named 'b'") as caught:
        await both.infer(rows(1))
    assert caught.value.status_code == 503


async def test_a_sequence_reaches_the_stateful_step_in_the_order_it_was_sent(engine):
    async def slower_for_less(batch):
        await asyncio.sleep(0.1 / batch["x"].item())
        return {"y": batch["x"]}

    stateful = gr.ModelConfig(max_batch_size=4, sequence_batching=gr.SequenceBatching())
    both = await two_steps(engine, slower_for_less, running_total, batching(1, 3), stateful)
    calls = [
        at(0, both.infer, rows(n), sequence_id=7, start=n == 1, end=n == 4, request_id=n)
        for n in (1, 2, 4)
    ]
    assert [response["y"].item() for _, response in await asyncio.gather(*calls)] == [1, 3, 7]
    assert waits(engine, 2) == [("previous_step", 100), ("ensemble_steps", 50)]
    assert engine.stats().models["b"].sequences.live == 0


async def test_cancelling_after_the_stateful_step_has_run_ends_the_sequence(engine):
    stateful = gr.ModelConfig(max_batch_size=4, sequence_batching=gr.SequenceBatching())
    both = await two_steps(engine, running_total, Recorder(), stateful)
    await both.infer(rows(1), sequence_id=7, start=True)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(both.infer(rows(1), sequence_id=7), 0.05)
    with pytest.raises(gr.InvalidRequest, match="cancelled"):
        await both.infer(rows(1), sequence_id=7)


async def test_a_sequence_id_needs_a_stateful_step(engine):
    with pytest.raises(gr.InvalidRequest, match="a step with sequence_batching"):
        await (await two_steps(engine)).infer(rows(1), sequence_id=7, start=True)


async def test_each_response_of_a_streaming_step_passes_through_the_later_steps(engine):
    await two_steps(engine, Recorder(10), Recorder(10))
    await engine.load("count", count_to, batching(1))
    steps = step("a", "x", "t"), step("count", "t", "u"), step("b", "u", "y")
    model = await engine.load("e", ensemble(*steps, outputs="yt"))
    assert model.config.decoupled
    async with model.stream(rows(2)) as responses:
        seen = [(now_ms(), r["y"].item(), r["t"].item()) async for r in responses]
    assert seen == [(30, 0, 4), (40, 2, 4), (50, 4, 4), (60, 6, 4)]
    with pytest.raises(gr.InvalidRequest, match="answers many times"):
        await model.infer(rows(1))
    assert_nothing_is_left(engine)


async def test_a_slow_reader_pauses_the_streaming_step_and_leaving_cancels_it(engine):
    await engine.load("count", count_to, batching(1, config={"stream_window": 2}))
    model = await engine.load("e", ensemble(step("count", "x", "y"), stream_window=2))
    async with model.stream(rows(1000), request_id="slow") as responses:
        await asyncio.sleep(5)
        assert waits(engine, "slow") == [("ensemble_steps", 20), ("slow_reader", 4980)]
        assert [(await anext(responses))["y"].item() for _ in range(6)] == [0, 1, 2, 3, 4, 5]
        assert now_ms() == 5020  # Four were waiting, and two had yet to be made.
    await asyncio.sleep(1)
    assert engine.stats().models["count"].cancelled == 1
    assert_nothing_is_left(engine)


async def test_a_lone_row_gains_and_loses_its_axis_and_outputs_come_home(engine):
    async def flat(batch):
        assert batch["x"].shape == (1,)
        return {"y": batch["x"] + 1}

    unbatched = gr.ModelConfig(inputs=[gr.Input("x", "FP32", [1])])
    both = await two_steps(engine, Recorder(), flat, b_config=unbatched)
    y = (await both.infer({"x": torch.ones(1, 1)}))["y"]
    assert (type(y), y.tolist()) == (torch.Tensor, [[3]])


async def test_every_request_ends_once_through_cancels_poison_and_reloads(engine):
    chance = random.Random(0)
    both = await two_steps(engine, Recorder(7, poison=range(0, 400, 19)), Recorder(11))
    calls = {n: at(chance.uniform(0, 500), both.infer, rows(n)) for n in range(400)}
    for _ in range(25):
        await asyncio.sleep(0.02)
        for victim in chance.sample(list(calls.values()), 4):
            victim.cancel()
        reloads = [("both", TWO_STEPS), ("b", Recorder(11), batching())]
        await engine.load(*chance.choice(reloads))
    await asyncio.wait(calls.values())
    await asyncio.sleep(1)
    results = {n: call.result()[1] for n, call in calls.items() if not call.cancelled()}
    for n, result in results.items():
        assert type(result) is gr.ModelError if n % 19 == 0 else result["y"].item() == 4 * n
    stats = engine.stats().models["both"]
    assert stats.cancelled and stats.failed == {"ModelError": sum(n % 19 == 0 for n in results)}
    assert_nothing_is_left(engine)


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        ([step("a", "x", "t")], {}, "no step writes the output 'y'"),
        ([step("a", "z", "y")], {}, "reads the tensor 'z', which is neither"),
        ([step("a", "x", "y"), step("b", "x", "y")], {}, "already written"),
        ([step("a", "y", "t"), step("b", "t", "y")], {}, "in a circle"),
        ([step("a", "x", "y")], {"response_cache": gr.ResponseCache()}, "no response_cache"),
        ([step("absent", "x", "y")], {}, "No model named 'absent'"),
        ([step("a", "x", "y", model_version=2)], {}, "has no version 2"),
        ([step("a", "x", "y")], {"max_batch_size": 9}, "'a' takes only 8 rows"),
        ([step("ints", "x", "y")], {}, r"FP32 \[-1, 1\] for the ensemble, but INT32 \[-1, 1\]"),
        ([gr.EnsembleStep("ints", {"z": "x"}, {"y": "y"})], {}, "input_map has the key 'z'"),
        ([step("function", "x", "y")], {}, "does not take and give tensors"),
        ([step("count", "x", "y"), step("count", "x", "z")], {}, "both answer many times"),
        ([step("outer", "x", "y")], {}, "lead back to itself"),
    ],
)
async def test_a_wrong_ensemble_is_refused_and_the_old_one_serves_on(engine, steps, options, cause):
    async def same(items):
        return items

    both = await two_steps(engine)
    await engine.load("outer", ensemble(step("both", "x", "y")))
    await engine.load(
        "ints", Recorder(), batching(config={"inputs": [gr.Input("x", "INT32", [1])]})
    )
    await engine.load("count", count_to, batching())
    await engine.load("function", gr.batched(same))
    with pytest.raises(gr.ConfigError, match=cause):
        await engine.load("both", ensemble(*steps, **options))
    assert (await both.infer(rows(1)))["y"].item() == 4
