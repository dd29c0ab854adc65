"""What an open dashboard costs the engine, and how smooth it is at 50,000 requests a second.

    python benchmarks/dashboard.py [polls] [throughput] [page]

The model does nothing, so the event loop is all that there is to slow down.
"""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import uvicorn
import uvloop

import greenroom as gr
import harness
from greenroom.dashboard import sources
from greenroom.dashboard.server import listen

RATE = 50_000
CALLERS = 128
VIEWS = "overview", "actors", "timeline", "requests", "slots", "findings"
BADGE_EVERY = 5  # A page polls its view once a second, and the findings on every fifth poll.


class Service:
    """An engine under load, and its dashboard behind uvicorn on the same loop."""

    def __init__(self, engine, rate):
        self.served = 0
        self.held = {}  # By path, the seconds for which each answer held the loop.
        self._app = gr.dashboard_app(engine)
        self._rate = rate
        self._began = perf_counter()
        self._tick = asyncio.Event()

    async def __call__(self, scope, receive, send):
        began = perf_counter()
        await self._app(scope, receive, send)
        self.held.setdefault(scope["path"], []).append(perf_counter() - began)

    async def call(self, function):
        while True:
            while self._rate and self.served > (perf_counter() - self._began) * self._rate:
                await self._tick.wait()
            await function(1)
            self.served += 1

    async def tick(self):
        while self._rate:
            await asyncio.sleep(0.001)
            self._tick.set()
            self._tick.clear()

    async def get(self, path):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"GET /api/{path} HTTP/1.0\r\n\r\n".encode())
        answer = await reader.read()
        writer.close()
        assert answer.startswith(b"HTTP/1.1 200"), answer
        return answer.partition(b"\r\n\r\n")[2]

    async def rate_during(self, work):
        served, began = self.served, perf_counter()
        result = await work
        return (self.served - served) / (perf_counter() - began), result


@asynccontextmanager
async def running(rate):
    @gr.batched(max_batch_size=32)
    def nothing(items):
        return items

    async with gr.Engine() as engine:
        await engine.load("nothing", nothing)
        service = Service(engine, rate)
        with listen("127.0.0.1", 0) as listener:
            service.port = listener.getsockname()[1]
            server = uvicorn.Server(uvicorn.Config(service, log_level="warning", lifespan="off"))
            serving = asyncio.create_task(server.serve([listener]))
            work = [service.tick(), *(service.call(nothing) for _ in range(CALLERS))]
            tasks = list(map(asyncio.create_task, work))
            await asyncio.sleep(0.5)
            yield service
            for task in tasks:
                task.cancel()
            server.should_exit = True
            await serving


async def polls(rounds=8):
    """Every view is polled once a second, and the slowest request and a batch are clicked."""

    async def browse(service):
        for _ in range(rounds):
            views = {}
            for view in VIEWS:
                views[view] = await service.get(view)
                await asyncio.sleep(1 / len(VIEWS))
            slowest = json.loads(views["requests"])["slowest"][0]
            await service.get(f"request?key={slowest['key']}")
            spans = json.loads(views["timeline"])["models"][0]["lanes"][-1]["spans"]
            number = spans[len(spans) // 2]["number"]
            assert json.loads(await service.get(f"batch?number={number}"))["members"]

    async with running(RATE) as service:
        await asyncio.sleep(3)  # The sample fills.
        rate, _ = await service.rate_during(browse(service))
    held = {path.removeprefix("/api/"): times for path, times in service.held.items()}
    badge = median(held["findings"]) / BADGE_EVERY
    shares = {view: 100 * (median(held[view]) + badge) for view in VIEWS}
    harness.print_table(
        f"Time on the loop for one answer, at {rate:,.0f} requests/s",
        ["", "median ms", "longest ms", "% of the loop, if open"],
        [[name, median(t) * 1e3, max(t) * 1e3, shares.get(name, "")] for name, t in held.items()],
    )
    harness.print_median("The dearest view, % of the loop", [max(shares.values())])


async def throughput(rounds=100, seconds=0.1):
    """Short turns with and without a poll, on one engine that is flat out.

    A second's speed drifts by more than one poll costs, and that cost stands out in a short turn.
    """

    async def turn(service, polled):
        over = asyncio.ensure_future(asyncio.sleep(seconds))
        if polled:
            await service.get("timeline")
            await service.get("findings")  # Five times as often as a page asks.
        await over

    rates = {False: [], True: []}
    with patch.object(sources, "MAX_REUSE_NS", 0):  # Every answer is made afresh.
        async with running(None) as service:
            for index in range(rounds):
                for polled in sorted(rates, reverse=index % 2):
                    rates[polled].append((await service.rate_during(turn(service, polled)))[0])
    harness.print_table(
        f"Flat out (medians of {rounds} turns of {seconds} s)",
        ["", "requests/s"],
        [["no poll", median(rates[False])], ["one poll in each turn", median(rates[True])]],
    )
    lost = [100 * seconds * (1 - polled / alone) for alone, polled in zip(*rates.values())]
    harness.print_median("Throughput lost at one poll a second, %", lost)


FRAMES = """seconds => new Promise(resolve => {
    const times = [];
    let updates = 0;
    new MutationObserver(() => updates++).observe(
        document.querySelector("#source"), {characterData: true, subtree: true});
    requestAnimationFrame(function frame(now) {
        times.push(now);
        if (now - times[0] < seconds * 1000) requestAnimationFrame(frame);
        else resolve([times.slice(1).map((time, index) => time - times[index]), updates]);
    });
})"""


async def page(seconds=5):
    """Chromium shares the machine's cores with the engine, and draws in software."""
    from playwright.async_api import async_playwright

    sys.path.append(str(Path(__file__).parents[1] / "tests" / "dashboard"))
    from browser import launch

    async def drawing_ms():
        parts = "ScriptDuration", "RecalcStyleDuration", "LayoutDuration"
        metrics = (await devtools.send("Performance.getMetrics"))["metrics"]
        return 1e3 * sum(metric["value"] for metric in metrics if metric["name"] in parts)

    table = []
    async with async_playwright() as playwright:
        tab = await (await launch(playwright)).new_page(viewport={"width": 1440, "height": 900})
        devtools = await tab.context.new_cdp_session(tab)
        await devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        async with running(RATE) as service:
            for view in "overview", "timeline", "requests":
                await tab.goto(f"http://127.0.0.1:{service.port}/#{view}")
                await tab.wait_for_selector(f"main[data-view={view}]")
                await asyncio.sleep(2)
                before = await drawing_ms()
                rate, (gaps, updates) = await service.rate_during(tab.evaluate(FRAMES, seconds))
                each_ms = (await drawing_ms() - before) / updates
                table.append([view, rate, each_ms, len(gaps) / seconds, max(gaps)])
    header = ["", "requests/s", "CPU ms for an update", "frames/s", "longest frame ms"]
    harness.print_table("The page in Chromium", header, table)


if __name__ == "__main__":
    print(harness.machine())
    sections = {section.__name__: section for section in (polls, throughput, page)}
    for name in sys.argv[1:] or sections:
        uvloop.run(sections[name]())
