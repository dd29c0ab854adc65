import asyncio
import gc
import itertools
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import uvloop

import greenroom as gr
from support import Recorder, at, batching, engine_threads, now_ms, outcomes, rows, serving, until


@gr.batched
def square(numbers):
    """Squares them."""
    return [number**2 for number in numbers]


def recording(seen, **options):
    @gr.batched(**options)
    async def function(items):
        seen.append(items)
        await asyncio.sleep(0.1)
        return items

    return function


def test_it_works_on_one_loop_after_another_and_its_thread_ends_with_each():
    async def main():
        return await asyncio.gather(*map(square, range(100)))

    before = set(engine_threads())
    for run in asyncio.run, uvloop.run, asyncio.run:
        assert run(main()) == [number**2 for number in range(100)]
    for thread in set(engine_threads()) - before:
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_after_a_fork_it_starts_afresh_and_an_engine_refuses():
    program = """
import asyncio, multiprocessing, numpy as np, greenroom as gr
double = gr.batched(max_queue_delay=0.001)(lambda items: [2 * item for item in items])
def child(model):
    assert asyncio.run(double(2)) == 4
    try:
        asyncio.run(model.infer({"x": np.ones(1)}))
    except RuntimeError as error:
        print(error, flush=True)
async def main():
    async with gr.Engine() as engine:
        model = await engine.load("m", lambda batch: batch)
        assert await double(1) == 2
        process = multiprocessing.get_context("fork").Process(target=child, args=[model])
        process.start()
        process.join()
        assert process.exitcode == 0 and await double(3) == 6
asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0 and "another process" in done.stdout, done.stderr


async def test_a_plain_function_runs_on_a_thread_and_a_coroutine_on_the_loop():
    async def on_loop(items):
        return [threading.get_ident()]

    assert await gr.batched(on_loop)(0) == threading.get_ident()
    assert await gr.batched(lambda items: [threading.get_ident()])(0) != threading.get_ident()


def test_it_keeps_the_functions_name_and_pickles_like_it(monkeypatch):
    monkeypatch.setitem(sys.modules, square.__module__, sys.modules.get(__name__))
    assert (square.__name__, square.__doc__) == ("square", "Squares them.")
    assert pickle.loads(pickle.dumps(square)) is square


async def test_an_exception_in_an_items_place_or_raised_for_it_fails_that_item_alone():
    @gr.batched
    def function(items):
        if 3 in items:
            raise ValueError("three")
        special = {1: KeyError("one"), 2: gr.InvalidRequest("two")}
        results = [special.get(item) for item in items]
        items.clear()
        return results

    results = await asyncio.gather(*map(function, range(5)), return_exceptions=True)
    assert [type(result) for result in results] == [
        *(type(None), gr.ModelError, gr.InvalidRequest, gr.ModelError, type(None))
    ]
    assert [type(results[i].__cause__) for i in (1, 3)] == [KeyError, ValueError]


@pytest.mark.parametrize("returned", [[1], [1, 2, 3], None, "ab", {1: 1, 2: 2}])
async def test_a_wrong_return_fails_every_item(returned):
    function = gr.batched(lambda items: returned)
    results = await asyncio.gather(function(1), function(2), return_exceptions=True)
    assert [type(result) for result in results] == [gr.ModelError] * 2


@pytest.mark.looptime
async def test_cost_groups_items_within_a_budget():
    seen = []
    function = recording(seen, cost=len, max_batch_cost=30)
    texts = ["a" * length for length in (10, 2, 10, 2, 10, 10)]
    assert await asyncio.gather(*map(function, texts)) == texts
    assert [list(map(len, batch)) for batch in seen] == [[10, 10, 10], [2, 2], [10]]
    with pytest.raises(gr.InvalidRequest, match="costs 31"):
        await function("a" * 31)
    with pytest.raises(gr.ModelError, match="cost function raised TypeError"):
        await function(5)


@pytest.mark.looptime
async def test_options_set_priority_timeout_and_id():
    seen = []
    function = recording(seen, max_batch_size=1, priority_levels=2)
    async with gr.Engine() as engine:
        assert await engine.load("f", function) is engine["f"]
        ended = await outcomes(
            at(0, function, "first"),
            at(1, function, "plain"),
            at(2, function.with_options(priority=1, request_id="id"), "urgent"),
            at(3, function.with_options(queue_timeout=0.05), "hasty"),
        )
        assert engine.explain("id").seconds == pytest.approx(0.198)
        assert engine.stats().models["f"].succeeded == 3
    assert seen == [["first"], ["urgent"], ["plain"]] and ended[3] == (53, gr.QueueTimeout)


@pytest.mark.looptime
async def test_adoption_loses_no_call_and_the_function_outlives_the_engine():
    function = recording([], max_batch_size=1)
    before = [at(0, function, item) for item in range(2)]
    await asyncio.sleep(0.01)
    async with gr.Engine() as engine:
        await engine.load("f", function)
        with pytest.raises(gr.ConfigError, match="cannot share the name"):
            await engine.load("f", Recorder())
        calls = [at(20, function, 2), at(40, function, 3)]
        await asyncio.sleep(0.02)
    assert await outcomes(*before, *calls) == [  # Its one instance serves both queues in turn.
        *((100, "ok"), (300, "ok"), (200, "ok"), (40, gr.Unavailable))
    ]
    assert await function(4) == 4


async def test_a_method_has_a_queue_for_each_object_and_does_not_keep_it_alive():
    class Scaler:
        def __init__(self, factor):
            self.factor, self.batches = factor, []

        @gr.batched(max_batch_size=8)
        def scale(self, items):
            self.batches.append(items)
            return [item * self.factor for item in items]

    before, two, three = set(engine_threads()), Scaler(2), Scaler(3)
    assert await asyncio.gather(two.scale(1), three.scale(1), two.scale(2)) == [2, 3, 4]
    assert (two.batches, three.batches) == ([[1, 2]], [[1]])
    assert await Scaler(5).scale(1) == 5
    reference = weakref.ref(two)
    del two, three
    await until(lambda: gc.collect() >= 0 and set(engine_threads()) <= before)
    assert reference() is None


async def test_async_class_and_static_methods():
    class Service:
        @gr.batched
        async def bound(self, items):
            return [self] * len(items)

        @gr.batched
        @classmethod
        def of_class(cls, items):
            return [cls] * len(items)

        @gr.batched
        @staticmethod
        def static(items):
            return items

    service = Service()
    calls = service.bound(0), service.of_class(0), Service.of_class(0), service.static(7)
    assert await asyncio.gather(*calls) == [service, Service, Service, 7]


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_queue_delay": -1},
        {"cost": 3},
        {"instances": 0},
        {"warmup": "hello"},
    ],
)
def test_bad_options_are_refused_when_decorating(options):
    with pytest.raises(gr.ConfigError):
        gr.batched(**options)


async def as_async(items):
    for item in items:
        yield item


@pytest.mark.looptime
@pytest.mark.parametrize("wrap", [iter, as_async])
async def test_map_is_lazy_ordered_and_bounded(wrap):
    seen, source = [], itertools.count()
    results = recording(seen, max_batch_size=4).map(wrap(source))
    assert not seen
    assert [await anext(results) for _ in range(40)] == list(range(40))
    await results.aclose()
    await asyncio.sleep(1)
    assert next(source) <= 40 + 16 and {len(batch) for batch in seen} == {4} and len(seen) <= 11


@pytest.mark.looptime
async def test_map_gives_results_while_its_source_waits():
    async def slow():
        yield "first"
        await asyncio.sleep(5)
        yield "second"

    times = [(now_ms(), item) async for item in recording([]).map(slow())]
    assert times == [(100, "first"), (5100, "second")]


@pytest.mark.looptime
@pytest.mark.parametrize("wrap", [iter, as_async])
@pytest.mark.parametrize(("bad", "error"), [(rows(2), gr.ModelError), (rows(), gr.InvalidRequest)])
async def test_map_raises_an_error_in_its_place(wrap, bad, error):
    given = []
    async with serving(Recorder(poison=[2]), batching()) as (engine, model):
        with pytest.raises(error):
            async for response in model.map(wrap([rows(0), rows(1), bad, rows(2), rows(4)])):
                given.append(response["y"].item())
        assert given == [0, 2] and engine.stats().models["m"].pending == 0


@pytest.mark.looptime
async def test_map_stays_within_a_queue_limit():
    function = recording([], default_queue_policy=gr.QueuePolicy(max_queue_size=2))
    assert [item async for item in function.map(range(9))] == list(range(9))


@pytest.mark.looptime
@pytest.mark.parametrize(
    "options",
    [{"latency_target": 0.05}, {"default_queue_policy": gr.QueuePolicy(default_timeout=0.05)}],
)
async def test_map_does_not_time_itself_out(options):
    sizes = []

    @gr.batched(**options)
    async def function(items):
        sizes.append(len(items))
        await asyncio.sleep(0.005 + 0.001 * len(items))
        return items

    assert [item async for item in function.map(range(600))] == list(range(600))
    assert len(sizes) < 150


@pytest.mark.looptime
async def test_map_does_not_take_a_cancelled_source_for_a_finished_one():
    async def source():
        yield 1
        raise asyncio.CancelledError

    results = recording([]).map(source())
    assert await anext(results) == 1
    with pytest.raises(asyncio.CancelledError):
        await anext(results)


@pytest.mark.looptime
async def test_map_carries_on_when_its_function_is_adopted():
    function = recording([], max_batch_size=2)
    async with gr.Engine() as engine:
        results = function.map(range(100))
        assert await anext(results) == 0
        await engine.load("f", function)
        await asyncio.sleep(5)
        assert [item async for item in results] == list(range(1, 100))


@pytest.mark.looptime
@pytest.mark.parametrize("wrap", [iter, as_async])
async def test_map_can_give_errors_in_their_places(wrap):
    inputs = [rows(0), rows(2), rows(), rows(4)]  # The model fails one, and one is refused.
    async with serving(Recorder(poison=[2]), batching()) as (engine, model):
        given = [each async for each in model.map(wrap(inputs), return_exceptions=True)]
        assert list(map(type, given)) == [
            gr.Response,
            gr.ModelError,
            gr.InvalidRequest,
            gr.Response,
        ]
        assert given[3]["y"].item() == 8
        await engine.unload("m")
        with pytest.raises(gr.Unavailable):
            await anext(model.map(wrap(itertools.repeat(rows(1))), return_exceptions=True))


async def test_map_raises_its_sources_error_even_if_it_returns_the_others():
    def source():
        yield 3
        raise gr.InvalidRequest("the source's own")

    results = square.map(source(), return_exceptions=True)
    assert await anext(results) == 9
    with pytest.raises(gr.InvalidRequest, match="source's own"):
        await anext(results)


@pytest.mark.parametrize("wrap", [iter, as_async])
async def test_map_lets_the_loop_run_however_large_its_batches_are(wrap):
    work = longest = 0

    def source():
        nonlocal work
        for item in range(5000):
            work += 1
            yield item

    async def watch():
        nonlocal work, longest
        while True:
            await asyncio.sleep(0)
            work, longest = 0, max(longest, work)

    watcher = asyncio.create_task(watch())
    async for _ in gr.batched(max_batch_size=5000)(list).map(wrap(source())):
        work += 1
    watcher.cancel()
    assert 0 < max(longest, work) <= 1024


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    @gr.batched(warmup=[1])
    def scale(self, items):
        return [item * self.factor for item in items]


async def test_a_handle_answers_for_its_name_and_a_function_for_itself():
    ten = Scaled(10)
    async with gr.Engine() as engine:
        prod = await engine.load("prod", ten.scale)
        staging = await engine.load("staging", ten.scale)
        urgent = staging.with_options(queue_timeout=20)
        assert await engine.load("staging", Scaled(20).scale) is staging
        assert [await call(1) for call in (prod, staging, urgent, ten.scale)] == [10, 20, 20, 10]
        assert engine.stats().models["prod"].succeeded == 2
        await engine.load("prod", Scaled(30).scale)
        assert [await prod(1), await ten.scale(1)] == [30, 10]
        assert await asyncio.to_thread(prod.sync, 1) == 30
        with pytest.raises(gr.Unavailable, match="another event loop"):
            await asyncio.to_thread(asyncio.run, prod(1))
        await engine.unload("prod")
        await engine.load("prod", ten.scale)
        for call in prod(1), anext(prod.map([1])), asyncio.to_thread(prod.sync, 1):
            with pytest.raises(gr.Unavailable, match="was unloaded"):
                await call


async def test_a_function_answers_for_itself_at_every_moment_of_a_swap():
    ten, answers = Scaled(10), set()
    async with gr.Engine() as engine:
        await engine.load("m", ten.scale)
        swap, calls = asyncio.create_task(engine.load("m", Scaled(20).scale)), []
        while not swap.done():
            if len(calls) < 1000:
                calls.append(asyncio.create_task(ten.scale(1)))
            await asyncio.sleep(0)
        answers.update(await asyncio.gather(*calls))
    assert answers == {10}


async def test_an_engine_holds_a_methods_object_until_it_is_replaced():
    async with gr.Engine() as engine:
        reference = weakref.ref(first := Scaled(10))
        handle = await engine.load("m", first.scale)
        assert await first.scale(1) == 10
        del first
        gc.collect()
        assert await handle(1) == 10
        await engine.load("m", Scaled(20).scale)
        await until(lambda: gc.collect() >= 0 and reference() is None)


async def test_what_load_could_only_ignore_is_refused():
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="with_options on its handle"):
            await engine.load("f", square.with_options(priority=1))
        with pytest.raises(gr.ConfigError, match="is a handle"):
            await engine.load("g", await engine.load("f", square))


@pytest.mark.parametrize(
    "broken", [lambda items: 1 / 0, lambda items: [], lambda items: [KeyError("missing")]]
)
async def test_a_replacement_that_fails_its_warm_up_does_not_swap_in(broken):
    seen = []
    async with gr.Engine() as engine:
        good = gr.batched(warmup=["a", "bb"], instances=2, cost=len)(
            lambda items: seen.extend(items) or items
        )
        handle = await engine.load("f", good)
        assert sorted(seen) == ["a", "a", "bb", "bb"]
        with pytest.raises(gr.ModelError, match="warm-up failed"):
            await engine.load("f", gr.batched(warmup=["a"])(broken))
        assert await handle("c") == "c" and engine.stats().models["f"].succeeded == 1
