"""Each finding is provoked on a real engine, and goes once its remedy is applied to that engine."""

import asyncio
import time

import pytest

import greenroom as gr
import probes
from dashboard.incidents import Fickle, arrivals, timing_out
from dashboard.scene import ask, wide
from generation.scripted import Script, greedy, scripted
from greenroom.dashboard.findings import TITLES, evidence
from support import Recorder, at, batching, rows, serving

on_virtual_time = pytest.mark.looptime


async def finds(engine, *rules, saying=()):
    """Exactly these. The first has the words."""
    found = (await ask(engine, "findings"))["findings"]
    assert list(dict.fromkeys(finding["rule"] for finding in found)) == list(rules), found
    for words in saying:
        assert words in f"{found[0]['evidence']} {found[0]['remedy']}"


def padded(**options):
    inputs, outputs = [gr.Input("x", "FP32", [-1], pad_value=0)], [gr.Output("y", "FP32", [-1])]
    return batching(config={"inputs": inputs, "outputs": outputs}, **options)


def test_every_rule_has_a_test():
    assert [rule for rule in TITLES if f"test_{rule}" not in globals()] == []


# A model that is down, stuck, slowed or failing.


@on_virtual_time
async def test_not_ready():
    fickle = Fickle()
    async with serving(fickle, batching(config={"execution_timeout": 0.1})) as (engine, model):
        fickle.now.update(ms=1e9, load_error="CUDA out of memory")
        await at(0, model.infer, rows(1))
        await asyncio.sleep(1)
        await finds(engine, "not_ready", "lost_instance", saying=["CUDA out of memory"])
        await asyncio.sleep(2000)
        down, lost = (await ask(engine, "actors"))["incidents"]
        assert down["times"] > 60 and "execution_timeout" in lost["cause"]
        fickle.now.update(ms=10, load_error=None)
        await asyncio.sleep(30)
        await finds(engine, "lost_instance")


@on_virtual_time
async def test_not_ready_for_want_of_a_step():
    async with serving(Recorder(), batching()) as (engine, _):
        steps = [gr.EnsembleStep("m", {"x": "x"}, {"y": "y"})]
        tensors = {"inputs": [gr.Input("x", "FP32", [1])], "outputs": [gr.Output("y", "FP32", [1])]}
        await engine.load(
            "both", gr.ModelConfig(max_batch_size=8, ensemble_scheduling=steps, **tensors)
        )
        await engine.unload("m")
        await finds(engine, "not_ready", saying=["models that it runs"])
        await engine.load("m", Recorder(), batching())
        await finds(engine)


@on_virtual_time
@pytest.mark.parametrize(("earlier", "patience"), [(10, 1), (0, 30)])
async def test_stuck_batch(earlier, patience):
    fickle = Fickle()
    async with serving(fickle, batching()) as (engine, model):
        for _ in range(earlier):
            await model.infer(rows(1))
        fickle.now["ms"] = 1e9
        stuck = at(0, model.infer, rows(1))
        await asyncio.sleep(patience - 0.1)
        await finds(engine)
        await asyncio.sleep(45.1 - patience)
        await finds(engine, "stuck_batch", saying=["for 45 s", "Set `execution_timeout`"])
        await engine.load("m", fickle, batching(config={"execution_timeout": 0.5}))
        stuck.cancel()
        await at(0, model.infer, rows(1))
        await asyncio.sleep(45)
        await finds(engine, "lost_instance")


@on_virtual_time
async def test_a_large_batch_and_a_long_stream_are_not_stuck():
    async def by_the_row(batch):
        await asyncio.sleep(0.05 * batch.size)
        return {"y": batch["x"]}

    async def streaming(batch):
        for _ in range(100):
            await asyncio.sleep(0.5)
            yield {"y": batch["x"]}

    async with serving(by_the_row, batching(64)) as (engine, model):
        for _ in range(10):
            await model.infer(rows(1))
        large = at(0, model.infer, rows(*range(64)))
        await asyncio.sleep(3)
        await finds(engine)
        await large
        async with (await engine.load("s", streaming, batching())).stream(rows(1)) as responses:
            for _ in range(80):
                await anext(responses)
            await finds(engine)


@on_virtual_time
async def test_slowed_model():
    fickle = Fickle()
    async with serving(fickle, batching()) as (engine, model):
        for ms, count in (10, 20), (5000, 9):
            fickle.now["ms"] = ms
            for _ in range(count):
                await model.infer(rows(1))
        await finds(engine, "slowed_model", saying=["about 5.000 s", "took 10.00 ms"])
        fickle.now["ms"] = 10
        await arrivals(model, 5, 1)
        await finds(engine)


