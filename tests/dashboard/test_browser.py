"""The page, in real Chromium. Any error on its console, a breach of policy too, fails the test."""

import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from fastapi import FastAPI
from playwright.async_api import Error, async_playwright, expect
from starlette.responses import PlainTextResponse

import greenroom as gr
import probes
from dashboard.browser import launch
from dashboard.incidents import InWorker, bad_day
from dashboard.scene import FIXTURE, MARKUP, VIEWS, saved_app
from greenroom.dashboard import dashboard_app
from greenroom.dashboard.views import timeline
from greenroom.tools.demo import workload
from serving.live import listening
from simulation.faults import on_virtual_time
from support import Recorder, at, batching, rows, serving, until

pytestmark = pytest.mark.asyncio(loop_scope="module")
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")

PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


@shared
async def browser():
    async with async_playwright() as playwright:
        try:
            launched = await launch(playwright)
        except Error as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(f"Chromium is missing; `make test` installs it. {error}")
        yield launched
        await launched.close()


@shared
async def saved():
    """The fixture's dashboard, under a prefix."""
    service = FastAPI()
    service.mount("/ops/dash", saved_app(FIXTURE))
    async with listening(service) as address:
        yield f"http://{address}/ops/dash"


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    page = await browser.new_page(viewport={"width": 1280, "height": 900}, color_scheme="light")
    page.set_default_timeout(PATIENCE_MS)
    problems, hosts = [], set()
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2].split(":")[0]))
    yield page
    await page.close()
    assert [text for text in problems if "Failed to load resource" not in str(text)] == []
    assert hosts == {"127.0.0.1"}


async def shows(page, *texts):
    for text in texts:
        await expect(page.locator("main")).to_contain_text(text)


async def test_every_view_opens_by_a_click_and_shows_names_as_text(page, saved):
    await page.goto(saved)
    for tab, texts in {
        "Overview": ["Where the time goes", "shape change", "Cache hits9.1%"],
        "Actors": ["Supervision tree", "reaper"],
        "Timeline": ["stream 2", "no free slot"],
        "Requests": ["ModelError from ValueError", "unseated"],
        "Slots and cache": ["2of 2 in use", "1waiting for a slot", "59%of prompt tokens"],
        "Findings": ["The delay buys nothing", "max_queue_delay=0"],
    }.items():
        await page.get_by_role("navigation").get_by_text(tab).click()
        await shows(page, *texts, *([] if tab == "Slots and cache" else [MARKUP]))
        assert await page.locator("main img").count() == 0
    await expect(page.locator("#badge")).to_have_text("1")
    await expect(page.locator("#source")).to_contain_text("trace-v1.json")
    await expect(page.locator("#pause")).to_be_hidden()
    async with page.expect_download() as download:
        await page.get_by_text("Export to Perfetto").click()
    assert json.loads(Path(await (await download.value).path()).read_text())["traceEvents"]


async def test_clicks_lead_from_a_batch_to_the_request_it_left_out_and_on(page, saved):
    await page.goto(f"{saved}/#timeline")
    await page.get_by_role("button", name="Show all").click()
    await page.locator("[data-batch]").first.click()
    await shows(page, "It left because it was full.", "the batch had reached max_batch_size")
    await expect(page.locator(".members a")).to_have_text(["e0", "e1", "e2", "e3"])
    await page.get_by_text("Open it").click()
    await shows(page, "Request e4", "Waited 100.00 ms because every instance that could run it")
    wait, run = [await bar.bounding_box() for bar in await page.locator(".track i").all()]
    assert (run["x"] - wait["x"], run["width"]) == pytest.approx((wait["width"],) * 2, abs=1)
    await page.get_by_text("Open the batch").click()
    await expect(page.locator(".members a")).to_have_text(["e4"])
    await page.keyboard.press("w")
    await page.keyboard.press("Escape")
    for _ in range(4):
        await page.keyboard.press("d")
    await expect(page.locator("[data-key]")).to_have_count(0)
    await page.go_back()  # What a link chooses is brought into sight.
    await expect(page.locator("rect.chosen")).to_be_visible()
    await page.locator("[data-key]").first.click()
    await shows(page, "Request g0", "Made 6 tokens in 6 steps")
    await page.get_by_role("cell", name="QueueTimeout").click()
    await shows(page, "Request impatient")
    await page.get_by_role("link", name="huge").click()
    await shows(page, "It was refused on arrival (InvalidRequest)")


