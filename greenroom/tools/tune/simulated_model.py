"""A model that only takes time, on a loop that never waits: its clock jumps to the next timer."""

import asyncio
import selectors
from collections import deque
from collections.abc import Callable
from itertools import cycle
from typing import Any

from greenroom.tools.tune.timing import ServiceTimes
from greenroom_actors.core.job import Job
from greenroom_actors.core.request import InputSpec, Options
from greenroom_actors.instance.executors.base import Executor, Role
from greenroom_actors.instance.model_copy import ModelWithExecutor
from greenroom_actors.messages import Done, Outcome


class _JumpingSelector(selectors.SelectSelector):
    now_us = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("The simulation waits for something that can never happen.")
        if timeout > 0:
            self.now_us += max(round(timeout * 1e6), 1)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time moves in whole microseconds. It does no I/O, and must not be given threads."""

    def __init__(self) -> None:
        self._jumps = _JumpingSelector()
        super().__init__(self._jumps)

    def time(self) -> float:
        return self._jumps.now_us / 1e6

    def now_ns(self) -> int:
        return self._jumps.now_us * 1000

    def busy_for(self, time_ns: int) -> None:
        """Let time pass inside a callback."""
        self._jumps.now_us += round(time_ns / 1000)

    def call_at_ns(self, at_ns: float, callback: Callable[..., object], *args: Any) -> None:
        self.call_at(round(at_ns / 1000) / 1e6, callback, *args)


class RecordedValidator:
    """A request is nothing but its spec."""

    def __init__(self, pads: bool) -> None:
        self.pads = pads

    def check(self, inputs: InputSpec, options: Options | None) -> tuple[None, InputSpec]:
        return None, inputs


class SimulationState:
    """What the instances of one simulation share."""

    def __init__(self, service: ServiceTimes, loop: VirtualLoop) -> None:
        self.service = service
        self.loop = loop
        self.from_idle_ns = cycle(service.from_idle_ns)
        self.from_answer_ns = cycle(service.from_answer_ns)
        self.from_staged_ns = cycle(service.from_staged_ns)
        self.way_back_ns = cycle(service.way_back_ns)
        self.batches = self.rows = self.requests = 0
        self.guessed = 0  # Requests in batches unlike any that was measured.


class SimulatedModel(ModelWithExecutor):
    def __init__(self, run: SimulationState) -> None:
        self._run = run

    def make_executor(self, deliver: Callable[[Outcome], None]) -> Executor:
        return SimulatedExecutor(self._run, deliver)


class SimulatedExecutor:
    runner: Any
    alive = False

    def __init__(self, run: SimulationState, deliver: Callable[[Outcome], None]) -> None:
        self.stages = run.service.stages
        self._run = run
        self._loop = run.loop
        self._deliver = deliver
        self._jobs: deque[Job] = deque()
        self._running = self._answering = False

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if not self._running:
            run = self._run
            lead_ns = next(run.from_answer_ns if self._answering else run.from_idle_ns)
            self._start(self._loop.now_ns(), lead_ns)

    def call(
        self, role: Role, culprit: str, hook: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        future.set_result(hook(*args))
        return future

    def discard(self, job: Job) -> None:
        """It never streams."""

    def interrupt(self) -> None:
        self._jobs.clear()

    def stop(self, last: Callable[[], object] | None = None) -> None:
        self._jobs.clear()

    async def stopped(self) -> None:
        """It has nothing to wait for."""

    def _start(self, free_ns: int, lead_ns: int) -> None:
        run = self._run
        while self._jobs:
            if not (job := self._jobs.popleft()).take():  # An idle instance has recalled it.
                continue
            record, curve = job.record, run.service.curve
            work = record.padded_cost or sum([request.spec.cost for request in job.requests])
            took_ns, stall_ns = run.service.noise.applied(
                curve.time_ns(work), run.requests, record.requests
            )
            record.started_ns = record.collected_ns = max(free_ns, record.formed_ns) + lead_ns
            record.computed_ns = record.split_ns = record.started_ns + took_ns
            run.batches += 1
            run.rows += record.rows
            run.requests += record.requests
            run.guessed += 0 if curve.is_measured(work) else record.requests
            self._running = True
            self._loop.call_at_ns(record.split_ns, self._finish, job, stall_ns)
            return

    def _finish(self, job: Job, stall_ns: int) -> None:
        """A stalled loop comes here late, but a thread went on to its staged batch on time."""
        self._running = False
        if self._jobs:
            self._start(job.record.split_ns, next(self._run.from_staged_ns))
        if way_back_ns := next(self._run.way_back_ns):
            self._loop.call_at_ns(job.record.split_ns + way_back_ns, self._answer, job, stall_ns)
        else:
            self._answer(job, stall_ns)

    def _answer(self, job: Job, stall_ns: int) -> None:
        self._loop.busy_for(stall_ns)
        self._answering = True
        self._deliver(Done(job, [None] * len(job.requests), all_ok=True))
        self._answering = False
