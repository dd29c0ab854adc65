"""Real servers on free loopback ports, on the test's own event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager, contextmanager

import httpx
import uvicorn

from greenroom.server import inference_app
from support import until


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def listening(app, **settings):
    """Gives the "host:port" at which uvicorn serves an ASGI app."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5, **settings)
        server = _Server(config)
        running = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or running.done())
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


def direct(engine, **options):
    """An httpx client that calls an engine's app with no socket between."""
    transport = httpx.ASGITransport(inference_app(engine, **options))
    return httpx.AsyncClient(transport=transport, base_url="http://test")
