"""Each view as JSON, on virtual time."""

import asyncio
import gc
import weakref
from contextlib import suppress
from types import SimpleNamespace

import pytest
from pytest import approx

import greenroom as gr
import probes
from dashboard.incidents import bad_day
from dashboard.scene import VIEWS, ask, batch_of, named, saved_app, scene, wide
from generation.scripted import Script, greedy, scripted
from greenroom.dashboard import dashboard_app
from greenroom.dashboard.period import latency_percentiles
from greenroom.dashboard.views import timeline
from greenroom.observe.tracefile.snapshot import look
from greenroom_actors.endpoint import history as recent
from support import Recorder, at, batching, rows, serving, waits

pytestmark = pytest.mark.looptime


async def test_the_overview_splits_latency_and_counts_batches():
    async with scene() as engine:
        embed = named((await ask(engine, "overview"))["models"], "embed")
    assert (embed["succeeded"], embed["failed"], embed["refused"]) == (
        9,
        {"ModelError": 1, "QueueTimeout": 1},
        {"InvalidRequest": 1},
    )
    assert embed["rate"] == 11 / 2 and sum(embed["history"]["ended"]) == 11
    assert embed["latency"]["compute"] == approx({"p50": 0.1, "p90": 0.1, "p99": 0.1})
    assert embed["latency"]["queue"]["p99"] == approx(0.15)
    assert embed["success_rate"] == 9 / 2 and embed["failure_rate"] == 3 / 2
    # The one that failed had gone longest with no answer.
    assert embed["latency"]["total"] == approx({"p50": 0.1, "p90": 0.35, "p99": 0.35})
    assert embed["latency"]["at_least"] == ["p90", "p99"]
    assert [bar["batches"] for bar in embed["batch_sizes"]] == [5, 1, 0, 1]
    assert {each["reason"]: each["batches"] for each in embed["reasons"]} == {
        "full": 1,
        "delay_expired": 3,
        "shape_change": 1,
        "isolation": 2,
    }
    assert embed["cache_hit_share"] == approx(1 / 11) and embed["padding_share"] is None


async def test_the_overview_is_of_the_present_and_begins_with_the_worst():
    async with bad_day() as engine:
        view, stats = await ask(engine, "overview"), engine.stats().models
    hung, slowed, impatient, mixed, healthy = models = view["models"]
    assert [(m["name"], [found["rule"] for found in m["findings"]]) for m in models] == [
        ("hung", ["stuck_batch"]),
        ("slowed", ["slowed_model"]),
        ("impatient", ["overload"]),
        ("mixed", ["urgent_behind_bulk"]),
        ("healthy", []),
    ]
    assert (hung["success_rate"], hung["pending"]) == (0, stats["hung"].pending)
    assert hung["latency"]["total"]["p50"] == hung["oldest"] == approx(45.05)
    assert hung["latency"]["at_least"] == ["p50", "p90", "p99"]
    assert slowed["latency"]["total"]["p50"] > 5 and healthy["latency"]["total"]["p99"] == 0.1
    assert impatient["success_rate"] == 0 and impatient["cancel_rate"] == approx(30, abs=0.5)
    urgent, bulk = mixed["priorities"]
    assert (urgent["priority"], bulk["priority"]) == (1, 16) and not healthy["priorities"]
    assert urgent["latency"]["total"]["p99"] < 1.3 < 9 < bulk["latency"]["total"]["p50"]
    assert urgent["live"] + bulk["live"] == stats["mixed"].pending + stats["mixed"].running


@pytest.mark.parametrize(
    ("ended", "ages", "expected", "at_least"),
    [
        (100, [], [51, 91, 100], []),
        (100, [0] * 500, [51, 91, 100], []),  # Those that have only just come say nothing.
        (100, [1000] * 25, [63, 1000, 1000], ["p90", "p99"]),
        (10_000, [1000] * 25, [51, 91, 100], []),  # The sample stands for a hundred times as many.
    ],
)
def test_live_requests_count_as_needing_longer_than_they_have_had(ended, ages, expected, at_least):
    sample = [SimpleNamespace(arrived_ns=0, ended_ns=n * 1e9, failure=None) for n in range(1, 101)]
    live = [SimpleNamespace(arrived_ns=-age * 1e9) for age in ages]
    found = latency_percentiles(sample, ended, live, 0)
    assert ([*found.seconds.values()], found.at_least) == (expected, at_least)


