"""Loads the models, serves them until a signal comes, and drains."""

import asyncio
import dataclasses
import ipaddress
import logging
import math
import os
import signal
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from greenroom.api.engine import Engine
from greenroom.cli.commands.serve import KEY_VARIABLE
from greenroom.server.entry import grpc_server, inference_app
from greenroom.server.limits import ServerLimits
from greenroom.server.run.sources import Loader, choose_loader
from greenroom.triton.check import print_safely
from greenroom.triton.repository.control import model_index
from greenroom_actors.core.errors import ConfigError, Error, ModelError
from greenroom_runtime.extras import require

_LAST_REPLIES_SECONDS = 2  # After the grace, for the errors of what it cut short to be sent.

log = logging.getLogger("greenroom")


def serve(options: Namespace) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(options.log_level.upper())
    try:
        load = choose_loader(options)
        for module in "uvicorn", "starlette", "httptools":
            require(module, extra="http", needed_for="greenroom serve")
        if not options.no_grpc:
            require("grpc", extra="grpc", needed_for="greenroom serve, without --no-grpc,")
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            runner.run(_Server(options).run(load))
    except Error as error:
        if isinstance(error, ModelError) and error.__cause__:
            log.error("The model did not load", exc_info=error.__cause__)
        print_safely(str(error), sys.stderr)
        return 1
    return 0


class _Server:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._engine = Engine()
        names = [limit.name for limit in dataclasses.fields(ServerLimits)]
        self._shared: dict[str, Any] = {
            "api_key": os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key,
            "model_control": options.model_control,
            "limits": ServerLimits(**{name: getattr(options, name) for name in names}),
        }
        self._stop = asyncio.Event()
        self._serving = False

    async def run(self, load: Loader) -> None:
        """A signal while loading, or a second one while draining, stops it at once."""
        loop, work = asyncio.get_running_loop(), asyncio.create_task(self._serve(load))

        def stop() -> None:
            if self._stop.is_set() or not self._serving:
                work.cancel()
            self._stop.set()

        for number in signal.SIGTERM, signal.SIGINT:
            try:
                loop.add_signal_handler(number, stop)
            except NotImplementedError:  # Windows.
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _serve(self, load: Loader) -> None:
        from greenroom.server.run.listeners import claim_port

        options, app = self._options, inference_app(self._engine, **self._shared)
        with claim_port(options.host, options.http_port, "--http-port") as claimed:
            if not options.no_grpc:
                if options.grpc_port == options.http_port != 0:
                    raise ConfigError("HTTP and gRPC need a port each. Change --grpc-port.")
                claim_port(options.host, options.grpc_port, "--grpc-port").close()
            async with self._engine:
                await load(self._engine)
                await self._listen(app, claimed)

    def _with_dashboard(self, app: Any, host: str) -> Any:
        if not self._options.dashboard:
            return app
        from greenroom.dashboard import dashboard_app
        from greenroom.server.run.listeners import with_dashboard

        dashboard = dashboard_app(self._engine)
        return with_dashboard(app, dashboard, self._shared["api_key"], host)

    async def _listen(self, app: Any, claimed: socket.socket) -> None:
        import uvicorn

        from greenroom.server.run.listeners import HttpServer, port_error, refusing_when_cut_short
        from greenroom.server.run.rehearsal import http_protocol

        options, patience = self._options, self._options.grace + _LAST_REPLIES_SECONDS
        host, port = claimed.getsockname()[:2]
        try:
            claimed.listen(socket.SOMAXCONN)
        except OSError as error:  # Another server took it while the models loaded.
            raise port_error(error, host, port, "--http-port") from None
        settings = uvicorn.Config(
            refusing_when_cut_short(self._with_dashboard(app, host)),
            http=await http_protocol(app.shortcut),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_graceful_shutdown=math.ceil(patience),
        )
        async with AsyncExitStack() as grpc:
            grpc_port = None if options.no_grpc else await self._start_grpc(grpc, host, patience)
            await self._announce(host, port, grpc_port)
            self._serving = True
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task((http := HttpServer(settings)).serve([claimed]))
                await self._stop.wait()
                log.info("Draining, for %g s at most. Signal again to stop now.", options.grace)
                http.should_exit = True
                await self._drain(serving, tasks.create_task(grpc.aclose()))

    async def _drain(self, *servers: asyncio.Task[None]) -> None:
        """The engine closes last, since a request in hand may have more work to give it."""
        grace, registry = self._options.grace, self._engine.registry
        deadline = time.monotonic() + grace
        for endpoint in registry.all_endpoints():
            endpoint.scheduler.drain()  # From here on, no batch waits to fill.
        if (await asyncio.wait(servers, timeout=grace))[1]:
            late = f"The server is stopping. The request did not finish within {grace:g} s."
            for endpoint in registry.all_endpoints():
                if endpoint.live:
                    endpoint.shut_down(late)
        await self._engine.aclose(max(deadline - time.monotonic(), 0))

    async def _start_grpc(self, stack: AsyncExitStack, host: str, grace: float) -> int:
        server = grpc_server(
            self._engine, host=host, port=self._options.grpc_port, grace=grace, **self._shared
        )
        try:
            return (await stack.enter_async_context(server)).port
        except OSError as error:
            raise ConfigError(str(error)) from None

    async def _announce(self, host: str, http_port: int, grpc_port: int | None) -> None:
        if self._shared["api_key"] is None and not ipaddress.ip_address(host).is_loopback:
            log.warning("Anyone who can reach %s can use this server. Set --api-key.", host)
        host = f"[{host}]" if ":" in host else host
        lines = []
        for entry in await model_index(self._engine):
            version = f" version {entry.version}" if entry.version else ""
            reason = f": {entry.reason}" if entry.reason else ""
            lines.append(f"{entry.state:<12}{entry.name}{version}{reason}")
        if self._options.dashboard:
            lines.append(f"{'Dashboard':<12}http://{host}:{http_port}/dashboard/")
        if grpc_port is not None:
            lines.append(f"{'gRPC':<12}{host}:{grpc_port}")
        for line in *lines, f"{'HTTP':<12}http://{host}:{http_port}":
            print_safely(line, sys.stdout)
        sys.stdout.flush()


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    if sys.platform == "win32":
        return None
    import uvloop

    return uvloop.new_event_loop
