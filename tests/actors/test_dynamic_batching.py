import asyncio
import random

import numpy as np
import pytest

import greenroom as gr
from support import Recorder, at, batching, now_ms, outcomes, rows, serving, waits

pytestmark = pytest.mark.looptime


@pytest.mark.parametrize("burst", [20, 40, 80])
async def test_a_burst_below_the_maximum_is_one_batch_when_the_delay_expires(burst):
    recorder = Recorder()
    async with serving(recorder, batching(400, max_queue_delay=10)) as (_, model):
        await asyncio.gather(*(model.infer(rows(i)) for i in range(burst)))
    assert recorder.batches == [(10_000, list(range(burst)))]
    assert recorder.reasons == ["delay_expired"]


async def test_a_batch_grows_until_an_instance_takes_it():
    recorder = Recorder(100)
    async with serving(recorder, gr.ModelConfig(max_batch_size=8)) as (_, model):
        await outcomes(*(at(10 * i, model.infer, rows(i)) for i in range(5)))
    assert recorder.batches == [(0, [0]), (100, [1, 2, 3, 4])]


async def test_calls_in_a_row_are_told_why_they_were_not_batched():
    recorder = Recorder(0)
    async with serving(recorder, batching(max_queue_delay=0.05)) as (engine, model):
        for name in "ab":
            await model.infer(rows(0), request_id=name)
            assert "its delay expired, with nothing else queued" in str(engine.explain(name))
            assert waits(engine, name) == [("filling", 50)]
        await asyncio.gather(model.infer(rows(1)), model.infer(rows(2)))
    assert recorder.batches == [(50, [0]), (100, [0]), (150, [1, 2])]


async def test_time_spent_behind_a_busy_model_counts_toward_the_delay():
    recorder = Recorder(150)
    async with serving(recorder, batching(max_queue_delay=0.05)) as (engine, model):
        await outcomes(at(0, model.infer, rows(0)), at(100, model.infer, rows(1), request_id="b"))
        assert waits(engine, "b") == [("instance_busy", 100)]
    assert recorder.batches == [(50, [0]), (200, [1])]


async def test_a_delay_under_a_millisecond_is_exact():
    recorder = Recorder(0)
    async with serving(recorder, batching(max_queue_delay=0.00025)) as (_, model):
        await model.infer(rows(0))
    assert recorder.batches == [(0.25, [0])]


@pytest.mark.parametrize(
    ("options", "arrivals", "reasons"),
    [
        ({}, [rows(*range(4))], ["full"]),
        ({"preferred_batch_size": [2]}, [rows(0), rows(1)], ["preferred_size"]),
        ({}, [rows(0, 1, 2), rows(3, 4)], ["next_too_large", "delay_expired"]),
        ({}, [rows(0), {"x": np.ones((1, 2), "f")}], ["shape_change", "delay_expired"]),
        ({}, [rows(0), rows(1, dtype="d")], ["shape_change", "delay_expired"]),
        ({"max_batch_cost": 1.5}, [rows(0), rows(1)], ["cost_budget", "delay_expired"]),
    ],
)
async def test_each_dispatch_records_its_reason(options, arrivals, reasons):
    recorder = Recorder()
    async with serving(recorder, batching(4, max_queue_delay=1, **options)) as (engine, model):
        await asyncio.gather(*map(model.infer, arrivals))
        assert recorder.reasons == reasons
        assert sorted(engine.stats().models["m"].reasons) == sorted(reasons)


async def test_a_timeout_fires_at_its_deadline_while_the_model_is_busy():
    recorder = Recorder(90_000)
    config = batching(1, default_queue_policy=gr.QueuePolicy(default_timeout=10))
    async with serving(recorder, config) as (engine, model):
        ended = await outcomes(
            at(0, model.infer, rows(0)), at(1000, model.infer, rows(1), request_id="b")
        )
        assert waits(engine, "b") == [("instance_busy", 10_000)]
    assert ended == [(90_000, "ok"), (11_000, gr.QueueTimeout)]
    assert recorder.members == [[0]]


async def test_a_request_may_shorten_its_timeout_but_not_lengthen_it():
    config = batching(1, default_queue_policy=gr.QueuePolicy(default_timeout=0.2))
    async with serving(Recorder(1000), config) as (_, model):
        calls = [at(0, model.infer, rows(0), queue_timeout=t) for t in (None, 0.1, 0.5)]
        ended = await outcomes(*calls)
    assert ended == [(1000, "ok"), (100, gr.QueueTimeout), (200, gr.QueueTimeout)]


async def test_a_bulk_call_meets_the_same_limit_as_a_single_one():
    config = batching(1, default_queue_policy=gr.QueuePolicy(max_queue_size=2))
    async with serving(Recorder(), config) as (engine, model):
        filling = [at(i, model.infer, rows(i)) for i in range(3)]
        await asyncio.sleep(0.01)
        with pytest.raises(gr.QueueFull, match="max_queue_size is 2") as single:
            await model.infer(rows(9))
        with pytest.raises(gr.QueueFull) as bulk:
            await anext(model.map([rows(9)]))
        assert str(bulk.value) == str(single.value)
        stats = engine.stats().models["m"]
        assert (stats.pending, stats.running, stats.refused) == (2, 1, {"QueueFull": 2})
        await outcomes(*filling)