async def test_a_waterfall_ends_with_its_request_and_says_what_was_in_the_way():
    config = batching(1, priority_levels=2, config={"response_cache": gr.ResponseCache()})
    async with serving(Recorder(1000), config) as (engine, model):
        calls = [
            at(0, model.infer, rows(1), priority=2, request_id="left"),
            at(100, model.infer, rows(2), priority=2, request_id="starved"),
            at(200, model.infer, rows(3), priority=1, request_id="urgent"),
            at(2500, model.infer, rows(3), request_id="hit"),
        ]
        await asyncio.sleep(0.205)
        calls.pop(0).cancel()
        await asyncio.gather(*calls)
        assert [part.seconds for part in engine.explain("left").parts] == [0.205]
        assert waits(engine, "urgent") == [("lower_priority", 800)]
        assert waits(engine, "starved") == [("instance_busy", 900), ("higher_priority", 1000)]
        assert "The response cache answered it" in str(engine.explain("hit"))
        assert not engine.explain("urgent").cached
        told = await ask(engine, "request", id="starved")
        assert told["time"] - told["arrived"] == approx(2.9, abs=1e-3)


async def test_a_generations_parts_include_its_later_steps():
    async with gr.Engine() as engine:
        chat = await engine.load("chat", scripted(Script(), blocks=5))
        await asyncio.gather(*(chat.generate([n] * 4, greedy(12), request_id=n) for n in (1, 2)))
        told = await ask(engine, "request", id=2)
    kinds = [part.get("reason", part["kind"]) for part in told["parts"]]
    assert kinds == ["next_step", "tokens", "preempted", "tokens"]
    ran = sum(part["seconds"] for part in told["parts"] if part["kind"] != "wait")
    assert ran == approx(12 * 0.01) and told["summary"].startswith("Made 12 tokens in 12 steps")


async def test_a_batch_says_who_was_in_it_and_why_the_next_was_not():
    async with scene() as engine:
        full, late, shaped, retried = [
            await batch_of(engine, name) for name in ("e0", "e4", "narrow", "guilty")
        ]
        failed = await ask(engine, "batch", number=retried["retry_of"])
    assert [member["id"] for member in full["members"]] == ["e0", "e1", "e2", "e3"]
    assert full["why"] == "It left because it was full."
    assert full["why_not_next"] == (
        "Request 'e4' was left out because the batch had reached max_batch_size, which is 4."
    )
    assert late["why_not_next"] == "Request 'narrow' arrived 200.00 ms after the batch had left."
    assert shaped["why_not_next"] == (
        "Request 'wide' was left out because it has x float32[1, 3], and the batch has "
        "x float32[1, 2]."
    )
    outcomes = [(member["id"], member["outcome"]) for member in failed["members"]]
    assert outcomes == [("innocent", "succeeded"), ("guilty", "failed")]
    assert failed["failure"] == "ModelError" and retried["next"] is None


@pytest.mark.parametrize(
    ("options", "sizes", "why"),
    [
        ({}, [3, 2], "its 2 rows and the batch's 3 pass max_batch_size (4)"),
        ({"preferred_batch_size": [2]}, [1, 1, 1], "the batch stopped at a preferred size"),
        ({"max_batch_cost": 2}, [2, 1], "its cost would have taken the batch past max_batch_cost"),
    ],
)
async def test_each_limit_that_keeps_a_request_out_is_named(options, sizes, why):
    async with serving(Recorder(), batching(4, **options)) as (engine, model):
        calls = [model.infer(rows(*range(n)), request_id=i) for i, n in enumerate(sizes)]
        await asyncio.gather(*calls)
        batch = await batch_of(engine, 0)
    assert batch["why_not_next"] == f"Request {len(sizes) - 1} was left out because {why}."


