"""The scheduler endpoint: admission, the table of live requests, deadlines, and the one way out."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator, Sequence
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import (
    Error,
    InvalidRequest,
    ModelError,
    QueueFull,
    QueueTimeout,
    Unavailable,
    WrongLoop,
    copies,
)
from greenroom_actors.core.failures import Cancelled as Cancelled
from greenroom_actors.core.failures import describe, over_limit, tell
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import Held, Refused, WaitReason
from greenroom_actors.core.request import InputSpec, Options, Request, RequestId, SequenceId
from greenroom_actors.core.stream import Stream, StreamBudget
from greenroom_actors.endpoint.counters import Counters
from greenroom_actors.endpoint.deadlines import Deadlines
from greenroom_actors.endpoint.history import Recent, remember_hold
from greenroom_actors.endpoint.observer import observers
from greenroom_runtime.actor import Actor
from greenroom_runtime.clock import Alarm, to_ns
from greenroom_runtime.supervisor import Supervisor

if TYPE_CHECKING:
    from greenroom_actors.schedulers.base import Scheduler

_NO_OPTIONS = Options()


class Cancel(Struct, frozen=True):
    request: Request


class DeadlineDue(Struct, frozen=True):
    pass


class Endpoint(Actor[Cancel | DeadlineDue]):
    """One for each model name and version. It outlives the schedulers that reloads put in it."""

    scheduler: Scheduler  # The newest, which takes new work.

    def __init__(
        self, name: str, version: int, supervisor: Supervisor, numbers: Iterator[int]
    ) -> None:
        super().__init__(f"{name}/{version}", supervisor)
        self.model_name = name
        self.version = version
        self.schedulers: list[Scheduler] = []
        self.loads = 0
        self.live: set[Request] = set()
        self.live_bytes = 0
        self.deadlines = Deadlines()
        self.counters = Counters()
        self.closed: str | None = None  # Why new work is refused.
        self.numbers = numbers
        self._named: dict[RequestId | None, Request] = {}
        self._config = ModelConfig()
        self._max_requests = self._max_bytes = 0
        self._thread: int | None = get_ident()
        self._process = os.getpid()
        self._now = supervisor.clock.now
        self._record = supervisor.trace.record
        self._traces = supervisor.trace.capacity > 0
        # Unpacked at once in `admit`, which is quicker than looking up each.
        self._calls = (
            supervisor.loop.is_running,
            self._now,
            supervisor.loop.create_future,
            self._record if self._traces else None,
        )
        self.recent = Recent(self)
        self._alarm = Alarm(supervisor.clock, partial(self.deliver, DeadlineDue()))

    def install(self, scheduler: Scheduler) -> None:
        self.schedulers.append(scheduler)
        self.scheduler = scheduler
        self._config = config = scheduler.config
        self._max_requests, self._max_bytes = config.max_pending_requests, config.max_pending_bytes
        self._stream_budget = StreamBudget(config.max_pending_bytes)

    def scheduler_for(self, sequence_id: SequenceId | None) -> Scheduler:
        """The newest, unless this sequence has stayed with an earlier load."""
        if len(self.schedulers) > 1:
            for scheduler in reversed(self.schedulers):
                if scheduler.owns_sequence(sequence_id):
                    return scheduler
        return self.scheduler

    def close(self, why: str) -> None:
        self.closed = self.closed or why
        self.recheck_callers()

    def recheck_callers(self) -> None:
        """Send the next admission through the slow checks."""
        self._thread = None

    def check_caller(self, *, even_if_closed: bool = False) -> None:
        if os.getpid() != self._process:
            raise WrongLoop(
                f"Model {self.model_name!r} was loaded in another process. Make a new Engine here."
            )
        if self.closed and (self.stopped or not even_if_closed):
            raise Unavailable(self.closed)
        if asyncio._get_running_loop() is not self.supervisor.loop:
            raise WrongLoop(
                f"Model {self.model_name!r} belongs to another event loop. From another thread, "
                "use asyncio.run_coroutine_threadsafe with the engine's loop."
            )
        if not self.closed:
            self._thread = get_ident()

    def admit(
        self,
        payload: Any,
        spec: InputSpec,
        queue: str,
        options: Options | None,
        ongoing: bool = False,
    ) -> Request:
        """Enter a request in the table, or raise. `ongoing` work is still taken while draining."""
        # The same as asking for the running loop, which costs a system call.
        is_running, clock, create_future, record = self._calls
        if get_ident() != self._thread or not is_running():
            inner = options is not None and options.parent is not None
            self.check_caller(even_if_closed=ongoing or inner)
        live = self.live
        live_bytes = self.live_bytes + spec.nbytes
        if len(live) >= self._max_requests or live_bytes > self._max_bytes:
            raise over_limit(self.model_name, self._config, spec, len(live), self.live_bytes)
        now = clock()
        request = Request(next(self.numbers), payload, spec, create_future(), queue, now, now)
        if options is not None:
            request.options = options
            if options.request_id is not None or options.stream:
                self._apply(options, request)
        live.add(request)
        self.live_bytes = live_bytes
        if record is not None:
            record(request)
        if observers:
            for observer in observers:
                observer.admitted(self, request)
        return request

    def refused(
        self, error: Error, options: Options | None, rows: int = 0, spec: InputSpec | None = None
    ) -> None:
        self.counters.refused[type(error).__name__] += 1
        asked, failure = options or _NO_OPTIONS, describe(error)
        refusal = Refused(
            self.model_name,
            asked.request_id,
            self._now(),
            rows,
            failure,
            version=self.version,
            spec=spec,
            priority=asked.priority,
            timeout_ns=asked.timeout_ns,
        )
        if self._traces:
            self._record(refusal)
            self.recent.refused(refusal)
        for observer in observers:
            observer.refused(self, options, failure)

    def ran(self, job: Job) -> None:
        """A batch has left the model, with or without an error."""
        self.counters.count_batch(job.record)
        for observer in observers:
            observer.ran(self, job)

    def finish(self, requests: Sequence[Request], results: Sequence[Any], clean: bool) -> None:
        """End requests, each with its result or Error. One that has already ended is skipped."""
        now = self._now()
        nbytes, one_run = 0, clean
        arrivals_ns: list[int] = []
        unserved: set[Request] = set()
        for request, result in zip(requests, results):
            if (reply := request.reply) is None:
                unserved.add(request)
                continue
            request.reply = request.payload = request.deadline_ns = None
            request.ended_ns = now
            nbytes += request.spec.nbytes
            if (options := request.options) is not None:
                request.step = None
                self._named.pop(options.request_id, None)
                # They are the caller's data, but a batch that is yet to be collected reads them.
                if options.parameters and not (request.batch and request.batch.collected_ns < 0):
                    request.options = replace(options, parameters="")
                one_run = one_run and request.first_batch is None
            if clean or not isinstance(result, Error):
                arrivals_ns.append(request.arrived_ns)
                try:
                    reply.set_result(result)
                except asyncio.InvalidStateError:  # Its caller has just been cancelled.
                    pass
            else:
                unserved.add(request)
                self._fail(request, reply, result)
        self.live.difference_update(requests)
        self.live_bytes -= nbytes
        if arrivals_ns:
            arrivals_ns.sort()
            served = [r for r in requests if r not in unserved] if unserved else requests
            self.counters.count_successes(served, arrivals_ns, now, one_run)
        for observer in observers:
            observer.ended(self, requests)
        if self._traces:
            self.recent.ended(requests, now, clean, arrivals_ns[0] if arrivals_ns else now)

    def abort(self, requests: Sequence[Request], error: Error) -> None:
        """End requests from outside their batch, and take them from wherever they wait."""
        for request, copy in zip(requests, copies(error, len(requests))):
            if request.reply is not None:
                step = request.step
                self.finish([request], [copy], clean=False)
                for scheduler in self.schedulers:
                    scheduler.withdraw(request, step, copy)

    def cancel(self, request: Request) -> None:
        if request.reply is not None and not self.supervisor.loop.is_closed():
            self.deliver(Cancel(request))

    def abandon(self, request: Request) -> None:
        """Its caller has left without its result, which may have come in the same moment."""
        options = request.options
        if request.reply is None and request.failure is None and options and not options.end:
            self.scheduler_for(options.sequence_id).step_unheard(options.sequence_id)
        self.cancel(request)

    def emit(self, request: Request, response: Any) -> None:
        """Pass on one of several responses. A caller that awaits only the end does not get it."""
        if not isinstance(stream := request.reply, Stream):
            return
        if stream.nbytes > (limit := self._config.max_stream_bytes):
            problem = (
                f"The stream's reader is {stream.nbytes} bytes behind, and max_stream_bytes is "
                f"{limit}. Read faster, or raise the limit."
            )
            self.abort([request], QueueFull(problem))
            return
        stream.push(response)
        if request.deadline_ns is None:
            self._watch_reader(request, stream)

    def hold(self, request: Request, reason: WaitReason | None, at_ns: int | None = None) -> None:
        self._record(held := Held(request.number, reason, self._now() if at_ns is None else at_ns))
        remember_hold(request, held)

    def set_deadline(self, request: Request, at_ns: int) -> None:
        self.deadlines.add(request, at_ns)
        self._alarm.set(self.deadlines.soonest())

    def expire(self, now_ns: int) -> None:
        while (request := self.deadlines.pop_due(now_ns)) is not None:
            if isinstance(request.reply, Stream) and request.reply.behind:
                problem = (
                    f"No one read the stream for {self._config.stream_timeout:g} s "
                    "(stream_timeout). Read it, or leave its `async with` block."
                )
                self.abort([request], QueueTimeout(problem))
            elif not any(scheduler.spare(request) for scheduler in self.schedulers):
                waited = (now_ns - request.arrived_ns) / 1e9
                problem = (
                    f"The request waited {waited:g} s for model {self.model_name!r}, which is its "
                    f"limit. engine.explain({request.id!r}) says why."
                )
                self.abort([request], QueueTimeout(problem))

    def receive(self, message: Cancel | DeadlineDue) -> None:
        if isinstance(message, Cancel):
            self.abort([message.request], Cancelled("The caller cancelled the request."))
        else:
            self.expire(self._now())

    def settle(self) -> None:
        self._alarm.set(self.deadlines.soonest())

    def restart(self) -> None:
        self.send(DeadlineDue())

    def give_up(self, error: Exception) -> None:
        self.shut_down(f"Model {self.model_name!r} stopped after repeated crashes: {error!r}")

    def shut_down(self, why: str) -> None:
        """End every live request with Unavailable, and stop at once."""
        self.close(why)
        if not self.supervisor.loop.is_closed():
            requests = sorted(self.live, key=lambda request: request.number)
            self.finish(requests, copies(Unavailable(why), len(requests)), clean=False)
        for scheduler in list(self.schedulers):
            scheduler.halt()
        self._alarm.set(None)
        self.stop()

    def _apply(self, options: Options, request: Request) -> None:
        if (request_id := options.request_id) is not None:
            if request_id in self._named:
                raise InvalidRequest(
                    f"A request with the id {request_id!r} is still live. Use another id."
                )
            self._named[request_id] = request
        if options.stream:
            window = self._config.stream_window
            request.reply = stream = Stream(self.supervisor.loop, window, self._stream_budget)
            stream.on_read = partial(self._watch_reader, request, stream)
            stream.on_first = partial(self._count_first_response, request)

    def _count_first_response(self, request: Request) -> None:
        self.counters.first_response.add([request.arrived_ns], self._now())

    def _watch_reader(self, request: Request, stream: Stream) -> None:
        if stream.behind and not stream.held:
            self.set_deadline(request, self._now() + to_ns(self._config.stream_timeout))
        elif stream.produced:
            request.deadline_ns = None

    def _fail(self, request: Request, reply: Any, error: Error) -> None:
        if isinstance(error, ModelError) and type(error) is not ModelError:
            (error,) = copies(error, 1)  # Its subclasses are private.
        request.failure = describe(error)
        self.counters.count_failure(request, None if isinstance(error, Cancelled) else error)
        tell(reply, error)
