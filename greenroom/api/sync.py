"""`.sync`: the calls of the engine and its handles, for threads that block.

A blocking call runs the async one as a task on the engine's loop and waits for it, so calls from
any number of threads meet in the same queues. A handle gets its blocking form by listing its calls:

    class SyncLLMHandle(SyncHandle[LLMHandle]):
        generate = blocking(LLMHandle.generate)
        stream = blocking_stream(LLMHandle.stream)
"""

import asyncio
import time
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from greenroom.api.loops import call_blocking
from greenroom_actors.core.errors import Error, Unavailable

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Target_co = TypeVar("Target_co", covariant=True)

_FEED_ITEMS = 64
_FEED_SECONDS = 0.002  # A slow source's items are sent as they come.


class Sync(Generic[Target_co]):
    """The blocking form of an object that lives on an event loop."""

    def __init__(self, target: Target_co, find_loop: Callable[[], AbstractEventLoop]) -> None:
        self._target = target
        self._find_loop = find_loop

    def run(self, call: Callable[[Target_co], Any]) -> Any:
        """Call `call(target)` on the loop, and wait for its result."""
        return call_blocking(self._find_loop(), partial(call, self._target))

    def __repr__(self) -> str:
        return f"{self._target!r}.sync"


class BlockingMap(Protocol[T_co]):
    @overload
    def __call__(
        self, items: Iterable[Any], /, *, return_exceptions: Literal[False] = False, **options: Any
    ) -> Generator[T_co, None, None]: ...
    @overload
    def __call__(
        self, items: Iterable[Any], /, *, return_exceptions: bool, **options: Any
    ) -> Generator[T_co | Error, None, None]: ...


def blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an `async def` method."""
    return cast("Callable[Concatenate[Any, P], T]", blocking_plain(method))


def blocking_plain(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """The same for a plain method that must run on the loop."""

    @wraps(method)
    def call(self: Sync[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self.run(lambda target: method(target, *args, **kwargs))

    return call


def blocking_stream(
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[AsyncIterator[T]]],
) -> Callable[Concatenate[Any, P], AbstractContextManager[Iterator[T]]]:
    """The blocking form of a method whose `async with` gives a stream."""

    @contextmanager
    @wraps(method)
    def call(self: Sync[Any], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Iterator[T]]:
        with entered(self, lambda target: method(target, *args, **kwargs)) as (loop, stream):
            yield _read(loop, stream)

    return call


def blocking_map(method: Callable[..., AsyncIterator[T]]) -> BlockingMap[T]:
    """The blocking form of a `map`. Its items are read on the caller's thread."""

    @wraps(method)
    def call(self: Sync[Any], items: Iterable[Any], /, **options: Any) -> Generator[T, None, None]:
        def start(target: Any) -> _Pump:
            return _Pump(lambda fed: method(target, fed, **options))

        source = iter(items)
        with entered(self, start) as (loop, pump):
            while not pump.finished:
                fed = _take(source) if pump.hungry else []
                yield from call_blocking(loop, partial(pump.exchange, fed))

    return cast(BlockingMap[T], call)


@contextmanager
def entered(
    sync: Sync[Any], make: Callable[[Any], AbstractAsyncContextManager[T]]
) -> Iterator[tuple[AbstractEventLoop, T]]:
    """Hold an `async with` block open on the loop. Gives that loop, and the block's value."""

    async def enter(target: Any) -> Any:
        block = make(target)
        return asyncio.get_running_loop(), block, await block.__aenter__()

    def leave(error: BaseException | None) -> None:
        exc_info = None if error is None else type(error), error, None
        if asyncio._get_running_loop() is loop:  # The garbage collector may run on any thread.
            asyncio.ensure_future(block.__aexit__(*exc_info))  # noqa: RUF006 - it ends at once
            return
        with suppress(Unavailable):  # With the loop gone, nothing is left to release.
            call_blocking(loop, partial(block.__aexit__, *exc_info))

    loop, block, value = sync.run(enter)
    try:
        yield loop, value
    except BaseException as error:
        leave(RuntimeError(f"The blocking caller left with {type(error).__name__}."))
        raise
    leave(None)


def _read(loop: AbstractEventLoop, stream: AsyncIterator[T]) -> Iterator[T]:
    end = object()
    while (value := call_blocking(loop, lambda: anext(stream, end))) is not end:
        yield value


def _take(source: Iterator[Any]) -> list[Any]:
    """The source's next few items. An `_End` follows the last."""
    items, deadline = [], time.monotonic() + _FEED_SECONDS
    try:
        for item in source:
            items.append(item)
            if len(items) == _FEED_ITEMS or time.monotonic() > deadline:
                return items
    except Exception as error:
        return [*items, _End(error)]
    return [*items, _End(None)]


class _End:
    def __init__(self, error: Exception | None) -> None:
        self.error = error


class _Pump:
    """Runs a `map` on the loop for a thread, which trades items for results many at a time."""

    def __init__(self, start: Callable[[AsyncIterator[Any]], AsyncIterator[Any]]) -> None:
        self.hungry = True  # The map is waiting for an item.
        self.finished = False
        self._items: deque[Any] = deque()
        self._results: list[Any] = []
        self._fed, self._changed = asyncio.Event(), asyncio.Event()
        self._map = start(self._source())

    async def __aenter__(self) -> "_Pump":
        self._task = asyncio.create_task(self._collect())
        self._task.add_done_callback(lambda _: self._changed.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def exchange(self, items: list[Any]) -> list[Any]:
        """Wait until there are results, or the map wants more. An error follows the results."""
        if items:
            self._items.extend(items)
            self.hungry = False
            self._fed.set()
        while not (self._results or self.hungry or self._task.done()):
            self._changed.clear()
            await self._changed.wait()
        results, self._results = self._results, []
        if not results and self._task.done():
            self.finished = True
            self._task.result()
        return results

    async def _collect(self) -> None:
        async for result in self._map:
            self._results.append(result)
            self._changed.set()

    async def _source(self) -> AsyncIterator[Any]:
        while True:
            while not self._items:
                self.hungry = True
                self._changed.set()
                self._fed.clear()
                await self._fed.wait()
            if isinstance(item := self._items.popleft(), _End):
                if item.error is not None:
                    raise item.error
                return
            yield item
