"""An engine behind HTTP and gRPC, for the clients of Triton, OpenAI, TEI and Cohere.

`inference_app` and `grpc_server` each make a `Frontend`, which holds the key and the limits. A
request takes a `RequestPermit` from it, is parsed by its protocol (`kserve`, `openai`, `tei`), and
calls a model's handle as any caller would. Routes raise, and `errors` says what the client is told.
`http` has what all HTTP routes share, and `run` is the process behind `greenroom serve`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

from greenroom.api.engine import Engine
from greenroom.server.frontend import Frontend
from greenroom.server.http.listener import authority
from greenroom.server.limits import ServerLimits
from greenroom_actors.config.checks import is_seconds, is_whole
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_LEAST_BACKLOG = 2**14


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
) -> "ASGIApp":
    """An ASGI app with the KServe v2, OpenAI, TEI and /metrics routes, to run or to mount.

    Start and close the engine yourself, on the loop that serves the app. With `api_key`, every
    route but the health checks needs `Authorization: Bearer <key>`. With `model_control`,
    clients may load and unload a repository's models. Needs the `http` extra.
    """
    require("starlette", extra="http", needed_for="inference_app")
    from greenroom.server.app import InferenceApp

    return InferenceApp(Frontend(engine, api_key, model_control, limits))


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
) -> AsyncIterator[GrpcServer]:
    """Serve KServe v2 over gRPC for the length of an `async with` block, on the engine's loop.

    Port 0 picks a free one, and a port that cannot be had raises OSError. Leaving refuses new
    calls, and cancels those still open after `grace` seconds. The other options are those of
    `inference_app`. Needs the `grpc` extra.
    """
    if not is_whole(port, 0) or port > 65_535:
        raise ConfigError(f"port must be a whole number from 0 to 65535, not {port!r}.")
    if not is_seconds(grace):
        raise ConfigError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
    for module in "google.protobuf", "tritonclient":
        require(module, extra="grpc", needed_for="grpc_server")
    grpc = require("grpc", extra="grpc", needed_for="grpc_server")
    from greenroom.server.kserve.grpc_routes import GrpcRoutes

    frontend = Frontend(engine, api_key, model_control, limits)
    routes = GrpcRoutes(frontend)
    backlog = min(max(4 * frontend.limits.max_requests, _LEAST_BACKLOG), 2**30)
    server = grpc.aio.server(
        handlers=[routes.handler()],
        options=[
            ("grpc.max_receive_message_length", frontend.limits.max_body_bytes),
            ("grpc.so_reuseport", 0),  # Or a second server would share the port, in silence.
            # gRPC cancels calls that wait for the loop, by default once there are 1,000.
            ("grpc.server.max_pending_requests", backlog),
            ("grpc.server.max_pending_requests_hard_limit", backlog),
        ],
    )
    try:
        port = server.add_insecure_port(authority(host, port))
    except RuntimeError:
        raise OSError(
            f"The gRPC server cannot listen on {authority(host, port)}. Check that the port is "
            "free, and that the address is this machine's."
        ) from None
    await server.start()
    try:
        yield GrpcServer(host, port)
    except (asyncio.CancelledError, KeyboardInterrupt):
        grace = 0
        raise
    finally:
        routes.end_streams()
        await server.stop(grace)
