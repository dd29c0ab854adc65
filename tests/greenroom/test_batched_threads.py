"""A `@batched` function has one queue and one set of instances, whichever threads call it."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import greenroom as gr
from support import at, outcomes, until


class Counted:
    """Batches leave only when full, so callers that shared no queue would wait for good."""

    def __init__(self, kind, size):
        self.batches = []

        def plain(items):
            self.batches.append(sorted(items))
            return [-item for item in items]

        async def on_loop(items):
            return plain(items)

        function = plain if kind == "plain" else on_loop
        self.function = gr.batched(max_batch_size=size, max_queue_delay=20)(function)


CALLS = {
    "asyncio.run": lambda function, item: asyncio.run(function(item)),
    "sync": lambda function, item: function.sync(item),
}


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize("call", CALLS)
def test_calls_from_several_threads_share_batches(kind, call):
    counted = Counted(kind, 4)
    settle = counted.function.sync.map(range(4))
    assert list(settle) == [0, -1, -2, -3]  # The queue is now on the loop that threads share.
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda item: CALLS[call](counted.function, item), range(4, 8))
        assert list(results) == [-4, -5, -6, -7]
    assert counted.batches == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("instances", [1, 2])
def test_loops_that_come_and_go_never_pass_the_instances_and_run_each_item_once(instances):
    running, peaks, seen = [], [], []

    @gr.batched(instances=instances)
    def function(items):
        running.append(None)
        peaks.append(len(running))
        seen.extend(items)
        time.sleep(0.005)
        running.pop()
        return items

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda item: asyncio.run(function(item)), range(60))) == [*range(60)]
    assert max(peaks) <= instances and sorted(seen) == [*range(60)] and len(peaks) < 60


def test_max_pending_requests_counts_every_threads_calls():
    entered, release = threading.Event(), threading.Event()

    @gr.batched(max_pending_requests=1)
    def function(items):
        entered.set()
        assert release.wait(20)
        return items

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(function.sync, 1)
        assert entered.wait(20)
        with pytest.raises(gr.QueueFull):
            asyncio.run(function(2))
        release.set()
        assert first.result() == 1


async def test_a_loop_that_blocks_on_a_thread_does_not_hold_up_that_threads_call():
    function = gr.batched(list)
    assert await function(1) == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(asyncio.run, function(2)).result(20) == 2
    assert [item async for item in function.map(range(100))] == list(range(100))


@pytest.mark.parametrize("call", CALLS)
async def test_an_async_function_stays_on_its_services_loop(call):
    @gr.batched
    async def where(items):
        return [asyncio.get_running_loop()] * len(items)

    assert await where(0) is await asyncio.to_thread(CALLS[call], where, 0) is await where(0)
    assert await where(0) is asyncio.get_running_loop()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("reruns", [True, False])
def test_a_call_outlives_the_loop_that_had_it_unless_it_may_not_run_twice(call, reruns):
    runs = []

    @gr.batched(isolate_failures=reruns)
    async def function(items):
        runs.extend(items)
        await asyncio.sleep(60 if runs == [1, 2] else 0)
        return items

    async def main():
        await function(1)
        later = pool.submit(CALLS[call], function, 2)
        await until(lambda: 2 in runs)
        return later

    with ThreadPoolExecutor(1) as pool:
        later = asyncio.run(main())
        if reruns:
            assert later.result(20) == 2
        else:
            assert isinstance(later.exception(20), gr.Unavailable) and runs == [1, 2]


@pytest.mark.parametrize("call", CALLS)
async def test_other_threads_calls_go_to_the_engine_that_loaded_the_function(call):
    function = gr.batched(list)
    async with gr.Engine() as engine:
        await engine.load("f", function)
        assert await asyncio.to_thread(CALLS[call], function, 1) == 1
        assert engine.stats().models["f"].succeeded == 1


async def test_a_caller_that_gives_up_on_another_loop_leaves_the_queue():
    function = gr.batched(max_queue_delay=60)(list)
    async with gr.Engine() as engine:
        await engine.load("f", function)
        with pytest.raises(TimeoutError):
            await asyncio.to_thread(asyncio.run, asyncio.wait_for(function(1), 0.05))
        await until(lambda: engine.stats().models["f"].cancelled == 1)


@pytest.mark.looptime
async def test_two_names_take_turns_on_the_functions_one_instance():
    @gr.batched(max_batch_size=1)
    async def function(items):
        await asyncio.sleep(0.03)
        return items

    async with gr.Engine() as engine:
        a, b = await engine.load("a", function), await engine.load("b", function)
        ended = await outcomes(at(0, a, 1), at(1, a, 2), at(2, b, 3), at(3, b, 4))
    assert ended == [(30, "ok"), (90, "ok"), (60, "ok"), (120, "ok")]


async def test_a_call_abandoned_after_execution_timeout_gives_up_its_instance():
    release = threading.Event()

    @gr.batched(execution_timeout=0.5)
    def function(items):
        release.wait(20 if items == ["hang"] else 0)
        return items

    with pytest.raises(gr.ModelError, match="execution_timeout"):
        await function("hang")
    assert await function("next") == "next"
    release.set()