async def test_the_pointer_reads_a_chart_moves_the_map_and_picks_a_hairline(page, saved):
    await page.set_viewport_size({"width": 1280, "height": 600})
    await page.goto(saved)
    await page.locator("[data-readings]").first.hover(position={"x": 2, "y": 40})
    await expect(page.locator("#reading")).to_have_text(
        "2 s ago · succeeded 10 · failed or refused 2"
    )
    await page.keyboard.press("3")
    await page.get_by_role("button", name="Show all").click()
    await page.keyboard.press("w")
    first = page.locator("[data-key]", has_text="g0")
    await expect(first).to_have_count(0)
    strip = await page.locator(".map .lane").bounding_box()
    await page.mouse.click(strip["x"] + 5, strip["y"] + 5)
    await expect(first).to_have_count(1)
    hairline = page.locator("[data-batch]").last
    await hairline.scroll_into_view_if_needed()
    bar = await hairline.bounding_box()
    assert bar["width"] < 2
    await page.mouse.click(bar["x"] + bar["width"] + 5, bar["y"] + 5)
    await expect(page.locator(".members a")).to_have_text([f"{MARKUP}24"])
    bar, drawer = [await page.locator(part).bounding_box() for part in ("rect.chosen", ".drawer")]
    assert bar["y"] + bar["height"] < drawer["y"] <= 601 - drawer["height"]


async def test_the_keyboard_reaches_everything(page, saved):
    press = page.keyboard.press
    await page.goto(f"{saved}/")
    await shows(page, "Throughput")
    for number, view in enumerate(VIEWS, 1):
        await press(str(number))
        await expect(page.locator("main")).to_have_attribute("data-view", view)
    await press("3")
    await shows(page, "Click a batch")
    for key, member in ("ArrowRight", "guilty"), ("ArrowLeft", "innocent"):
        await press(key)
        await expect(page.locator(".members a")).to_have_text([member])
    before = float(await page.locator("rect.chosen").get_attribute("width"))
    await press("w")
    assert float(await page.locator("rect.chosen").get_attribute("width")) > 1.9 * before
    await press("Escape")
    await shows(page, "Click a batch")
    await press("4")
    await shows(page, "Slowest")
    for key in "j", "j", "k", "Enter":
        await press(key)
    await shows(page, "Request guilty", "while a failed batch was split")
    for text, words in [(f"{MARKUP}3", f"Request {MARKUP}3"), ("nobody", "no request 'nobody'")]:
        await press("/")
        await page.keyboard.insert_text(text)
        await press("Enter")
        await shows(page, words)
    await press("?")
    await expect(page.get_by_role("dialog")).to_be_visible()


async def test_themes_follow_the_system_then_the_choice_and_a_phone_fits(page, saved):
    async def dark():
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0]) < 128

    await page.goto(f"{saved}/")
    assert not await dark()
    await page.emulate_media(color_scheme="dark")
    assert await dark()
    await page.get_by_role("button", name="light and dark").click()
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.reload()
    for number, view in enumerate(VIEWS, 1):
        await expect(page.locator("main")).to_have_attribute("data-view", view)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390, view
        await page.keyboard.press(str(number + 1))
    for tab in await page.locator("nav a").all():
        await expect(tab).to_be_in_viewport(ratio=1)
    assert not await dark()


async def test_behind_a_proxy_that_strips_the_prefix_the_slash_is_added(page):
    app = saved_app(FIXTURE)

    async def proxy(scope, receive, send):
        if scope["type"] == "http":
            inside = scope["path"].startswith("/dash")
            answer = app if inside else PlainTextResponse("Not Found", 404)
            await answer(
                scope | {"path": scope["path"].removeprefix("/dash") or "/"}, receive, send
            )

    async with listening(proxy) as address:
        await page.goto(f"http://{address}/dash#findings", wait_until="commit")
        await shows(page, "The delay buys nothing")
        assert page.url == f"http://{address}/dash/#findings"


