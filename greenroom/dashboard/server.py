"""Serves the dashboard for the commands, which have no service to mount it in."""

import errno
import ipaddress
import re
import socket
from typing import TYPE_CHECKING

from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send


def listen(host: str, port: int) -> socket.socket:
    """Raises ConfigError. Called first, so that a port in use is not found after a long load."""
    for module in "starlette", "uvicorn":
        require(module, extra="dashboard", needed_for="The dashboard")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except (TypeError, ValueError):  # Its name cannot be encoded.
        raise ConfigError(f"{host!r} is not an address. Choose another with --host.") from None
    except OSError as error:
        flag = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with {flag}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(app: "ASGIApp", listener: socket.socket) -> None:
    """Until Ctrl-C."""
    import uvicorn

    host, port = listener.getsockname()[:2]
    shown = f"[{host}]" if ":" in host else host
    print(f"The dashboard is at http://{shown}:{port}/ (Ctrl-C stops it).", flush=True)
    config = uvicorn.Config(guard_host(app, host), log_level="warning", lifespan="off", ws="none")
    await uvicorn.Server(config).serve([listener])


def guard_host(app: "ASGIApp", bound_to: str) -> "ASGIApp":
    """On loopback, refuse other names: a web page could point one of its own here, and read it."""
    from starlette.responses import PlainTextResponse

    async def guarded(scope: "Scope", receive: "Receive", send: "Send") -> None:
        header = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
        name = re.sub(r":[0-9]*$", "", header).strip("[]").lower()
        problem = "This dashboard is local, so ask for it by localhost or a loopback address."
        local = name == "localhost" or _is_loopback(name)
        await (app if local else PlainTextResponse(problem, 400))(scope, receive, send)

    return guarded if _is_loopback(bound_to) else app


def _is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
