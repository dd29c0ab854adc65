"""The socket that a command listens on, and the host names that it answers to."""

import errno
import ipaddress
import os
import re
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

from greenroom_actors.core.errors import ConfigError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Take a port but do not listen yet, so that a busy one is found before a long load.

    Raises ConfigError, which names the command's `flag` for the port.
    """
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (OSError, ValueError):
        raise ConfigError(f"{host!r} is not an address. Choose another with --host.") from None
    # asyncio turns Nagle's algorithm off only where the protocol is named.
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise _port_error(error, host, port, flag) from None
    return bound


def listen(bound: socket.socket, flag: str = "--port") -> None:
    """Raises ConfigError if another server has taken the port since `bind`."""
    try:
        bound.listen(socket.SOMAXCONN)
    except OSError as error:
        host, port = bound.getsockname()[:2]
        raise _port_error(error, host, port, flag) from None


def authority(host: str, port: int) -> str:
    """As a URL writes them."""
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class HostGuard:
    """An app that refuses requests for any host but localhost, a loopback address or `names`.

    A web page can point a name of its own at 127.0.0.1 (DNS rebinding). The browser then lets it
    use a local server, and only the Host header gives it away.
    """

    def __init__(self, app: "ASGIApp", names: Iterable[str] = ()) -> None:
        self._app = app
        self._names = {"localhost", "127.0.0.1", *map(_host_name, names)}
        self._last_allowed = b"localhost"

    def allows(self, scope: "Scope") -> bool:
        if (host := dict(scope["headers"]).get(b"host", b"")) != self._last_allowed:
            name = _host_name(host.decode("latin-1"))
            if not (name in self._names or is_loopback(name)):
                return False
            self._last_allowed = host
        return True

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        if self.allows(scope):
            await self._app(scope, receive, send)
            return
        from starlette.responses import PlainTextResponse

        problem = (
            "This server is local, so ask for it by localhost or a loopback address. For a proxy "
            "that passes another Host header on, greenroom serve has --allow-host and --api-key."
        )
        await PlainTextResponse(problem, 400)(scope, receive, send)


def _host_name(header: str) -> str:
    return re.sub(r":[0-9]*$", "", header).strip("[]").lower()


def _port_error(error: OSError, host: str, port: int, flag: str) -> ConfigError:
    if error.errno == errno.EADDRINUSE:
        return ConfigError(f"Port {port} of {host} is in use. Choose another with {flag}.")
    wrong = flag if error.errno == errno.EACCES else "--host"
    return ConfigError(
        f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another with {wrong}."
    )
