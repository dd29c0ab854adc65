"""The ensemble scheduler. It has no queue or instances: each step waits in its own model."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, assert_never

from msgspec.structs import replace

from greenroom_actors.collector.host import copy_failed
from greenroom_actors.config import EnsembleStep
from greenroom_actors.config.ensembles import in_running_order
from greenroom_actors.core.errors import (
    Cancelled,
    ConfigError,
    Error,
    InvalidRequest,
    NotLoaded,
)
from greenroom_actors.core.job import NOTHING
from greenroom_actors.core.request import InputSpec, Options, Request, SequenceId, SequenceStep
from greenroom_actors.core.response import Response, respond
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import (
    Cancel,
    Drain,
    EndpointRef,
    ReplyDropped,
    Resize,
    SchedulerMessage,
)
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.ensemble.fit import with_rank
from greenroom_actors.schedulers.ensemble.plan import Plan, make_plan, needed_steps
from greenroom_actors.schedulers.ensemble.run import EnsembleRun, Flow, StepCall
from greenroom_actors.schedulers.ensemble.steps import Find, LeftOut, StepModels
from greenroom_runtime.actor import direct_call
from greenroom_runtime.tensors.host import on_host, send_home

_MAX_PLANS = 256
_PLAIN = Options()


class EnsembleScheduler(Scheduler[EnsembleRun | StepCall]):
    """A `EnsembleRun` is sent when it may begin, and a `StepCall` when its step has answered."""

    kind = "EnsembleScheduler"
    scheduler_kind = "ensemble"

    def __init__(
        self, name: str, endpoint: EndpointRef, definition: ModelDefinition, find: Find
    ) -> None:
        config = definition.config
        self._models = models = StepModels(endpoint.model_name, config, find)
        self._ordered = in_running_order(
            config.ensemble_scheduling, [s.name for s in config.inputs], ()
        )
        try:
            models.check()
            self._streaming = [s for s in self._ordered if models.endpoint(s).scheduler.streams]
            self._whole = make_plan(self._ordered, self._streaming)
        except (ValueError, NotLoaded) as error:
            raise ConfigError(
                f"Ensemble {endpoint.model_name!r}: {str(error).rstrip('.')}."
            ) from None
        super().__init__(name, endpoint, definition)
        self.streams = config.decoupled or bool(self._streaming)
        self.config = dataclasses.replace(config, decoupled=self.streams)
        self._otherwise_batched = models.otherwise_batched()
        self._plans: dict[tuple[str, ...], Plan] = {}
        self._runs: dict[Request, EnsembleRun] = {}
        self._done: dict[EnsembleRun, Any] = {}  # Ended together, which costs less than one by one.
        # Steps of one sequence take turns, or a stateless model before theirs could reorder them.
        self._turns: dict[SequenceId, deque[EnsembleRun]] = {}

    @property
    def _idle(self) -> bool:
        return not self._runs

    @property
    def ready(self) -> bool:
        return self._models.all_ready()

    @property
    def _running(self) -> int:
        return sum(run.begun for run in self._runs.values())

    @property
    def stateful(self) -> bool:
        return self._models.is_stateful(self.config)

    def _accept(self, payload: Any, spec: InputSpec, options: Options | None) -> Request:
        asked = options or _PLAIN
        if asked.sequence_id or asked.start or asked.end:
            self._check_sequence(asked)
        request = self._admit(payload, spec, self.name, options, False)
        request.level = asked.priority
        inner = replace(
            asked,
            request_id=None,
            caller_id=asked.given_id,
            outputs=None,
            stream=False,
            parent=request.number,
        )
        run = self._runs[request] = EnsembleRun(request, self._plan(spec.outputs), inner)
        if asked.sequence_id:
            (turns := self._turns.setdefault(asked.sequence_id, deque())).append(run)
            if len(turns) > 1:
                self._recorder.hold(request, "previous_step")
                return request
        self.send(run)  # Not begun here: a request must not end before its caller holds it.
        return request

    @direct_call
    def withdraw(self, request: Request, step: SequenceStep | None, error: Error) -> None:
        if (run := self._runs.get(request)) is not None:
            unheard = run.changed_state and isinstance(error, Cancelled) and not run.options.end
            if unheard and (sequence_id := run.options.sequence_id):
                for endpoint in self._models.loaded():
                    endpoint.scheduler_for(sequence_id).deliver(ReplyDropped(sequence_id))
            self._release(run)

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool:
        return sequence_id in self._turns

    def receive(self, message: SchedulerMessage | EnsembleRun | StepCall) -> None:
        match message:
            case StepCall():
                self._answered(message)
            case EnsembleRun():
                self._start(message)
            case ReplyDropped(sequence_id):
                for endpoint in self._models.loaded():
                    endpoint.scheduler_for(sequence_id).deliver(message)
            case Resize(config, _, done) if config.instance_group:
                problem = "An ensemble has no instances. Update the models of its steps."
                done.set_exception(ConfigError(problem))
            case Resize(_, _, done):
                if not done.done():
                    done.set_result(None)
            case Drain():
                self._drain(message)
            case _:
                assert_never(message)

    def after_messages(self) -> None:
        if done := self._done:
            self._done = {}
            self._requests.finish([run.request for run in done], list(done.values()), False)
            for run in done:
                self._release(run)
        super().after_messages()

    def restart(self, error: BaseException) -> None:
        self._turns.clear()
        self._done.clear()
        self._fail_requests(error)
        for run in list(self._runs.values()):
            self._release(run)

    def on_stop(self) -> None:
        while self._runs and not self.endpoint.supervisor.loop.is_closed():
            self._release(next(iter(self._runs.values())))
        super().on_stop()

    def _start(self, run: EnsembleRun) -> None:
        if run.request not in self._runs or run.begun:
            return
        run.begun = True
        self._recorder.hold(run.request, "ensemble_steps")
        if run.plan.source is None:
            self._begin(run, run.plan, run.request.payload)
        else:
            self.endpoint.supervisor.spawn_for(self, partial(self._stream, run))

    def _check_sequence(self, options: Options) -> None:
        if not (options.sequence_id and self.stateful):
            raise InvalidRequest(
                f"start and end need a sequence_id, and that needs a step with sequence_batching "
                f"in ensemble {self.endpoint.model_name!r}."
            )

    def _plan(self, outputs: tuple[str, ...] | None) -> Plan:
        if outputs is None:
            return self._whole
        if (plan := self._plans.get(outputs)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            steps = needed_steps(self._ordered, outputs)
            plan = self._plans[outputs] = make_plan(steps, self._streaming)
        return plan

    def _begin(self, run: EnsembleRun, plan: Plan, tensors: Mapping[str, Any]) -> Flow:
        flow = Flow(run, plan, dict(tensors), list(plan.waits), len(plan.steps))
        for position, waits in enumerate(plan.waits):
            if not waits:
                self._call(flow, position)
        return flow

    def _call(self, flow: Flow, position: int) -> None:
        run, step = flow.run, flow.plan.steps[position]
        if (request := self._submit_step(run, step, flow.tensors, run.options)) is not None:
            request.reply = StepCall(flow, position, request, self.send)
        elif not run.request.ended:
            self._advance(flow, position)

    def _submit_step(
        self, run: EnsembleRun, step: EnsembleStep, tensors: Mapping[str, Any], options: Options
    ) -> Request | None:
        """None if the run has ended, or if a stream's response had nothing for this step."""
        if run.request.ended:
            return None
        try:
            endpoint, request = self._models.submit(step, tensors, options)
        except Error as error:
            if not (run.plan.source and isinstance(error, LeftOut)):
                self._requests.abort([run.request], self._models.failure(step, error))
            return None
        run.calls[request] = endpoint
        return request

    def _answered(self, call: StepCall) -> None:
        flow, run = call.flow, call.flow.run
        if run.calls.pop(call.request, None) is None:
            return
        if isinstance(call.result, Error):
            self._requests.abort([run.request], self._models.failure(call.step, call.result))
            return
        if call.request.options is not None and call.request.options.sequence_id:
            run.changed_state = True
        _keep(call.step, call.result, flow.tensors)
        self._advance(flow, call.position)

    def _advance(self, flow: Flow, finished: int) -> None:
        flow.unfinished -= 1
        if not flow.unfinished:
            if flow.run.plan.source is None:
                self._done[flow.run] = self._respond(flow.run.request, flow.tensors)
            else:
                flow.run.wake()
        for position in flow.plan.readers[finished]:
            flow.waits[position] -= 1
            if not flow.waits[position]:
                self._call(flow, position)

    async def _stream(self, run: EnsembleRun) -> None:
        if not run.request.ended:
            await self._relay(run, run.plan, run.request.payload)
        self._done[run] = NOTHING
        self.wake()

    async def _relay(self, run: EnsembleRun, plan: Plan, tensors: Mapping[str, Any]) -> None:
        """Responses pass through the later steps one at a time, so they stay in order."""
        request, flow = run.request, self._begin(run, plan, tensors)
        while flow.unfinished and not request.ended:
            await self._pause(run)
        if plan.source is None or plan.rest is None:
            await self._emit(run, flow.tensors)
            return
        options = replace(run.options, stream=True)
        if (inner := self._submit_step(run, plan.source, flow.tensors, options)) is None:
            return
        responses = inner.reply
        assert isinstance(responses, Stream)
        try:
            async for response in responses:
                await self._relay(run, plan.rest, _keep(plan.source, response, dict(flow.tensors)))
        except Error as error:
            self._requests.abort([request], self._models.failure(plan.source, error))
        run.calls.pop(inner, None)

    async def _emit(self, run: EnsembleRun, tensors: Mapping[str, Any]) -> None:
        if not isinstance(stream := run.request.reply, Stream):
            return
        response = self._respond(run.request, tensors, shared=True)
        if isinstance(response, Error):
            self._requests.abort([run.request], response)
        elif response:
            stream.produced += 1
            self._requests.emit(run.request, response)
        if stream.behind and not run.request.ended:
            self._recorder.hold(run.request, "slow_reader")
            stream.on_room = run.wake
            await self._pause(run)
            self._recorder.hold(run.request, "ensemble_steps")

    async def _pause(self, run: EnsembleRun) -> None:
        run.pause = self.endpoint.supervisor.loop.create_future()
        await run.pause

    def _respond(
        self, request: Request, tensors: Mapping[str, Any], *, shared: bool = False
    ) -> Response | Error:
        response, spec = respond(request), request.spec
        for output in self.config.outputs:
            if output.name in tensors and (spec.outputs is None or output.name in spec.outputs):
                try:
                    array = on_host(tensors[output.name])
                    if output.name in self._otherwise_batched:
                        array = with_rank(array, output, self.config.max_batch_size)
                    response[output.name] = send_home(array.copy() if shared else array, spec.home)
                except Exception as error:
                    return copy_failed("An output", error)
        return response

    def _release(self, run: EnsembleRun) -> None:
        if run.request not in self._runs:
            return
        while run.calls:
            request, endpoint = run.calls.popitem()
            endpoint.deliver(Cancel(request, awaiting=True))
        run.wake()
        del self._runs[run.request]
        if run in (turns := self._turns.get(run.options.sequence_id or 0, deque())):
            was_first = turns[0] is run
            turns.remove(run)
            if not turns:
                del self._turns[run.options.sequence_id or 0]
            elif was_first:
                self.send(turns[0])
        if self._draining:
            self.wake()


def _keep(
    step: EnsembleStep, response: Mapping[str, Any], tensors: dict[str, Any]
) -> dict[str, Any]:
    for name, key in step.output_map.items():
        if name in response:
            tensors[key] = response[name]
    return tensors
