"""Serves the dashboard for the commands, which have no service to mount it in."""

import socket
from typing import TYPE_CHECKING

from greenroom.server.http import listener
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    """Raises ConfigError. Called first, so that a port in use is not found after a long load."""
    for module in "starlette", "uvicorn":
        require(module, extra="dashboard", needed_for="The dashboard")
    listener.listen(bound := listener.bind(host, port))
    return bound


async def serve(app: "ASGIApp", bound: socket.socket) -> None:
    """Until Ctrl-C."""
    import uvicorn

    host, port = bound.getsockname()[:2]
    url = f"http://{listener.authority(host, port)}/"
    print(f"The dashboard is at {url} (Ctrl-C stops it).", flush=True)
    if listener.is_loopback(host):
        app = listener.HostGuard(app)
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")
    await uvicorn.Server(config).serve([bound])
