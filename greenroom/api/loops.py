"""Calls to an event loop of another thread, and loops that greenroom runs on threads of its own."""

import asyncio
import atexit
import os
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress
from inspect import isawaitable
from typing import Any

from greenroom_actors.core.errors import Unavailable, WrongLoop
from greenroom_runtime.threads import EXIT_WAIT_SECONDS

_POLL_SECONDS = 0.25  # How soon a caller notices that the loop has stopped under its call.


class LoopStopped(Unavailable):
    """The event loop that had the call is no longer running."""


def call_blocking(loop: AbstractEventLoop, call: Callable[[], Any]) -> Any:
    """Run `call` on the loop, await what it returns, and block until there is a result.

    An exception in this thread meanwhile, such as Ctrl-C, cancels the call.
    """
    if asyncio._get_running_loop() is loop:
        raise would_block()
    done = threading.Lock()  # Costs a fraction of a concurrent.futures.Future.
    done.acquire()
    with _ForeignCall(loop, call, done.release) as foreign:
        foreign.start()
        while not done.acquire(timeout=_POLL_SECONDS):
            foreign.check_loop()
    return foreign.result()


async def call_on_loop(loop: AbstractEventLoop, call: Callable[[], Any]) -> Any:
    """The same from another event loop. Cancelling this cancels the call."""
    here = asyncio.get_running_loop()
    done = here.create_future()

    def wake() -> None:
        with suppress(RuntimeError):  # The caller's loop has closed.
            here.call_soon_threadsafe(done.set_result, None)

    with _ForeignCall(loop, call, wake) as foreign:
        foreign.start()
        while not (await asyncio.wait([done], timeout=_POLL_SECONDS))[0]:
            foreign.check_loop()
    return foreign.result()


def would_block() -> WrongLoop:
    return WrongLoop(
        "A .sync call would block the event loop that has to answer it. Here, await the call "
        "without .sync."
    )


class _ForeignCall:
    """A task on another thread's loop. Leaving its `with` block on an exception cancels it."""

    def __init__(
        self, loop: AbstractEventLoop, call: Callable[[], Any], on_done: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._call = call
        self._on_done = on_done
        self._task: asyncio.Task[Any] | None = None

    def __enter__(self) -> "_ForeignCall":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._cancel)

    def start(self) -> None:
        try:
            self._loop.call_soon_threadsafe(self._create_task)
        except RuntimeError:
            raise LoopStopped("The engine has stopped, and its event loop is closed.") from None

    def check_loop(self) -> None:
        if not self._loop.is_running():
            raise LoopStopped("The engine's event loop is not running.")

    def result(self) -> Any:
        assert self._task is not None
        if self._task.cancelled():
            raise LoopStopped("The engine's event loop has shut down.")
        try:
            return self._task.result()
        finally:
            self._task = None  # An error's traceback holds this object, which would make a cycle.

    def _create_task(self) -> None:
        self._task = self._loop.create_task(_result_of(self._call))
        self._task.add_done_callback(lambda _: self._on_done())

    def _cancel(self) -> None:
        if (task := self._task) is not None and not task.cancel() and not task.cancelled():
            task.exception()  # Keeps asyncio from logging an error that no one wanted.


async def _result_of(call: Callable[[], Any]) -> Any:
    result = call()
    return await result if isawaitable(result) else result


class LoopThread:
    """An event loop on a daemon thread. It stops as `asyncio.run` does, at the latest on exit."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        running = threading.Event()
        self.loop.call_soon(running.set)
        _threads.add(self)
        self._thread.start()
        running.wait()

    def stop(self) -> None:
        with suppress(RuntimeError):  # It has stopped already.
            self.loop.call_soon_threadsafe(self._stopping.set)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._stopping.wait())
        _threads.discard(self)


_threads: set[LoopThread] = set()
_inherited: list[object] = []


def keep_inherited(*objects: object) -> None:
    """A forked child shares its parent's selectors and timers. Freeing them here closes them."""
    _inherited.extend(objects)


@atexit.register
def _stop_at_exit() -> None:
    threads = list(_threads)
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    for thread in threads:
        thread.stop()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def _after_fork() -> None:
    keep_inherited(*_threads)
    _threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
