"""Runs an `async def` model on the event loop, one batch at a time."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from greenroom_actors.core.errors import Unavailable, blame, is_ctrl_c
from greenroom_actors.core.job import Failed, Job, Outcome, Parked
from greenroom_actors.core.model import is_async
from greenroom_actors.instance.executors.base import Role
from greenroom_actors.instance.executors.loop_watch import LoopWatch
from greenroom_actors.instance.runner import Runner, readers_behind, readers_gone
from greenroom_runtime.threads import WorkerThread

T = TypeVar("T")
Call = Callable[[], Coroutine[Any, Any, None]]

_JOIN_SECONDS = 0.05


class LoopExecutor:
    """Each call gets a task of its own, so what a model does to its task ends with the batch."""

    runner: Runner
    stages = False

    def __init__(
        self, name: str, loop: asyncio.AbstractEventLoop, deliver: Callable[[Outcome], None]
    ) -> None:
        self._name = name
        self._loop = loop
        self._deliver = deliver
        self._calls: deque[tuple[Call, bool]] = deque()
        self._watch = LoopWatch()
        self._loaded = True
        self._interruptible = self._interrupted = False
        self._task: asyncio.Task[None] | None = None
        self._thread: WorkerThread | None = None  # For what would block the loop.
        self._ended: asyncio.Future[Any] | None = None

    @property
    def alive(self) -> bool:
        return self._task is not None

    def submit(self, job: Job) -> None:
        self._queue(partial(self._run, job), interruptible=True)

    def call(
        self, role: Role, culprit: str, hook: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = self._loop.create_future()

        async def run() -> None:
            try:
                result = None
                if role != "unload" or self._loaded:
                    self._loaded &= role != "load"
                    call, blocks = partial(hook, *args), role != "quick" and not is_async(hook)
                    result = await self._off_loop(call) if blocks else call()
                    result = await result if inspect.isawaitable(result) else result
                    self._loaded |= role == "load"
            except BaseException as raised:
                if not future.done() and not self._loop.is_closed():
                    future.set_exception(blame(culprit, raised))
            else:
                if not future.done():
                    future.set_result(result)

        self._queue(run, interruptible=role == "load")
        return future

    def discard(self, job: Job) -> None:
        self._queue(partial(self._close, job), interruptible=False)

    def interrupt(self) -> None:
        self._interrupted = True
        if self._task is not None and self._interruptible and not self._loop.is_closed():
            # On the next turn, since a task cancelled before its first step cleans nothing up.
            self._loop.call_soon(self._task.cancel)

    def stop(self, last: Callable[[], object] | None = None) -> None:
        def end() -> None:
            if last is not None:
                last()
            if self._thread is not None:
                self._thread.stop()

        if self._task is None or self._loop.is_closed():
            end()
        else:
            self._ended = self.call("quick", self._name, end)

    async def stopped(self) -> None:
        if self._ended is not None:
            await asyncio.shield(self._ended)
        if self._thread is not None:
            self._thread.join(_JOIN_SECONDS)

    def _queue(self, call: Call, *, interruptible: bool) -> None:
        self._calls.append((call, interruptible))
        if self._task is None:
            self._next()

    def _next(self, _: object = None) -> None:
        self._task = None
        if self._calls and not self._loop.is_closed():
            call, self._interruptible = self._calls.popleft()
            self._task = self._loop.create_task(call(), name=self._name, context=Context())
            self._task.add_done_callback(self._next)
            if self._interrupted:
                self.interrupt()

    async def _run(self, job: Job) -> None:
        runner = self.runner
        outcome: Outcome
        try:
            if job.responses is not None:
                outcome = await self._stream(job, answered=True)
            elif not await self._stage(runner.collect, job):
                outcome = await self._stage(runner.finish_stream, job)
            elif inspect.isasyncgen(called := runner.execute(job.collected.batch)):
                job.responses = called
                outcome = await self._stream(job, answered=False)
            else:
                called = self._watch(called, job.record)
                outcome = await self._stage(runner.finish, job, await called)
        except GeneratorExit:  # The loop was closed under this task.
            raise
        except BaseException as raised:
            if is_ctrl_c(raised):
                runner.release(job)
                self._deliver(Failed(job, Unavailable("Interrupted by Ctrl-C."), retry=False))
                raise
            outcome = await self._stage(runner.fail, job, raised)
        self._deliver(outcome)

    async def _stream(self, job: Job, *, answered: bool) -> Outcome:
        runner, responses = self.runner, job.responses
        try:
            while not readers_gone(job):
                if readers_behind(job):
                    return Parked(job)
                try:
                    yielded = await self._watch(anext(responses), job.record)
                except StopAsyncIteration:
                    break
                self._deliver(await self._stage(runner.emit, job, yielded))
                answered = True
                await asyncio.sleep(0)  # A model that never awaits must not starve its readers.
            await responses.aclose()
            return await self._stage(runner.finish_stream, job)
        except GeneratorExit:
            raise
        except BaseException as raised:
            await self._close(job, release=False)
            return await self._stage(partial(runner.fail, answered=answered), job, raised)

    async def _close(self, job: Job, *, release: bool = True) -> None:
        try:
            await job.responses.aclose()
        except BaseException:  # Its requests have already ended, or are ending with another error.
            pass
        if release:
            await self._stage(self.runner.release, job)

    async def _stage(self, stage: Callable[..., T], job: Job, *args: Any) -> T:
        if self.runner.collector.blocks(job):
            return await self._off_loop(partial(stage, job, *args))
        return stage(job, *args)

    async def _off_loop(self, function: Callable[[], T]) -> T:
        if self._thread is None:
            self._thread = WorkerThread(f"greenroom {self._name}")
        return await self._thread.call(function, self._loop)