@on_virtual_time
async def test_failing_requests():
    async with serving(Recorder(1, poison=[1]), batching()) as (engine, model):
        await arrivals(model, 10, 1)
        await finds(engine, "failing_requests", saying=["100%", "ModelError from ValueError"])
        await arrivals(model, 50, 1, value=2)
        await finds(engine)


@on_virtual_time
@pytest.mark.parametrize("remedy", ["a longer timeout", "time"])
async def test_lost_instance(remedy):
    async with serving(Recorder(), batching(config={"execution_timeout": 0.05})) as (engine, model):
        await arrivals(model, 2, 1)
        await finds(engine, "lost_instance", saying=["2 lost", "raise `execution_timeout`"])
        if remedy == "time":
            await asyncio.sleep(300)
        else:
            await engine.load("m", Recorder(), batching(config={"execution_timeout": 1}))
            await arrivals(model, 2, 1)
        await finds(engine)
        assert engine.stats().models["m"].restarts == 2


@on_virtual_time
@pytest.mark.crashes
async def test_crashed_actor():
    async with serving(Recorder(), batching()) as (engine, model):
        probes.actors(model, "Batcher")[0].crashed(KeyError())
        await model.infer(rows(1))
        await finds(engine, "crashed_actor", saying=["batcher", "KeyError"])
        await asyncio.sleep(300)
        await finds(engine)
        assert (await ask(engine, "actors"))["incidents"][0]["cause"] == "KeyError"


# More than it can serve in time. The model of these serves 80 requests a second.


@on_virtual_time
async def test_overload():
    async with serving(Recorder(), batching()) as (engine, model):
        sending = asyncio.create_task(arrivals(model, 120, 6))
        await asyncio.sleep(5.9)
        queued = engine.stats().models["m"].pending
        await finds(engine, "overload", saying=[f"{queued} requests are queued", "Add instances"])
        await model.update(instance_group=[gr.InstanceGroup(4)])
        await sending
        await arrivals(model, 120, 1)
        await finds(engine)


@on_virtual_time
async def test_a_long_queue_that_grows_slowly_is_an_overload():
    async with serving(Recorder(1000), batching()) as (engine, model):
        traffic = asyncio.gather(
            arrivals(model, 10, 40), *(model.infer(rows(1)) for _ in range(400))
        )
        await asyncio.sleep(30.5)
        await finds(engine, "overload", saying=["has grown"])
        await traffic


@on_virtual_time
async def test_a_burst_that_drains_and_a_steady_queue_are_no_overload():
    async def caller():
        for _ in range(4):
            await model.infer(rows(1))

    async with serving(Recorder(), batching()) as (engine, model):
        await arrivals(model, 10, 5)
        for calls in [model.infer(rows(1)) for _ in range(800)], [caller() for _ in range(200)]:
            ended = asyncio.gather(*calls)
            while not ended.done():
                await finds(engine)
                await asyncio.sleep(1)


@on_virtual_time
@pytest.mark.parametrize("remedy", ["instances", "max_pending_requests"])
async def test_overload_whose_callers_give_up(remedy):
    async with serving(Recorder(), batching()) as (engine, model):
        await arrivals(timing_out(model, 0.5), 150, 3)
        cancelled = engine.stats().models["m"].cancelled
        await finds(engine, "overload", saying=[f"cancelled {cancelled} of the 450", "500.00 ms"])
        limit = {"max_pending_requests": 24} if remedy != "instances" else {}
        await engine.load("m", Recorder(), batching(8, 1 if limit else 2, limit))
        await asyncio.sleep(1)
        await arrivals(timing_out(model, 0.5), 150, 2)
        assert engine.stats().models["m"].cancelled == cancelled
        await finds(engine, *["overload"] * len(limit), saying=[*limit])


@on_virtual_time
async def test_callers_that_leave_a_stream_early_are_no_overload():
    async with gr.Engine() as engine:
        chat = await engine.load("chat", scripted(Script()))
        for _ in range(10):
            async with chat.stream([1, 2], greedy(20)) as chunks:
                await anext(chunks)
        assert engine.stats().models["chat"].cancelled == 10
        await finds(engine)


