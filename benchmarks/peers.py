"""Other batchers, with their waits set to zero, and two floors written by hand.

Each runs `work`, a function of a list, on a worker thread.
"""

import asyncio
import threading
from collections import deque
from contextlib import asynccontextmanager
from queue import SimpleQueue
from types import SimpleNamespace

from load import BATCH


def _in_executor(work):
    async def run(batch):
        return await asyncio.get_running_loop().run_in_executor(None, work, batch)

    return run


@asynccontextmanager
async def _thread(work):
    """Gives `hand_over(argument, then)`, which calls `then(work(argument))` back on the loop."""
    jobs, post = SimpleQueue(), asyncio.get_running_loop().call_soon_threadsafe

    def serve():
        for argument, then in iter(jobs.get, None):
            post(then, work(argument))

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield jobs.put
    finally:
        jobs.put(None)
        thread.join()


@asynccontextmanager
async def bare_hand_off(work):
    """One request to a thread and back, with no queue at all."""
    loop = asyncio.get_running_loop()
    async with _thread(lambda item: work([item])[0]) as hand_over:

        def call(item):
            future = loop.create_future()
            hand_over((item, future.set_result))
            return future

        yield call


@asynccontextmanager
async def floor(work):
    """The least that batching can do: no checks, limits, cancellation, copies or records."""
    loop = asyncio.get_running_loop()
    items, futures, working = [], deque(), False

    def send():
        nonlocal working
        working = bool(items)
        if working:
            hand_over((items[:BATCH], answer))
            del items[:BATCH]

    def answer(results):
        for result in results:
            futures.popleft().set_result(result)
        send()

    def call(item):
        nonlocal working
        if not working:
            working = True
            loop.call_soon(send)
        items.append(item)
        futures.append(future := loop.create_future())
        return future

    async with _thread(work) as hand_over:
        yield call


@asynccontextmanager
async def batched_library(work):
    from batched.aio import dynamically

    yield dynamically(_in_executor(work), batch_size=BATCH, timeout_ms=0)


@asynccontextmanager
async def async_batcher(work):
    from async_batcher.batcher import AsyncBatcher

    class Batcher(AsyncBatcher):
        process_batch = staticmethod(_in_executor(work))

    batcher = Batcher(max_batch_size=BATCH, max_queue_time=0)
    yield batcher.process
    batcher._stop.set()


@asynccontextmanager
async def ray_serve_batch(work):
    import ray
    from ray import serve

    ray.init = None  # So that nothing can start a cluster.
    # Outside a replica, the decorator still wants this one setting.
    replica = SimpleNamespace(_deployment_config=SimpleNamespace(max_ongoing_requests=2**20))
    serve.get_replica_context = lambda: replica
    yield serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0)(_in_executor(work))


@asynccontextmanager
async def bentoml_dispatcher(work):
    from bentoml._internal.marshal.dispatcher import CorkDispatcher

    def refuse():
        raise RuntimeError("BentoML shed a request")

    dispatcher = CorkDispatcher(60_000, BATCH, fallback=refuse, get_batch_size=lambda _: 1)
    yield dispatcher(_in_executor(work))
    dispatcher.shutdown()


LIBRARIES = {
    "batched": batched_library,
    "async-batcher": async_batcher,
    "Ray serve.batch": ray_serve_batch,
    "BentoML": bentoml_dispatcher,
}
