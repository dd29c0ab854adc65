"""The protocol's gRPC methods, and gRPC's own health service."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.wrappers_pb2 import StringValue

from greenroom.observe.spans import joining
from greenroom.server.errors import NotFound
from greenroom.server.frontend import LARGE_BYTES, Frontend
from greenroom.server.kserve.grpc_messages import (
    SERVICE,
    MessageReader,
    count_fields,
    is_slow_to_read,
    message,
    parse,
    read_call,
    read_parameters,
    write_reply,
)
from greenroom.server.kserve.grpc_stream import InferStream
from greenroom.server.kserve.models import Document
from greenroom.server.kserve.service import InferenceService, no_cuda_memory
from greenroom.server.kserve.tensors import is_slow_to_write
from greenroom.server.limits import RequestPermit
from greenroom.server.transport.grpc import GrpcCall, Method
from greenroom_actors.core.errors import Error, InvalidRequest

_OPEN = "ServerLive", "ServerReady"  # Probes carry no key.
_OF_ALL_MODELS = "ModelStatistics", "RepositoryIndex"  # Their replies may be long.
_MAX_PROBE_BYTES = 4096
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"  # Whole messages.
_WATCH_SECONDS = 1


class GrpcRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._service = InferenceService(frontend)
        self._infer_request = message("ModelInferRequest")
        self._reader = MessageReader(frontend.limits)
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def end_streams(self) -> None:
        """Each ends once it has answered what it holds, so that an idle one delays no shutdown."""
        self._stopping.set_result(None)

    def methods(self) -> dict[str, Method]:
        """By their paths."""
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
            "SystemSharedMemoryStatus": self._regions,
            "SystemSharedMemoryRegister": self._register,
            "SystemSharedMemoryUnregister": self._unregister,
            "CudaSharedMemoryStatus": self._no_regions,
            "CudaSharedMemoryRegister": self._register_cuda,
            "CudaSharedMemoryUnregister": self._no_regions,
        }
        methods: dict[str, Method] = {
            name: partial(self._answer, name, handle) for name, handle in plain.items()
        }
        methods |= {"ModelInfer": self._infer, "ModelStreamInfer": self._stream}
        return {f"/{SERVICE}/{name}": method for name, method in methods.items()} | {
            "/grpc.health.v1.Health/Check": self._check_health,
            "/grpc.health.v1.Health/Watch": self._watch_health,
        }

    async def _infer(self, rpc: GrpcCall) -> None:
        frontend = self._frontend
        if frontend.has_key:
            self._check_key(rpc)
        data = await rpc.read_only()
        permit = RequestPermit(frontend.capacity)
        try:
            permit.add(size := len(data))
            if size > LARGE_BYTES:
                await count_fields(self._infer_request, data, frontend.limits)
            request = parse(self._infer_request, data)
            model = self._service.model(request.model_name, request.model_version, permit)
            # Most requests are small, and spare themselves the coroutine of `run`.
            if is_slow_to_read(request, size):
                call, _ = await frontend.run(True, read_call, request, frontend.limits)
            else:
                call, _ = self._reader.read(request, data)
            del data, request
            if call.options:
                model = await self._service.extended(model, call, permit)
            with joining(rpc.metadata.raw_items):
                outputs = await model.infer(call)
            if is_slow_to_write(outputs.values(), as_json=False):
                data = await frontend.run(True, write_reply, model.endpoint, call, outputs)
            else:
                data = write_reply(model.endpoint, call, outputs)
            del outputs, call
            await rpc.write(data)  # A reply that waits for its reader is still a request in hand.
        finally:
            permit.release()

    async def _stream(self, rpc: GrpcCall) -> None:
        self._check_key(rpc)
        with joining(rpc.metadata.raw_items):
            await InferStream(self._frontend, self._reader, rpc, self._stopping).run()

    async def _answer(
        self, name: str, handle: Callable[[Any], Awaitable[Document]], rpc: GrpcCall
    ) -> None:
        if name not in _OPEN:
            self._check_key(rpc)
        data = await rpc.read_only(_MAX_PROBE_BYTES if name in _OPEN else None)
        if len(data) > LARGE_BYTES:
            await count_fields(message(f"{name}Request"), data, self._frontend.limits)
        document = await handle(parse(message(f"{name}Request"), data))
        reply = message(f"{name}Response")()
        await self._frontend.run(name in _OF_ALL_MODELS, ParseDict, document, reply)
        await rpc.write(reply.SerializeToString())

    def _check_key(self, rpc: GrpcCall) -> None:
        if self._frontend.has_key:
            self._frontend.check_key(rpc.metadata.get("authorization", b""))

    async def _check_health(self, rpc: GrpcCall) -> None:
        if (status := self._health(service := await _health_service(rpc))) == _SERVICE_UNKNOWN:
            raise NotFound(f"There is no service {service!r:.200}. Ask for {SERVICE}, or for none.")
        await rpc.write(status)

    async def _watch_health(self, rpc: GrpcCall) -> None:
        service, told = await _health_service(rpc), None
        while True:
            if (status := self._health(service)) != told:
                await rpc.write(told := status)
            if self._stopping.done():
                return
            await asyncio.wait([self._stopping], timeout=_WATCH_SECONDS)

    def _health(self, service: str) -> bytes:
        if service not in ("", SERVICE):
            return _SERVICE_UNKNOWN
        return _SERVING if self._frontend.ready() and not self._stopping.done() else _NOT_SERVING

    async def _live(self, request: Any) -> Document:
        return {"live": True}

    async def _ready(self, request: Any) -> Document:
        return {"ready": self._frontend.ready()}

    async def _server_metadata(self, request: Any) -> Document:
        return self._service.metadata()

    async def _model_ready(self, request: Any) -> Document:
        try:
            await self._service.check_model_ready(request.name, request.version)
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

    async def _regions(self, request: Any) -> Document:
        return {"regions": {each["name"]: each for each in self._service.regions(request.name)}}

    async def _register(self, request: Any) -> Document:
        self._service.register(request.name, request.key, request.offset, request.byte_size)
        return {}

    async def _unregister(self, request: Any) -> Document:
        self._service.unregister(request.name)
        return {}

    async def _no_regions(self, request: Any) -> Document:
        return {}

    async def _register_cuda(self, request: Any) -> Document:
        raise no_cuda_memory()


async def _health_service(rpc: GrpcCall) -> str:
    """A HealthCheckRequest has the one field that a StringValue has."""
    return str(parse(StringValue, await rpc.read_only(_MAX_PROBE_BYTES)).value)


def _check_repository(request: Any) -> None:
    if request.repository_name:
        raise InvalidRequest("Repositories have no names here. Leave repository_name empty.")
