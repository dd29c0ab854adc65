"""The protocol's gRPC methods."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from greenroom.observe.spans import joining
from greenroom.server.errors import error_reply
from greenroom.server.frontend import Frontend
from greenroom.server.kserve.grpc_bursts import Bursts
from greenroom.server.kserve.grpc_messages import (
    SERVICE,
    is_slow_to_read,
    message,
    parse,
    read_call,
    read_parameters,
    write_reply,
)
from greenroom.server.kserve.grpc_stream import InferStream
from greenroom.server.kserve.models import Document
from greenroom.server.kserve.service import InferenceService
from greenroom.server.kserve.tensors import is_slow_to_write
from greenroom.server.limits import RequestPermit
from greenroom_actors.core.errors import Error, InvalidRequest

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_OPEN = "ServerLive", "ServerReady"  # Probes carry no key.
_OF_ALL_MODELS = "ModelStatistics", "RepositoryIndex"  # Their replies may be long.
_MAX_DETAILS_BYTES = 2400  # Escaped, that stays within the 8 KiB of headers that clients take.


class GrpcRoutes:
    """Messages are parsed here and not by gRPC, so that a bad one is the client's error."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._service = InferenceService(frontend)
        self._bursts = Bursts(frontend.capacity)
        self._infer_reply = message("ModelInferResponse")
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def end_streams(self) -> None:
        """Each ends once it has answered what it holds, so that an idle one delays no shutdown."""
        self._stopping.set_result(None)

    def handler(self) -> Any:
        plain: dict[str, Callable[[Any], Awaitable[Document]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._metadata,
            "ModelConfig": self._config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
        }
        methods = {
            name: grpc.unary_unary_rpc_method_handler(partial(self._answer, name, handle))
            for name, handle in plain.items()
        }
        methods["ModelInfer"] = grpc.unary_unary_rpc_method_handler(self._infer)
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _infer(self, data: bytes, context: Any) -> Any:
        frontend = self._frontend
        try:
            self._check_key(context)
            permit = RequestPermit(frontend.capacity)
            try:
                permit.add(len(data))
                await self._bursts.join()
                request = parse("ModelInferRequest", data)
                model = self._service.model(request.model_name, request.model_version, permit)
                large = is_slow_to_read(request, len(data))
                call, _ = await frontend.run(large, read_call, request, frontend.limits)
                del request
                with joining(context.invocation_metadata):
                    outputs = await model.infer(call)
                reply = self._infer_reply()
                large = is_slow_to_write(outputs.values(), as_json=False)
                await frontend.run(large, write_reply, reply, model.endpoint, call.id, outputs)
                return reply.SerializeToString()
            finally:
                permit.release()
        except Exception as error:
            return _fail(context, error)

    async def _stream(self, requests: object, context: Any) -> None:
        try:
            self._check_key(context)
            with joining(context.invocation_metadata):
                await InferStream(self._frontend, self._bursts, context, self._stopping).run()
        except Exception as error:
            _fail(context, error)

    async def _answer(
        self, name: str, handle: Callable[[Any], Awaitable[Document]], data: bytes, context: Any
    ) -> Any:
        try:
            if name not in _OPEN:
                self._check_key(context)
            document = await handle(parse(f"{name}Request", data))
            reply = message(f"{name}Response")()
            await self._frontend.run(name in _OF_ALL_MODELS, ParseDict, document, reply)
            return reply.SerializeToString()
        except Exception as error:
            return _fail(context, error)

    def _check_key(self, context: Any) -> None:
        if self._frontend.has_key:
            given = dict(context.invocation_metadata() or ()).get("authorization", "")
            self._frontend.check_key(given.encode(errors="replace"))

    async def _live(self, request: Any) -> Document:
        return {"live": True}

    async def _ready(self, request: Any) -> Document:
        return {"ready": self._frontend.ready()}

    async def _server_metadata(self, request: Any) -> Document:
        return self._service.metadata()

    async def _model_ready(self, request: Any) -> Document:
        try:
            self._service.check_model_ready(request.name, request.version)
        except Error:
            return {"ready": False}
        return {"ready": True}

    async def _metadata(self, request: Any) -> Document:
        return self._service.model_metadata(request.name, request.version)

    async def _config(self, request: Any) -> Document:
        return {"config": self._service.model_config(request.name, request.version)}

    async def _statistics(self, request: Any) -> Document:
        return self._service.statistics(request.name, request.version)

    async def _index(self, request: Any) -> Document:
        _check_repository(request)
        return {"models": await self._service.index(request.ready)}

    async def _load(self, request: Any) -> Document:
        _check_repository(request)
        await self._service.load(request.model_name, read_parameters(request.parameters))
        return {}

    async def _unload(self, request: Any) -> Document:
        _check_repository(request)
        await self._service.unload(request.model_name, read_parameters(request.parameters))
        return {}


def _check_repository(request: Any) -> None:
    if request.repository_name:
        raise InvalidRequest("Repositories have no names here. Leave repository_name empty.")


def _fail(context: Any, error: Exception) -> bytes:
    failure = error_reply(error)
    context.set_code(_CODES.get(failure.status, grpc.StatusCode.INTERNAL))
    context.set_details(failure.message.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata(tuple(failure.headers.items()))
    return b""
