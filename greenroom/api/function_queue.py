"""A `@batched` function's one queue in the process, and the event loop that it is on.

An engine that has loaded the function holds the queue. Otherwise a private registry does, on the
loop of the first caller, where a call costs least. Once another thread calls too, the queue moves
to a loop that the process shares, since a caller's loop may end or block at any time.
"""

import asyncio
import os
import threading
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from greenroom.api.instance_limit import InstanceLimit, LimitedCollector
from greenroom.api.loops import LoopStopped, LoopThread, call_on_loop, keep_inherited
from greenroom_actors.collector.items import ANY_ITEM, ItemCollector, ItemValidator
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.model import FunctionModel, is_async
from greenroom_actors.core.request import Options
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import TRACE_CAPACITY, Registry
from greenroom_actors.schedulers.definition import ModelDefinition

_lock = threading.Lock()
_queues: "weakref.WeakSet[FunctionQueue]" = weakref.WeakSet()
_private: dict[AbstractEventLoop, Registry] = {}  # Each ends when its loop cancels its tasks.
_shared: LoopThread | None = None


class FunctionSettings(Struct, frozen=True):
    config: ModelConfig
    cost: Callable[[Any], float] | None


class _OwnedFunction(FunctionModel):
    """A method's object lives for as long as an engine serves it."""

    def __init__(self, function: Callable[[Any], Any], owner: object) -> None:
        super().__init__(function)
        self._owner = owner