async def test_one_fault_in_two_models_is_one_finding(page):
    async with serving(Recorder(0), batching(max_queue_delay=0.001)) as (engine, model):
        other = await engine.load("other", Recorder(0), batching(max_queue_delay=0.001))
        for each in [model, other] * 25:
            await each.infer(rows(1))
        async with listening(dashboard_app(engine)) as address:
            await page.goto(f"http://{address}/#findings")
            card = page.locator(".finding", has_text="The delay buys nothing")
            await expect(card.locator(".pill")).to_have_text(["2 models", "m", "other"])


async def test_with_the_trace_off_the_page_says_what_it_cannot_know(page):
    async with serving(Recorder(0), batching(), trace_capacity=0) as (engine, model):
        await model.infer(rows(1))
        async with listening(dashboard_app(engine)) as address:
            await page.goto(f"http://{address}/")
            await shows(page, "Succeeded1", "ThroughputNot measured")
            await expect(page.get_by_text("The trace is off")).to_be_visible()
            await expect(page.get_by_text("Save the trace")).to_be_hidden()
            await page.keyboard.press("4")
            await shows(page, "requests that have ended are not kept")


def card_of(page, name):
    return page.locator(".card", has=page.get_by_role("heading", name=name, exact=True))


async def test_a_bad_day_is_shown_as_it_is_now(page, tmp_path):
    async def day():
        async with bad_day() as engine:
            engine.save_trace(tmp_path / "day.json")
            return engine.stats().models

    stats = await asyncio.to_thread(on_virtual_time, day())
    async with listening(saved_app(tmp_path / "day.json")) as address:
        await page.goto(f"http://{address}/")
        names = ["hung", "slowed", "impatient", "mixed", "healthy"]
        await expect(page.locator("main h2")).to_have_text(names)
        for name, texts in {
            "hung": ["≥ 45 sp50", "Oldest45 s", "0succeeded/s", "far longer than usual"],
            "slowed": ["Latencylast 10 s", "has become much slower"],
            "impatient": ["0succeeded/s", "cancelled/s", "More arrives than the model can serve"],
            "mixed": ["Priority, last 10 s", "Urgent work waits behind bulk work"],
            "healthy": ["100 msp50", "100 msp99"],
        }.items():
            own = stats[name]
            texts.append(f"Queued{own.pending:,}Running{own.running}")
            for text in *texts, f"Succeeded{own.succeeded:,}Cancelled{own.cancelled}":
                await expect(card_of(page, name)).to_contain_text(text)
        await expect(card_of(page, "hung").locator(".dots i")).to_have_class("red")
        await page.keyboard.press("4")
        await card_of(page, "Live the longest").get_by_role("link").first.click()
        await expect(page.locator(".detail")).to_contain_text(
            re.compile(r"Arrived .*\d\d:\d\d:\d\d")
        )
        await page.get_by_text("Open the batch").click()
        await shows(page, "Running for45 s", "collect 0compute 45 s")


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
async def test_each_restart_of_a_worker_is_shown_with_its_cause(page, tmp_path):
    config = gr.ModelConfig(instance_group=[gr.InstanceGroup(placement=gr.WorkerProcess())])
    async with serving(InWorker(tmp_path / "full"), config) as (engine, model):
        for kills in range(1, 4):
            pid = (await model.infer(rows(1)))["y"].item()
            if kills == 3:
                (tmp_path / "full").touch()
            os.kill(pid, signal.SIGKILL)
            await until(lambda: engine.stats().models["m"].restarts == kills)  # noqa: B023
        async with listening(dashboard_app(engine)) as address:
            await page.goto(f"http://{address}/")
            await shows(page, "The model is not ready", "CUDA out of memory", "Restarts3")
            await page.keyboard.press("2")
            killed = page.locator(".incidents li", has_text="SIGKILL")
            await expect(killed).to_have_count(3)
            await expect(page.locator("tr", has_text="instance 0").locator(".red")).to_have_text(
                "3"
            )
            await expect(page.locator("td.error")).to_contain_text("CUDA out of memory")
            (tmp_path / "full").unlink()
            await page.keyboard.press("1")
            await expect(page.locator(".troubles a")).to_have_text(["An instance has been lost"])
            assert engine.stats().models["m"].ready


