"""Runs one instance's batches in its stub."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from greenroom.triton.python_backend.client import StubClient
from greenroom.triton.python_backend.collector import RequestCollector
from greenroom.triton.python_backend.senders import SentBatch
from greenroom.triton.stub.triton_python_backend_utils.wire import Message, unpack_exception
from greenroom_actors.config.export import triton_config
from greenroom_actors.core.errors import ConfigError, InstanceLost, WrongReturn, blame
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_actors.core.request import Request
from greenroom_actors.instance.executors.base import STOP_SECONDS, Role, WorkerTerms, ignore
from greenroom_actors.instance.runner import Runner, drop_ended
from greenroom_actors.messages import Outcome
from greenroom_runtime.supervisor import Supervisor


class StubExecutor:
    """A `WorkerExecutor`. A staged batch is sent at once, so the stub has it when it is free."""

    runner: Runner
    stages = True
    depth = 2

    def __init__(self, terms: WorkerTerms, stub: StubClient, supervisor: Supervisor) -> None:
        self.stand_in = Model()
        for hook, call in ("load", self._initialize), ("unload", partial(stub.ask, "finalize")):
            setattr(self.stand_in, hook, call)
        self._stub = stub
        self._supervisor = supervisor
        self._culprit = terms.culprit
        self._config = terms.info.config
        self._deliver, self._on_death = terms.deliver, terms.on_death
        self._jobs: deque[Job] = deque()
        self._last_call: asyncio.Future[None] | None = None
        self._loaded = True  # Until a load fails, or it is interrupted.
        self._checks_readiness = False
        stub.on_loss = lambda error: self._on_death(self, error)

    @property
    def alive(self) -> bool:
        return self._deliver is not ignore

    def launch(self) -> asyncio.Future[None]:
        return self.call("load", f"{self._culprit}, while loading,", self._stub.start)

    def call(
        self, role: Role, culprit: str, hook: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        before = self._last_call

        async def run() -> None:
            if before is not None:
                await asyncio.wait([before])
            if not (self._loaded or role == "quick"):
                return
            try:
                await hook(*args)
            except Exception as raised:
                self._loaded = False
                raise raised if type(raised) is ConfigError else blame(culprit, raised)  # noqa: B904

        self._last_call = self._supervisor.run_shielded(run)
        return self._last_call

    def submit(self, job: Job) -> None:
        if job.record.has_cancelled and job.steps is None:
            drop_ended(job)
        if not job.take():
            return
        self._jobs.append(job)
        collector = self.runner.collector
        assert isinstance(collector, RequestCollector)
        batch = self._stub.senders.begin(job, collector.convert, self._config)
        try:
            requests = job.collected.batch if self.runner.collect(job) else []
        except Exception as raised:  # An empty batch keeps the outcomes in order.
            self._stub.send(("execute", 0, []), partial(self._finish, batch, failure=raised))
        else:
            self._stub.send(("execute", batch.first_key, requests), partial(self._finish, batch))

    def discard(self, job: Job) -> None:
        """No job is set aside: a sender that is ahead of its reader waits in the stub."""

    def note_ended(self, request: Request) -> None:
        """The stub asks, when its model calls `is_cancelled`."""

    def interrupt(self) -> None:
        self._loaded = False
        self._stub.kill()

    def stop(self, last: Callable[[], object] | None = None) -> None:
        self._deliver = self._on_death = ignore
        self._checks_readiness = False
        if last is not None:
            last()
        if self._supervisor.loop.is_closed():
            self._stub.kill()
        else:
            self.call("quick", self._culprit, self._stub.close)

    async def stopped(self) -> None:
        assert self._last_call is not None
        await asyncio.wait_for(asyncio.shield(self._last_call), STOP_SECONDS)

    async def readiness_problem(self) -> str | None:
        is_inherited = self._supervisor.loop is not asyncio.get_running_loop()
        if is_inherited or not self._checks_readiness:
            return None
        return await self._stub.readiness_problem()

    async def _initialize(self, instance: InstanceInfo) -> None:
        stub, config = self._stub, instance.config
        kind, _, gpu = instance.device.partition(":")
        found = "cuda:all" if kind == "cuda" else "cpu"  # Triton tells a model what "auto" came to.
        groups = [
            replace(group, device=found) if group.device == "auto" else group
            for group in config.instance_group
        ]
        told = triton_config(replace(config, instance_group=groups), stub.name)
        arguments = {
            "model_config": json.dumps(told),
            "model_instance_kind": "GPU" if kind == "cuda" else "CPU",
            "model_instance_name": f"{stub.name}_0_{instance.index}",
            "model_instance_device_id": gpu or "0",
            "model_repository": str(stub.file.parent.parent),
            "model_version": str(stub.version),
            "model_name": stub.name,
        }
        iterative = bool(config.sequence_batching and config.sequence_batching.iterative_sequence)
        rules = config.decoupled, iterative, config.max_stream_bytes // 8
        self._checks_readiness = await stub.ask("initialize", arguments, rules) and self.alive

    def _finish(self, batch: SentBatch, reply: Message, failure: Exception | None = None) -> None:
        job, runner = self._jobs.popleft(), self.runner
        if self._jobs:  # Until now the next has been waiting, not computing.
            record = self._jobs[0].record
            record.started_ns += (waited_ns := runner.now() - record.collected_ns)
            record.collected_ns += waited_ns
        outcome = runner.fail(job, failure) if failure else self._outcome(batch, reply)
        self._stub.senders.end(batch)
        self._deliver(outcome)

    def _outcome(self, batch: SentBatch, reply: Message) -> Outcome:
        job, runner, senders, (verb, value, *rest) = (
            batch.job,
            self.runner,
            self._stub.senders,
            reply,
        )
        if verb == "lost":
            assert isinstance(value, InstanceLost)
            return runner.fail(job, value, answered=senders.has_answered(batch))
        if not job.requests:
            return runner.finish_stream(job)
        if verb == "returned":
            return runner.finish(job, senders.results(batch, value))
        raised = WrongReturn(value) if verb == "misused" else unpack_exception(value)
        if not (rest[0] or self._config.decoupled):
            return runner.fail(job, raised)
        # It has senders, and some may have answered, so the batch cannot run again.
        return runner.finish(job, senders.failures(batch, raised))
