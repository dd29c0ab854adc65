"""Loads the models, serves them until a signal comes, and drains."""

import asyncio
import base64
import binascii
import dataclasses
import gc
import hmac
import logging
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.api.engine import Engine
from greenroom.server import grpc_server
from greenroom.server.app import InferenceApp, error_response
from greenroom.server.frontend import Frontend
from greenroom.server.http.listener import HostGuard, authority, bind, is_loopback, listen
from greenroom.server.http.request_log import RequestLog
from greenroom.server.limits import ServerLimits
from greenroom.server.run.signals import stop_on_signal
from greenroom.server.run.sources import Loader
from greenroom.server.run.tls import tls_context
from greenroom.server.transport.asgi import AsgiSession
from greenroom.server.transport.connections import Listener
from greenroom.triton.check import print_safely
from greenroom.triton.repository.repository import model_index
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_actors.messages import Close

_DASHBOARD = "/dashboard"
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_LAST_REPLIES_SECONDS = 2  # After the grace, for the errors of what it cut short to be sent.

log = logging.getLogger("greenroom")


def serve(options: Namespace, load: Loader, dashboard: Callable[[Engine], ASGIApp] | None) -> None:
    """Run until a signal. `options` are the command's. Raises Error if it cannot start."""
    with asyncio.Runner(loop_factory=_loop_factory()) as runner:
        runner.run(ServerProcess(options, dashboard).run(load))


