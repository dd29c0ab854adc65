"""An engine behind HTTP and gRPC, for the clients of Triton, OpenAI, TEI and Cohere.

`inference_app` and `grpc_server` each make a `Frontend`, which holds the key and the limits. A
request takes a `RequestPermit` from it, is parsed by its protocol (`kserve`, `openai`, `tei`), and
calls a model's handle as any caller would. Routes raise, and `errors` says what the client is told.
`http` has what the routes share, `transport` the sockets, and `run` the process behind
`greenroom serve`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from ssl import SSLContext
from typing import TYPE_CHECKING

from msgspec import Struct

from greenroom.api.engine import Engine
from greenroom.server.frontend import Frontend
from greenroom.server.http.listener import authority, bind, listen
from greenroom.server.limits import ServerLimits
from greenroom_actors.config.checks import is_seconds, is_whole
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from starlette.types import ASGIApp


class GrpcServer(Struct, frozen=True):
    """Where a running gRPC server listens."""

    host: str
    port: int


def inference_app(
    engine: Engine,
    *,
    api_key: str | None = None,
    model_control: bool = False,
    limits: ServerLimits | None = None,
    shared_memory: bool = False,
) -> "ASGIApp":
    """An ASGI app with the KServe v2, OpenAI, TEI and /metrics routes, to run or to mount.

    Start and close the engine yourself, on the loop that serves the app. With `api_key`, every
    route but the health checks needs `Authorization: Bearer <key>`. With `model_control`,
    clients may load and unload a repository's models. With `shared_memory`, they may have
    any of this user's shared memory read and written. Needs the `http` extra.
    """
    require("starlette", extra="http", needed_for="inference_app")
    from greenroom.server.app import InferenceApp

    return InferenceApp(Frontend(engine, api_key, model_control, limits, shared_memory))


@asynccontextmanager
async def grpc_server(
    engine: Engine,
    *,
    host: str = "127.0.0.1",
    port: int = 8001,
    api_key: str | None = None,
    model_control: bool = False,
    limits: ServerLimits | None = None,
    grace: float = 30,
    ssl: SSLContext | None = None,
    shared_memory: bool = False,
) -> AsyncIterator[GrpcServer]:
    """Serve KServe v2 over gRPC for the length of an `async with` block, on the engine's loop.

    Port 0 picks a free one, and a port that cannot be had raises OSError. Leaving refuses new
    calls, and cancels those still open after `grace` seconds. `ssl` turns TLS on, and is set to
    offer HTTP/2 only. The other options are those of `inference_app`. Needs the `grpc` extra.
    """
    if not is_whole(port, 0) or port > 65_535:
        raise ConfigError(f"port must be a whole number from 0 to 65535, not {port!r}.")
    if not is_seconds(grace):
        raise ConfigError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
    if not isinstance(ssl, SSLContext | None):
        raise ConfigError(f"ssl must be an ssl.SSLContext, not a {type(ssl).__name__}.")
    for module in "google.protobuf", "tritonclient", "httpunk":
        require(module, extra="grpc", needed_for="grpc_server")
    from greenroom.server.kserve.grpc_routes import GrpcRoutes
    from greenroom.server.transport.connections import Listener
    from greenroom.server.transport.grpc import GrpcDispatcher, GrpcSession

    frontend = Frontend(engine, api_key, model_control, limits, shared_memory)
    routes = GrpcRoutes(frontend)
    dispatcher = GrpcDispatcher(routes.methods(), frontend.capacity)
    listener = Listener(partial(GrpcSession, dispatcher), frontend.limits)
    if ssl is not None:
        ssl.set_alpn_protocols(["h2"])
    try:
        listen(bound := bind(host, port))
    except ConfigError:
        raise OSError(
            f"The gRPC server cannot listen on {authority(host, port)}. Check that the port is "
            "free, and that the address is this machine's."
        ) from None
    await listener.start(bound, ssl)
    try:
        yield GrpcServer(host, bound.getsockname()[1])
    except (asyncio.CancelledError, KeyboardInterrupt):
        grace = 0
        raise
    finally:
        routes.end_streams()
        await listener.close(grace)