async def test_pending_requests_and_bytes_are_limited():
    limits = {"max_pending_requests": 3, "max_pending_bytes": 20}
    async with serving(Recorder(), batching(config=limits)) as (engine, model):
        ended = await outcomes(*(at(0, model.infer, rows(i)) for i in range(4)))
        assert [kind for _, kind in ended] == ["ok", "ok", "ok", gr.QueueFull]
        ended = await outcomes(*(at(0, model.infer, rows(1, 2, 3)) for _ in range(2)))
        assert [kind for _, kind in ended] == ["ok", gr.QueueFull]
        with pytest.raises(gr.InvalidRequest, match=r"24 bytes.*is 20"):
            await model.infer(rows(*range(6)))
        assert engine.stats().models["m"].pending_bytes == 0


async def test_the_default_limits_take_an_ordinary_burst():
    async with serving(Recorder(1), batching(512)) as (_, model):
        responses = await asyncio.gather(*(model.infer(rows(i)) for i in range(10_000)))
    assert [response["y"].item() for response in responses] == list(range(0, 20_000, 2))


async def test_cancellation_at_any_moment_spares_the_other_callers():
    recorder = Recorder(20)
    async with serving(recorder, batching(max_queue_delay=0.001)) as (engine, model):
        loop = asyncio.get_running_loop()
        first = [asyncio.create_task(model.infer(rows(i))) for i in range(5)]
        for task, when in zip(first, (0.0005, 0.001, 0.01)):
            loop.call_at(when, task.cancel)
        results = await asyncio.gather(*first, return_exceptions=True)
        assert [r["y"].item() for r in results[3:]] == [6, 8]
        assert 0 not in recorder.members[0]
        whole = asyncio.gather(*(model.infer(rows(i)) for i in range(8)))
        await asyncio.sleep(0.01)
        whole.cancel()
        await asyncio.gather(whole, return_exceptions=True)
        assert len(await asyncio.gather(*(model.infer(rows(i)) for i in range(8)))) == 8
        stats = engine.stats().models["m"]
        assert (stats.pending, stats.running, stats.cancelled, stats.succeeded) == (0, 0, 11, 10)


async def test_a_cancelled_request_gives_up_its_place_and_its_id_at_once():
    config = batching(1, default_queue_policy=gr.QueuePolicy(max_queue_size=1))
    recorder = Recorder()
    async with serving(recorder, config) as (_, model):
        running = at(0, model.infer, rows(0))
        await asyncio.sleep(0.001)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await model.infer(rows(1), request_id="id")
        await asyncio.gather(running, model.infer(rows(2), request_id="id"))
    assert recorder.members == [[0], [2]]


@pytest.mark.parametrize(("aging", "start_ms"), [(None, 2100), (0.25, 400)])
async def test_ageing_bounds_starvation(aging, start_ms):
    recorder = Recorder(100)
    config = batching(1, priority_levels=2, priority_aging=aging)
    async with serving(recorder, config) as (_, model):
        urgent = [at(max(100 * i - 50, 0), model.infer, rows(1), priority=1) for i in range(21)]
        await outcomes(at(10, model.infer, rows(0)), *urgent)
    assert (start_ms, [0]) in recorder.batches


async def test_a_priority_reaches_the_second_stage_of_a_pipeline():
    second = Recorder(100)
    async with serving(second, batching(1, priority_levels=2)) as (engine, inner):

        async def first(batch):
            (request,) = batch.requests
            return await inner.infer({"x": batch["x"]}, priority=request.priority, request_id="in")

        outer = await engine.load("outer", first, batching(1, priority_levels=2))
        waiting = [at(0, inner.infer, rows(i)) for i in range(6)]
        await outcomes(at(10, outer.infer, rows(99), priority=1, request_id="out"), *waiting)
        assert [engine.explain(name).priority for name in ("out", "in")] == [1, 1]
    assert second.members[:3] == [[0], [99], [1]]


class Budget(gr.BatchHooks):
    def __init__(self, limit, fail_in=None):
        self.limit, self.fail_in, self.open = limit, fail_in, 0

    def initialize(self):
        self._maybe_fail("initialize")
        self.open += 1
        return [0]

    def include(self, total, inputs):
        if inputs["x"].item() == 2:
            self._maybe_fail("include")
        total[0] += inputs["x"].item()
        return total[0] <= self.limit

    def finalize(self, total):
        self.open -= 1
        self._maybe_fail("finalize")

    def _maybe_fail(self, hook):
        if hook == self.fail_in:
            raise SystemExit(hook)


