"""Runs an `async def` model on the event loop, one batch at a time."""

import asyncio
import inspect
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from time import perf_counter_ns
from typing import Any, TypeVar

from greenroom_actors.core.errors import Unavailable, blame, is_ctrl_c
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import is_async
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.stream import readers_behind, readers_gone
from greenroom_actors.instance.executors.base import STOP_SECONDS, Role, ignore
from greenroom_actors.instance.runner import Runner
from greenroom_actors.messages import Failed, Outcome, Paused
from greenroom_runtime.actor import Actor, direct_call
from greenroom_runtime.threads import WorkerThread

T = TypeVar("T")
_Call = Callable[[], Coroutine[Any, Any, None]]

_JOIN_SECONDS = 0.05
_WORTH_TIMING_NS = 2_000_000


class LoopExecutor:
    """Each call gets a task of its own, so what a model does to its task ends with the batch."""

    runner: Runner
    stages = False

    def __init__(
        self,
        name: str,
        loop: asyncio.AbstractEventLoop,
        deliver: Callable[[Outcome], None],
        actor: Actor[Any],
    ) -> None:
        self.actor = actor  # A fault in this class is that actor's crash.
        self._name = name
        self._loop = loop
        self._deliver = deliver
        self._calls: deque[tuple[_Call, bool]] = deque()
        self._timer = _BlockingTimer()
        self._loaded = True
        self._answered = False  # The running job has yielded, so it cannot run again.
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
        # In a list, so that the frame in a traceback can let go of it, and make no cycle.
        waiting: list[asyncio.Future[Any]] = [self._loop.create_future()]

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
                if not waiting[0].done() and not self._abandoned(raised):
                    waiting.pop().set_exception(blame(culprit, raised))
            else:
                if not waiting[0].done():
                    waiting[0].set_result(result)

        self._queue(run, interruptible=role == "load")
        return waiting[0]

    def discard(self, job: Job) -> None:
        self._queue(partial(self._discard, job), interruptible=False)

    def interrupt(self) -> None:
        self._interrupted = True
        if self._task is not None and self._interruptible and not self._loop.is_closed():
            # On the next turn, since a task cancelled before its first step cleans nothing up.
            self._loop.call_soon(self._task.cancel)

    def stop(self, last: Callable[[], object] | None = None) -> None:
        def end() -> None:
            try:
                if last is not None:
                    last()
            finally:
                vars(self).pop("runner", None)
                self._deliver = ignore
                if self._thread is not None:
                    self._thread.stop()

        if self._task is None or self._loop.is_closed():
            end()
        else:
            self._ended = self.call("quick", self._name, end)

    async def stopped(self) -> None:
        if self._ended is not None:
            try:
                await asyncio.wait_for(asyncio.shield(self._ended), STOP_SECONDS)
            except TimeoutError:
                if self._task is not None:
                    self._task.cancel()
                raise
        if self._thread is not None:
            self._thread.join(_JOIN_SECONDS)

    def _queue(self, call: _Call, *, interruptible: bool) -> None:
        self._calls.append((call, interruptible))
        if self._task is None:
            self._next()

    @direct_call
    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if task is self._task:
            self._next()
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.actor.crashed(error)  # It is not the model's, since those become outcomes.

    def _next(self) -> None:
        self._task = None
        if self._calls and not self._loop.is_closed():
            call, self._interruptible = self._calls.popleft()
            self._task = self._loop.create_task(call(), name=self._name, context=Context())
            self._task.add_done_callback(self._task_ended)
            if self._interrupted:
                self.interrupt()

    def _abandoned(self, raised: BaseException) -> bool:
        """Whether Python is dropping this task. A GeneratorExit may also be the model's own."""
        if self._loop.is_closed():
            return True
        return type(raised) is GeneratorExit and asyncio.current_task(self._loop) is not self._task

    async def _run(self, job: Job) -> None:
        runner = self.runner
        outcome: Outcome
        self._answered = job.responses is not None
        try:
            quick = not runner.collector.blocks(job)  # It then needs no `_stage`.
            if job.responses is not None:
                outcome = await self._stream(job)
            elif not (runner.collect(job) if quick else await self._stage(runner.collect, job)):
                outcome = await self._stage(runner.finish_stream, job)
            elif type(called := runner.execute(job.collected.batch)) is types.AsyncGeneratorType:
                job.responses = called
                outcome = await self._stream(job)
            elif quick:
                outcome = runner.finish(job, await self._timer.watch(called, job.record))
            else:
                called = self._timer.watch(called, job.record)
                outcome = await self._stage(runner.finish, job, await called)
        except BaseException as raised:
            if self._abandoned(raised):
                raise
            if is_ctrl_c(raised):
                runner.release(job)
                self._deliver(Failed(job, Unavailable("Interrupted by Ctrl-C."), retry=False))
                raise
            await _close_stream(job)
            # The traceback keeps this frame, so a local variable here would make a cycle.
            fail = partial(runner.fail, answered=self._answered)
            self._deliver(await self._stage(fail, job, raised))
        else:
            self._deliver(outcome)
            # Its callback would do the same, but on the loop's next turn.
            if (task := self._task) is not None:
                self._next()
                task.remove_done_callback(self._task_ended)

    async def _stream(self, job: Job) -> Outcome:
        runner, responses = self.runner, job.responses
        while not readers_gone(job):
            if readers_behind(job):
                return Paused(job)
            try:
                yielded = await self._timer.watch(anext(responses), job.record)
            except StopAsyncIteration:
                break
            self._deliver(await self._stage(runner.emit, job, yielded))
            self._answered = True
            await asyncio.sleep(0)  # A model that never awaits must not starve its readers.
        await responses.aclose()
        return await self._stage(runner.finish_stream, job)

    async def _discard(self, job: Job) -> None:
        await _close_stream(job)
        await self._stage(self.runner.release, job)

    async def _stage(self, stage: Callable[..., T], job: Job, *args: Any) -> T:
        if self.runner.collector.blocks(job):
            return await self._off_loop(partial(stage, job, *args))
        return stage(job, *args)

    async def _off_loop(self, function: Callable[[], T]) -> T:
        if self._thread is None:
            self._thread = WorkerThread(f"greenroom {self._name}")
        return await self._thread.call(function, self._loop)


async def _close_stream(job: Job) -> None:
    try:
        if job.responses is not None:
            await job.responses.aclose()
    except BaseException:  # Its requests have already ended, or are ending with another error.
        pass


class _BlockingTimer:
    """Notices a model that blocks the loop. It times one only if its last batch was slow."""

    def __init__(self) -> None:
        self._last: BatchRecord | None = None

    def watch(self, work: Awaitable[T], record: BatchRecord) -> Awaitable[T]:
        last, self._last = self._last, record
        if last is not None and 0 <= last.computed_ns - last.collected_ns < _WORTH_TIMING_NS:
            return work
        return _timed(work, record)


@types.coroutine
def _timed(work: Awaitable[T], record: BatchRecord) -> Generator[Any, Any, T]:
    """What `await work` does, with a clock around each stretch between suspensions."""
    steps: Any = work if isinstance(work, types.GeneratorType) else work.__await__()
    resume, value = steps.send, None
    while True:
        began_ns = perf_counter_ns()
        try:
            suspension = resume(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            value = None
            record.held_loop_ns = max(record.held_loop_ns, perf_counter_ns() - began_ns)
        try:
            resume, value = steps.send, (yield suspension)
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as raised:
            resume, value = steps.throw, raised