class ServerProcess:
    """An engine with an HTTP server and a gRPC server, on one loop."""

    def __init__(self, options: Namespace, dashboard: Callable[[Engine], ASGIApp] | None) -> None:
        self._options = options
        self._engine = Engine()
        names = [limit.name for limit in dataclasses.fields(ServerLimits)]
        self._shared: dict[str, Any] = {
            "api_key": options.api_key,
            "model_control": options.model_control,
            "shared_memory": options.allow_client_shm,
            "limits": ServerLimits(**{name: getattr(options, name) for name in names}),
        }
        self._app = InferenceApp(Frontend(self._engine, **self._shared))
        self._dashboard = dashboard and dashboard(self._engine)
        self._http_tls, self._grpc_tls = tls_context(options), tls_context(options)
        self._stop = asyncio.Event()
        self._serving = False

    async def run(self, load: Loader) -> None:
        """A signal while the models load cancels the loading."""
        loop, work = asyncio.get_running_loop(), asyncio.create_task(self._serve(load))

        def stop() -> None:
            if not self._serving:
                work.cancel()
            self._stop.set()

        with stop_on_signal(lambda: loop.call_soon_threadsafe(stop)):
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _serve(self, load: Loader) -> None:
        options = self._options
        with bind(options.host, options.http_port, "--http-port") as bound, ExitStack() as stack:
            if not options.no_grpc:
                if options.grpc_port == options.http_port != 0:
                    raise ConfigError("HTTP and gRPC need a port each. Change --grpc-port.")
                bind(options.host, options.grpc_port, "--grpc-port").close()
            metrics = None
            if (port := options.metrics_port) is not None:
                metrics = stack.enter_context(bind(options.host, port, "--metrics-port"))
            async with self._engine:
                await load(self._engine)
                # A request makes few cycles, and a collection stalls every request in hand.
                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
                listen(bound, "--http-port")
                if metrics is not None:
                    listen(metrics, "--metrics-port")
                await self._listen(bound, metrics)

    async def _listen(self, bound: socket.socket, metrics: socket.socket | None) -> None:
        options, timeout = self._options, self._options.grace + _LAST_REPLIES_SECONDS
        host, port = bound.getsockname()[:2]
        limits, app = self._shared["limits"], self._http_app(host)
        apps = {bound: app} | ({metrics: _only_metrics(app)} if metrics else {})
        http = {
            at: Listener(partial(AsgiSession, each, limits), limits) for at, each in apps.items()
        }
        async with AsyncExitStack() as grpc:
            grpc_port = None if options.no_grpc else await self._start_grpc(grpc, host, timeout)
            for at, listener in http.items():
                await listener.start(at, self._http_tls)
            await self._announce(host, port, grpc_port, metrics)
            self._serving = True
            await self._stop.wait()
            log.info("Draining, for %g s at most. Signal again to stop now.", options.grace)
            async with asyncio.TaskGroup() as tasks:
                closing = [listener.close(timeout) for listener in http.values()]
                await self._drain(*map(tasks.create_task, (*closing, grpc.aclose())))

    def _http_app(self, host: str) -> ASGIApp:
        options = self._options
        app: ASGIApp = self._app
        if origins := options.cors_origin:
            exposed = ["retry-after", "x-request-id"]
            app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=exposed)
        if self._dashboard is not None:
            app = _with_dashboard(app, self._dashboard, options.api_key)
        if options.allow_host or (options.api_key is None and is_loopback(host)):
            app = HostGuard(app, [options.host, *options.allow_host])
        app = _unavailable_when_cancelled(app)
        return RequestLog(app) if options.log_requests else app

    async def _drain(self, *servers: asyncio.Task[None]) -> None:
        """The engine closes last, since a request in hand may have more work to give it."""
        grace, registry = self._options.grace, self._engine.registry
        deadline = time.monotonic() + grace
        registry.drain()
        if (await asyncio.wait(servers, timeout=grace))[1]:
            late = f"The server is stopping. The request did not finish within {grace:g} s."
            for endpoint in registry.all_endpoints():
                if endpoint.requests.live:
                    endpoint.deliver(Close(late, at_once=True))
        await self._engine.aclose(max(deadline - time.monotonic(), 0))

    async def _start_grpc(self, stack: AsyncExitStack, host: str, grace: float) -> int:
        where = {"host": host, "port": self._options.grpc_port, "ssl": self._grpc_tls}
        server = grpc_server(self._engine, grace=grace, **where, **self._shared)
        try:
            return (await stack.enter_async_context(server)).port
        except OSError as error:
            raise ConfigError(str(error)) from None

    async def _announce(
        self, host: str, http_port: int, grpc_port: int | None, metrics: socket.socket | None
    ) -> None:
        if self._options.api_key is None and not is_loopback(host):
            log.warning("Anyone who can reach %s can use this server. Set --api-key.", host)
        scheme = "https" if self._http_tls else "http"
        lines, url = [], f"{scheme}://{authority(host, http_port)}"
        for entry in await model_index(self._engine):
            version = f" version {entry.version}" if entry.version else ""
            reason = f": {entry.reason}" if entry.reason else ""
            lines.append(f"{entry.state:<12}{entry.name}{version}{reason}")
        if self._dashboard is not None:
            lines.append(f"{'Dashboard':<12}{url}{_DASHBOARD}/")
        if metrics is not None:
            lines.append(f"{'Metrics':<12}{scheme}://{authority(host, metrics.getsockname()[1])}")
        if grpc_port is not None:
            lines.append(f"{'gRPC':<12}{authority(host, grpc_port)}")
        for line in *lines, f"{'HTTP':<12}{url}":
            print_safely(line, sys.stdout)
        sys.stdout.flush()


def _only_metrics(app: ASGIApp) -> ASGIApp:
    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = PlainTextResponse("This port serves only /metrics.", 404)
        await (app if scope["path"] == "/metrics" else refusal)(scope, receive, send)

    return answering


def _unavailable_when_cancelled(app: ASGIApp) -> ASGIApp:
    """What outlasts a shutdown is cancelled, and its client would hear nothing."""

    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            error = Unavailable("The server stopped before the request had finished.")
            with suppress(OSError):  # Its reply has begun, or is not read.
                async with asyncio.timeout(0):
                    await error_response(error, "", scope["path"])(scope, receive, send)
            raise

    return answering


def _with_dashboard(app: ASGIApp, dashboard: ASGIApp, api_key: str | None) -> ASGIApp:
    mount = Mount(_DASHBOARD, dashboard)

    async def both(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == _DASHBOARD:
            await RedirectResponse(f"{_DASHBOARD[1:]}/")(scope, receive, send)
        elif not path.startswith(f"{_DASHBOARD}/"):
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


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    if sys.platform == "win32":
        return None
    import uvloop

    return uvloop.new_event_loop
