"""Worker threads, and the calls between them and an event loop.

The threads are daemons, so a hung one cannot hold the process, but they are joined briefly at exit.

An exception's traceback keeps the local variables of every frame that it passed. So no frame here
holds a future once that future has an exception: the reference cycle would keep the failed call's
model alive until the next garbage collection.
"""

import asyncio
import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from greenroom_runtime.cgroups import cpu_limits

T = TypeVar("T")

EXIT_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.1  # How soon a thread notices that the loop it waits for has closed.

log = logging.getLogger("greenroom")
_running: set["WorkerThread"] = set()


class WorkerThread:
    """Runs calls in order on one thread. What a call given to `submit` raises is only logged."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.submit: Callable[[Callable[[], object]], None] = self._calls.put
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` after what is already queued, for another thread to wait on."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self.submit(partial(_report, function, [partial(_resolve, future)]))
        return future

    def call(self, function: Callable[[], T], loop: asyncio.AbstractEventLoop) -> asyncio.Future[T]:
        """The same for the loop to await. Cancelling the future does not stop the call."""
        future: asyncio.Future[T] = loop.create_future()
        self.submit(partial(_report, function, [partial(post, loop, _resolve, future)]))
        return future

    def stop(self) -> None:
        """Let the thread end once it has run what is queued."""
        self._calls.put(None)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _work(self) -> None:
        take = self._calls.get
        while (call := take()) is not None:
            try:
                call()
            except BaseException:
                log.exception("A call on the thread %r failed.", self._thread.name)
            del call  # An idle thread must not keep its last batch alive.
        _running.discard(self)


class ModelLoop:
    """An event loop on a thread of its own, for a model's coroutines."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopped = self.loop.create_future()
        self.thread = threading.Thread(target=self._work, name=name, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Cancel the tasks that are left, and close the loop."""
        post(self.loop, _resolve, self._stopped, None, None)

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._stopped.done():
                try:
                    self.loop.run_until_complete(self._stopped)
                except BaseException:  # SystemExit in any task leaves the loop. Others need it.
                    pass


def usable_cores() -> int:
    """Those that this process may run on, or fewer if its container has a CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cpu_limits()])


def post(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: Any) -> None:
    """Make a call on the loop, from any thread. If the loop is closed, no one waits for it."""
    try:
        loop.call_soon_threadsafe(call, *args)
    except RuntimeError:
        pass


def run_on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Block this thread until the loop has done the work.

    Raises concurrent.futures.CancelledError if the loop cancels it, or closes.
    """
    try:
        running = asyncio.run_coroutine_threadsafe(work, loop)
    except RuntimeError:
        work.close()
        raise CancelledError from None
    try:
        while not running.done():
            if not wait([running], _POLL_SECONDS).done and loop.is_closed():
                raise CancelledError
        return running.result()
    finally:
        del running


async def run_off_loop(name: str, function: Callable[[], T]) -> T:
    """Run one call on a thread that ends with it."""
    thread = WorkerThread(name)
    try:
        return await thread.call(function, asyncio.get_running_loop())
    finally:
        thread.stop()


def _report(function: Callable[[], object], listeners: list[Callable[[Any, Any], None]]) -> None:
    """The one listener comes in a list, so that this frame can let go of it."""
    try:
        result = function()
    except BaseException as error:
        listeners.pop()(None, error)
    else:
        listeners.pop()(result, None)


def _resolve(future: Future[T] | asyncio.Future[T], result: T, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    elif isinstance(error, StopIteration | GeneratorExit | asyncio.CancelledError):
        # A coroutine would take these for its own end.
        wrapped = RuntimeError(type(error).__name__)
        wrapped.__cause__ = error
        future.set_exception(wrapped)
    else:
        future.set_exception(error)


@atexit.register
def _join_at_exit() -> None:
    # A daemon thread that is still inside native code when the interpreter ends can abort it.
    workers = list(_running)
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
