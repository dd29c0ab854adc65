"""A model's live requests: the one way in, their deadlines, and the one way out."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from threading import get_ident
from typing import Any

from msgspec.structs import replace

from greenroom_actors.config import ModelConfig
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import (
    Cancelled,
    Error,
    InvalidRequest,
    ModelError,
    QueueFull,
    QueueTimeout,
    Unavailable,
    WrongLoop,
    copies,
    describe,
    past_limit,
)
from greenroom_actors.core.request import InputSpec, Options, Request, RequestId
from greenroom_actors.core.stream import Stream, StreamBudget
from greenroom_actors.endpoint.deadlines import Deadlines
from greenroom_actors.endpoint.recorder import Recorder, observers
from greenroom_actors.messages import SchedulerRef
from greenroom_runtime.actor import direct_call
from greenroom_runtime.clock import Alarm


class RequestTable:
    """Implements `messages.Requests`.

    A call that crashes is tried again, so each request is told before it is marked as ended.
    """

    def __init__(
        self,
        recorder: Recorder,
        schedulers: Sequence[SchedulerRef],
        numbers: Iterator[int],
        alarm: Alarm,
    ) -> None:
        supervisor = recorder.supervisor
        self.actor = recorder.actor
        self.closed: str | None = None
        self.live: set[Request] = set()
        self.live_bytes = 0
        self._deadlines = Deadlines()
        self.deadlines = self._deadlines.heap
        self._recorder = recorder
        self._schedulers = schedulers
        self._numbers = numbers
        self._alarm = alarm
        self._loop = supervisor.loop
        self._now = supervisor.clock.now
        self._named: dict[RequestId | None, Request] = {}
        self._thread: int | None = get_ident()
        self._process = os.getpid()
        # Unpacked at once in `admit`, which is quicker than looking up each.
        trace = supervisor.trace.record if supervisor.trace.capacity else None
        self._calls = self._loop.is_running, self._now, self._loop.create_future, trace
        self.configure(ModelConfig())

    def configure(self, config: ModelConfig) -> None:
        self._config = config
        self._max_requests, self._max_bytes = config.max_pending_requests, config.max_pending_bytes
        self._stream_budget = StreamBudget(config.max_pending_bytes)

    def close(self, why: str) -> None:
        self.closed = self.closed or why
        self._thread = None

    def recheck_callers(self) -> None:
        """Send the next admission through the slow checks."""
        self._thread = None

    def check_caller(self, *, even_if_closed: bool = False) -> None:
        name = self._recorder.model_name
        if os.getpid() != self._process:
            raise WrongLoop(
                f"Model {name!r} was loaded in another process. Make a new Engine here."
            )
        if self.closed and (self.actor.stopped or not even_if_closed):
            raise Unavailable(self.closed)
        if not self._recorder.supervisor.on_loop():
            raise WrongLoop(
                f"Model {name!r} belongs to another event loop. From another thread, "
                "use asyncio.run_coroutine_threadsafe with the engine's loop."
            )
        if not self.closed:
            self._thread = get_ident()

    def has_id(self, request_id: RequestId) -> bool:
        return request_id in self._named

    def admit(
        self, payload: Any, spec: InputSpec, queue: str, options: Options | None, ongoing: bool
    ) -> Request:
        # The same as asking for the running loop, which costs a system call.
        is_running, clock, create_future, trace = self._calls
        if get_ident() != self._thread or not is_running():
            inner = options is not None and options.parent is not None
            self.check_caller(even_if_closed=ongoing or inner)
        live = self.live
        live_bytes = self.live_bytes + spec.nbytes
        if len(live) >= self._max_requests or live_bytes > self._max_bytes:
            raise self._over_limit(spec)
        now = clock()
        number = next(self._numbers)
        request = Request(number, payload, spec, create_future(), queue, now, now, options)
        if options is not None and (options.stream or options.request_id is not None):
            self._apply(options, request)
        live.add(request)
        self.live_bytes = live_bytes
        if trace is not None:
            trace(request)
        if observers:
            for observer in observers:
                observer.admitted(self._recorder, request)
        return request

    def check_reserve(self, spec: InputSpec) -> None:
        count, nbytes = len(self.live), self.live_bytes + spec.nbytes
        if count and (8 * count >= 7 * self._max_requests or 8 * nbytes > 7 * self._max_bytes):
            raise self._over_limit(spec, " Background work may use 7/8 of each.")

    def _finish(self, requests: Sequence[Request], results: Sequence[Any], all_ok: bool) -> None:
        now = self._now()
        nbytes, one_run = 0, all_ok
        arrivals_ns: list[int] = []
        skipped: set[Request] = set()
        for request, result in zip(requests, results):
            if (reply := request.reply) is None:
                skipped.add(request)
                continue
            if all_ok or not isinstance(result, Error):
                try:
                    reply.set_result(result)
                except asyncio.InvalidStateError:  # Its caller has just been cancelled.
                    pass
                arrivals_ns.append(request.arrived_ns)
            else:
                self._fail(request, reply, result, now)
            request.reply = request.payload = request.deadline_ns = None
            request.ended_ns = now
            nbytes += request.spec.nbytes
            if (options := request.options) is not None:
                request.step = None
                if options.request_id is not None:
                    self._named.pop(options.request_id, None)
                # They are the caller's data, but a batch that is yet to be collected reads them.
                if options.parameters and not (request.batch and request.batch.collected_ns < 0):
                    request.options = replace(options, parameters="")
                if request.first_batch is not None:
                    one_run = False
        self.live.difference_update(requests)
        self.live_bytes -= nbytes
        if skipped:
            requests = [request for request in requests if request not in skipped]
        if requests:
            self._recorder.ended(requests, arrivals_ns, now, one_run)

    finish = direct_call(_finish)

    @direct_call
    def abort(self, requests: Sequence[Request], error: Error) -> None:
        for request, copy in zip(requests, copies(error, len(requests))):
            if request.reply is not None:
                step = request.step
                self.finish([request], [copy], False)
                for scheduler in [*self._schedulers]:
                    scheduler.withdraw(request, step, copy)

    @direct_call
    def emit(self, request: Request, response: Any) -> None:
        if not isinstance(stream := request.reply, Stream):
            return
        if stream.nbytes > (limit := self._config.max_stream_bytes):
            problem = (
                f"The stream's reader is {stream.nbytes} bytes behind, and max_stream_bytes is "
                f"{limit}. Read faster, or raise the limit."
            )
            self.abort([request], QueueFull(problem))
            return
        if request.deadline_ns is None:
            self._watch_reader(request, stream)
        stream.push(response)

    @direct_call
    def set_deadline(self, request: Request, at_ns: int) -> None:
        self._deadlines.add(request, at_ns)
        self._alarm.set(self._deadlines.soonest())

    @direct_call
    def expire(self, now_ns: int) -> None:
        while (at_ns := self._deadlines.soonest()) is not None and at_ns <= now_ns:
            self._time_out(request := self.deadlines[0][2], now_ns)
            request.deadline_ns = None
        self._alarm.set(at_ns)

    def held_by(self, actor: str) -> list[Request]:
        children = actor + "/"
        held = [r for r in self.live if r.queue == actor or r.queue.startswith(children)]
        return sorted(held, key=attrgetter("queued_ns", "number"))

    def recount(self) -> None:
        """After a crash, which may have come between a request's end and its removal."""
        self.live.difference_update([request for request in self.live if request.ended])
        self.live_bytes = sum([request.spec.nbytes for request in self.live])

    def fail_all(self, why: str) -> None:
        self.close(why)
        self._alarm.set(None)
        if not self._loop.is_closed():
            requests = sorted(self.live, key=attrgetter("number"))
            errors = copies(Unavailable(why), len(requests))
            self._finish(requests, errors, False)  # A stopped actor retries no direct call.
            self.recount()

    def _over_limit(self, spec: InputSpec, note: str = "") -> Error:
        if spec.nbytes > self._max_bytes:
            return InvalidRequest(
                f"The request holds {spec.nbytes} bytes, and max_pending_bytes is "
                f"{self._max_bytes}. Send less, or raise the limit."
            )
        problem = (
            f"Model {self._recorder.model_name!r} holds {len(self.live)} requests "
            f"(max_pending_requests is {self._max_requests}) and {self.live_bytes} bytes "
            f"(max_pending_bytes is {self._max_bytes}). Try again later, or raise the limit.{note}"
        )
        share_of_bytes = (self.live_bytes + spec.nbytes) / self._max_bytes
        by_count = len(self.live) / self._max_requests >= min(share_of_bytes, 1)
        limit = "max_pending_requests" if by_count else "max_pending_bytes"
        return past_limit(limit, QueueFull(problem))

    def _apply(self, options: Options, request: Request) -> None:
        if (request_id := options.request_id) in self._named:
            raise InvalidRequest(
                f"A request with the id {request_id!r} is still live. Use another id."
            )
        if options.stream:
            stream = Stream(self._loop, self._config.stream_window, self._stream_budget)
            stream.on_read = partial(self._watch_reader, request, stream)
            stream.on_first = partial(self._recorder.first_response, request)
            request.reply = stream
        if request_id is not None:
            self._named[request_id] = request

    def _watch_reader(self, request: Request, stream: Stream) -> None:
        if stream.behind and not stream.held:
            self.set_deadline(request, self._now() + to_ns(self._config.stream_timeout))
        elif stream.produced:
            request.deadline_ns = None

    def _time_out(self, request: Request, now_ns: int) -> None:
        if isinstance(request.reply, Stream) and request.reply.behind:
            problem = (
                f"No one read the stream for {self._config.stream_timeout:g} s "
                "(stream_timeout). Read it, or leave its `async with` block."
            )
            self.abort([request], QueueTimeout(problem))
        elif not any(scheduler.on_timeout(request) for scheduler in self._schedulers):
            problem = (
                f"The request waited {(now_ns - request.arrived_ns) / 1e9:g} s for model "
                f"{self._recorder.model_name!r}, which is its limit. "
                f"engine.explain({request.id!r}) says why."
            )
            own_ns = request.options.timeout_ns if request.options else 0
            own = own_ns and now_ns - request.arrived_ns >= own_ns
            limit = "queue_timeout" if own else "default_timeout"
            self.abort([request], past_limit(limit, QueueTimeout(problem)))

    def _fail(self, request: Request, reply: Any, error: Error, now_ns: int) -> None:
        if isinstance(error, ModelError) and type(error) is not ModelError:
            (error,) = copies(error, 1)  # Its subclasses are private.
        left = isinstance(error, Cancelled)
        request.failure = describe(error)
        if isinstance(reply, Stream):
            reply.set_exception(
                InvalidRequest("The stream's block has been left.") if left else error
            )
        elif not isinstance(reply, asyncio.Future):
            reply.set_exception(error)
        elif left:
            reply.cancel()
        elif not reply.done():
            reply.set_exception(error)
            reply.exception()  # Or asyncio would log it, if the caller leaves before it looks.
        self._recorder.failed(request, None if left else error, now_ns)
