"""The instance actor: loads a copy of the model, tracks its jobs, and replaces it if it hangs."""

from __future__ import annotations

import asyncio
import copy
import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.core.errors import DeviceLost, Error, InstanceLost, ModelError, Unavailable
from greenroom_actors.core.job import Done, Failed, Job, Outcome, Parked, Returned, Yielded
from greenroom_actors.core.model import InstanceInfo, is_async, overrides
from greenroom_actors.core.request import Request, SequenceId
from greenroom_actors.instance.executors.base import Executor, Role
from greenroom_actors.instance.executors.loop import LoopExecutor
from greenroom_actors.instance.executors.thread import ThreadExecutor
from greenroom_actors.instance.placement import Placement
from greenroom_actors.instance.releases import Releases
from greenroom_actors.instance.runner import Runner
from greenroom_runtime.actor import Actor
from greenroom_runtime.clock import Alarm, to_ns

if TYPE_CHECKING:
    from greenroom_actors.batcher.actor import Batcher
    from greenroom_actors.schedulers.base import Scheduler

MAX_ABANDONED = 3
UNLOAD_WAIT_SECONDS = 30.0

log = logging.getLogger("greenroom")


class Overdue(Struct, frozen=True):
    pass


class Lost(Struct, frozen=True):
    why: str


Message = Outcome | Overdue | Lost


