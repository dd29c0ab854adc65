"""The protocol's HTTP routes."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from greenroom.server.errors import ErrorReply, Forbidden
from greenroom.server.frontend import LARGE_BYTES, Frontend
from greenroom.server.http.compression import chosen_encoding, compress
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.json_text import OBJECT, parse_json
from greenroom.server.http.requests import PERMIT, read_body
from greenroom.server.http.responses import EventStream, json_response
from greenroom.server.kserve import generate
from greenroom.server.kserve.calls import InferCall, Outputs
from greenroom.server.kserve.http_tensors import (
    JSON_LENGTH,
    CallReader,
    is_slow_to_read,
    read_raw_call,
    write_reply,
)
from greenroom.server.kserve.models import ServedModel
from greenroom.server.kserve.service import InferenceService, no_cuda_memory
from greenroom.server.kserve.tensors import is_slow_to_write
from greenroom_actors.core.errors import InvalidRequest, Unavailable

MODELS = "/v2/models/"

Headers = list[tuple[bytes, bytes]]

_COMPRESS_FROM_BYTES = 1024
_JSON = b"content-type", b"application/json"
_BINARY = b"content-type", b"application/octet-stream"


class _RepositoryRequest(Struct, forbid_unknown_fields=True):
    ready: bool = False
    parameters: dict[str, Any] = {}


class _RegionRequest(Struct, forbid_unknown_fields=True):
    key: str
    byte_size: Annotated[int, msgspec.Meta(ge=0)]
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


_CONTROL = msgspec.json.Decoder(_RepositoryRequest)
_REGION = msgspec.json.Decoder(_RegionRequest)


def error_body(reply: ErrorReply) -> object:
    return {"error": reply.message}


class HttpRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._service = InferenceService(frontend)
        self._limits = frontend.limits
        self._reader = CallReader(frontend.limits)
        self._actions: dict[str, tuple[str, Callable[[Request, str, str], Awaitable[Response]]]] = {
            "ready": ("GET", self._model_ready),
            "config": ("GET", self._config),
            "stats": ("GET", self._statistics),
            "generate": ("POST", self._generate),
            "generate_stream": ("POST", self._generate_stream),
        }

    def others(self) -> list[Route]:
        """The routes that are not under MODELS."""
        return [
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/health", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/v2/repository/models/{name:path}/load", self._load, methods=["POST"]),
            Route("/v2/repository/models/{name:path}/unload", self._unload, methods=["POST"]),
            *(
                Route(f"/v2/{kind}sharedmemory{path}", handle, methods=[method])
                for path, method, handles in [
                    ("/status", "GET", (self._regions, self._no_regions)),
                    ("/region/{name}/status", "GET", (self._regions, self._no_regions)),
                    ("/region/{name}/register", "POST", (self._register, self._register_cuda)),
                    ("/region/{name}/unregister", "POST", (self._unregister, self._live)),
                    ("/unregister", "POST", (self._unregister, self._live)),
                ]
                for kind, handle in zip(("system", "cuda"), handles)
            ),
        ]

    def serve_model(self, path: str, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """`path` follows MODELS. It is read from its end, since a name may hold slashes."""
        model, _, action = path.rpartition("/")
        if action == "infer" and model:
            _check_method(scope, "POST")
            return self._infer(*_name_and_version(model), scope, receive, send)
        return self._serve_other(path, scope, receive, send)

    async def _serve_other(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        model, _, action = path.rpartition("/")
        if action in self._actions and (model or action == "stats"):
            method, handle = self._actions[action]
        else:
            model, method, handle = path, "GET", self._metadata
        _check_method(scope, method)
        response = await handle(Request(scope, receive), *_name_and_version(model))
        await response(scope, receive, send)

    async def _infer(
        self, name: str, version: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        given = dict(scope["headers"])
        body = await read_body(given, scope, receive, self._limits)
        permit = scope[PERMIT]
        model, run = self._service.model(name, version, permit), self._frontend.run
        # Most requests are small, and spare themselves the coroutine of `run`.
        if (json_length := given.get(JSON_LENGTH)) == b"0":
            call, binary = read_raw_call(model, body)
        elif is_slow_to_read(body, json_length):
            call, binary = await run(True, self._reader.read, body, json_length)
        else:
            call, binary = self._reader.read(body, json_length)
        del body
        if call.options:
            model = await self._service.extended(model, call, permit)
        with CancelOnDisconnect(receive):
            outputs = await model.infer(call)
        all_binary = binary if isinstance(binary, bool) else all(binary.values())
        if is_slow_to_write(outputs.values(), as_json=not all_binary):
            pieces = await run(True, write_reply, model.endpoint, call, outputs, binary)
        else:
            pieces = write_reply(model.endpoint, call, outputs, binary)
        del outputs
        headers = [_BINARY, (JSON_LENGTH, b"%d" % len(pieces[0]))] if len(pieces) > 1 else [_JSON]
        body = b"".join(pieces)
        del pieces
        accepted = len(body) >= _COMPRESS_FROM_BYTES and given.get(b"accept-encoding")
        if accepted and (encoding := chosen_encoding(accepted)):
            body = await compress(body, encoding)
            headers.append((b"content-encoding", encoding))
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _generate(self, request: Request, name: str, version: str) -> Response:
        model, call = await self._read_generate(request, name, version, streamed=False)
        replies = []
        with CancelOnDisconnect(request.receive):
            async with aclosing(model.stream(call)) as responses:
                async for outputs, _ in responses:
                    replies.append(await self._generate_reply(model, call, outputs))
                    if len(replies) > 1:
                        break
        if len(replies) != 1:
            raise InvalidRequest(
                f"Model {name!r} answered {'more than once' if replies else 'no times'}, and this "
                "route has one reply. Use generate_stream."
            )
        return json_response(replies[0])

    async def _generate_stream(self, request: Request, name: str, version: str) -> Response:
        model, call = await self._read_generate(request, name, version, streamed=True)

        async def events() -> AsyncGenerator[object, None]:
            async with aclosing(model.stream(call)) as responses:
                async for outputs, _ in responses:
                    yield await self._generate_reply(model, call, outputs)

        return EventStream(events(), error_body)

    async def _read_generate(
        self, request: Request, name: str, version: str, *, streamed: bool
    ) -> tuple[ServedModel, InferCall]:
        scope, limits = request.scope, self._limits
        body = await read_body(dict(scope["headers"]), scope, request.receive, limits)
        model = self._service.model(name, version, scope[PERMIT])

        def read() -> InferCall:
            document = parse_json(body, OBJECT, limits, tensors=True)
            return generate.read_call(model, document, streamed=streamed)

        return model, await self._frontend.run(len(body) > LARGE_BYTES, read)

    async def _generate_reply(self, model: ServedModel, call: InferCall, outputs: Outputs) -> bytes:
        large = is_slow_to_write(outputs.values(), as_json=True)
        return await self._frontend.run(large, generate.reply, model, call, outputs)

    async def _live(self, request: Request) -> Response:
        return Response()

    async def _ready(self, request: Request) -> Response:
        if not self._frontend.ready():
            raise Unavailable("The engine is not running, or one of its models has broken.")
        return Response()

    async def _model_ready(self, request: Request, name: str, version: str) -> Response:
        await self._service.check_model_ready(name, version)
        return Response()

    async def _server_metadata(self, request: Request) -> Response:
        return json_response(self._service.metadata())

    async def _metadata(self, request: Request, name: str, version: str) -> Response:
        return json_response(self._service.model_metadata(name, version))

    async def _config(self, request: Request, name: str, version: str) -> Response:
        return json_response(self._service.model_config(name, version))

    async def _statistics(self, request: Request, name: str, version: str) -> Response:
        return json_response(self._service.statistics(name, version))

    async def _index(self, request: Request) -> Response:
        control = await self._read_control(request)
        return json_response(await self._service.index(control.ready))

    async def _load(self, request: Request) -> Response:
        control = await self._read_control(request)
        await self._service.load(request.path_params["name"], control.parameters)
        return Response()

    async def _unload(self, request: Request) -> Response:
        control = await self._read_control(request)
        await self._service.unload(request.path_params["name"], control.parameters)
        return Response()

    async def _regions(self, request: Request) -> Response:
        return json_response(self._service.regions(request.path_params.get("name", "")))

    async def _register(self, request: Request) -> Response:
        given = parse_json(await self._read_own_site(request), _REGION, self._limits)
        self._service.register(
            request.path_params["name"], given.key, given.offset, given.byte_size
        )
        return Response()

    async def _unregister(self, request: Request) -> Response:
        await self._read_own_site(request)
        self._service.unregister(request.path_params.get("name", ""))
        return Response()

    async def _no_regions(self, request: Request) -> Response:
        return json_response([])

    async def _register_cuda(self, request: Request) -> Response:
        raise no_cuda_memory()

    async def _read_control(self, request: Request) -> _RepositoryRequest:
        body = await self._read_own_site(request)
        return parse_json(body, _CONTROL, self._limits) if body else _RepositoryRequest()

    async def _read_own_site(self, request: Request) -> bytes:
        headers = dict(request.scope["headers"])
        # Any page that its owner visits can make a browser post to a local server.
        if headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            raise Forbidden("A page from another site may not use this route.")
        return await read_body(headers, request.scope, request.receive, self._limits)


def _name_and_version(path: str) -> tuple[str, str]:
    name, found, version = path.rpartition("/versions/")
    return (name, version) if found else (path, "")


def _check_method(scope: Scope, method: str) -> None:
    if scope["method"] != method and (scope["method"], method) != ("HEAD", "GET"):
        raise HTTPException(405, headers={"Allow": method})