# Each setting's config and call options, with room for about `n` requests.
LIMITS = {
    "max_pending_requests": lambda n: (batching(config={"max_pending_requests": n}), {}),
    "max_pending_bytes": lambda n: (batching(config={"max_pending_bytes": 4 * n}), {}),
    "max_queue_size": lambda n: (
        batching(default_queue_policy=gr.QueuePolicy(max_queue_size=n)),
        {},
    ),
    "default_timeout": lambda n: (
        batching(default_queue_policy=gr.QueuePolicy(default_timeout=n / 64)),
        {},
    ),
    "queue_timeout": lambda n: (batching(), {"queue_timeout": n / 64}),
    "latency_target": lambda n: (batching(latency_target=n / 64), {}),
}


@on_virtual_time
@pytest.mark.parametrize("limit", LIMITS)
async def test_overload_names_the_limit_that_binds(limit):
    async def burst(room):
        config, options = LIMITS[limit](room)
        model = await engine.load("m", Recorder(), config)
        await asyncio.gather(*(at(0, model.infer, rows(1), **options) for _ in range(40)))

    async with gr.Engine() as engine:
        await burst(10)
        stats = engine.stats().models["m"]
        turned_away = f"`{limit}` turned away {40 - stats.succeeded} requests"
        await finds(engine, "overload", saying=[turned_away, f"raise `{limit}`"])
        await burst(64)
        assert engine.stats().models["m"].succeeded == stats.succeeded + 40
        await finds(engine)


@on_virtual_time
async def test_overload_is_judged_by_the_last_seconds_and_by_limits_alone():
    config = batching(default_queue_policy=gr.QueuePolicy(max_queue_size=10))
    async with serving(Recorder(), config) as (engine, model):
        await asyncio.gather(*(at(0, model.infer, rows(1)) for _ in range(100)))
        await asyncio.gather(*(at(20_000, model.infer, rows(*[1] * 9)) for _ in range(30)))
        await finds(engine)


@on_virtual_time
async def test_urgent_behind_bulk():
    async def by_the_row(batch):
        await asyncio.sleep(0.01 * batch.size)
        return {"y": batch["x"]}

    async def mixed_load(**options):
        model = await engine.load("m", by_the_row, batching(64, **options))
        bulk = asyncio.gather(*(model.infer(rows(1)) for _ in range(640)))
        took = await arrivals(model, 2, 5, priority=1)
        await bulk
        return max(took)

    async with gr.Engine() as engine:
        assert await mixed_load() > 1
        saying = ["at priority 1", "64 rows", "`latency_target={1: 0.2}`"]
        await finds(engine, "urgent_behind_bulk", saying=saying)
        assert await mixed_load(latency_target={1: 0.2}) <= 0.2
        await finds(engine)


# Settings and habits that waste its time.


@on_virtual_time
@pytest.mark.parametrize(
    ("before", "after"),
    [(batching(), padded()), (batching(max_queue_delay=0.01), batching(group_by_length=True))],
)
async def test_unequal_shapes(before, after):
    async with gr.Engine() as engine:
        for config in before, after:
            model = await engine.load("m", Recorder(), config)
            await asyncio.gather(*(model.infer(wide(20 + n % 3)) for n in range(48)))
            if config is before:
                await finds(engine, "unequal_shapes", saying=["3 shapes", "1 of 8 rows", "'x'"])
        await finds(engine)


@on_virtual_time
@pytest.mark.parametrize("together", [1, 3])
async def test_useless_delay(together):
    async def traffic(delay, gap):
        model = await engine.load("m", Recorder(1), batching(max_queue_delay=delay))
        await asyncio.gather(
            *(arrivals(model, 1 / gap, 30 * gap / together) for _ in range(together))
        )

    async with gr.Engine() as engine:
        await traffic(0.02, 0.005)
        await finds(engine)
        await traffic(0.02, 0.05)
        await finds(engine, "useless_delay", saying=["20.00 ms", "none of their 30"])
        await traffic(0, 0.05)
        await finds(engine)


@pytest.mark.parametrize(
    ("before", "after"), [("blocks", "thread"), ("blocks later", "awaits"), ("streams", "thread")]
)
async def test_blocked_loop(before, after):
    def thread(batch):
        time.sleep(0.012)
        return {"y": batch["x"]}

    async def coroutine(batch):
        await asyncio.sleep(0.012) if kind != "blocks" else None
        return {"y": batch["x"]} if kind == "awaits" else thread(batch)

    async def generator(batch):
        yield thread(batch)

    async with gr.Engine() as engine:
        for kind in before, after:
            function = {"thread": thread, "streams": generator}.get(kind, coroutine)
            model = await engine.load("m", function, batching())
            for _ in range(6):
                async with model.stream(rows(1)) as responses:
                    assert len([response async for response in responses]) == 1
            if kind == before:
                await finds(engine, "blocked_loop", saying=["plain `def`"])
        await finds(engine)


