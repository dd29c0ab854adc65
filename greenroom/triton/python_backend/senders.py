"""Response senders, which may answer a request from any thread, even after `execute` returns."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from greenroom.triton.python_backend.values import InferenceResponse, TritonModelException
from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.core.errors import Error, ModelError
from greenroom_actors.core.job import NOT_RUN, NOTHING, Job
from greenroom_actors.core.request import Request, Step
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.dynamic.scheduler import DynamicScheduler
from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler
from greenroom_runtime.threads import post

COMPLETE_FINAL = 1
_MAX_IN_TRANSIT = 1024
_PAUSE_SECONDS = 0.001

Convert = Callable[[Request, InferenceResponse], Response | Error]


class ResponseChannel:
    """From one request's sender to the loop. It stands in for the result that `execute` owes."""

    def __init__(self, scheduler: SenderScheduler, request: Request, step: Step | None) -> None:
        self.request = request
        self.step = step
        self.closed = False
        self.failure: Error | None = None
        self.result: Any = None  # Set on the loop, after all that was sent before it.
        self.streams = scheduler.streams
        self._scheduler = scheduler
        self._loop = scheduler.supervisor.loop
        self._sent = self._delivered = 0

    def emit(self, response: Response) -> None:
        # Waiting holds up the instance, so it is kept for when the request would otherwise fail.
        most_bytes = self._scheduler.config.max_stream_bytes // 2
        while isinstance(stream := self.request.reply, Stream) and not self._scheduler.stopped:
            if stream.nbytes <= most_bytes and self._sent - self._delivered < _MAX_IN_TRANSIT:
                break
            time.sleep(_PAUSE_SECONDS)
        self._sent += 1
        post(self._loop, self._deliver, response)

    def close(self, result: Any) -> None:
        if not self.closed:
            self.closed = True
            self.failure = result if isinstance(result, Error) else None
            post(self._loop, self._scheduler.channel_closed, self, result)

    def _deliver(self, response: Response) -> None:
        self._delivered += 1
        if isinstance(stream := self.request.reply, Stream):
            stream.produced += 1
            self._scheduler.emit(self.request, self.step, response)


class ResponseSender:
    def __init__(
        self, channel: ResponseChannel, convert: Convert, cancelled: Callable[[], bool]
    ) -> None:
        self.channel = channel
        self.rescheduled = False
        self.is_cancelled = cancelled
        self._convert = convert
        self._finished = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        channel, final = self.channel, bool(flags & COMPLETE_FINAL)
        if self._finished:
            raise TritonModelException("This sender has already sent its final response.")
        if not (isinstance(response, InferenceResponse) or (response is None and final)):
            raise TritonModelException(
                f"send takes an InferenceResponse, or the final flag alone, not {response!r}."
            )
        if not channel.streams and (response is None or not final):
            raise TritonModelException(
                "A model that is not decoupled sends one response, together with the final flag. "
                "To send more, set model_transaction_policy { decoupled: true }."
            )
        self._finished = final
        if channel.closed:  # By an error, which ends a stream.
            return
        result = NOTHING if response is None else self._convert(channel.request, response)
        if isinstance(result, Error) or not channel.streams:
            channel.close(result)
            return
        if isinstance(result, Response):
            channel.emit(result)
        if final:
            channel.close(NOTHING)

    def __del__(self) -> None:
        if not (self.rescheduled or self.channel.closed):
            unanswered = ModelError("The model let go of a request without answering it.")
            self.channel.close(NOTHING if self.channel.streams else unanswered)


class SenderScheduler(Scheduler):
    """Keeps a request open after its batch has left the instance, until its channel closes."""

    def __init__(self, endpoint: Endpoint, definition: ModelDefinition, limiter: Limiter) -> None:
        self._open: dict[Request, tuple[Batcher, Job]] = {}
        super().__init__(endpoint, definition, limiter)

    @property
    def idle(self) -> bool:
        return not self._open and super().idle

    @property
    def running(self) -> int:
        return len(self._open) + super().running

    def channel_closed(self, channel: ResponseChannel, result: Any) -> None:
        channel.result, request = result, channel.request
        if request in self._open:
            self._close(request, result)
        elif self.streams and request.reply is not None:  # Its batch is still in `execute`.
            channel.result = NOTHING
            for batcher in [b for b in self.batchers if b.name == request.queue]:
                self.end_early(batcher, request, result)

    def complete(self, batcher: Batcher, job: Job, results: list[Any], clean: bool) -> None:
        if not clean:
            results, ended = list(results), []
            for position, channel in enumerate(results):
                if type(channel) is ResponseChannel:
                    if _stays_open(channel):
                        self._open[channel.request] = batcher, _part(job, [position])
                        continue
                    results[position] = NOT_RUN if channel.result is None else channel.result
                ended.append(position)
            job, results = _part(job, ended), [results[position] for position in ended]
        super().complete(batcher, job, results, clean)  # type: ignore[safe-super]

    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        super().withdraw(request, step, error)  # type: ignore[safe-super]
        if request in self._open:
            self._close(request, NOT_RUN)

    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        return request not in self._open and super().belongs_in(batcher, request)  # type: ignore[safe-super]

    def halt(self) -> None:
        self._open.clear()
        super().halt()

    def _close(self, request: Request, result: Any) -> None:
        batcher, job = self._open.pop(request)
        super().complete(batcher, job, [result], False)  # type: ignore[safe-super]
        if self.winding_down:
            self.wake()


class DynamicSenders(SenderScheduler, DynamicScheduler):
    pass


class SequenceSenders(SenderScheduler, SequenceScheduler):
    pass


def _stays_open(channel: ResponseChannel) -> bool:
    again = channel.step is not None and channel.step.again
    return channel.result is None and channel.request.reply is not None and not again


def _part(job: Job, positions: list[int]) -> Job:
    steps = job.steps and [job.steps[position] for position in positions]
    return Job([job.requests[position] for position in positions], [], job.record, steps)
