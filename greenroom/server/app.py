"""The ASGI app: the key, the capacity and the errors that all its routes share."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from greenroom.api.engine import prometheus_collector
from greenroom.observe.spans import joining
from greenroom.server import tei
from greenroom.server.errors import ClientGone, ErrorReply, NotFound, error_reply
from greenroom.server.frontend import Frontend
from greenroom.server.http.requests import PERMIT
from greenroom.server.http.responses import json_response
from greenroom.server.kserve import http_routes
from greenroom.server.kserve.http_routes import MODELS, HttpRoutes
from greenroom.server.limits import RequestPermit
from greenroom.server.openai import routes as openai
from greenroom.server.openai.errors import error_body as openai_error_body

_OPEN = "/health", "/v2/health/live", "/v2/health/ready"  # Probes carry no key.
_CLIENT_GONE = 499  # No client sees it, but a middleware must be given some response.


class InferenceApp:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._kserve = HttpRoutes(frontend)
        routes = [
            *self._kserve.others(),
            *openai.OpenAIRoutes(frontend).routes(),
            *tei.TeiRoutes(frontend).routes(),
            Route("/metrics", self._metrics),
        ]
        self._scraping = asyncio.Lock()
        self._router = Router(routes, redirect_slashes=False, default=_not_found)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        frontend, path, permit = self._frontend, _own_path(scope), None
        try:
            if frontend.has_key and path not in _OPEN:
                frontend.check_key(dict(scope["headers"]).get(b"authorization", b""))
            if scope["method"] == "POST":  # So that probes and metrics answer under overload.
                permit = scope[PERMIT] = RequestPermit(frontend.capacity)
            with joining(lambda: scope["headers"]):
                if path.startswith(MODELS):
                    await self._kserve.serve_model(path[len(MODELS) :], scope, receive, send)
                else:
                    await self._router(_apart(scope, self), receive, send)
            return
        except ClientGone:
            response = Response(status_code=_CLIENT_GONE)
        except Exception as error:
            response = error_response(error, scope["method"], path)
        finally:
            if permit is not None:
                permit.release()
        try:
            await response(scope, receive, send)
        except OSError:  # How a server with ASGI 2.4 says that the client has gone.
            pass

    async def _metrics(self, request: Request) -> Response:
        frontend = self._frontend
        try:
            async with self._scraping:  # So that scrapers never take both threads.
                body, content_type = await frontend.run(
                    True, prometheus_collector(frontend.engine).exposition
                )
        except ImportError as error:
            raise NotFound(str(error)) from None
        return Response(body, headers={"content-type": content_type})


def _own_path(scope: Scope) -> str:
    """The path below wherever the app is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    return path[len(root) :] if root and path.startswith(f"{root}/") else path


def _apart(scope: Scope, app: InferenceApp) -> Scope:
    """Without the host's exception handlers, which would answer in a shape of their own."""
    return {**scope, "app": app, "starlette.exception_handlers": ({}, {})}


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    raise NotFound(f"There is no route {_own_path(scope)!r}.")


def error_response(error: Exception, method: str, path: str) -> Response:
    if isinstance(error, HTTPException):
        reply = ErrorReply(error.status_code, f"{method} {path!r:.200}: {error.detail}.")
        headers = error.headers
    else:
        headers = (reply := error_reply(error)).headers
    if tei.serves(path):
        return json_response(tei.error_body(reply), reply.status, headers)
    if path.startswith("/v1/") or path in openai.TOKENIZER_PATHS:
        return json_response(openai_error_body(reply, path), reply.status, headers)
    return json_response(http_routes.error_body(reply), reply.status, headers)
