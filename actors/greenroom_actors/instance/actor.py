"""The instance actor: keeps one copy of the model loaded, and runs the jobs that it is sent.

    LOADING -> WARMING -> READY      A copy that hangs, or whose process dies, goes back to LOADING.
       |  ^
       v  |
       DOWN                          It could not load, and tries again after a pause.

Only an instance whose device has failed, or that keeps crashing, is DEAD.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, assert_never, cast

from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import (
    DeviceLost,
    Error,
    InstanceLost,
    ModelError,
    Unavailable,
    crash_error,
    describe,
)
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import InstanceInfo, overrides
from greenroom_actors.core.placement import Permit, Placement
from greenroom_actors.core.records import IncidentKind
from greenroom_actors.core.snapshots import InstanceSnapshot
from greenroom_actors.instance.executors.base import Executor
from greenroom_actors.instance.model_copy import CopySource, ModelCopy, MultiRankModel
from greenroom_actors.messages import (
    Available,
    Connect,
    DeviceFailed,
    Done,
    EndpointRef,
    Failed,
    FromInstance,
    HookEnded,
    InstanceDead,
    InstanceDown,
    InstanceMessage,
    InstanceReady,
    InstanceReset,
    Interrupted,
    Loaded,
    NotAvailable,
    Outcome,
    Overdue,
    Paused,
    Recall,
    ReleaseSequence,
    RequestEnded,
    Retire,
    Retired,
    Returned,
    Run,
    SequenceReleased,
    Start,
    ToOwner,
    WorkerExited,
    Yielded,
)
from greenroom_runtime.actor import Actor, Address
from greenroom_runtime.clock import Alarm
from greenroom_runtime.logs import log

MAX_ABANDONED = 3
FIRST_PAUSE_NS = 250 * 10**6
LONGEST_PAUSE_NS = 30 * 10**9
_STABLE_NS = 10 * 10**9


class InstanceState(Enum):
    LOADING = auto()
    WARMING = auto()
    READY = auto()
    DOWN = auto()
    DEAD = auto()


_READY = InstanceState.READY


class Instance(Actor[InstanceMessage]):
    kind = "Instance"

    def __init__(
        self,
        endpoint: EndpointRef,
        scheduler: Address[ToOwner],
        source: CopySource,
        info: InstanceInfo,
        placement: Placement,
        permit: Permit | None,
    ) -> None:
        self.index = info.index
        self.placement = placement
        self.permit = permit
        self.unloaded: asyncio.Future[None] | None = None
        self._endpoint = endpoint
        self._scheduler = scheduler
        self._sender: Address[FromInstance] | None = None
        self._source: CopySource | None = source  # Dropped when it stops, to free the weights.
        self._info = info
        self._state = InstanceState.LOADING
        self._copy: ModelCopy | None = None
        self._loading: asyncio.Future[list[Any]] | None = None
        self._warmups: Iterator[Job] = iter(())
        self._jobs: list[Job] = []  # The one that is running, then those that are staged.
        self._paused: set[Job] = set()
        self._owed: deque[ReleaseSequence] = deque()  # If a batch hangs, the next copy gets them.
        self._releasing: set[ReleaseSequence] = set()
        self._abandoned: list[Executor] = []
        self._rank_exited = self._retiring = False
        self._copies_lost = 0
        self._last_cause: str | None = None
        self._pause_ns = self._ready_ns = self._watched_ns = 0
        self._timeout_ns = to_ns(info.config.execution_timeout or 0)
        clock = endpoint.supervisor.clock
        self._timeout = Alarm(clock, partial(self.deliver, Overdue()))
        self._next_start = Alarm(clock, partial(self.deliver, Start()))
        super().__init__(f"{scheduler.name}/instance {info.index}", endpoint.supervisor)

    def snapshot(self) -> InstanceSnapshot:
        state: Literal["loading", "idle", "busy"] = "busy" if self._jobs else "idle"
        return InstanceSnapshot(
            index=self.index,
            device=self.placement.device,
            state=state if self._state is _READY else "loading",
            rate_limited=self.permit is not None,
            batches=tuple(job.record for job in self._jobs),
            restarts=self._copies_lost,
            last_error=self._last_cause,
        )

    def receive(self, message: InstanceMessage) -> None:
        # These come for every batch, and `isinstance` is much quicker than `match`.
        if isinstance(message, Run):
            if self._state is _READY:  # If not, its sender has `NotAvailable` to come.
                self._run(message.job)
            return
        if isinstance(message, Outcome):
            if message.job in self._jobs:  # If not, it comes from an abandoned copy.
                self._on_outcome(message)
            return
        match message:
            case ReleaseSequence():
                self._owed.append(message)
            case HookEnded(release):
                self._released(release)
            case Recall(job):
                self._jobs = [other for other in self._jobs if other is not job]
            case RequestEnded(request):
                if self._copy is not None:
                    self._copy.note_ended(request)
            case Connect(sender):
                self._sender = sender
                self._discard_paused()  # A sender that has restarted has forgotten them.
                self._offer()
            case Start():
                if self._copy is None and self._state is not InstanceState.DEAD:
                    self._start()
            case Loaded(calls):
                if calls is self._loading:
                    self._on_loaded(calls.result())
            case Overdue():
                self._on_overdue()
            case WorkerExited(executor, error):
                # While it loads or warms up, the call that is running finds out.
                if self._copy is not None and self._copy.executor is executor:
                    self._rank_exited = error is None
                    if error is not None and self._state is _READY:
                        self._replace(error, None)
            case DeviceFailed(device, why):
                here = self.placement.device == device and self.placement.worker is None
                if here and self._state is not InstanceState.DEAD:
                    self._die(why, device_lost=True)
            case Retire():
                self._retiring = True
            case _:
                assert_never(message)

    def after_messages(self) -> None:
        if self._owed and not self._jobs:
            self._call_release_hooks()
        if self._rank_exited and self._copy and self._state is _READY and not self._jobs:
            self._replace(cast(MultiRankModel, self._copy.model).loss(), None)
        if self._retiring and not (self._owed or self._releasing):
            self.stop()

    def restart(self, error: BaseException) -> None:
        if self._state is InstanceState.DEAD:
            self._die("it crashed while it left service", device_lost=False)
        else:
            self._pause_ns = 0
            self._abandon(crash_error(self.name, error))
            self.send(Start())

    def give_up(self, why: str) -> None:
        self._die(why, device_lost=False)

    def on_stop(self) -> None:
        self._next_start.set(None)
        self._call_release_hooks()
        self._close_copy(kill=False)
        self._source, self._abandoned = None, []
        self._scheduler.send(Retired(self))

    # Jobs.

    def _run(self, job: Job) -> None:
        assert self._copy is not None
        if self._owed:  # A sequence is released before its slot is used again.
            self._call_release_hooks()
        self._jobs.append(job)
        if self._paused:
            self._paused.discard(job)
        if self._timeout_ns and len(self._jobs) == 1:
            self._watch()
        self._copy.executor.submit(job)

    def _on_outcome(self, outcome: Outcome) -> None:
        error = outcome.error if type(outcome) is Failed else None
        if error is not None and isinstance(error, InstanceLost) and self._state is _READY:
            self._replace(error, outcome.job, retry=cast(Failed, outcome).retry)
            return
        if type(outcome) is not Yielded:
            self._jobs.remove(outcome.job)
            if type(outcome) is Paused:
                self._paused.add(outcome.job)
        if self._timeout_ns:
            self._watch()
        if self._state is not _READY or self._sender is None:
            if isinstance(outcome, Done | Failed):
                self._on_warmed(outcome)
        elif error is not None and isinstance(error, DeviceLost):
            self._sender.send(outcome)
            self._die(str(error), device_lost=True)
            for other in self._endpoint.supervisor.addresses(Instance):
                other.send(DeviceFailed(self.placement.device, str(error)))
        else:
            self._sender.deliver(outcome)

    def _watch(self) -> None:
        self._watched_ns = self._endpoint.supervisor.clock.now()
        self._timeout.set(self._watched_ns + self._timeout_ns if self._jobs else None)

    def _on_overdue(self) -> None:
        if not self._jobs:
            return
        if self._jobs[0].record.computed_ns > self._watched_ns:
            self._watch()  # The model has answered; it is the loop that is late.
            return
        error = ModelError(
            f"Model {self._endpoint.model_name!r} ran one batch for more than "
            f"{self._timeout_ns / 1e9:g} s (execution_timeout), so its "
            + ("worker was killed." if self.placement.worker else "instance was abandoned.")
        )
        error.__cause__ = TimeoutError()
        if self._state is _READY:
            self._endpoint.recorder.count(abandoned=1)
            self._replace(error, self._jobs[0], retry=False)
        else:
            self._cannot_start(error)

    def _discard_paused(self) -> None:
        while self._paused and self._copy is not None:
            self._copy.executor.discard(self._paused.pop())

    # The model's `release` hook.

    def _call_release_hooks(self) -> None:
        while self._owed and self._state is not InstanceState.LOADING:
            self._releasing.add(release := self._owed.popleft())
            if (copy := self._copy) is None or not overrides(copy.model, "release"):
                self._released(release)
            else:
                called = copy.call_hook("quick", "release", release.sequence_id, release.why)
                self.deliver_when_done(called, HookEnded(release))

    def _released(self, release: ReleaseSequence) -> None:
        if release in self._releasing:
            self._scheduler.send(SequenceReleased(release))
            self._releasing.remove(release)

    # Loading a copy.

    def _start(self) -> None:
        assert self._source is not None
        supervisor = self._endpoint.supervisor
        self._abandoned = [executor for executor in self._abandoned if executor.alive]
        if len(self._abandoned) > MAX_ABANDONED:
            hung = f"{len(self._abandoned)} of its calls have never returned"
            self._go_down(Unavailable(hung))
            stopped = [supervisor.spawn(executor.stopped) for executor in self._abandoned]
            self.deliver_when_done(asyncio.gather(*stopped, return_exceptions=True), Start())
            return
        self._state = InstanceState.LOADING
        self._pause_ns = min(max(2 * self._pause_ns, FIRST_PAUSE_NS), LONGEST_PAUSE_NS)
        try:
            self._copy = ModelCopy(self._source, self._info, self.placement, self, supervisor)
        except Exception as error:
            self._cannot_start(error)
            return
        if (loading := self._copy.load()) is None:
            self._on_loaded([])
        else:
            self._loading = loading
            self.deliver_when_done(loading, Loaded(loading))

    def _on_loaded(self, results: list[Any]) -> None:
        assert self._copy is not None and self._source is not None
        self._loading = None
        try:
            for result in results:
                if isinstance(result, Exception):
                    raise result
            self._copy.connect()
            self._warmups = iter(list(self._source.warmup_jobs()))
        except Exception as error:
            self._cannot_start(error)
        else:
            self._state = InstanceState.WARMING
            self._warm_up()

    def _warm_up(self) -> None:
        if (job := next(self._warmups, None)) is not None:
            job.record.instance = self.index
            self._run(job)
            return
        self._state, self._ready_ns = _READY, self._endpoint.supervisor.clock.now()
        self._scheduler.deliver(InstanceReady(self))
        self._offer()

    def _on_warmed(self, outcome: Done | Failed) -> None:
        results = outcome.results if isinstance(outcome, Done) else [outcome.error]
        for error in results() if callable(results) else results:
            if isinstance(error, Error):
                failure = ModelError(f"The warm-up failed: {error}")
                failure.__cause__ = error.__cause__ or error
                self._cannot_start(failure)
                return
        for step in filter(None, outcome.job.steps or ()):
            self._owed.append(ReleaseSequence(step.sequence_id, "ended"))
        self._warm_up()

    def _offer(self) -> None:
        copy, source = self._copy, self._source
        if self._sender is not None and self._state is _READY and copy and source:
            # A stream may be paused, and must then not find another batch in its way.
            stages = copy.executor.stages and not (self.permit or source.streams)
            self._sender.deliver(Available(self, copy.depth if stages else 1, copy.killable))

    # Losing one.

    def _replace(self, error: Error, culprit: Job | None, *, retry: bool = False) -> None:
        """The one way to a new copy. `culprit` is the job that was running, if one was."""
        log.warning("%s Starting another copy.", error)
        self._copies_lost += 1
        # Unlike the engine's own words, what a model raised in a batch may quote its inputs.
        own = isinstance(error.__cause__, TimeoutError | ConnectionError | DeviceLost | None)
        self._report("replaced", str(error) if own else describe(error))
        now = self._endpoint.supervisor.clock.now()
        # The pause grows only while copies die young, with no batch to blame.
        if culprit is not None or now - self._ready_ns > _STABLE_NS:
            self._pause_ns = 0
        if self.placement.worker is not None and self._sender is not None:
            for job in self._jobs:
                if job.responses is None and (retry or job is not culprit):
                    self._sender.send(Interrupted(job, error, job is culprit))
        self._abandon(error)
        self._next_start.set(now + self._pause_ns)

    def _abandon(self, error: Error) -> None:
        """The sender is told first, so that it sends nothing more because of the scheduler."""
        if self._sender is not None:
            if self.placement.worker is None and len(self._jobs) > 1 and self._jobs[1].take():
                self._sender.send(Returned(self._jobs.pop(1)))
            self._sender.send(NotAvailable(self, error))
        self._close_copy(kill=True)
        if self._state is not InstanceState.DEAD:
            self._state = InstanceState.LOADING
            self._scheduler.deliver(InstanceReset(self))

    def _close_copy(self, *, kill: bool) -> None:
        if (copy := self._copy) is None:
            return
        self._timeout.set(None)
        for job in self._jobs:
            job.take()
        self._discard_paused()
        remote = self.placement.worker is not None
        busy = bool(self._jobs) or self._loading is not None or (kill and remote)
        copy.close(busy=busy)
        self.unloaded = self._endpoint.supervisor.run_shielded(partial(copy.closed, busy=busy))
        if not remote:
            self._abandoned.append(copy.executor)
        for release in list(self._releasing):  # No one should wait for a call that may not return.
            self._released(release)
        self._copy = self._loading = None
        self._jobs, self._warmups, self._rank_exited = [], iter(()), False

    def _cannot_start(self, error: Exception) -> None:
        if self._sender is not None:  # On a first load, whoever asked for it is told instead.
            log.error("%s tries again in %g s: %r", self.name, self._pause_ns / 1e9, error)
        self._close_copy(kill=True)
        self._go_down(error)
        self._next_start.set(self._endpoint.supervisor.clock.now() + self._pause_ns)

    def _go_down(self, error: Exception) -> None:
        if self._sender is not None:
            self._report("load_failed", str(error) or type(error).__name__)
        self._state = InstanceState.DOWN
        self._scheduler.deliver(InstanceDown(self, error))

    def _die(self, why: str, *, device_lost: bool) -> None:
        log.error("Instance %s is out of service: %s", self.name, why)
        self._report("out_of_service", why)
        self._state = InstanceState.DEAD
        self._abandon(Unavailable(f"Model {self._endpoint.model_name!r} lost an instance: {why}"))
        self._scheduler.deliver(InstanceDead(self, why, device_lost))

    def _report(self, kind: IncidentKind, cause: str) -> None:
        self._last_cause = cause
        self._endpoint.recorder.incident(self.name, kind, cause)
