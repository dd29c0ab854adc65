"""The requests that a stub holds: those of its batches, and those that a sender still owes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from greenroom.triton.stub.triton_python_backend_utils.wire import Returned, WireResponse
from greenroom_actors.batcher.link import error_for_all
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error, ModelError, WrongReturn, blame, copies
from greenroom_actors.core.job import NOTHING, Job, LateResult
from greenroom_actors.core.request import Request
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import Answered, Emitted
from greenroom_runtime.logs import log_exception

Convert = Callable[[Request, WireResponse, bool], Response | Error]


class SentBatch(Struct, eq=False):
    """The stub knows its requests by their keys, which count up from `first_key`."""

    job: Job
    first_key: int
    convert: Convert
    config: ModelConfig
    channels: dict[int, ResponseChannel] = {}  # Made on first use, by key.

    @property
    def keys(self) -> range:
        return range(self.first_key, self.first_key + len(self.job.requests))


class ResponseChannel:
    """From one request's sender to its batcher. `late` stands for the result that is owed."""

    def __init__(self, batch: SentBatch, key: int) -> None:
        job, position = batch.job, key - batch.first_key
        self.request = job.requests[position]
        self.late = LateResult(self.request, job.steps[position] if job.steps else None)
        self.job = job
        self.config = batch.config
        self.closed = self.has_sent = self.rescheduled = False
        self.failure: Error | None = None
        self._convert = batch.convert

    def send(self, response: WireResponse | None, final: bool) -> None:
        self.has_sent, streams = True, self.config.decoupled
        result = NOTHING if response is None else self._convert(self.request, response, final)
        if isinstance(result, Error) or not streams:
            self.close(result)
            return
        stream, batcher = self.request.reply, self.job.batcher
        if isinstance(result, Response) and isinstance(stream, Stream) and batcher is not None:
            stream.produced += 1
            batcher.deliver(Emitted(self.request, self.late.step, result))
        if final:
            self.close(NOTHING)

    def close(self, result: Any) -> None:
        if not self.closed:
            self.closed = True
            self.failure = result if isinstance(result, Error) else None
            if self.job.batcher is not None:
                self.job.batcher.deliver(Answered(self.late, result))

    def result(self) -> Any:
        """For the end of its batch. A warm-up has no batcher to tell of a failure."""
        return self.failure if self.failure and self.job.batcher is None else self.late


class SenderTable:
    """A key that is not here belongs to a request that has had its answer."""

    def __init__(self, model_name: str) -> None:
        self._next_key = 0
        self._batches: list[SentBatch] = []
        self._owed: dict[int, ResponseChannel] = {}  # After their batches have ended.
        self._model_name = model_name

    def begin(self, job: Job, convert: Convert, config: ModelConfig) -> SentBatch:
        self._batches.append(batch := SentBatch(job, self._next_key, convert, config))
        self._next_key += len(job.requests)
        return batch

    def end(self, batch: SentBatch) -> None:
        self._batches.remove(batch)
        self._owed |= {key: each for key, each in batch.channels.items() if not each.closed}

    def has_answered(self, batch: SentBatch) -> bool:
        return any(channel.has_sent for channel in batch.channels.values())

    def results(self, batch: SentBatch, returned: Returned) -> list[Any]:
        results: list[Any] = []
        for key, request, (entry, rescheduled) in zip(batch.keys, batch.job.requests, returned):
            if isinstance(entry, tuple) and key not in batch.channels:
                results.append(batch.convert(request, entry, False))
                continue
            channel = _channel(batch, key)
            if isinstance(entry, str):
                channel.close(WrongReturn(entry))
            elif entry is not None and not channel.closed:
                channel.send(entry, True)
            elif rescheduled and not channel.closed and channel.late.step is not None:
                channel.rescheduled = channel.late.step.again = True
            results.append(channel.result())
        return results

    def failures(self, batch: SentBatch, raised: Exception) -> list[Any]:
        """The results of a batch whose `execute` raised. What was answered stands."""
        self._fail(channels := [_channel(batch, key) for key in batch.keys], raised)
        return [channel.result() for channel in channels]

    def fail_later(self, keys: range, raised: Exception) -> None:
        """For an `async def execute` that has gone on beside later batches."""
        self._fail([each for key in keys if (each := self._find(key))], raised)
        for key in keys:
            self._owed.pop(key, None)

    def fail_all(self, error: Error) -> None:
        owed, self._owed = self._owed, {}
        for channel, copy in zip(owed.values(), copies(error, len(owed))):
            if not channel.rescheduled:
                channel.close(copy)

    def respond(self, key: int, response: WireResponse | None, final: bool) -> None:
        if (channel := self._find(key)) is not None and not channel.closed:
            channel.send(response, final)
            if channel.closed:
                self._owed.pop(key, None)

    def let_go(self, key: int) -> None:
        if (channel := self._find(key)) is not None and not channel.rescheduled:
            unanswered = ModelError("The model let go of a request without answering it.")
            channel.close(NOTHING if channel.config.decoupled else unanswered)
        self._owed.pop(key, None)

    def is_cancelled(self, key: int) -> bool:
        channel = self._find(key)
        # Warm-ups and fillers have no caller.
        return channel is None or (channel.request.ended and channel.request.number != 0)

    async def wait_for_reader(self, key: int) -> None:
        """This holds up the instance, so it waits only if the request would otherwise fail."""
        while (channel := self._find(key)) and isinstance(stream := channel.request.reply, Stream):
            if stream.nbytes <= channel.config.max_stream_bytes // 2:
                return
            stream.on_room = (room := asyncio.Event()).set
            await room.wait()

    def _find(self, key: int) -> ResponseChannel | None:
        for batch in self._batches:
            if key in batch.keys:
                return _channel(batch, key)
        return self._owed.get(key)

    def _fail(self, channels: list[ResponseChannel], raised: Exception) -> None:
        name = self._model_name
        error = blame(f"Model {name!r}", raised)
        if not (waiting := [channel for channel in channels if not channel.closed]):
            log_exception(f"Model {name!r} raised once its requests had their answers", raised)
            return
        error = error_for_all(waiting[0].job, error, name)
        for channel, copy in zip(waiting, copies(error, len(waiting))):
            channel.close(copy)


def _channel(batch: SentBatch, key: int) -> ResponseChannel:
    if key not in batch.channels:
        batch.channels[key] = ResponseChannel(batch, key)
    return batch.channels[key]
