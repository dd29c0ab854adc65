"""The ASGI app: mounting, headers, bad requests, and engines that come and go."""

import asyncio
import sys
from itertools import count

import pytest
from fastapi import FastAPI
from msgspec.structs import replace

import greenroom as gr
from dashboard.scene import FIXTURE, ask, client, saved_app
from greenroom.dashboard import dashboard_app, reader, sources
from greenroom.observe import tracefile
from greenroom.observe.tracefile.flatten import flatten
from support import Recorder, at, batching, rows, serving


@pytest.mark.parametrize("prefix", ["", "/dash", "/dash/", "/a b/api"])
@pytest.mark.parametrize("slash", ["", "/"])
async def test_it_mounts_under_any_prefix(prefix, slash):
    service = FastAPI()
    service.mount(prefix, saved_app(FIXTURE))
    async with client(service) as http:
        page = await http.get(prefix.rstrip("/") + slash, follow_redirects=True)
        assert "<title>greenroom" in page.text
        for address, kind in ("static/main.js", "javascript"), ("api/overview", "json"):
            assert kind in (await http.get(page.url.join(address))).headers["content-type"]


async def test_a_host_that_passes_the_bare_prefix_on_gets_a_relative_redirect():
    app = saved_app(FIXTURE)
    async with client(lambda scope, *rest: app(scope | {"root_path": "/a/b"}, *rest)) as http:
        assert (await http.get("/a/b")).headers["location"] == "./b/"


async def test_it_is_read_only_and_bad_requests_are_explained():
    app = saved_app(FIXTURE)
    async with client(app) as http:
        policy = (await http.get("/")).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for method in "POST", "PUT", "DELETE":
            reply = await http.request(method, "/api/overview")
            assert reply.status_code == 405 and "Not Allowed" in reply.json()["error"]
        assert (await http.get("/static/%2e%2e/app.py")).status_code == 404
    assert "'/api/nothing': Not Found" in (await ask(app, "nothing", 404))["error"]
    assert "id or key" in (await ask(app, "request", 400))["error"]
    assert "whole number" in (await ask(app, "batch", 400, number="²"))["error"]
    assert "batch 99999" in (await ask(app, "timeline", 404, before=99999))["error"]
    for text in "9" * 5000, "#" + "9" * 5000, "":
        await ask(app, "request", 404, id=text)
        await ask(app, "request", 404, key=text)


async def test_the_engine_may_start_later_stop_and_start_again():
    engine = gr.Engine()
    app = dashboard_app(engine)
    assert "has not started" in (await ask(app, "overview", 503))["error"]
    for name in "first", "second":
        async with engine:
            await engine.load(name, Recorder(), batching())
            assert [model["name"] for model in (await ask(app, "overview"))["models"]] == [name]
        assert "has stopped" in (await ask(app, "overview", 503))["error"]


async def test_it_may_be_served_from_another_thread_and_saves_traces(tmp_path):
    async with serving(Recorder(0), batching()) as (engine, model):
        await model.infer(rows(1), request_id=7)
        app = dashboard_app(engine)
        told = await asyncio.to_thread(asyncio.run, ask(app, "request", id="7"))
        async with client(app) as http:
            (tmp_path / "trace.json").write_bytes((await http.get("/trace.json")).content)
            events = (await http.get("/perfetto.json")).json()["traceEvents"]
        assert told["text"] == str(engine.explain(7))
    assert [request.id for request in tracefile.load(tmp_path / "trace.json").requests] == [7]
    assert "batch of 1" in [event["name"] for event in events]


@pytest.mark.looptime
async def test_many_pages_share_one_answer_and_its_pins_are_bounded(monkeypatch):
    monkeypatch.setattr(reader, "MAX_PINNED", 3)
    monkeypatch.setattr(sources, "thread_time_ns", count(step=1_000_000).__next__)
    async with serving(Recorder(), batching()) as (engine, model):
        source = sources.LiveSource(engine)
        first = await source.answer("requests", {})
        assert await source.answer("requests", {}) is first
        for _ in range(5):
            await asyncio.gather(model.infer(rows(1)), asyncio.sleep(1))
        assert await source.answer("requests", {}) != first
        assert len(source._reader._pinned) == 3


def test_a_wrong_argument_and_a_missing_extra_are_explained(monkeypatch):
    with pytest.raises(gr.ConfigError, match="not a type"):
        dashboard_app(gr.Engine)
    monkeypatch.setitem(sys.modules, "starlette", None)
    with pytest.raises(ImportError, match="'dashboard' extra"):
        dashboard_app(gr.Engine())


@pytest.mark.looptime
async def test_a_download_is_of_one_moment_though_the_engine_goes_on():
    async with serving(Recorder(poison=[1]), batching(1)) as (engine, model):
        calls = [at(0, model.infer, rows(n)) for n in range(1, 4)]
        await asyncio.sleep(0.05)
        then, frozen = tracefile.capture(engine.registry), sources.LiveSource(engine)._frozen()
        await asyncio.gather(*calls)
    assert replace(flatten(frozen), unix_time=0, memories={}) == replace(
        then, unix_time=0, memories={}
    )
