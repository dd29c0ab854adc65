"""The HTTP side: its socket, its app and its server."""

import asyncio
import base64
import binascii
import errno
import hmac
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.dashboard.server import guard_host
from greenroom.server.app import error_response
from greenroom_actors.core.errors import ConfigError, Unavailable

DASHBOARD = "/dashboard"


class HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles them, for both servers and the engine.


def claim_port(host: str, port: int, flag: str) -> socket.socket:
    """Bound but not listening, so that a busy port is known before the models load."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host {host!r} is not an address: {error}.") from None
    claimed = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claimed.bind(address)
    except OSError as error:
        claimed.close()
        raise port_error(error, host, port, flag) from None
    return claimed


def port_error(error: OSError, host: str, port: int, flag: str) -> ConfigError:
    if error.errno == errno.EADDRINUSE:
        return ConfigError(
            f"Port {port} of {host} is in use. Stop its server, or choose another with {flag}."
        )
    return ConfigError(
        f"Cannot listen on port {port} of {host} ({error.strerror}). Check --host and {flag}."
    )


def refusing_when_cut_short(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels what outlasts a shutdown, and would give it a 500 and a traceback."""

    async def refusing(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            error = Unavailable("The server stopped before the request had finished.")
            with suppress(RuntimeError, TimeoutError):  # Its reply has begun, or is not read.
                async with asyncio.timeout(0):
                    await error_response(error, "", scope["path"])(scope, receive, send)

    return refusing


def with_dashboard(app: ASGIApp, dashboard: ASGIApp, api_key: str | None, host: str) -> ASGIApp:
    """`host` is the address that the socket is bound to."""
    if api_key is None:
        dashboard = guard_host(dashboard, host)
    mount = Mount(DASHBOARD, dashboard)

    async def both(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == DASHBOARD:
            await RedirectResponse(f"{DASHBOARD[1:]}/")(scope, receive, send)
        elif not path.startswith(f"{DASHBOARD}/"):
            await app(scope, receive, send)
        elif api_key is None or _holds_key(scope, api_key):
            await dashboard(dict(scope) | dict(mount.matches(scope)[1]), receive, send)
        else:
            challenge = {"www-authenticate": 'Basic realm="greenroom"'}
            problem = "Sign in with any user name, and the API key as the password."
            await PlainTextResponse(problem, 401, challenge)(scope, receive, send)

    return both


def _holds_key(scope: Scope, api_key: str) -> bool:
    """A browser cannot be made to send a bearer token, but it asks for a password."""
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except binascii.Error:
            return False
    return hmac.compare_digest(given, api_key.encode())