class _EngineLoad:
    """One load of the function in an engine. A swap puts another at the same endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        # Weak, or a decorator would keep alive each object whose method was ever loaded.
        self._endpoint = weakref.ref(endpoint)
        self._name = endpoint.scheduler.name
        self.leaving = False  # It may be replaced at any moment, so each call has to ask.

    def endpoint(self) -> Endpoint | None:
        """None once the endpoint has stopped, or serves another load."""
        endpoint = self._endpoint()
        if endpoint is None or endpoint.stopped or endpoint.scheduler.name != self._name:
            return None
        return endpoint


class FunctionQueue:
    def __init__(
        self, name: str, function: Callable[[Any], Any], settings: FunctionSettings
    ) -> None:
        self.name = name
        self.config = settings.config
        self.endpoint: Endpoint | None = None  # Takes calls from its own loop, unless stopped.
        self._function = function
        self._is_async = is_async(function)
        self._cost = settings.cost
        self._limit = InstanceLimit(
            self.config.instance_group[0].count, self.config.execution_timeout
        )
        self._loads: list[_EngineLoad] = []
        self._loop: AbstractEventLoop | None = None  # The queue's, while no engine holds it.
        self._on_main_thread = False
        self._endpoints: list[Endpoint] = []  # The private one, if it has started.
        weakref.finalize(self, _discard, self._endpoints).atexit = False
        _queues.add(self)

    def definition(self, owner: object = None) -> ModelDefinition:
        name, function, limit = self.name, self._function, self._limit
        validator = ItemValidator(self._cost) if self._cost else ANY_ITEM
        if self.config.instance_group[0].placement is not None:  # Each worker has its own copy.
            model = _OwnedFunction(function, owner)
            return ModelDefinition(model, self.config, validator, lambda *_: ItemCollector(name))
        model = _OwnedFunction(limit.around(function) if self._is_async else function, owner)
        return ModelDefinition(
            model, self.config, validator, lambda *_: LimitedCollector(name, limit)
        )

    def adopt(self, endpoint: Endpoint) -> None:
        """Send calls to an engine's endpoint, for as long as it serves this function."""
        with _lock:
            self._loads = [load for load in self._loads if load.endpoint() not in (None, endpoint)]
            self._loads.append(_EngineLoad(endpoint))
            self._move(None)

    def expect_removal(self, endpoint: Endpoint) -> None:
        with _lock:
            self.endpoint = None
            for load in self._loads:
                load.leaving |= load.endpoint() is endpoint

    async def call(self, item: Any, options: Options | None) -> Any:
        """One call, from any loop."""
        while (endpoint := self.endpoint_here()) is None:
            loop = self.find_loop(asyncio.get_running_loop())
            try:
                return await call_on_loop(loop, partial(self.call, item, options))
            except LoopStopped:
                if not self.config.isolate_failures:  # Which says that no item may run twice.
                    raise
        request = endpoint.scheduler.submit(item, options)
        try:
            return await request.reply  # type: ignore[misc]
        except BaseException:
            endpoint.cancel(request)
            raise

    def endpoint_here(self) -> Endpoint | None:
        """The endpoint on the running loop, started if need be. None if the queue is elsewhere."""
        loop, found = asyncio.get_running_loop(), self.endpoint
        if found is not None and found.supervisor.loop is loop and not found.stopped:
            return found
        with _lock:
            if (found := self._engine_endpoint(loop)) is not None:
                self._move(None)
            elif self._private_loop(loop) is loop:
                if not self._endpoints or self._endpoints[0].stopped:
                    started = _private_registry(loop).load_now(self.name, self.definition())
                    self._endpoints[:] = [started]
                found = self._endpoints[0]
            if found is None or found.supervisor.loop is not loop:
                return None
            shared = _shared is not None and loop is _shared.loop  # No caller is on that loop.
            if not shared and not any(x.leaving and x.endpoint() is found for x in self._loads):
                self.endpoint = found
            return found

    def find_loop(self, caller: AbstractEventLoop | None) -> AbstractEventLoop:
        """The loop that takes a call from this one, or from a thread that has none."""
        with _lock:
            if (endpoint := self._engine_endpoint(caller)) is not None:
                return endpoint.supervisor.loop
            return self._private_loop(caller)

    @property
    def is_loaded(self) -> bool:
        return self._engine_endpoint(None) is not None

    def reset_after_fork(self) -> None:
        self.endpoint, self._loads, self._loop = None, [], None
        self._endpoints.clear()
        self._limit.reset()

    def _engine_endpoint(self, caller: AbstractEventLoop | None) -> Endpoint | None:
        """One that is draining still counts, and refuses the call, if there is no other."""
        serving = [
            endpoint
            for load in self._loads
            if (endpoint := load.endpoint()) and endpoint.supervisor.loop.is_running()
        ]
        return min(
            serving, key=lambda e: (bool(e.closed), e.supervisor.loop is not caller), default=None
        )

    def _private_loop(self, caller: AbstractEventLoop | None) -> AbstractEventLoop:
        loop = self._loop
        if loop is None or not loop.is_running():
            loop = caller or _shared_loop()
        # An `async def` may use objects of its service's loop, so it stays with that loop.
        elif loop is not caller and not (self._is_async and (self._on_main_thread or not caller)):
            loop = _shared_loop()
        if loop is not self._loop:
            self._move(loop)
            self._on_main_thread = threading.current_thread() is threading.main_thread()
        return loop

    def _move(self, loop: AbstractEventLoop | None) -> None:
        self.endpoint, self._loop = None, loop
        _discard(self._endpoints)


def _shared_loop() -> AbstractEventLoop:
    global _shared
    if _shared is None or not _shared.loop.is_running():
        _shared = LoopThread("greenroom shared loop")
    return _shared.loop


def _private_registry(loop: AbstractEventLoop) -> Registry:
    for old in [old for old in _private if old.is_closed()]:
        _private.pop(old).supervisor.stop()
    if (registry := _private.get(loop)) is None or registry.closing:
        registry = _private[loop] = Registry({}, TRACE_CAPACITY)
    return registry


def _discard(endpoints: list[Endpoint]) -> None:
    """Unload private endpoints, once they have answered the calls that they hold."""
    while endpoints:
        supervisor = (endpoint := endpoints.pop()).supervisor
        if (registry := _private.get(supervisor.loop)) and registry.supervisor is supervisor:
            with suppress(RuntimeError):  # The loop is closed.
                supervisor.loop.call_soon_threadsafe(registry.discard, endpoint)


def _after_fork() -> None:
    global _lock, _shared
    _lock, _shared = threading.Lock(), None
    keep_inherited(*_private.values())
    _private.clear()
    for queue in _queues:
        queue.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
