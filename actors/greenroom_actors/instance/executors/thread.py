"""Runs a plain model on a thread of its own. A batch crosses over once and back once."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from greenroom_actors.core.errors import blame
from greenroom_actors.core.job import Job
from greenroom_actors.core.stream import readers_behind, readers_gone
from greenroom_actors.instance.executors.base import STOP_SECONDS, Role, ignore
from greenroom_actors.instance.runner import Runner
from greenroom_actors.messages import Outcome, Paused
from greenroom_runtime.threads import WorkerThread, post, run_on_loop

_JOIN_SECONDS = 0.05


class ThreadExecutor:
    runner: Runner
    stages = True

    def __init__(
        self, name: str, loop: asyncio.AbstractEventLoop, deliver: Callable[[Outcome], None]
    ) -> None:
        self._name = name
        self._loop = loop
        self._deliver = deliver
        self._thread = WorkerThread(f"greenroom {name}")
        self._transfers: WorkerThread | None = None
        self._ended: asyncio.Future[None] | None = None
        self._loaded = True
        self._answered = False  # The running job has yielded, so it cannot run again.

    @property
    def alive(self) -> bool:
        return self._thread.alive

    def submit(self, job: Job) -> None:
        if job.claim is not None and self.runner.collector.waits:
            self._prefetch(job, self.runner.collect)
        else:
            self._thread.submit(partial(self._run, job))

    def call(
        self, role: Role, culprit: str, hook: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        def run() -> Any:
            if role == "unload" and not self._loaded:
                return None
            self._loaded &= role != "load"
            result = self._guarded(culprit, hook, args)
            self._loaded |= role == "load"
            return result

        return self._thread.call(run, self._loop)

    def discard(self, job: Job) -> None:
        self._thread.submit(partial(self._discard, job))

    def interrupt(self) -> None:
        """A thread cannot be interrupted."""

    def stop(self, last: Callable[[], object] | None = None) -> None:
        def end() -> None:
            try:
                if last is not None:
                    last()
            finally:
                self._forget_model()

        if self._transfers is not None:
            self._transfers.stop()
        self._ended = self._thread.call(end, self._loop)
        self._thread.stop()

    async def stopped(self) -> None:
        assert self._ended is not None
        await asyncio.wait_for(asyncio.shield(self._ended), STOP_SECONDS)
        for thread in self._thread, self._transfers:
            if thread is not None:
                thread.join(_JOIN_SECONDS)  # It has run its last call, and only has to return.

    def _forget_model(self) -> None:
        vars(self).pop("runner", None)
        self._deliver = ignore

    def _run(self, job: Job, collect: Callable[[Job], bool] | None = None) -> None:
        if collect is None and job.claim is not None and job.responses is None and not job.take():
            return
        runner = self.runner
        outcome: Outcome
        self._answered = job.responses is not None
        try:
            if job.responses is not None:
                outcome = self._stream(job)
            elif not (collect or runner.collect)(job):
                outcome = runner.finish_stream(job)
            else:
                returned = runner.collector.call(runner.execute, job.collected)
                if runner.streams and inspect.isgenerator(returned):
                    job.responses = returned
                    outcome = self._stream(job)
                else:
                    outcome = runner.finish(job, returned)
                del returned
        except BaseException as raised:
            _close_stream(job)
            # The traceback keeps this frame, so a local variable here would make a cycle.
            post(self._loop, self._deliver, runner.fail(job, raised, answered=self._answered))
        else:
            post(self._loop, self._deliver, outcome)

    def _stream(self, job: Job) -> Outcome:
        runner, responses = self.runner, job.responses
        while not readers_gone(job):
            if readers_behind(job):
                return Paused(job)
            try:
                yielded = runner.collector.call(lambda _: next(responses), job.collected)
            except StopIteration:
                break
            post(self._loop, self._deliver, runner.emit(job, yielded))
            self._answered = True
        responses.close()
        return runner.finish_stream(job)

    def _discard(self, job: Job) -> None:
        _close_stream(job)
        self.runner.release(job)

    def _prefetch(self, job: Job, collect: Callable[[Job], bool]) -> None:
        """Move a staged batch to where it will run, while the batch before it computes."""
        if not job.take():
            return
        if self._transfers is None:
            self._transfers = WorkerThread(f"greenroom {self._name} transfers")
        ready = [self._transfers.start(partial(collect, job))]
        self._thread.submit(partial(self._run, job, lambda _: ready.pop().result()))

    def _guarded(self, culprit: str, hook: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        async def on_loop(awaitable: Any) -> Any:
            try:
                return await awaitable
            except BaseException as raised:
                raise blame(culprit, raised)  # noqa: B904 - blame sets the cause

        try:
            result = hook(*args)
        except BaseException as raised:
            raise blame(culprit, raised)  # noqa: B904 - blame sets the cause
        return run_on_loop(self._loop, on_loop(result)) if inspect.isawaitable(result) else result


def _close_stream(job: Job) -> None:
    try:
        if job.responses is not None:
            job.responses.close()
    except BaseException:  # Its requests have already ended, or are ending with another error.
        pass