async def test_an_id_lists_its_calls_and_a_link_leads_to_an_older_batch_in_its_own_run(
    page, monkeypatch
):
    monkeypatch.setattr(timeline, "MAX_BATCHES", 4)
    engine, bars = gr.Engine(), page.locator("[data-batch]")

    async def traffic():
        model = await engine.load("m", Recorder(1), batching())
        for n in range(12):
            await model.infer(rows(1), request_id="twice" if n in (0, 11) else None)

    async def press(button, numbers):
        await page.get_by_role("button", name=button).focus()
        await page.keyboard.press("Enter")
        await expect(bars.first).to_have_attribute("data-batch", numbers)
        await expect(page.get_by_role("button", name=button)).to_be_focused()

    async with listening(dashboard_app(engine)) as address:
        async with engine:
            await traffic()
            await page.goto(f"http://{address}/#requests?id=twice")
            calls = card_of(page, "The latest 2 requests with this id").get_by_role("link")
            await calls.last.click()
            await expect(page.locator("tr.chosen a").last).to_have_text(
                await calls.last.inner_text()
            )
            await expect(page.get_by_text("Open the batch")).to_have_attribute(
                "href", re.compile("batch=2&")
            )
            links = [page.url]
            await page.get_by_text("Open the batch").click()
            await expect(page.locator("rect.chosen")).to_have_attribute("data-batch", "2")
            links.append(page.url)
            await page.get_by_role("button", name="Show all").click()
            await press("Later", "6")
            await press("Later", "14")
            await press("Earlier", "6")
            await press("Earlier", "2")
            await page.get_by_role("button", name="Zoom in").click()
            await page.keyboard.press("ArrowLeft")
            await expect(page.locator("rect.chosen")).to_have_attribute("data-batch", "4")
        async with engine:
            await traffic()
            for link in links:
                await page.goto(link)
                await shows(page, "That link is to another run")
                await expect(page.locator("#pause")).not_to_have_text("Offline")
            await page.goto(f"http://{address}/#requests?model=gone")
            await shows(page, "There is no model 'gone'")
            await expect(page.locator("#pause")).to_have_text("Live")
            await page.get_by_text("Show the latest").click()
            await shows(page, "Slowest")


@pytest.mark.crashes
async def test_a_live_page_follows_the_engine_pauses_and_says_when_it_stops(page):
    async with serving(Recorder(0), batching()) as (engine, model):
        async with listening(dashboard_app(engine)) as address:
            await page.goto(f"http://{address}/")
            await shows(page, "Succeeded0")
            await at(0, model.infer, rows(1))
            await shows(page, "Succeeded1")
            await page.keyboard.press("p")
            await expect(page.locator("#pause")).to_have_text("Paused")
            await at(0, model.infer, rows(1))
            await asyncio.sleep(1.3)
            assert "Succeeded1" in await page.locator("main").text_content()
            await page.get_by_role("button", name="Paused").click()
            await shows(page, "Succeeded2")
            probes.endpoint(model).crashed(type(MARKUP, (Exception,), {})())
            await page.keyboard.press("2")
            await expect(page.locator("td.error")).to_have_text(MARKUP)
            await engine.aclose()
            await expect(page.get_by_role("alert")).to_have_text("The engine has stopped.")


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
async def test_the_demo_shows_all_three_schedulers_until_ctrl_c(page):
    try:
        await asyncio.to_thread(workload.fetch, "onnx/model.onnx")
    except workload.DownloadError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))
    command = [sys.executable, "-m", "greenroom", "demo", "--dashboard", "--port", "0"]
    demo = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-1)
    try:
        while b"http://" not in (line := await demo.stdout.readline()):
            assert line, (await demo.stderr.read()).decode()
        await page.goto(line.decode().split()[4])
        for scheduler in "dynamic batching", "sequences", "generation":
            card = page.locator(".card", has=page.get_by_text(scheduler, exact=True)).first
            await expect(card).to_contain_text(re.compile(r"Succeeded[1-9]"))
    finally:
        if demo.returncode is None:
            demo.send_signal(signal.SIGINT)
        _, errors = await demo.communicate()
    assert demo.returncode == 130 and b"Traceback" not in errors, errors.decode()
