import asyncio

import numpy as np
import pytest

import greenroom as gr
from support import Recorder, at, batching, outcomes, rows, serving, waits

pytestmark = pytest.mark.looptime


def cached(max_bytes=2**20, **options):
    return batching(1, config={"response_cache": gr.ResponseCache(max_bytes=max_bytes)}, **options)


async def test_a_hit_is_a_copy_that_no_caller_can_spoil():
    recorder = Recorder()
    async with serving(recorder, cached()) as (engine, model):
        for _ in range(3):
            response = await model.infer(rows(1))
            assert response["y"].item() == 2
            response["y"] += 5
        stats = engine.stats().models["m"]
        assert (stats.cache_hits, stats.cache_misses, response.timing.compute) == (2, 1, 0)
    assert recorder.members == [[1]]


async def test_the_key_covers_type_shape_outputs_salt_and_load():
    recorder = Recorder()
    async with serving(recorder, cached()) as (engine, model):
        zeros = np.zeros((1, 2), np.float32)
        for x in zeros, zeros.view(np.int32), zeros.reshape(1, 1, 2):
            await model.infer({"x": x})
        await model.infer({"x": zeros}, outputs=["y"])
        await model.infer({"x": zeros}, cache_salt="tenant")
        await engine.load("m", recorder, cached())
        await model.infer({"x": zeros})
    assert len(recorder.batches) == 6


async def test_a_stream_has_a_salt_too():
    recorder = Recorder()
    async with serving(recorder, cached()) as (_, model):
        for salt in "a", "a", "b":
            async with model.stream(rows(1), cache_salt=salt) as responses:
                assert len([response async for response in responses]) == 1
    assert len(recorder.batches) == 2


async def test_strings_are_told_apart_by_their_boundaries():
    async def model(batch):
        return {"y": batch["x"]}

    async with serving(model, cached()) as (_, handle):
        for strings in [b"ab", b"c"], [b"a", b"bc"]:
            response = await handle.infer({"x": np.array([strings], object)})
            assert response["y"].tolist() == [strings]


async def test_the_least_recently_used_is_dropped_at_the_byte_limit():
    recorder = Recorder()
    async with serving(recorder, cached(1100)) as (_, model):
        for value in 1, 2, 1, 3, 1, 2:
            await model.infer(rows(value))
    assert recorder.members == [[1], [2], [3], [2]]


async def test_identical_requests_in_flight_run_once_and_errors_are_not_kept():
    recorder = Recorder(poison=[2])
    async with serving(recorder, cached()) as (engine, model):
        calls = [at(ms, model.infer, rows(v)) for ms, v in [(0, 1), (0, 2), (0, 2), (300, 2)]]
        ended = await outcomes(at(40, model.infer, rows(1), request_id="twin"), *calls)
        assert waits(engine, "twin") == [("identical_request", 60)]
    assert ended == [(100, "ok")] * 2 + [(200, gr.ModelError)] * 2 + [(400, gr.ModelError)]
    assert recorder.members == [[1], [2], [2]]


@pytest.mark.parametrize("cancel_ms", [50, 150])
async def test_cancelling_one_of_several_identical_requests_spares_the_others(cancel_ms):
    recorder, inputs = Recorder(), rows(1)
    async with serving(recorder, cached()) as (_, model):
        busy, leader = at(0, model.infer, rows(0)), at(1, model.infer, inputs)
        followers = [at(2, model.infer, rows(1)) for _ in range(2)]
        await asyncio.sleep(cancel_ms / 1000)
        leader.cancel()
        inputs["x"] += 50
        ended = await asyncio.gather(*followers, busy)
    assert [(ms, response["y"].item()) for ms, response in ended[:2]] == [(200, 2)] * 2
    assert recorder.members == [[0], [1]]


async def test_each_identical_request_has_its_own_timeout():
    async with serving(Recorder(), cached()) as (_, model):
        calls = [at(1, model.infer, rows(1), queue_timeout=t) for t in (0.01, 0.02, 0.15, 0.15)]
        ended = await outcomes(at(0, model.infer, rows(0)), *calls)
    assert ended[1:] == [(11, gr.QueueTimeout), (21, gr.QueueTimeout), (200, "ok"), (200, "ok")]


async def test_a_hit_keeps_its_place_in_the_order():
    async with serving(Recorder(), cached(preserve_ordering=True)) as (_, model):
        calls = [at(ms, model.infer, rows(v)) for ms, v in [(0, 1), (200, 2), (210, 3), (220, 1)]]
        assert [ms for ms, _ in await outcomes(*calls)] == [100, 300, 400, 400]


async def test_a_streaming_model_cannot_be_cached():
    async def model(batch):
        yield batch

    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="streaming model"):
            await engine.load("m", model, cached())
