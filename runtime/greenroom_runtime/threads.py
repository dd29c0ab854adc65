"""Worker threads: daemons, so a hung one cannot hold the process, but joined briefly at exit."""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

EXIT_WAIT_SECONDS = 5.0

_running: set["WorkerThread"] = set()


class WorkerThread:
    """Runs calls in order on one thread. A call given to `submit` must not raise."""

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

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        self.submit(run)
        return future

    def call(self, function: Callable[[], T], loop: asyncio.AbstractEventLoop) -> asyncio.Future[T]:
        """The same for the loop to await. Cancelling the future does not stop the call."""
        future: asyncio.Future[T] = loop.create_future()

        def resolve(done: Future[T]) -> None:
            if future.done():
                return
            if (error := done.exception()) is None:
                future.set_result(done.result())
            elif isinstance(error, StopIteration | asyncio.CancelledError):
                # A future cannot carry the first, and the second would pass for a cancellation.
                future.set_exception(wrapped := RuntimeError(repr(error)))
                wrapped.__cause__ = error
            else:
                future.set_exception(error)

        def post(done: Future[T]) -> None:
            try:
                loop.call_soon_threadsafe(resolve, done)
            except RuntimeError:  # The loop is closed, so no one is waiting.
                pass

        self.start(function).add_done_callback(post)
        return future

    def stop(self) -> None:
        """Let the thread end once it has run what is queued."""
        self._calls.put(None)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _work(self) -> None:
        take = self._calls.get
        while (call := take()) is not None:
            call()
            del call  # An idle thread must not keep its last batch alive.
        _running.discard(self)


async def run_off_loop(name: str, function: Callable[[], T]) -> T:
    """Run one call on a thread that ends with it."""
    thread = WorkerThread(name)
    try:
        return await thread.call(function, asyncio.get_running_loop())
    finally:
        thread.stop()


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
