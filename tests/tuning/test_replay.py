import asyncio
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import greenroom as gr
from greenroom.observe import tracefile
from greenroom.tools.tune.recording import read_recording
from greenroom.tools.tune.simulated_model import VirtualLoop
from greenroom.tools.tune.simulator import RecordedRequest, Workload, simulate
from greenroom.tools.tune.timing import (
    Curve,
    MeasuredBatch,
    Noise,
    ServiceTimes,
    fit_curve,
    fit_service,
)
from support import batching, rows
from tuning.traffic import at_random, from_callers, linear, timed, traced

MS = 10**6
RANDOM = at_random(1000)


@pytest.fixture(scope="module")
def recording():
    return read_recording(traced(batching(32, max_queue_delay=0.005), RANDOM))


def predict(recording, config, load=1):
    workload, pads = recording.workload.scaled(load), recording.settings.pads
    return replace(simulate(config, workload, recording.service, pads=pads), guessed=0)


def really(config, send, model=None):
    return read_recording(traced(config, send, model)).observed


@pytest.mark.parametrize(
    "config",
    [
        batching(32),
        batching(4),
        batching(32, max_queue_delay=0.00997),
        batching(32, preferred_batch_size=[4, 8], max_queue_delay=0.00303),
        batching(8, instances=2),
        batching(32, latency_target=0.01203),
        batching(4, default_queue_policy=gr.QueuePolicy(max_queue_size=6)),
        batching(4, default_queue_policy=gr.QueuePolicy(default_timeout=0.00905)),
    ],
    ids=["plain", "small", "delay", "preferred", "instances", "target", "refusals", "timeouts"],
)
def test_other_settings_are_predicted_exactly(recording, config):
    real = really(config, RANDOM)
    assert predict(recording, config) == real != recording.observed


def test_a_noisy_model_replays_as_it_ran():
    draw = random.Random(0)
    model = timed(lambda size: linear(size) + draw.choice([0, 0.1, 0.7] * 9 + [30]))
    recording = read_recording(traced(batching(16), RANDOM, model))
    assert predict(recording, recording.config) == recording.observed
    assert recording.observed.p99 > 0.03


def test_priorities_and_the_callers_own_timeouts_are_replayed():
    send = at_random(1000, options=lambda n: {"priority": 1 + n % 2, "queue_timeout": 0.02005})
    recording = read_recording(traced(batching(32, priority_levels=2), send))
    config = batching(4, priority_levels=2)
    assert predict(recording, config) == (real := really(config, send))
    assert real.lost > 0.1


def test_lengths_are_replayed_with_their_padding():
    def function(**options):
        @gr.batched(cost=len, **options)
        async def work(texts):
            await asyncio.sleep((2.001 + 0.1 * len(texts) * max(map(len, texts))) / 1000)
            return texts

        return work

    send = at_random(500, inputs=lambda n: "x" * (1 + n * 7 % 10))
    recording = read_recording(traced(None, send, function(max_padding=1)))
    real = really(None, send, function(max_padding=0.3))
    assert predict(recording, batching(32, max_padding=0.3)) == real != recording.observed


@pytest.mark.parametrize("think_ms", [0, 1])
def test_callers_that_wait_for_answers_are_replayed_as_such(think_ms):
    recording = read_recording(traced(batching(16), from_callers(24, think_ms=think_ms)))
    assert (recording.workload.callers, recording.workload.think_ns) == (24, think_ms * MS)
    config = batching(8, instances=2)
    assert predict(recording, config) == really(config, from_callers(24, think_ms=think_ms))
    assert predict(recording, config, 0.5) == really(config, from_callers(12, think_ms=think_ms))
    # Twice the callers wait twice as long for a model that is always busy.
    busy = predict(recording, batching(8), 2)
    assert busy.p50 == pytest.approx((6 * linear(8) - think_ms) / 1000)


def test_random_arrivals_and_bursts_are_not_taken_for_waiting_callers(recording):
    async def bursts(call):
        for _ in range(10):
            await asyncio.gather(*(call(rows(1)) for _ in range(20)), asyncio.sleep(0.05))

    overloaded = read_recording(traced(batching(2), RANDOM))
    bursty = read_recording(traced(batching(32), bursts))
    assert [each.workload.callers for each in (recording, overloaded, bursty)] == [0, 0, 0]
    assert predict(bursty, bursty.config, 2).mean_rows == 20


def test_a_caller_that_held_the_loop_between_calls_is_seen_to_have():
    async def slowly(call):
        async def caller():
            asyncio.get_running_loop().busy_for(MS)
            await call(rows(1))

        for _ in range(20):
            await asyncio.gather(*(caller() for _ in range(5)), asyncio.sleep(0.05))

    recording = read_recording(traced(batching(8), slowly, loop=VirtualLoop))
    assert predict(recording, recording.config) == recording.observed
    assert recording.observed.mean_rows == 5


