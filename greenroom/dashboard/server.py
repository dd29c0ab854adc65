"""Serves the dashboard alone, for `greenroom trace` and `greenroom demo`."""

import errno
import ipaddress
import socket
from typing import TYPE_CHECKING

from greenroom_actors.errors import ConfigError
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    """Raises ConfigError. Called first, so that a port in use is not found after a long load."""
    for module in "starlette", "uvicorn":
        require(module, extra="dashboard", needed_for="The dashboard")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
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
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET and ipaddress.ip_address(host).is_loopback:
        # Else a web page could read it through a name of its own that it points here.
        app = TrustedHostMiddleware(app, [host, "localhost"])
    shown = f"[{host}]" if ":" in host else host
    print(f"The dashboard is at http://{shown}:{port}/ (Ctrl-C stops it).", flush=True)
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")
    await uvicorn.Server(config).serve([listener])
