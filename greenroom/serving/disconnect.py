"""Cancels a request's work when its HTTP client goes away."""

import asyncio
from types import TracebackType

from starlette.requests import ClientDisconnect
from starlette.types import Receive

# Watching takes a task, which costs more than a quick call does. So only slower calls get one.
WATCH_AFTER_SECONDS = 0.02


class CancelOnDisconnect:
    """A `with` block that a disconnect cancels, and that then raises ClientDisconnect.

    Enter it once the body has been read. It waits on `receive`, since the polling of
    `Request.is_disconnected` sees nothing behind a BaseHTTPMiddleware.
    """

    __slots__ = ("_gone", "_receive", "_task", "_watcher")

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._gone = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None
        self._watcher = task.get_loop().call_later(WATCH_AFTER_SECONDS, self._begin)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        watcher, self._watcher = self._watcher, None
        assert watcher is not None
        watcher.cancel()
        if self._gone and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise ClientDisconnect from None

    def _begin(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            await asyncio.sleep(0)
        if self._watcher is not None:  # A middleware's task group can swallow our cancellation.
            self._gone = True
            self._task.cancel()