def test_calls_that_held_the_loop_still_share_a_batch():
    arrivals = [RecordedRequest(n * 10_000, same_turn=n > 0) for n in range(8)]
    service = ServiceTimes(Curve({1: MS}))
    assert simulate(batching(8), Workload(arrivals), service).mean_rows == 8
    apart = [replace(arrival, same_turn=False) for arrival in arrivals]
    assert simulate(batching(8), Workload(apart), service).mean_rows == 4


@pytest.mark.parametrize(
    ("stages", "last_ms"), [(True, 1 + 3 * 10 + 2), (False, 3 * 10 + 1 + 2 * 3 + 3 * 2)]
)
def test_a_staged_batch_does_not_wait_for_the_way_there_and_back(stages, last_ms):
    hops = {"from_idle_ns": [MS], "from_answer_ns": [3 * MS], "way_back_ns": [2 * MS]}
    service = ServiceTimes(Curve({2: 10 * MS}), stages=stages, **hops)
    workload = Workload([RecordedRequest(0, same_turn=n > 0) for n in range(6)])
    assert simulate(batching(2), workload, service).p99 == last_ms / 1000


def test_a_trace_that_has_wrapped_is_read_from_its_newest_part():
    recording = read_recording(traced(batching(32), RANDOM, trace_capacity=300))
    assert 100 < len(recording.workload.arrivals) < 300
    assert recording.service.curve.time_ns(5) == round(linear(5) * MS)


def test_the_curve_ignores_outliers_and_never_falls():
    curve = fit_curve([(1, 10)] * 4 + [(1, 900), (2, 500)] + [(4, 30)] * 3 + [(8, 20)] * 3)
    assert (curve.works, curve.times_ns) == ([1, 4, 8], [10, 25, 25])


def test_the_curve_says_where_it_guesses():
    curve = Curve({4: 40, 5: 45, 32: 180})
    assert [curve.time_ns(work) for work in (1, 16, 64)] == [25, 100, 340]
    works = 1, 2, 7, 16, 24, 35, 64
    assert [work for work in works if curve.is_measured(work)] == [2, 7, 24, 35]
    assert not Curve({4: 40, 5: 45}).is_measured(2)
    assert [Curve({4: 40}).time_ns(work) for work in (1, 8)] == [40, 80]


def test_a_stall_falls_on_one_batch_whatever_the_sizes():
    noise = Noise([(4, 1, 0, 0), (4, 1.5, 1000, 0), (4, 1, 0, 70)])
    times, loop_stalls = zip(*(noise.applied(10, first, 2) for first in range(0, 12, 2)))
    assert (times, loop_stalls) == ((10, 10, 1015, 15, 10, 10), (0, 0, 0, 0, 70, 0))
    assert noise.applied(100, 0, 12) == (1100, 70)


def test_a_stall_of_the_loop_counts_once_and_a_staged_batch_runs_through_it():
    # A thread runs eight batches of 10 ms. The loop is held from 30 ms to 70 ms, so the third and
    # the fourth are both answered late, and the fifth starts late.
    formed = [0, 0, 10, 20, 70, 70, 80, 90]
    started = [0, 10, 20, 30, 70, 80, 90, 100]
    answered = [10, 20, 70, 70, 80, 90, 100, 110]
    measured = []
    for number, times in enumerate(zip(formed, started, answered)):
        formed_ns, started_ns, answered_ns = (time * MS for time in times)
        batch = SimpleNamespace(number=number, instance=0, requests=1, retry_of=None)
        batch.formed_ns, batch.started_ns, batch.split_ns = (
            formed_ns,
            started_ns,
            started_ns + 10 * MS,
        )
        measured.append(MeasuredBatch(batch, 1, 0, answered_ns))
    service, _ = fit_service(measured, stages=True)
    workload = Workload([RecordedRequest(0, same_turn=n > 0) for n in range(8)])
    result = simulate(batching(1), workload, service)
    assert (result.p50, result.p99) == pytest.approx((0.07, 0.11), abs=0.001)


def test_an_unloaded_model_of_the_same_name_is_no_part_of_the_recording():
    async def main():
        async with gr.Engine() as engine:
            for count in 150, 100:
                model = await engine.load("m", timed(), batching())
                await from_callers(4, count)(model.infer)
                trace = tracefile.capture(engine.running())
                await engine.unload("m")
        return trace

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        trace = runner.run(main())
    assert len(read_recording(trace).workload.arrivals) == 100
