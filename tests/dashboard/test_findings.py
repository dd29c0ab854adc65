"""Each finding is provoked on a real engine, and goes quiet once its remedy is applied."""

import asyncio
import time

import pytest

import greenroom as gr
import probes
from dashboard.scene import ask, wide
from generation.scripted import Script, greedy, scripted
from support import Recorder, at, batching, rows, serving

provoked_or_not = pytest.mark.parametrize("provoked", [True, False], ids=["provoked", "quiet"])


async def check(engine, provoked, rule, *words):
    found = (await ask(engine, "findings"))["findings"]
    assert {finding["rule"] for finding in found} == ({rule} if provoked else set())
    for word in words if provoked else ():
        assert word in f"{found[0]['evidence']} {found[0]['remedy']}"


def padded(**options):
    inputs, outputs = [gr.Input("x", "FP32", [-1], pad_value=0)], [gr.Output("y", "FP32", [-1])]
    return batching(config={"inputs": inputs, "outputs": outputs}, **options)


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("config", "provoked"),
    [
        (batching(), True),
        (batching(max_queue_delay=0.01), True),
        (padded(), False),
        (batching(group_by_length=True), False),
    ],
)
async def test_unequal_shapes(config, provoked):
    async with serving(Recorder(), config) as (engine, model):
        await asyncio.gather(*(model.infer(wide(20 + n % 3)) for n in range(48)))
        await check(engine, provoked, "unequal_shapes", "3 shapes", "1 of 8 rows", "input 'x'")


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("delay", "together", "gap_ms", "provoked"),
    [(0.02, 1, 50, True), (0.02, 3, 50, True), (0.02, 1, 6, False), (0, 1, 50, False)],
)
async def test_useless_delay(delay, together, gap_ms, provoked):
    async with serving(Recorder(1), batching(max_queue_delay=delay)) as (engine, model):
        await asyncio.gather(*(at(n // together * gap_ms, model.infer, rows(1)) for n in range(30)))
        await check(engine, provoked, "useless_delay", "20.00 ms", "none of their 30")


@pytest.mark.parametrize("kind", ["blocks", "blocks later", "streams", "awaits", "thread"])
async def test_blocked_loop(kind):
    def thread(batch):
        time.sleep(0.012)
        return {"y": batch["x"]}

    async def coroutine(batch):
        await asyncio.sleep(0.012) if kind != "blocks" else None
        return {"y": batch["x"]} if kind == "awaits" else thread(batch)

    async def generator(batch):
        yield thread(batch)

    function = {"thread": thread, "streams": generator}.get(kind, coroutine)
    async with serving(function, batching()) as (engine, model):
        for _ in range(6):
            async with model.stream(rows(1)) as responses:
                assert len([response async for response in responses]) == 1
        await check(engine, kind not in ("awaits", "thread"), "blocked_loop", "plain `def`")


@pytest.mark.looptime
@provoked_or_not
async def test_instances_starved_by_the_rate_limiter(provoked):
    group = gr.InstanceGroup(rate_limiter=gr.RateLimiter(global_resources={"memory": 1}))
    config = gr.ModelConfig(max_batch_size=2, instance_group=[group])
    async with gr.Engine(resources={"memory": 1 if provoked else 2}) as engine:
        models = [await engine.load(name, Recorder(), config) for name in "ab"]
        await asyncio.gather(*(model.infer(rows(1)) for model in models * 30))
        await check(engine, provoked, "starved_instances", "rate limiter", "resources=")


@provoked_or_not
async def test_instances_starved_by_the_event_loop(provoked):
    def model(batch):
        if not provoked:
            time.sleep(0.02)  # So the model is the bottleneck, however slow the machine is.
        return {"y": batch["x"]}

    async def hog():
        while provoked:
            time.sleep(0.02)
            await asyncio.sleep(0)

    async with serving(model, batching(4)) as (engine, handle):
        hogging = asyncio.create_task(hog())
        responses = await asyncio.gather(*(handle.infer(rows(1)) for _ in range(40)))
        hogging.cancel()
        for response in responses:  # No moment of its life is without a reason.
            told = engine.explain(response.id)
            assert told.waits[-1].reason == "delivery"
            parts = *told.waits, *told.batches
            assert sum(part.seconds for part in parts) == pytest.approx(told.seconds)
        await check(engine, provoked, "starved_instances", "event loop is the bottleneck")


def stateful(slots=8, **options):
    settings = gr.SequenceBatching(direct=gr.Direct(), **options)
    return gr.ModelConfig(max_batch_size=slots, sequence_batching=settings)


@pytest.mark.looptime
@provoked_or_not
async def test_sequences_left_to_expire(provoked):
    async with serving(Recorder(), stateful()) as (engine, model):
        for n in range(1, 7):
            await model.infer(rows(1), sequence_id=n, start=True, end=not provoked)
        await asyncio.sleep(2)
        await check(engine, provoked, "endless_sequences", "6 of the last 6", "end=True")


@pytest.mark.looptime
@pytest.mark.parametrize(("idle", "provoked"), [(11, True), (5, False)])
async def test_idle_sequences_that_keep_others_out(idle, provoked):
    async with serving(Recorder(), stateful(1)) as (engine, model):
        async with model.sequence() as first, model.sequence() as second:
            await first.infer(rows(1))
            waiting = at(0, second.infer, rows(1))
            await asyncio.sleep(idle)
            await check(engine, provoked, "endless_sequences", "1 in the backlog")
            waiting.cancel()


@pytest.mark.looptime
@provoked_or_not
async def test_wasted_padding(provoked):
    config = padded(max_padding=1, group_by_length=False) if provoked else padded()
    async with serving(Recorder(), config) as (engine, model):
        await asyncio.gather(*(model.infer(wide(100 if n % 2 else 10)) for n in range(32)))
        await check(engine, provoked, "wasted_padding", "45%")


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("request_rows", "later", "provoked"), [(1, 0, True), (1, 15, False), (9, 0, False)]
)
async def test_overload(request_rows, later, provoked):
    config = batching(default_queue_policy=gr.QueuePolicy(max_queue_size=10))
    async with serving(Recorder(), config) as (engine, model):
        await asyncio.gather(*(at(0, model.infer, rows(*[1] * request_rows)) for _ in range(30)))
        await asyncio.sleep(later)
        await check(engine, provoked, "overload", "20 requests")


@pytest.mark.looptime
@provoked_or_not
async def test_small_kv_cache(provoked):
    async with gr.Engine() as engine:
        chat = await engine.load("chat", scripted(Script(), blocks=8 if provoked else 64))
        await asyncio.gather(*(chat.generate([n] * 3, greedy(12)) for n in range(1, 9)))
        await check(engine, provoked, "small_kv_cache", "of the last 8", "max_tokens")


@pytest.mark.looptime
@pytest.mark.crashes
@provoked_or_not
async def test_crashed_actor(provoked):
    async with serving(Recorder(), batching()) as (engine, model):
        if provoked:
            probes.actors(model, "Batcher")[0].crashed(KeyError())
        await model.infer(rows(1))
        await check(engine, provoked, "crashed_actor", "batcher", "KeyError")


@pytest.mark.looptime
async def test_a_reload_starts_the_evidence_afresh():
    async with serving(Recorder(), batching()) as (engine, model):
        await asyncio.gather(*(model.infer(wide(20 + n % 3)) for n in range(48)))
        await check(engine, True, "unequal_shapes")
        await engine.load("m", Recorder(), padded())
        await check(engine, False, "unequal_shapes")


@pytest.mark.looptime
@provoked_or_not
async def test_overload_is_judged_by_the_latest_failures_alone(provoked):
    config = batching(default_queue_policy=gr.QueuePolicy(max_queue_size=10))
    async with serving(Recorder(), config) as (engine, model):
        too_many, too_large = rows(1), rows(*[1] * 9)
        earlier, latest = (too_large, too_many) if provoked else (too_many, too_large)
        await asyncio.gather(*(at(0, model.infer, earlier) for _ in range(100)))
        await asyncio.gather(*(at(20_000, model.infer, latest) for _ in range(30)))
        await check(engine, provoked, "overload", "20 requests")
