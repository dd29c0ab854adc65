"""Cancels a request's work when its client goes away, or stalls."""

import asyncio
from types import TracebackType
from typing import TYPE_CHECKING

from greenroom.server.errors import ClientGone

if TYPE_CHECKING:
    from starlette.types import Receive

# Watching takes a task, which costs more than a quick call does. So only slower calls get one.
WATCH_AFTER_SECONDS = 0.05
# Even a timer is too dear, so the blocks that are entered within this time share one.
_SHARING_SECONDS = 0.01

_entering: dict[asyncio.AbstractEventLoop, set["Interruptible"]] = {}


class Interruptible:
    """A `with` block that is cancelled if `until` returns, and that then raises `error`."""

    error: type[Exception] | Exception
    _watcher: asyncio.Task[None] | None = None
    _interrupted = False

    def __enter__(self) -> None:
        self._task = asyncio.current_task(loop := asyncio.get_running_loop())
        if (group := _entering.get(loop)) is None:
            group = _open_group(loop)
        self._group = group
        group.add(self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._group.remove(self)
        if self._watcher is None or self._task is None:
            return
        self._watcher.cancel()
        self._watcher = None
        if self._interrupted and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise self.error from None

    def start_watching(self, loop: asyncio.AbstractEventLoop) -> None:
        self._watcher = loop.create_task(self._watch())

    async def until(self) -> None:
        raise NotImplementedError

    async def _watch(self) -> None:
        await self.until()
        # A middleware's task group can swallow the watcher's cancellation.
        if self._watcher is not None and self._task is not None:
            self._interrupted = True
            self._task.cancel()


class CancelOnDisconnect(Interruptible):
    """A `with` block that a disconnect cancels, and that then raises ClientGone.

    Enter it once the body has been read. It waits on `receive`, since the polling of
    `Request.is_disconnected` sees nothing behind a BaseHTTPMiddleware.
    """

    error = ClientGone

    def __init__(self, receive: "Receive") -> None:
        self._receive = receive

    async def until(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            await asyncio.sleep(0)


class RoughTimeout(Interruptible):
    """As `asyncio.timeout`, but cheaper, and up to a twentieth of a second late."""

    error = TimeoutError

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    async def until(self) -> None:
        await asyncio.sleep(self._seconds - WATCH_AFTER_SECONDS + _SHARING_SECONDS)


def _open_group(loop: asyncio.AbstractEventLoop) -> set[Interruptible]:
    def watch_the_rest() -> None:
        for block in group:
            block.start_watching(loop)

    def close() -> None:
        del _entering[loop]
        loop.call_later(WATCH_AFTER_SECONDS - _SHARING_SECONDS, watch_the_rest)

    for other in list(_entering):
        if other.is_closed():
            _entering.pop(other, None)
    group: set[Interruptible] = set()
    _entering[loop] = group
    loop.call_later(_SHARING_SECONDS, close)
    return group