async def test_the_timeline_has_lanes_for_queues_instances_and_streams():
    async with scene() as engine:
        app = dashboard_app(engine)
        models = (await ask(app, "timeline"))["models"]
        queue, instance, *streams = named(models, "chat")["lanes"]
        steps = [await ask(app, "batch", number=span["number"]) for span in instance["spans"]]
    assert [[span["id"] for span in lane["spans"]] for lane in streams] == [["g0"], ["g1", "g2"]]
    assert "no_free_slot" in [span["reason"] for span in queue["spans"]]
    members = [" ".join(member["id"] for member in step["members"]) for step in steps]
    assert members == ["g0", "g0", "g0 g1", "g0 g1", "g0 g1", "g0 g2", "g2"]
    assert steps[3]["why_not_next"] == (
        "Request 'g2' was waiting in the backlog, because every slot was taken."
    )
    first, second, *_ = named(named(models, "embed")["lanes"], "instance 0")["spans"]
    assert (first["start"], first["end"], second["end"]) == approx((0, 0.1, 0.2))


async def test_a_step_does_not_list_a_generation_that_was_preempted():
    async with gr.Engine() as engine:
        script = Script()
        chat = await engine.load("chat", scripted(script, blocks=5))
        prompts = [[n] * 4 for n in (1, 2)]
        await asyncio.gather(*(chat.generate(p, greedy(12), request_id=p[0]) for p in prompts))
        assert engine.explain(2).generation.preemptions == 1
        lane = named((await ask(engine, "timeline"))["models"][0]["lanes"], "instance 0")
        steps = [await ask(engine, "batch", number=span["number"]) for span in lane["spans"]]
    listed = [[int(member["id"]) for member in step["members"]] for step in steps]
    assert listed == [[first for first, *_ in step] for step in script.steps]


