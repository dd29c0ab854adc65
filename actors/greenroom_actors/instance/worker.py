"""An instance whose model is in a worker: a process that can die, be killed, and be replaced."""

import asyncio
import logging
from typing import cast

from greenroom_actors.core.errors import Error
from greenroom_actors.core.job import Failed, Interrupted
from greenroom_actors.core.request import Request
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.executors.base import Executor, WorkerExecutor, WorkerTerms

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 30.0
_STABLE_NS = 10 * 10**9

log = logging.getLogger("greenroom")


class WorkerInstance(Instance):
    """It never gives up on a replacement, since a machine that has gone may come back."""

    remote = True
    _pause = 0.0  # Before the next start. It grows while workers die young, with no batch to blame.
    _opened_ns = 0

    def start_now(self) -> None:
        self.down = True
        self.supervisor.spawn(self._start_again)

    def note_ended(self, request: Request) -> None:
        if self._executor is not None:
            cast(WorkerExecutor, self._executor).note_ended(request)

    def _spawn(self) -> Executor:
        assert self.placement.worker is not None
        terms = WorkerTerms(
            self.name,
            self._culprit,
            self.supervisor.loop,
            self._scheduler.definition.model,
            self._info,
            self.deliver,
            self._died_idle,
        )
        executor: WorkerExecutor = self.placement.worker.make_executor(terms)
        self._executor = executor
        self._model = executor.stand_in
        # A batch sent ahead may have run, unheard, by the time its worker is lost.
        self.depth = executor.depth if self._scheduler.config.isolate_failures else 1
        return executor

    async def _load(self, executor: Executor) -> None:
        await cast(WorkerExecutor, executor).launch()
        if self._executor is executor:
            await super()._load(executor)

    def _connect(self, executor: Executor) -> None:
        super()._connect(executor)
        executor.runner.thins = False
        self._opened_ns = self.supervisor.clock.now()

    def _died_idle(self, executor: WorkerExecutor, error: Error) -> None:
        # Otherwise its load, its warm-up or its first batch finds out.
        if executor is self._executor and self.ready and hasattr(self, "batcher"):
            self._start_over(error, None)

    def _lose_copy(self, failed: Failed) -> None:
        self._start_over(failed.error, failed)

    def _replace(self, error: Error) -> None:
        self._start_over(error, Failed(self.jobs[0], error, retry=False) if self.jobs else None)

    def _start_over(self, error: Error, running: Failed | None) -> None:
        """Kill what is left of the worker, hand its jobs back, and start another."""
        log.warning("%s Starting another.", error)
        assert self._executor is not None
        self._executor.interrupt()
        jobs, self.jobs, self.down = self.jobs, [], True
        self._abandon(error)
        for job in jobs:
            began = running is not None and job is running.job
            if job.responses is not None or (running and began and not running.retry):
                self.batcher.send(Failed(job, error, retry=False))
            else:
                self.batcher.send(Interrupted(job, error, began))
        if running is not None or self.supervisor.clock.now() - self._opened_ns > _STABLE_NS:
            self._pause = 0
        self.supervisor.spawn(self._start_again)

    async def _start_again(self) -> None:
        while not (self.stopped or self.dead):
            await asyncio.sleep(self._pause)
            self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            try:
                await self.start()
            except Exception as error:
                if not self.stopped:
                    self._could_not_start(error)
            else:
                self.down = self.failing = False
                self._scheduler.instance_back(self)
                return

    def _could_not_start(self, error: Exception) -> None:
        log.error("%s tries again in %g s: %s", self.name, self._pause, error)
        self.failing = True
        self.releases.disconnect(for_good=True)
        if self._executor is not None:
            self._executor.interrupt()
            self._disconnect()
        self._scheduler.check_instances(f"its worker could not start: {error}")

    async def _see_out(self, executor: Executor | None, busy: bool) -> None:
        try:
            await super()._see_out(executor, busy=False)  # A busy one was killed, and soon ends.
        finally:
            if executor is not None:
                executor.interrupt()
