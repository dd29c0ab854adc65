import asyncio
import random
import time
from bisect import bisect_left

import msgspec
import pytest

import greenroom as gr
import probes
from greenroom.observe.statistics import statistics
from greenroom_actors.endpoint.counters import BOUNDS_NS, Histogram
from support import Recorder, at, batching, rows, serving

pytestmark = pytest.mark.looptime


def totals(model):
    """Each of the request totals as (count, milliseconds)."""
    found = msgspec.to_builtins(statistics(probes.endpoint(model)).inference_stats)
    return {name: (each["count"], each["ns"] / 1e6) for name, each in found.items()}


@pytest.mark.parametrize("ordered", [False, True])
async def test_each_request_is_charged_its_wait_and_all_of_its_batch(ordered):
    async with serving(Recorder(100), batching(preserve_ordering=ordered)) as (_, model):
        assert statistics(probes.endpoint(model)).last_inference == 0
        await asyncio.gather(
            at(0, model.infer, rows(1)),
            at(30, model.infer, rows(2, 3)),
            at(60, model.infer, rows(4)),
        )
        found = statistics(probes.endpoint(model))
        assert totals(model) == {
            "success": (3, 100 + 170 + 140),
            "fail": (0, 0),
            "queue": (3, 70 + 40),
            "compute_input": (3, 0),
            "compute_infer": (3, 300),
            "compute_output": (3, 0),
            "cache_hit": (0, 0),
            "cache_miss": (0, 0),
        }
    assert (found.name, found.version) == ("m", "1")
    assert (found.inference_count, found.execution_count) == (4, 2)
    by_size = [(b.batch_size, b.compute_infer.count, b.compute_infer.ns) for b in found.batch_stats]
    assert by_size == [(1, 1, 10**8), (3, 1, 10**8)]
    assert abs(found.last_inference / 1000 - time.time()) < 60


async def test_failures_and_cancellations_count_only_as_failures():
    async with serving(Recorder(100, poison=[9]), batching()) as (_, model):
        gone, kept = at(0, model.infer, rows(1)), at(0, model.infer, rows(2))
        late = at(10, model.infer, rows(3), queue_timeout=0.02)
        await asyncio.sleep(0.05)
        gone.cancel()
        await asyncio.gather(kept, late, at(200, model.infer, rows(9)))
        found = totals(model)
        assert (found["success"], found["fail"]) == ((1, 100), (3, 50 + 20 + 100))
        assert found["compute_infer"] == (1, 100)
        assert (
            statistics(probes.endpoint(model)).inference_count,
            statistics(probes.endpoint(model)).execution_count,
        ) == (1, 1)


async def test_an_answer_from_the_cache_queues_but_does_not_compute():
    config = batching(config={"response_cache": gr.ResponseCache()})
    async with serving(Recorder(100), config) as (_, model):
        await asyncio.gather(*(at(ms, model.infer, rows(1)) for ms in (0, 40, 200)))
        found = totals(model)
        assert (found["success"], found["queue"]) == ((3, 160), (3, 60))
        assert found["compute_infer"] == (1, 100)
        assert (found["cache_hit"][0], found["cache_miss"][0]) == (2, 1)
        assert statistics(probes.endpoint(model)).inference_count == 1


async def test_fillers_of_a_direct_batch_are_not_inferences():
    settings = gr.SequenceBatching(direct=gr.Direct())
    async with serving(
        Recorder(10), gr.ModelConfig(max_batch_size=4, sequence_batching=settings)
    ) as (_, model):
        async with model.sequence() as first, model.sequence() as second:
            await first.infer(rows(1))
            await second.infer(rows(2))
        assert statistics(probes.endpoint(model)).inference_count == 2
        assert totals(model)["compute_infer"] == (2, 20)


async def test_an_iterative_request_computes_from_its_first_batch_to_its_last():
    async def thrice(batch):
        await asyncio.sleep(0.01)
        for request in batch.requests:
            request.state["turns"] = request.state.get("turns", 0) + 1
            if request.state["turns"] < 3:
                request.reschedule()
        return {"y": batch["x"]}

    settings = gr.SequenceBatching(iterative_sequence=True)
    async with serving(thrice, gr.ModelConfig(max_batch_size=4, sequence_batching=settings)) as (
        _,
        model,
    ):
        await asyncio.gather(at(0, model.infer, rows(1)), at(4, model.infer, rows(2)))
        assert (totals(model)["queue"], totals(model)["compute_infer"]) == ((2, 6), (2, 60))


async def test_a_generation_queues_only_until_its_first_step():
    from generation import scripted

    async with scripted.serving() as (_, llm, _):
        await asyncio.gather(*(at(ms, llm.generate, [1, 2], scripted.greedy(3)) for ms in (0, 4)))
        assert (totals(llm)["queue"], totals(llm)["compute_infer"]) == ((2, 6), (2, 60))
        assert statistics(probes.endpoint(llm)).execution_count == 4


async def test_an_ensemble_computes_while_its_steps_run():
    config = gr.ModelConfig(
        max_batch_size=8,
        inputs=[gr.Input("x", "FP32", [1])],
        outputs=[gr.Output("y", "FP32", [1])],
        ensemble_scheduling=[gr.EnsembleStep("m", {"x": "x"}, {"y": "y"})],
    )
    async with serving(Recorder(100), batching()) as (engine, _):
        outer = await engine.load("outer", config)
        await outer.infer(rows(1, 2))
        assert (totals(outer)["queue"], totals(outer)["compute_infer"]) == ((1, 0), (1, 100))
        found = statistics(probes.endpoint(outer))
        assert (found.inference_count, found.execution_count) == (2, 1)


async def test_a_histogram_filled_by_batches_equals_one_filled_singly():
    draw, now = random.Random(0), 10**12
    histogram, expected, total = Histogram(), [0] * (len(BOUNDS_NS) + 1), 0
    for _ in range(300):
        near = [bound + draw.choice([-1, 0, 1]) for bound in draw.sample(BOUNDS_NS, 2)]
        times = [*near, *(round(10 ** draw.uniform(3, 11)) for _ in range(6))][draw.randrange(8) :]
        histogram.add(sorted(now - took for took in times), now)
        total += sum(times)
        for took in times:
            expected[bisect_left(BOUNDS_NS, took)] += 1
    assert (histogram.counts, histogram.total_ns) == (expected, total)
