"""Response senders, which may answer a request from any thread, even after `execute` returns."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from greenroom.triton.python_backend.values import InferenceResponse, TritonModelException
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error, ModelError
from greenroom_actors.core.job import NOTHING, Job, LateResult
from greenroom_actors.core.request import Request
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import Answered, Emitted
from greenroom_runtime.threads import post

COMPLETE_FINAL = 1
_MAX_IN_TRANSIT = 1024
_PAUSE_SECONDS = 0.001

Convert = Callable[[Request, InferenceResponse], Response | Error]


class ResponseChannel:
    """From one request's sender to its batcher. `late` stands for the result that is owed."""

    def __init__(
        self, job: Job, late: LateResult, config: ModelConfig, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.late = late
        self.request = late.request
        self.closed = False
        self.failure: Error | None = None
        self.streams = config.decoupled
        self._batcher = job.batcher
        self._most_bytes = config.max_stream_bytes // 2
        self._loop = loop
        self._sent = self._delivered = 0

    def emit(self, response: Response) -> None:
        # Waiting holds up the instance, so it is kept for when the request would otherwise fail.
        while isinstance(stream := self.request.reply, Stream) and not self._loop.is_closed():
            if stream.nbytes <= self._most_bytes and self._sent - self._delivered < _MAX_IN_TRANSIT:
                break
            time.sleep(_PAUSE_SECONDS)
        self._sent += 1
        post(self._loop, self._deliver, response)

    def close(self, result: Any) -> None:
        if not self.closed:
            self.closed = True
            self.failure = result if isinstance(result, Error) else None
            if self._batcher is not None:
                post(self._loop, self._batcher.deliver, Answered(self.late, result))

    def _deliver(self, response: Response) -> None:
        self._delivered += 1
        if isinstance(stream := self.request.reply, Stream) and self._batcher is not None:
            stream.produced += 1
            self._batcher.deliver(Emitted(self.request, self.late.step, response))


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
