"""One call of ModelStreamInfer, which carries many requests."""

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing
from functools import cache
from typing import Any

from greenroom.server.errors import error_reply
from greenroom.server.frontend import LARGE_BYTES, Frontend
from greenroom.server.kserve.calls import InferCall, Outputs
from greenroom.server.kserve.grpc_messages import (
    MessageReader,
    count_fields,
    field_start,
    is_slow_to_read,
    message,
    parse,
    read_call,
    write_reply,
)
from greenroom.server.kserve.models import ServedModel
from greenroom.server.kserve.service import InferenceService
from greenroom.server.kserve.tensors import is_slow_to_write
from greenroom.server.limits import RequestPermit
from greenroom.server.transport.grpc import GrpcCall
from greenroom_actors.core.errors import Unavailable

_STOPPING = "The server is stopping."
_REQUESTS_IN_A_TURN = 64
_INFER_RESPONSE = 2  # That field of ModelStreamInferResponse.


class InferStream:
    """Requests are admitted as they come. Replies keep that order, but for decoupled models'.

    A request's error is a reply, unless the header `triton_grpc_error` makes it end the call.
    """

    def __init__(
        self,
        frontend: Frontend,
        reader: MessageReader,
        rpc: GrpcCall,
        stopping: asyncio.Future[None],
    ) -> None:
        self._frontend = frontend
        self._service = InferenceService(frontend)
        self._stopping = stopping
        self._reader = reader
        self._rpc = rpc
        self._ends_on_error = rpc.metadata.get("triton_grpc_error") == b"true"
        self._request = message("ModelInferRequest")
        self._reply = message("ModelStreamInferResponse")
        self._loop = asyncio.get_running_loop()
        self._writing = asyncio.Lock()
        self._tasks: dict[asyncio.Task[None], RequestPermit] = {}
        self._last: asyncio.Task[None] | None = None  # Of those whose replies keep their order.
        self._failure: asyncio.Future[BaseException] = self._loop.create_future()

    async def run(self) -> None:
        """Until the client has no more to ask, or the server stops, which raises Unavailable."""
        reading, first = self._loop.create_task(self._read()), asyncio.FIRST_COMPLETED
        failure: asyncio.Future[Any] = self._failure
        try:
            await asyncio.wait([reading, self._stopping, failure], return_when=first)
            if reading.done():
                reading.result()
            while self._tasks and not self._failure.done():
                await asyncio.wait([next(reversed(self._tasks)), failure], return_when=first)
            if self._failure.done():
                raise self._failure.result()
            if not reading.done():
                raise Unavailable(_STOPPING)
            reading.result()
        finally:
            for task in reading, *self._tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Only the first error is told, so no other is logged.

    async def _read(self) -> None:
        while True:
            for _ in range(_REQUESTS_IN_A_TURN):
                if (data := await self._rpc.read()) is None:
                    return
                await self._take(data)
                del data  # An idle stream keeps no request.
            await asyncio.sleep(0)

    async def _take(self, data: bytes) -> None:
        frontend, request_id, permit = self._frontend, "", None
        try:
            if len(data) > LARGE_BYTES:
                await count_fields(self._request, data, frontend.limits)
            request = parse(self._request, data)
            request_id = request.id
            if self._stopping.done():
                raise Unavailable(_STOPPING)
            permit = RequestPermit(frontend.capacity)
            permit.add(len(data))
            model = self._service.model(request.model_name, request.model_version, permit)
            if is_slow_to_read(request, len(data)):
                call, marks_end = await frontend.run(True, read_call, request, frontend.limits)
            else:
                call, marks_end = self._reader.read(request, data)
            if call.options:
                model = await self._service.extended(model, call, permit)
        except BaseException as error:
            if permit is not None:
                permit.release()
            if not isinstance(error, Exception):
                raise
            # Not in a task: a client that is refused and does not read cannot pile up errors.
            await self._write(self._failed(request_id, error), self._last)
            return
        if model.decoupled:
            self._start(self._relay(model, call, marks_end), permit)
        else:
            self._last = self._start(self._answer(model, call, self._last), permit)

    def _start(self, work: Coroutine[Any, Any, None], permit: RequestPermit) -> asyncio.Task[None]:
        self._tasks[task := self._loop.create_task(work)] = permit
        task.add_done_callback(self._release)
        return task

    def _release(self, task: asyncio.Task[None]) -> None:
        self._tasks.pop(task).release()
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)

    async def _answer(
        self, model: ServedModel, call: InferCall, after: asyncio.Task[None] | None
    ) -> None:
        reply: bytes | Exception
        try:
            reply = await self._response(await model.infer(call), model, call, last=True)
        except Exception as error:
            reply = self._failed(call.id, error)
        await self._write(reply, after)

    async def _relay(self, model: ServedModel, call: InferCall, marks_end: bool) -> None:
        last = False
        async with aclosing(model.stream(call)) as responses:
            while True:
                try:
                    outputs, last = await anext(responses)
                    reply = await self._response(outputs, model, call, last)
                except StopAsyncIteration:
                    break
                except Exception as error:
                    return await self._write(self._failed(call.id, error))
                await self._write(reply)
        if marks_end and not last:
            await self._write(await self._response({}, model, call, last=True))

    async def _response(
        self, outputs: Outputs, model: ServedModel, call: InferCall, last: bool
    ) -> bytes:
        if is_slow_to_write(outputs.values(), as_json=False):
            reply = await self._frontend.run(True, write_reply, model.endpoint, call, outputs)
        else:
            reply = write_reply(model.endpoint, call, outputs)
        # The mark comes last, so that no parameter of the model's overrules it.
        mark = _mark(last)
        return b"".join([field_start(_INFER_RESPONSE, len(reply) + len(mark)), reply, mark])

    def _failed(self, request_id: str, error: Exception) -> bytes | Exception:
        if self._ends_on_error:
            return error
        (reply := self._reply()).infer_response.MergeFromString(_mark(True))
        reply.infer_response.id = request_id
        reply.error_message = error_reply(error).message or type(error).__name__
        return reply.SerializeToString()  # type: ignore[no-any-return]

    async def _write(
        self, reply: bytes | Exception, after: asyncio.Task[None] | None = None
    ) -> None:
        """An exception ends the call, in its turn. So does one from the task before."""
        if after is not None:
            await after
        async with self._writing:
            if isinstance(reply, Exception):
                raise reply
            await self._rpc.write(reply)


@cache
def _mark(last: bool) -> bytes:
    """A ModelInferResponse that says only whether it is its request's last."""
    reply = message("ModelInferResponse")()
    reply.parameters["triton_final_response"].bool_param = last
    return bytes(reply.SerializeToString())
