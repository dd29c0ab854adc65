"""What a model remembers beyond the trace's ring, and the watch on the event loop."""

import asyncio

import pytest

import probes
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.endpoint import history as recent
from greenroom_actors.instance.executors.loop import _BlockingTimer
from support import Recorder, at, batching, rows, serving, waits

pytestmark = pytest.mark.looptime


async def test_the_sample_is_even_and_a_flood_hides_no_other_failure():
    async with serving(Recorder(90), batching(100), trace_capacity=10) as (engine, model):
        for _ in range(40):
            await asyncio.gather(*(model.infer(rows(1)) for _ in range(100)), asyncio.sleep(0.1))
        memory = probes.endpoint(model).recorder.history
        assert [second.ended for second in memory.seconds()] == [1000] * 4
        assert len(memory.sample) == recent.SAMPLES_KEPT
        assert len({request.number % 101 for request in list(memory.sample)[-300:]}) == 100
        assert memory.sample[-1].ended_ns - memory.sample[0].ended_ns > 2.8e9
        await asyncio.gather(
            at(4100, model.infer, rows(1)),
            at(4110, model.infer, rows(1), request_id="rare", queue_timeout=0.01),
            *(at(4105 + n % 2 * 100, model.infer, rows()) for n in range(300)),
        )
        assert len(memory.failures) == recent.FAILURES_EACH_SECOND + 1
        assert engine.explain("rare").failure == "QueueTimeout"


async def test_memory_is_fixed(monkeypatch):
    for limit in "SAMPLES_KEPT", "FAILURES_KEPT", "WAITS_KEPT", "SECONDS_KEPT":
        monkeypatch.setattr(recent, limit, 5)
    async with serving(Recorder(1), batching(max_queue_delay=0.05)) as (_, model):
        for _ in range(64):
            await asyncio.gather(at(0, model.infer, rows(1)), at(0, model.infer, rows()))
            await asyncio.sleep(0.074)
        memory = probes.endpoint(model).recorder.history
        kept = memory.slowest(), memory.failures, memory.seconds(), memory.waits, memory.sample
        assert list(map(len, kept)) == [12, 5, 6, 5, 5]


async def test_waits_that_were_forgotten_are_not_blamed_on_the_event_loop(monkeypatch):
    monkeypatch.setattr(recent, "WAITS_KEPT", 4)
    config = batching(2, priority_levels=2, max_queue_delay=10)
    async with serving(Recorder(10), config, trace_capacity=3) as (engine, model):
        low = at(0, model.infer, rows(1), priority=2, request_id="low", queue_timeout=0.2)
        await asyncio.gather(
            *(at(n * 20 + 5, model.infer, rows(1, 1), priority=1) for n in range(9))
        )
        await low
        (first, forgotten_ms), *known = waits(engine, "low")
        assert first == "forgotten" and forgotten_ms > 100
        assert {reason for reason, _ in known} == {"filling", "higher_priority"}


async def test_a_watched_coroutine_is_cancelled_and_fails_as_any_other():
    seen = []

    async def work():
        try:
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            seen.append("cancelled")
        await asyncio.sleep(1)
        raise KeyError("late")

    async def watched():
        await _BlockingTimer().watch(work(), BatchRecord(1, "q", "full", 1, 1, 0, 0))

    task = asyncio.create_task(watched())
    await asyncio.sleep(0.5)
    task.cancel()
    with pytest.raises(KeyError, match="late"):
        await task
    assert seen == ["cancelled"]