async def test_a_long_timeline_comes_in_pages_with_no_batch_lost(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_BATCHES", 4)
    async with serving(Recorder(1), batching()) as (engine, model):
        for _ in range(10):
            await model.infer(rows(1))
        app, pages, parameters = dashboard_app(engine), [], {}
        while parameters.get("before", 0) is not None:
            page = await ask(app, "timeline", **parameters)
            pages.append([span["number"] for span in page["models"][0]["lanes"][-1]["spans"]])
            parameters = {"before": page["earlier"]}
        assert pages == [[14, 16, 18, 20], [6, 8, 10, 12], [2, 4]]
        while page["later"] is not None:
            page = await ask(app, "timeline", around=page["later"])
            pages.append([span["number"] for span in page["models"][0]["lanes"][-1]["spans"]])
    assert pages[3:] == [[6, 8, 10, 12], [14, 16, 18, 20]]


async def test_a_hung_batch_does_not_stretch_an_earlier_page(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_BATCHES", 4)
    async with serving(Recorder(1), batching()) as (engine, model):
        hung = at(0, (await engine.load("hung", Recorder(5000), batching())).infer, rows(1))
        await asyncio.gather(*(at(n, model.infer, rows(1)) for n in range(10, 100, 10)))
        page = await ask(engine, "timeline", around=4)
        await hung
    assert (page["seconds"], page["ago"]) == approx((0.03, 0.061))


async def test_the_timeline_goes_to_a_batch_that_has_left_the_ring():
    async with serving(Recorder(1), batching(), trace_capacity=10) as (engine, model):
        for _ in range(50):
            await model.infer(rows(1))
        page = await ask(engine, "timeline", around=4)
    second = page["models"][0]["lanes"][-1]["spans"][1]
    assert page["partial"] and page["later"] and (second["number"], second["start"]) == (4, 0.001)


async def test_a_key_or_a_batch_of_another_run_is_not_opened():
    engine, seen = gr.Engine(), []
    app = dashboard_app(engine)
    for _ in range(2):
        async with engine:
            await (await engine.load("m", Recorder(), batching())).infer(rows(1), request_id="r")
            seen.append(told := await ask(app, "request", id="r"))
            status, run, batch = (
                200 if told is seen[0] else 404,
                seen[0]["run"],
                told["parts"][0]["batch"],
            )
            await ask(app, "request", status, key=seen[0]["key"])
            await ask(app, "batch", status, number=batch, run=run)
            answer = await ask(app, "timeline", status, around=batch, run=run)
    assert "another run" in answer["error"]


async def test_the_timeline_leaves_out_a_batch_that_starts_while_it_is_read():
    async with serving(Recorder(1), batching()) as (engine, model):
        moment = look(engine.registry)  # Its parts are read later.
        await asyncio.gather(at(0, model.infer, rows(1)), at(5, model.infer, rows(1)))
        spans = timeline.timeline(moment)["models"][0]["lanes"][-1]["spans"]
    assert [span["start"] for span in spans] == [0]


async def test_a_waterfall_is_what_explain_says():
    async with scene() as engine:
        lists = await ask(engine, "requests", model="embed/1")
        for request_id in "e4", "guilty", "cached", "impatient", "huge", "g2", "unseated":
            waterfall = await ask(engine, "request", id=request_id)
            lines = str(engine.explain(request_id)).splitlines()
            assert waterfall["text"].splitlines() == lines
            words = [part["words"] for part in waterfall["parts"]] + [waterfall["summary"]]
            assert [*filter(None, words)] == [line.strip() for line in lines[1:]]
        live = (await ask(engine, "requests"))["live"]
        assert "no request 'nobody'" in (await ask(engine, "request", 404, id="nobody"))["error"]
    assert [(row["id"], row["failure"]) for row in lists["failed"]] == [
        ("guilty", "ModelError from ValueError"),
        ("huge", "InvalidRequest"),
        ("impatient", "QueueTimeout"),
    ]
    assert (lists["slowest"][0]["id"], lists["slowest"][0]["seconds"]) == ("guilty", approx(0.35))
    assert [(row["id"], row["waits"][0]["reason"]) for row in live] == [
        ("unseated", "no_free_slot")
    ]


async def test_an_ensemble_opens_into_its_steps():
    async with serving(Recorder(), batching()) as (engine, _):
        steps = [gr.EnsembleStep("m", {"x": "x"}, {"y": "y"})]
        tensors = {"inputs": [gr.Input("x", "FP32", [1])], "outputs": [gr.Output("y", "FP32", [1])]}
        config = gr.ModelConfig(max_batch_size=8, ensemble_scheduling=steps, **tensors)
        await (await engine.load("both", config)).infer(rows(1), request_id="outer")
        for view in VIEWS:
            await ask(engine, view)
        outer = await ask(engine, "request", id="outer")
        (part,), (step,) = outer["parts"], outer["steps"]
        inner = await ask(engine, "request", key=step["key"])
    assert (part["reason"], inner["model"], inner["seconds"]) == (
        "ensemble_steps",
        "m",
        approx(0.1),
    )


async def test_slots_and_caches():
    async with scene() as engine:
        view = await ask(engine, "slots")
    (listen,), (chat,), (embed,) = view["sequences"], view["generation"], view["caches"]
    assert (listen["slots"], listen["slots_in_use"], listen["backlog"]) == (2, 2, 1)
    assert [(seat["slot"], seat["state"]) for seat in listen["seats"]] == [(0, "idle"), (1, "idle")]
    assert chat["prefix_hit_share"] == approx(16 / 27) and chat["acceptance_share"] is None
    assert (chat["pools"][0]["blocks"], chat["pools"][0]["used"]) == (64, 0)
    assert (embed["hits"], embed["misses"]) == (1, 10)


async def test_actors_form_a_tree_with_rates_since_the_last_look():
    async with gr.Engine() as engine:
        config = gr.ModelConfig(max_batch_size=2, sequence_batching=gr.SequenceBatching())
        model, app = await engine.load("a/load 7", Recorder(100), config), dashboard_app(engine)
        await asyncio.sleep(4)
        await ask(app, "actors")
        async with model.sequence() as sequence:
            for _ in range(10):
                await sequence.infer(rows(1))
        await asyncio.sleep(1)
        actors = (await ask(app, "actors"))["actors"]
    endpoint, instance = named(actors, "a/load 7/1"), named(actors, "a/load 7/1/load 1/instance 0")
    (batcher,) = [actor for actor in actors if actor["kind"] == "Batcher"]
    assert (endpoint["depth"], instance["depth"], batcher["parent"]) == (0, 2, "a/load 7/1/load 1")
    assert batcher["message_rate"] == 5 and batcher["senders"] == {instance["name"]: 5}
    assert instance["busy_share"] == approx(1 / 5) and endpoint["request_rate"] == 10 / 5


@pytest.mark.crashes
async def test_an_actor_shows_its_last_error_even_once_it_is_given_up():
    async with serving(Recorder(), batching()) as (engine, model):
        batcher, seen = probes.actors(model, "Batcher")[0], []
        for crashes in 1, 5:
            for _ in range(crashes):
                batcher.crashed(KeyError("a caller's data"))
                await asyncio.sleep(0)
            actor = named((await ask(engine, "actors"))["actors"], batcher.name)
            seen.append((actor["kind"], actor["restarts"], actor["last_error"]))
        assert not (await ask(engine, "overview"))["models"][0]["ready"]
    assert seen == [("Batcher", 1, "KeyError"), ("stopped for good", 5, "KeyError")]


async def test_a_saved_trace_gives_the_same_views_as_its_engine(tmp_path):
    async def everything(app):
        views = [await ask(app, view) for view in VIEWS]
        keys = [row["key"] for name in ("slowest", "failed", "live") for row in views[3][name]]
        views += [await ask(app, "request", key=key) for key in keys]
        lanes = [lane for model in views[2]["models"] for lane in model["lanes"]]
        numbers = [span["number"] for lane in lanes for span in lane["spans"] if "number" in span]
        views += [await ask(app, "batch", number=number) for number in numbers]
        assert len(keys) > 8 and len(numbers) > 30
        return [view | {"file": None, "time": None, "arrived": None} for view in views]

    async with scene() as engine:
        engine.save_trace(tmp_path / "trace.json")
        live = await everything(dashboard_app(engine))
    assert await everything(saved_app(tmp_path / "trace.json")) == live


async def test_the_slowest_and_the_failed_outlast_the_ring(tmp_path):
    async with serving(Recorder(1), batching(64), trace_capacity=50) as (engine, busy):
        slow = await engine.load("slow", Recorder(400, poison=[2]), batching(1))
        app = dashboard_app(engine)

        async def flood():
            for _ in range(20):
                await asyncio.gather(*(busy.infer(rows(1)) for _ in range(64)))
                await asyncio.sleep(0.05)

        calls = [at(0, slow.infer, rows(n), request_id=f"s{n}") for n in (1, 2)]
        await asyncio.gather(flood(), *calls)
        engine.save_trace(tmp_path / "trace.json")
        for source in app, saved_app(tmp_path / "trace.json"):
            lists = await ask(source, "requests")
            assert lists["slowest"][0]["id"] == lists["failed"][0]["id"] == "s2"
            parts = (await ask(source, "request", key=lists["failed"][0]["key"]))["parts"]
            assert [(part["reason"], part["seconds"]) for part in parts] == [
                ("instance_busy", approx(0.4)),
                ("full", approx(0.4)),
            ]
        assert engine.explain("s2").outcome == "failed"


async def test_what_was_shown_can_be_opened_after_the_engine_has_forgotten_it(monkeypatch):
    monkeypatch.setattr(recent, "SAMPLES_KEPT", 16)
    async with serving(Recorder(1), batching(4), trace_capacity=20) as (engine, model):
        app = dashboard_app(engine)
        await asyncio.gather(*(model.infer(rows(n), request_id=f"r{n}") for n in range(4)))
        await at(0, model.infer, rows(), request_id="refused")
        lists = await ask(app, "requests")
        (span,) = (await ask(app, "timeline"))["models"][0]["lanes"][-1]["spans"]
        for _ in range(70):
            await asyncio.sleep(1)
            await asyncio.gather(*(at(0, model.infer, rows(*[1] * n)) for n in (0, 0, 1, 1, 1, 1)))
        await ask(engine, "batch", 404, number=span["number"])
        members = (await ask(app, "batch", number=span["number"]))["members"]
        for row in *lists["slowest"], *lists["failed"], *members:
            await ask(engine, "request", 404, key=row["key"])
            assert (await ask(app, "request", key=row["key"]))["id"] == row["id"]
        assert len(members) == 4 and (await ask(app, "request", id="r3"))["outcome"] == "succeeded"


async def test_the_dashboard_does_not_keep_an_unloaded_model():
    async with gr.Engine() as engine:
        app, model = dashboard_app(engine), Recorder(1)
        await (await engine.load("m", model, batching())).infer(wide(1), request_id="r")
        for view in VIEWS:
            await ask(app, view)
        await batch_of(app, "r")
        await engine.unload("m")
        model = weakref.ref(model)
        await asyncio.sleep(1)
        gc.collect()
        assert model() is None
        assert (await batch_of(app, "r"))["members"][0]["id"] == "r"


async def test_with_the_trace_off_or_no_requests_every_view_still_answers():
    async with serving(Recorder(), batching(), trace_capacity=0) as (engine, model):
        for _ in range(2):
            views = [await ask(engine, view) for view in VIEWS]
            await model.infer(rows(1), request_id="r")
        assert "trace is off" in (await ask(engine, "request", 404, id="r"))["error"]
    (model,) = views[0]["models"]
    assert not any(view["tracing"] for view in views)
    assert (model["succeeded"], model["rate"], model["history"]) == (1, None, None)


@pytest.mark.parametrize("ending", ["all cancelled", "hung", "unloaded"])
async def test_a_batch_that_never_reached_its_end_does_not_run_for_ever(ending, tmp_path):
    class Deaf(Recorder):
        async def execute(self, batch):
            while not over:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(1)

    over, limit = False, {"execution_timeout": 0.25} if ending == "hung" else {}
    async with serving(Deaf(), batching(config=limit)) as (engine, model):
        call = at(0, model.infer, rows(1))
        while not (batches := look(engine.registry).batches):
            await asyncio.sleep(0)
        if ending == "all cancelled":  # Between the batch's forming and its start.
            probes.endpoint(model).cancel(*probes.endpoint(model).requests.live)
        await asyncio.sleep(0.25)
        if ending == "unloaded":
            await engine.unload("m", grace=0)
        await asyncio.sleep(5)
        engine.save_trace(tmp_path / "trace.json")
        sources = engine, saved_app(tmp_path / "trace.json")
        views = [await ask(source, "batch", number=batches[0].number) for source in sources]
        over = True
        call.cancel()
    assert [view["seconds"] for view in views] == [approx(0.25 * (ending != "all cancelled"))] * 2


async def test_requests_are_listed_by_a_models_name_or_its_version():
    async with serving(Recorder(), batching()) as (engine, first):
        second = await engine.load("m", Recorder(), batching(), version=2)
        await asyncio.gather(first.infer(rows(1)), second.infer(rows(1), request_id="r"))
        for model, listed in ("m", ["m/1", "m/2"]), ("m/2", ["m/2"]):
            slowest = (await ask(engine, "requests", model=model))["slowest"]
            assert sorted(row["model"] for row in slowest) == listed
        assert (await ask(engine, "request", id="r"))["model"] == "m/2"
        assert "['m/1', 'm/2']" in (await ask(engine, "requests", 404, model="n"))["error"]