@on_virtual_time
async def test_starved_instances():
    group = gr.InstanceGroup(rate_limiter=gr.RateLimiter(global_resources={"memory": 1}))
    config = gr.ModelConfig(max_batch_size=2, instance_group=[group])
    async with gr.Engine(resources={"memory": 1}) as engine:
        models = [await engine.load(name, Recorder(), config) for name in "ab"]
        await asyncio.gather(*(model.infer(rows(1)) for model in models * 30))
        await finds(engine, "starved_instances", saying=["rate limiter", "fewer instances"])
        await engine.unload("b")
        await asyncio.gather(*(models[0].infer(rows(1)) for _ in range(60)))
        await finds(engine)


async def test_instances_starved_by_the_event_loop():
    def model(batch):
        if hogging.done():
            time.sleep(0.02)  # So the model is the bottleneck, however slow the machine is.
        return {"y": batch["x"]}

    async def hog():
        while True:
            time.sleep(0.02)
            await asyncio.sleep(0)

    async with serving(model, batching(4)) as (engine, handle):
        hogging = asyncio.create_task(hog())
        responses = await asyncio.gather(*(handle.infer(rows(1)) for _ in range(40)))
        hogging.cancel()
        for response in responses:  # No moment of its life is without a reason.
            told = engine.explain(response.id)
            assert told.waits[-1].reason == "delivery"
            assert sum(part.seconds for part in told.parts) == pytest.approx(told.seconds)
        await finds(engine, "starved_instances", saying=["event loop is the bottleneck"])
        await asyncio.gather(*(handle.infer(rows(1)) for _ in range(80)))
        await finds(engine)


def stateful(slots=8, **options):
    settings = gr.SequenceBatching(direct=gr.Direct(), **options)
    return gr.ModelConfig(max_batch_size=slots, sequence_batching=settings)


@on_virtual_time
async def test_endless_sequences():
    async with serving(Recorder(), stateful()) as (engine, model):
        for n in range(1, 7):
            await model.infer(rows(1), sequence_id=n, start=True)
        await asyncio.sleep(2)
        await finds(engine, "endless_sequences", saying=["6 of the last 6", "end=True"])
        for n in range(11, 18):
            await model.infer(rows(1), sequence_id=n, start=True, end=True)
        await finds(engine)


@on_virtual_time
async def test_idle_sequences_that_keep_others_out():
    async with serving(Recorder(), stateful(1)) as (engine, model), model.sequence() as second:
        async with model.sequence() as first:
            await first.infer(rows(1))
            waiting = at(0, second.infer, rows(1))
            await asyncio.sleep(5)
            await finds(engine)
            await asyncio.sleep(6)
            await finds(engine, "endless_sequences", saying=["1 in the backlog"])
        await waiting
        await finds(engine)


@on_virtual_time
async def test_wasted_padding():
    async with gr.Engine() as engine:
        for config in (loose := padded(max_padding=1, group_by_length=False)), padded():
            model = await engine.load("m", Recorder(), config)
            await asyncio.gather(*(model.infer(wide(100 if n % 2 else 10)) for n in range(32)))
            if config is loose:
                await finds(engine, "wasted_padding", saying=["45%"])
        await finds(engine)


@on_virtual_time
async def test_small_kv_cache():
    async with gr.Engine() as engine:
        for blocks in 8, 64:
            chat = await engine.load("chat", scripted(Script(), blocks=blocks))
            await asyncio.gather(*(chat.generate([n] * 3, greedy(12)) for n in range(1, 9)))
            if blocks == 8:
                await finds(engine, "small_kv_cache", saying=["of the last 8", "max_tokens"])
        await finds(engine)


@on_virtual_time
async def test_a_finding_goes_when_its_evidence_is_old():
    async with serving(Recorder(), batching()) as (engine, model):
        await asyncio.gather(*(model.infer(wide(20 + n % 3)) for n in range(48)))
        await finds(engine, "unequal_shapes")
        await asyncio.sleep(evidence.EVIDENCE_NS / 1e9)
        await finds(engine)
