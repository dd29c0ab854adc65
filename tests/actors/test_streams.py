import asyncio

import numpy as np
import pytest

import greenroom as gr
from support import Recorder, at, batching, now_ms, outcomes, rows, serving, until, waits


def counting(log, ms=10):
    """Each request's `x` says how many responses it gets."""

    async def model(batch):
        try:
            for index in range(int(batch["x"].max())):
                await asyncio.sleep(ms / 1000)
                log.append(index)
                for request, count in zip(batch.requests, batch["x"][:, 0]):
                    if index + 1 == count:
                        request.finish()
                yield {"y": np.full((batch.size, 1), index)}
        finally:
            log.append("closed")

    return model


async def read(model, count, **options):
    async with model.stream(rows(count), **options) as responses:
        return [(now_ms(), response["y"].item()) async for response in responses]


@pytest.mark.looptime
async def test_requests_of_one_batch_get_their_own_responses_and_ends():
    async with serving(counting([]), batching()) as (_, model):
        short, long = await asyncio.gather(at(0, read, model, 1), at(0, read, model, 3))
    assert short == (10, [(10, 0)])
    assert long == (30, [(10, 0), (20, 1), (30, 2)])


async def test_a_plain_generator_streams_with_backpressure():
    made = []

    def model(batch):
        for index in range(50):
            made.append(index)
            yield {"y": batch["x"] + index}

    async with serving(model, batching(config={"stream_window": 4})) as (engine, handle):
        async with handle.stream(rows(0), request_id="slow") as slow:
            await until(lambda: "slow_reader" in dict(waits(engine, "slow")))
            assert made == [0, 1, 2, 3]
            async with handle.stream(rows(100)) as other:
                assert [r["y"].item() async for r in other] == list(range(100, 150))
            assert [r["y"].item() async for r in slow] == list(range(50))


@pytest.mark.looptime
async def test_a_reader_that_stops_fails_after_its_limit_and_keeps_what_was_sent():
    log = []
    config = batching(config={"stream_window": 2, "stream_timeout": 5})
    async with serving(counting(log), config) as (engine, model), model.stream(rows(9)) as stream:
        await asyncio.sleep(5.019)
        assert log == [0, 1] and not engine.stats().models["m"].failed
        await asyncio.sleep(0.002)
        assert log == [0, 1, "closed"]
        assert [(await anext(stream))["y"].item() for _ in range(2)] == [0, 1]
        with pytest.raises(gr.QueueTimeout, match="stream_timeout"):
            await anext(stream)


@pytest.mark.looptime
async def test_a_slow_reader_does_not_hold_back_its_batch():
    config = batching(config={"stream_window": 2, "max_stream_bytes": 5000})
    async with serving(counting([]), config) as (_, model), model.stream(rows(40)) as slow:
        async with model.stream(rows(40)) as quick:
            assert len([response async for response in quick]) == 40
        assert now_ms() == 400
        with pytest.raises(gr.QueueFull, match="max_stream_bytes is 5000"):
            async for _ in slow:
                pass


@pytest.mark.looptime
@pytest.mark.parametrize("count", [4, 40], ids=["ended", "paused"])
async def test_stalled_streams_share_one_limit_and_a_prompt_reader_loses_nothing(count):
    """A response counts 520 bytes, so the limit has room for two stalled streams."""
    config = batching(1, config={"stream_window": 4, "max_pending_bytes": 5500})

    async def stall(model):
        async with model.stream(rows(count)) as responses:
            await asyncio.sleep(10)
            return len([response async for response in responses])

    async with serving(counting([]), config) as (_, model):
        stalled = asyncio.gather(*(stall(model) for _ in range(5)), return_exceptions=True)
        await asyncio.sleep(0.1)
        assert len(await read(model, 40)) == 40
        *dropped, fourth, fifth = await stalled
    assert fourth == fifth == count
    for error in dropped:
        assert isinstance(error, gr.QueueFull) and "max_pending_bytes (5500)" in str(error)


@pytest.mark.looptime
async def test_leaving_a_stream_closes_the_generator():
    log = []
    async with serving(counting(log), batching()) as (engine, model):
        async with model.stream(rows(1000)) as stream:
            await anext(stream)
        await asyncio.sleep(0.1)
        assert log == [0, "closed"]
        assert engine.stats().models["m"].cancelled == 1


@pytest.mark.looptime
async def test_a_stream_that_has_started_is_never_retried_but_one_that_has_not_is():
    runs = []

    async def model(batch):
        runs.append(values := batch["x"][:, 0].tolist())
        if 1 in values:
            raise ValueError("before")
        yield {"y": batch["x"]}
        if 3 in values:
            raise ValueError("after")

    async with serving(model, batching()) as (_, handle):
        first = await outcomes(at(0, read, handle, 0), at(0, read, handle, 1))
        second = await outcomes(at(0, read, handle, 2), at(0, read, handle, 3))
    assert [kind for _, kind in first + second] == ["ok", *[gr.ModelError] * 3]
    assert runs == [[0, 1], [0], [1], [2, 3]]


@pytest.mark.looptime
async def test_ordering_holds_a_later_stream_until_the_earlier_one_ends():
    config = batching(1, instances=2, preserve_ordering=True)
    async with serving(counting([]), config) as (_, model):
        first, second = await asyncio.gather(at(0, read, model, 5), at(1, read, model, 2))
    assert [ms for ms, _ in first[1]] == [10, 20, 30, 40, 50]
    assert second[1] == [(50, 0), (50, 1)]


@pytest.mark.looptime
async def test_cancelling_an_earlier_request_releases_those_held_behind_it():
    async def model(batch):
        await asyncio.sleep(batch["x"].item())
        return {"y": batch["x"]}

    async with serving(model, batching(1, instances=2, preserve_ordering=True)) as (engine, handle):
        first, second = at(0, handle.infer, rows(9)), at(0, handle.infer, rows(1), request_id="b")
        await asyncio.sleep(3)
        first.cancel()
        assert await outcomes(second) == [(3000, "ok")]
        assert waits(engine, "b") == [("ordering", 2000)]


@pytest.mark.looptime
async def test_infer_refuses_a_streaming_model_and_stream_takes_any():
    async with serving(counting([]), batching()) as (engine, model):
        with pytest.raises(gr.InvalidRequest, match=r"model\.stream"):
            await model.infer(rows(1))
        with pytest.raises(gr.InvalidRequest, match="9 rows"):
            async with model.stream(rows(*range(9))):
                pytest.fail("entry must admit or raise")
        await engine.load("m", Recorder(), batching())
        assert await read(model, 4) == [(100, 8)]


@pytest.mark.looptime
async def test_a_delayed_request_holds_back_no_result():
    delaying = gr.QueuePolicy(timeout_action="DELAY")
    config = batching(1, preserve_ordering=True, default_queue_policy=delaying)
    async with serving(Recorder(), config) as (_, model):
        calls = [at(i, model.infer, rows(i), queue_timeout=t) for i, t in enumerate([9, 0.01, 9])]
        assert await outcomes(*calls) == [(100, "ok"), (300, "ok"), (200, "ok")]


@pytest.mark.looptime
async def test_reading_after_the_block_is_left_says_so():
    async with serving(counting([]), batching()) as (_, model):
        async with model.stream(rows(9)) as stream:
            pass
        with pytest.raises(gr.InvalidRequest, match="has been left"):
            await anext(stream)