@pytest.mark.parametrize(
    ("hooks", "members", "failed"),
    [
        (Budget(5), [[1, 2], [3], [4]], []),
        (Budget(-1), [[1], [2], [3], [4]], []),
        (Budget(5, "include"), [[1, 3], [4]], [2]),
        (Budget(5, "initialize"), [], [1, 2, 3, 4]),
        (Budget(5, "finalize"), [[1, 2], [3], [4]], []),
    ],
)
async def test_hooks_shape_batches_and_stall_nothing(hooks, members, failed):
    recorder = Recorder()
    async with serving(recorder, batching(hooks=hooks)) as (_, model):
        ended = await outcomes(*(at(0, model.infer, rows(i)) for i in (1, 2, 3, 4)))
    assert recorder.members == members
    assert [i for i, (_, kind) in enumerate(ended, 1) if kind is gr.ModelError] == failed
    assert hooks.open == 0


def padded(max_batch_size=2, **options):
    tensors = {
        "inputs": [gr.Input("x", "FP32", [-1], pad_value=0)],
        "outputs": [gr.Output("y", "FP32", [-1]), gr.Output("total", "FP32", [1])],
    }
    return batching(max_batch_size, config=tensors, **options)


def clip(length):
    return {"x": np.ones((1, length), np.float32)}


def measuring(lengths):
    async def model(batch):
        lengths.append(batch["x"].sum(1).astype(int).tolist())
        assert batch["x"].shape[1] == max(lengths[-1])
        await asyncio.sleep(0.01)
        return {"y": batch["x"] + 1, "total": batch["x"].sum(1, keepdims=True)}

    return model


async def test_unequal_lengths_are_grouped_padded_and_trimmed():
    seen, lengths = [], [100, 900, 110, 950]
    async with serving(measuring(seen), padded()) as (engine, model):
        responses = await asyncio.gather(*(model.infer(clip(n)) for n in lengths))
        assert engine.stats().models["m"].padding_share == pytest.approx(60 / 2120)
    assert seen == [[100, 110], [900, 950]]
    for response, length in zip(responses, lengths):
        np.testing.assert_array_equal(response["y"], np.full((1, length), 2))
        assert response["total"].tolist() == [[length]]


async def test_first_come_padding_is_available():
    seen = []
    async with serving(measuring(seen), padded(group_by_length=False, max_padding=1)) as (_, model):
        await asyncio.gather(*(model.infer(clip(n)) for n in (100, 900, 110, 950)))
    assert seen == [[100, 900], [110, 950]]


@pytest.mark.parametrize("seed", range(5))
async def test_grouping_starts_from_the_oldest_and_keeps_its_limits(seed):
    seen, waiting = [], random.Random(seed).choices(range(1, 200), k=150)
    config = padded(16, max_padding=0.2, max_batch_cost=600)
    async with serving(measuring(seen), config) as (_, model):
        await asyncio.gather(*(model.infer(clip(n)) for n in waiting))
    assert len(seen) < 75
    for lengths in seen:
        assert waiting[0] in lengths
        assert max(lengths) * len(lengths) <= 600
        assert sum(lengths) >= 0.8 * max(lengths) * len(lengths) - 1e-6
        for length in lengths:
            waiting.remove(length)


async def test_a_request_above_the_cost_budget_is_refused_at_once():
    async with serving(measuring([]), padded(max_batch_cost=1000)) as (_, model):
        with pytest.raises(gr.InvalidRequest, match="costs 1500, and max_batch_cost is 1000"):
            await model.infer(clip(1500))
        assert now_ms() == 0
        assert (await model.infer(clip(10)))["total"].item() == 10


async def test_equal_shapes_can_be_regrouped_without_padding():
    recorder = Recorder()
    async with serving(recorder, batching(group_by_length=True)) as (_, model):
        await asyncio.gather(*(model.infer({"x": np.full((1, 1 + i % 2), i)}) for i in range(4)))
    assert recorder.members == [[0, 2], [1, 3]]


async def test_shape_tensors_must_hold_equal_values():
    seen = []

    async def model(batch):
        seen.append((batch.size, batch["size"].tolist()))
        return {"y": batch["x"]}

    inputs = [gr.Input("x", "FP32", [1]), gr.Input("size", "INT64", [2], is_shape_tensor=True)]
    async with serving(model, batching(config={"inputs": inputs})) as (_, handle):
        sizes = [[2, 3], [2, 3], [3, 2]]
        await asyncio.gather(*(handle.infer(rows(0) | {"size": np.array(s)}) for s in sizes))
    assert seen == [(2, [2, 3]), (1, [3, 2])]


async def test_an_option_that_the_config_gives_no_effect_is_reported_once(caplog):
    config = gr.ModelConfig(max_batch_size=8, dynamic_batching=False)
    async with serving(Recorder(), config) as (_, model):
        for options in [{"priority": 1}, {"queue_timeout": 1}] * 2:
            await model.infer(rows(0), **options)
    assert caplog.text.count("ignores priority") == caplog.text.count("ignores queue_timeout") == 1
