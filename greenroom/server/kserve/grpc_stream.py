"""One call of ModelStreamInfer, which carries many requests."""

import asyncio
from contextlib import aclosing
from typing import Any

from greenroom.server.errors import error_reply
from greenroom.server.frontend import Frontend
from greenroom.server.kserve.calls import InferCall, Outputs
from greenroom.server.kserve.grpc_bursts import Bursts
from greenroom.server.kserve.grpc_messages import (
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
from greenroom_actors.core.errors import Unavailable

_STOPPING = "The server is stopping."


class InferStream:
    """Requests are admitted as they come. Replies keep that order, but for decoupled models'."""

    def __init__(
        self, frontend: Frontend, bursts: Bursts, context: Any, stopping: asyncio.Future[None]
    ) -> None:
        self._bursts = bursts
        self._frontend = frontend
        self._service = InferenceService(frontend)
        self._stopping = stopping
        self._context = context
        self._reply = message("ModelStreamInferResponse")
        self._writing = asyncio.Lock()
        self._tasks: dict[asyncio.Task[None], RequestPermit] = {}
        self._last: asyncio.Task[None] | None = None  # Of those whose replies keep their order.

    async def run(self) -> None:
        """Until the client has no more to ask, or the server stops, which raises Unavailable."""
        reading = asyncio.create_task(self._read())
        try:
            await asyncio.wait([reading, self._stopping], return_when=asyncio.FIRST_COMPLETED)
            if self._tasks:
                await asyncio.wait(self._tasks)
            if not reading.done():
                raise Unavailable(_STOPPING)
            reading.result()
        finally:
            for task in reading, *self._tasks:
                task.cancel()

    async def _read(self) -> None:
        while isinstance(data := await self._context.read(), bytes):
            await self._take(data)

    async def _take(self, data: bytes) -> None:
        frontend, request_id, permit = self._frontend, "", None
        try:
            request = parse("ModelInferRequest", data)
            request_id = request.id
            if self._stopping.done():
                raise Unavailable(_STOPPING)
            permit = RequestPermit(frontend.capacity)
            permit.add(len(data))
            model = self._service.model(request.model_name, request.model_version, permit)
            large = is_slow_to_read(request, len(data))
            call, marks_end = await frontend.run(large, read_call, request, frontend.limits)
        except BaseException as error:
            if permit is not None:
                permit.release()
            if not isinstance(error, Exception):
                raise
            # Not in a task: a client that is refused and does not read cannot pile up errors.
            await self._write(self._failed(request_id, error), self._last)
            return
        if model.decoupled:
            task = asyncio.create_task(self._relay(model, call, marks_end))
        else:
            task = self._last = asyncio.create_task(self._answer(model, call, self._last))
        self._tasks[task] = permit
        task.add_done_callback(self._release)

    def _release(self, task: asyncio.Task[None]) -> None:
        self._tasks.pop(task).release()

    async def _answer(
        self, model: ServedModel, call: InferCall, after: asyncio.Task[None] | None
    ) -> None:
        try:
            await self._bursts.join()
            reply = await self._response(await model.infer(call), model, call, last=True)
        except Exception as error:
            reply = self._failed(call.id, error)
        await self._write(reply, after)

    async def _relay(self, model: ServedModel, call: InferCall, marks_end: bool) -> None:
        last = False
        try:
            await self._bursts.join()
            async with aclosing(model.stream(call)) as responses:
                async for outputs, last in responses:
                    await self._write(await self._response(outputs, model, call, last))
            if last or not marks_end:
                return
            reply = await self._response({}, model, call, last=True)
        except Exception as error:
            reply = self._failed(call.id, error)
        await self._write(reply)

    async def _response(
        self, outputs: Outputs, model: ServedModel, call: InferCall, last: bool
    ) -> Any:
        reply, large = self._marked(last), is_slow_to_write(outputs.values(), as_json=False)
        response = reply.infer_response
        await self._frontend.run(large, write_reply, response, model.endpoint, call.id, outputs)
        return reply

    def _marked(self, last: bool) -> Any:
        reply = self._reply()
        reply.infer_response.parameters["triton_final_response"].bool_param = last
        return reply

    def _failed(self, request_id: str, error: Exception) -> Any:
        reply = self._marked(True)
        reply.infer_response.id = request_id
        reply.error_message = error_reply(error).message or type(error).__name__
        return reply

    async def _write(self, reply: Any, after: asyncio.Task[None] | None = None) -> None:
        if after is not None and not after.done():
            await after
        data = reply.SerializeToString()
        async with self._writing:
            try:
                await self._context.write(data)
            except Exception:  # The call has ended, and gRPC is about to cancel `run`.
                raise asyncio.CancelledError from None
