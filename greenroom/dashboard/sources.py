"""Where the dashboard's answers come from: a live engine, or a saved trace."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import thread_time_ns
from typing import Any, TypeVar

from greenroom.api.engine import Engine
from greenroom.dashboard.reader import Reader
from greenroom.observe.tracefile.files import to_json
from greenroom.observe.tracefile.flatten import flatten
from greenroom.observe.tracefile.format import SavedTrace
from greenroom.observe.tracefile.revive import revive
from greenroom.observe.tracefile.snapshot import TRACE_OFF, EngineSnapshot, look
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_actors.endpoint.history import SECOND_NS
from greenroom_actors.registry import Registry

T = TypeVar("T")

API_VERSION = 1
MAX_POLLED_RECORDS = 32_768
REUSE_FACTOR = 100  # An answer serves for this many times what it took,
MAX_REUSE_NS = 5 * SECOND_NS  # and no longer than this.
CROSSING_SECONDS = 10


class Source(ABC):
    @abstractmethod
    async def answer(self, view: str, arguments: dict[str, Any]) -> bytes:
        """A view as JSON. Raises gr.Error."""

    @abstractmethod
    async def trace(self) -> SavedTrace: ...


class FileSource(Source):
    def __init__(self, trace: SavedTrace, name: str) -> None:
        self._trace, self._name = trace, name
        self._moment = snapshot = revive(trace)
        self._reader = Reader(lambda whole: snapshot)

    async def answer(self, view: str, arguments: dict[str, Any]) -> bytes:
        return _answer(self._reader, self._moment, view, arguments, self._name)

    async def trace(self) -> SavedTrace:
        return self._trace


class LiveSource(Source):
    """Pages that ask the same share an answer, which takes about a hundredth of the loop."""

    def __init__(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise ConfigError(f"dashboard_app takes a gr.Engine, not a {type(engine).__name__}.")
        self._engine = engine
        self._registry: Registry | None = None
        self._reader = Reader(self._look)
        self._answers: dict[str, tuple[int, dict[str, Any], bytes]] = {}

    async def answer(self, view: str, arguments: dict[str, Any]) -> bytes:
        return await self._on_its_loop(lambda: self._answer(view, arguments))

    async def trace(self) -> SavedTrace:
        snapshot = await self._on_its_loop(self._frozen)
        return await asyncio.to_thread(flatten, snapshot)

    def _look(self, whole: bool) -> EngineSnapshot:
        return look(self._engine.registry, None if whole else MAX_POLLED_RECORDS)

    def _frozen(self) -> EngineSnapshot:
        if not (snapshot := self._look(True)).capacity:
            raise ConfigError(TRACE_OFF)
        snapshot.freeze()
        return snapshot

    def _answer(self, view: str, arguments: dict[str, Any]) -> bytes:
        if (registry := self._engine.registry) is not self._registry:  # It has started again.
            self._registry, self._reader = registry, Reader(self._look)
            self._answers.clear()
        began_ns, snapshot = thread_time_ns(), self._look(False)
        until_ns, asked, answer = self._answers.get(view, (-1, {}, b""))
        if snapshot.now_ns >= until_ns or asked != arguments:
            answer = _answer(self._reader, snapshot, view, arguments, None)
            life_ns = min((thread_time_ns() - began_ns) * REUSE_FACTOR, MAX_REUSE_NS)
            self._answers[view] = snapshot.now_ns + life_ns, arguments, answer
        return answer

    async def _on_its_loop(self, read: Callable[[], T]) -> T:
        """The dashboard may be served from another thread, where reading would be a race."""
        registry = self._engine.registry
        supervisor = registry.supervisor
        if supervisor.stopped or supervisor.loop.is_closed():
            raise Unavailable("The engine has stopped.")

        async def checked() -> T:
            registry.check_loop()
            return read()

        if asyncio.get_running_loop() is supervisor.loop:
            return await checked()
        try:
            async with asyncio.timeout(CROSSING_SECONDS):
                crossing = asyncio.run_coroutine_threadsafe(checked(), supervisor.loop)
                return await asyncio.wrap_future(crossing)
        except TimeoutError:
            raise Unavailable(
                f"The engine's event loop has not answered for {CROSSING_SECONDS} s."
            ) from None


def _answer(
    reader: Reader, snapshot: EngineSnapshot, view: str, arguments: dict[str, Any], file: str | None
) -> bytes:
    about = {
        "version": API_VERSION,
        "run": snapshot.run,
        "file": file,
        "time": snapshot.unix_time,
        "tracing": bool(snapshot.capacity),
    }
    return to_json(about | getattr(reader, view)(snapshot, **arguments))