class Instance(Actor[Message]):
    """`jobs` holds the running job and those staged. A reply about any other is stale."""

    depth = 2  # The most jobs that it holds, if it stages.
    remote = False  # Its model is in a worker.
    down = False  # Its worker is gone, and no other has loaded yet.
    failing = False  # The latest worker could not start.

    batcher: Batcher  # Set by the scheduler, once the instance has loaded.

    def __init__(self, scheduler: Scheduler, index: int, placement: Placement) -> None:
        limits = placement.rate_limiter
        self.permit = scheduler.limiter.join(limits, placement.device) if limits else None
        super().__init__(f"{scheduler.name}/instance {index}", scheduler.supervisor)
        self.index = index
        self.placement = placement
        self.jobs: list[Job] = []
        self.ready = False
        self.retiring = False
        self.dead = self.device_lost = False
        self.stages = False
        self._scheduler = scheduler
        self._info = InstanceInfo(index, placement.device, scheduler.config)
        self._culprit = f"Model {scheduler.endpoint.model_name!r}"
        self._executor: Executor | None = None
        self._loading = False
        self._parked: set[Job] = set()
        self._abandoned: list[Executor] = []
        self.releases = Releases(self.supervisor.loop)
        self._warming: asyncio.Future[Done | Failed] | None = None
        self._timeout_ns = to_ns(scheduler.config.execution_timeout or 0)
        self._watched_ns = 0
        self._alarm = Alarm(self.supervisor.clock, partial(self.deliver, Overdue()))

    def start_now(self) -> None:
        """For a model with no `load` and no warm-up."""
        self._connect(executor := self._spawn())
        self._open(executor)

    async def start(self) -> None:
        """Load and warm up a fresh copy of the model. Raises ModelError or ConfigError."""
        if self.stopped:
            raise Unavailable(f"{self._culprit} was stopped before it loaded.")
        executor = self._spawn()
        if overrides(self._model, "load"):
            self._loading = True
            try:
                await self._load(executor)
            except Error:
                if self._executor is executor:
                    raise
            self._loading = False
        if self._executor is not executor:
            raise Unavailable(f"{self._culprit} was stopped while it loaded.")
        self._connect(executor)
        self.releases.connect(partial(self._call_hook, executor, "quick", "release"))
        for job in self._scheduler.warmup_jobs():
            await self._warm_up(job)
        self._open(executor)

    def submit(self, job: Job) -> None:
        assert self._executor is not None
        job.record.instance = self.index
        self.jobs.append(job)
        if self._parked:
            self._parked.discard(job)
        if self._timeout_ns and len(self.jobs) == 1:
            self._watch()
        self._executor.submit(job)

    def recall(self) -> Job | None:
        """Take back the staged job, unless it has begun."""
        return self.jobs.pop() if len(self.jobs) > 1 and self.jobs[1].take() else None

    def note_ended(self, request: Request) -> None:
        """A request of one of its jobs has ended. In this process, the model can see that."""

    def acquire(self) -> bool:
        """Whether it holds its resources. If not, they are asked for, and the batcher is woken."""
        if self.permit is None or self.permit.held:
            return True
        self._scheduler.limiter.want(self.permit, self.batcher.wake)
        return False

    def rest(self) -> None:
        if self.permit is not None:
            self._scheduler.limiter.release(self.permit)

    def release_sequence(self, sequence_id: SequenceId, why: str) -> asyncio.Future[None] | None:
        """Call the model's hook, if it has one. The future ends with the call, or with the copy."""
        if not overrides(self._model, "release"):
            return None
        released = self.releases.add(sequence_id, why)
        if not self.jobs:
            self.releases.make_calls()
        return released

    def unload(self) -> asyncio.Future[None]:
        """Stop for good. The future does not wait for a model that is still inside a call."""
        busy = bool(self.jobs) or self._loading
        if self._warming is not None and not self._warming.done():
            self._warming.set_exception(Unavailable(f"{self._culprit} was stopped."))
        self.releases.make_calls()
        executor = self._disconnect()
        self.releases.disconnect(for_good=True)
        if self.permit is not None:
            self._scheduler.limiter.leave(self.permit)
        self.stop()
        return self.supervisor.see_out(partial(self._see_out, executor, busy))

    def receive(self, message: Message) -> None:
        if type(message) is Overdue:
            self._hung()
        elif type(message) is Lost:
            self.device_lost = True
            self._die(message.why)
        elif (job := message.job) in self.jobs:  # type: ignore[union-attr]
            if type(message) is Failed and isinstance(message.error, InstanceLost) and self.ready:
                self._lose_copy(message)
                return
            if type(message) is not Yielded:
                self.jobs.remove(job)
                if self.permit is not None:
                    self.rest()
                if self.releases.owed:
                    self.releases.make_calls()
            if self._timeout_ns:
                self._watch()
            if type(message) is not Done:
                self._note(message)  # type: ignore[arg-type]
            if self._warming is None:
                self.batcher.deliver(message)  # type: ignore[arg-type]
            elif isinstance(message, Done | Failed) and not self._warming.done():
                self._warming.set_result(message)

    def restart(self) -> None:
        error = ModelError(f"The instance crashed: {self.last_error}")
        if self._warming is not None and not self._warming.done():
            self._warming.set_exception(error)
        elif self.ready and hasattr(self, "batcher"):  # Before that, it holds nothing to lose.
            self._replace(error)

    def give_up(self, error: Exception) -> None:
        self._die(f"it kept crashing: {error!r}")

    def _spawn(self) -> Executor:
        self._model = copy.copy(self._scheduler.definition.model)
        executor: Executor
        if make_executor := getattr(self._model, "_make_executor", None):  # A simulated model.
            executor = make_executor(self.deliver)
        else:
            kind = LoopExecutor if is_async(self._model.execute) else ThreadExecutor
            executor = kind(self.name, self.supervisor.loop, self.deliver)
        self._executor = executor
        return executor

    async def _load(self, executor: Executor) -> None:
        culprit = f"{self._culprit}, while loading,"
        await executor.call("load", culprit, self._model.load, self._info)

    def _connect(self, executor: Executor) -> None:
        scheduler = self._scheduler
        # A worker's batches are gathered here on the host, whatever its device.
        info = replace(self._info, device="cpu") if self.remote else self._info
        collector = scheduler.definition.make_collector(self._model, info)
        name, now = scheduler.endpoint.model_name, self.supervisor.clock.now
        executor.runner = Runner(name, self._model, collector, now, scheduler.streams)

    def _open(self, executor: Executor) -> None:
        self.ready = True
        # A stream may be set aside, and must then not find another batch in its way.
        self.stages = executor.stages and not (
            self.permit or self.retiring or self._scheduler.streams
        )

    def _disconnect(self) -> Executor | None:
        """Let the executor go. It unloads the model if and when its current call returns."""
        executor, self._executor = self._executor, None
        self.ready = self.stages = False
        self._alarm.set(None)
        self.rest()
        if executor is None:
            return None
        if self.jobs or self._loading:
            executor.interrupt()
        for job in self.jobs:
            job.take()
        self.jobs.clear()
        while self._parked:
            executor.discard(self._parked.pop())
        if overrides(self._model, "unload"):
            self._call_hook(executor, "unload", "unload")
        self._loading = False
        executor.stop(executor.runner.collector.close if hasattr(executor, "runner") else None)
        return executor

    def _call_hook(
        self, executor: Executor, role: Role, hook: str, *args: Any
    ) -> asyncio.Future[Any]:
        """For a hook whose failure has no caller to go to."""
        culprit = f"{self._culprit}, in {hook},"
        called = executor.call(role, culprit, getattr(self._model, hook), *args)
        called.add_done_callback(_log_failure)
        return called

    async def _warm_up(self, job: Job) -> None:
        self._warming = self.supervisor.loop.create_future()
        try:
            self.submit(job)
            outcome = await self._warming
        finally:
            self._warming = None
        results = outcome.results if isinstance(outcome, Done) else [outcome.error]
        for error in results() if callable(results) else results:
            if isinstance(error, Error):
                raise ModelError(f"The warm-up failed: {error}") from error.__cause__ or error
        for step in job.steps or ():
            if step is not None:
                self.release_sequence(step.sequence_id, "ended")

    def _watch(self) -> None:
        self._watched_ns = self.supervisor.clock.now()
        self._alarm.set(self._watched_ns + self._timeout_ns if self.jobs else None)

    def _note(self, outcome: Outcome) -> None:
        if isinstance(outcome, Parked):
            self._parked.add(outcome.job)
        elif isinstance(outcome, Failed) and isinstance(outcome.error, DeviceLost):
            self.ready = False
            for other in [a for a in self.supervisor.actors if isinstance(a, Instance)]:
                if other.placement.device == self.placement.device and not other.remote:
                    other.send(Lost(str(outcome.error)))

    def _hung(self) -> None:
        if self.jobs and self.jobs[0].record.computed_ns > self._watched_ns:
            self._watch()  # The model has answered; it is the loop that is late.
            return
        error = ModelError(
            f"{self._culprit} ran one batch for more than {self._timeout_ns / 1e9:g} s "
            "(execution_timeout), so its "
            + ("worker was killed." if self.remote else "instance was abandoned.")
        )
        error.__cause__ = TimeoutError()
        if self._warming is not None:
            self._warming.set_exception(error)
        elif self.jobs:
            self._scheduler.endpoint.counters.abandoned += 1
            self._replace(error)

    def _lose_copy(self, failed: Failed) -> None:
        self._replace(failed.error)

    def _replace(self, error: Error) -> None:
        self._abandoned = [executor for executor in self._abandoned if executor.alive]
        if (executor := self._abandon(error)) is not None:
            self._abandoned.append(executor)
        if len(self._abandoned) > MAX_ABANDONED:
            self._die(f"{len(self._abandoned)} of its calls have never returned")
            self.supervisor.spawn(partial(self._scheduler.revive_after, self._abandoned))
        else:
            self.supervisor.spawn(self._start_again)

    async def _start_again(self) -> None:
        try:
            await self.start()
        except Exception as error:
            if not self.stopped:
                self._die(f"its replacement failed to load: {error}")
        self.batcher.wake()

    def _abandon(self, error: Error) -> Executor | None:
        self.releases.disconnect(for_good=False)
        self._scheduler.instance_reset(self)
        if (staged := self.recall()) is not None:
            self.batcher.send(Returned(staged))
        for job in self.jobs:
            self.batcher.send(Failed(job, error, retry=False))
        self.batcher.lose(self, error)
        return self._disconnect()

    def _die(self, why: str) -> None:
        log.error("Instance %s is out of service: %s", self.name, why)
        if hasattr(self, "batcher"):
            self._abandon(Unavailable(f"{self._culprit} lost an instance: {why}"))
            self.dead = True
            self.releases.disconnect(for_good=True)
            self._scheduler.instance_died(self, why)

    async def _see_out(self, executor: Executor | None, busy: bool) -> None:
        if executor is None or (busy and isinstance(executor, ThreadExecutor)):
            return
        try:
            # An interrupted coroutine gets a moment to end, and one that ignores it is left behind.
            async with asyncio.timeout(1.0 if busy else UNLOAD_WAIT_SECONDS):
                await executor.stopped()
        except Exception as error:
            log.warning("An instance did not unload: %r", error)


def _log_failure(future: asyncio.Future[Any]) -> None:
    if not future.cancelled() and (error := future.exception()):
        log.error("%s", error, exc_info=error)
