"""The dashboard's routes. Every address in it is relative, so it works under any prefix."""

import asyncio
import re
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.dashboard.sources import Source
from greenroom.observe.tracefile.files import to_json
from greenroom.observe.tracefile.format import SavedTrace
from greenroom.observe.tracefile.perfetto import to_perfetto
from greenroom_actors.core.errors import Error, InvalidRequest

# Each view, with its parameters.
_VIEWS: dict[str, dict[str, type]] = {
    "overview": {},
    "actors": {},
    "timeline": {"before": int, "around": int, "run": str},
    "requests": {"model": str},
    "slots": {},
    "findings": {},
    "request": {"id": str, "key": str},
    "batch": {"number": int, "run": str},
}
_NEEDS_ONE = {"request": ("id", "key"), "batch": ("number",)}
_DOWNLOADS: dict[str, Callable[[SavedTrace], object]] = {
    "trace.json": lambda trace: trace,
    "perfetto.json": to_perfetto,
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def make_app(source: Source) -> ASGIApp:
    static = {
        file.name: file.read_bytes().replace(b"\r\n", b"\n")
        for file in files("greenroom.dashboard").joinpath("static").iterdir()
        if file.name.rpartition(".")[2] in _TYPES
    }
    headers = _headers(static["index.html"])
    downloading = asyncio.Lock()

    def json(content: bytes, status: int = 200, **more: str) -> Response:
        return Response(content, status, headers | more, "application/json")

    async def file(name: str, request: Request) -> Response:
        return Response(static[name], 200, headers, _TYPES[name.rpartition(".")[2]])

    async def view(name: str, request: Request) -> Response:
        return json(await source.answer(name, _arguments(name, request)))

    async def download(name: str, request: Request) -> Response:
        if downloading.locked():
            return json(to_json({"error": "A trace is being written. Try again in a moment."}), 429)
        async with downloading:
            trace = await source.trace()
            content = await asyncio.to_thread(lambda: to_json(_DOWNLOADS[name](trace)))
        return json(content, 200, **{"content-disposition": f'attachment; filename="{name}"'})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            problem = f"{request.method} {request.scope['path']!r:.200}: {error.detail}."
            return json(to_json({"error": problem}), error.status_code, **(error.headers or {}))
        assert isinstance(error, Error)
        return json(to_json({"error": str(error)}), error.status_code)

    routes = [
        Route("/", partial(file, "index.html")),
        *(Route(f"/static/{name}", partial(file, name)) for name in static if name != "index.html"),
        *(Route(f"/api/{name}", partial(view, name)) for name in _VIEWS),
        *(Route(f"/{name}", partial(download, name)) for name in _DOWNLOADS),
    ]
    routed = Starlette(routes=routes, exception_handlers={Error: refuse, HTTPException: refuse})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        prefix = scope.get("root_path", "").rstrip("/")
        if scope["type"] == "http" and prefix and scope["path"] in ("", prefix):
            # Relative, since a proxy may have changed the scheme, the host and the prefix.
            location = f"./{quote(prefix.rpartition('/')[2])}/"
            await Response(None, 307, headers | {"location": location})(scope, receive, send)
        else:
            await routed(scope | {"root_path": prefix}, receive, send)  # type: ignore[operator]

    return app


def _headers(page: bytes) -> dict[str, str]:
    (inline,) = re.findall(rb"<script>(.*?)</script>", page, re.DOTALL)
    policy = [
        "default-src 'none'",
        f"script-src 'self' 'sha256-{b64encode(sha256(inline).digest()).decode()}'",
        "style-src 'self'",
        "img-src 'self'",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'self'",
        "require-trusted-types-for 'script'",
    ]
    return {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-store",
    }


def _arguments(view: str, request: Request) -> dict[str, Any]:
    """Other parameters are left alone: they may be the host's, such as a token."""
    kinds = _VIEWS[view]
    given = {name: request.query_params[name] for name in kinds if name in request.query_params}
    if (needed := _NEEDS_ONE.get(view)) and len(given.keys() & needed) != 1:
        raise InvalidRequest(f"api/{view} needs one parameter: {' or '.join(needed)}.")
    if given.keys() >= {"before", "around"}:
        raise InvalidRequest("api/timeline takes before or around, not both.")
    for name, text in given.items():
        if kinds[name] is int and not (text.isdecimal() and len(text) < 20):
            raise InvalidRequest(f"{name} must be a whole number, not {text[:40]!r}.")
    return {name: kinds[name](text) for name, text in given.items()}
