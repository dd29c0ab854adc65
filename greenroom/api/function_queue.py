"""Where a `@batched` function's calls go: an engine that adopted it, or a private one."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

from msgspec import Struct

from greenroom_actors.collector.items import ANY_ITEM, ItemCollector, ItemValidator
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Unavailable
from greenroom_actors.core.model import FunctionModel
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import TRACE_CAPACITY, Registry
from greenroom_actors.schedulers.definition import ModelDefinition

# Each loop's private engine, which ends when the loop cancels its tasks.
_private: dict[asyncio.AbstractEventLoop, Registry] = {}
_inherited: list[Registry] = []
_lock = threading.Lock()


class Settings(Struct, frozen=True):
    config: ModelConfig
    cost: Callable[[Any], float] | None


class _NotStarted:
    """Stands in for an endpoint, so that calls need no test of their own for the first use."""

    @property
    def scheduler(self) -> NoReturn:
        raise Unavailable("The function has not started.")


class FunctionQueue:
    def __init__(self, name: str, function: Callable[[Any], Any], settings: Settings) -> None:
        self.name = name
        self.endpoint = cast(Endpoint, _NotStarted())  # The one that was used last.
        self._function = function
        self._settings = settings
        self._endpoints: dict[asyncio.AbstractEventLoop, Endpoint] = {}
        weakref.finalize(self, _discard_all, self._endpoints).atexit = False

    def definition(self) -> ModelDefinition:
        name, (config, cost) = self.name, (self._settings.config, self._settings.cost)
        model = FunctionModel(self._function)
        return ModelDefinition(
            model, config, ItemValidator(cost) if cost else ANY_ITEM, lambda *_: ItemCollector(name)
        )

    def endpoint_for_this_loop(self) -> Endpoint:
        loop = asyncio.get_running_loop()
        with _lock:
            endpoint = self._endpoints.get(loop)
            if endpoint is None or endpoint.stopped:
                for old in [old for old in self._endpoints if old.is_closed()]:
                    del self._endpoints[old]
                endpoint = _private_engine(loop).load_now(self.name, self.definition())
                self._endpoints[loop] = endpoint
        self.endpoint = endpoint
        return endpoint

    def adopt(self, endpoint: Endpoint) -> None:
        loop = endpoint.supervisor.loop
        with _lock:
            before, self._endpoints[loop] = self._endpoints.get(loop), endpoint
        self.endpoint = endpoint
        if before is not None:
            _discard(before)


def _private_engine(loop: asyncio.AbstractEventLoop) -> Registry:
    for old in [old for old in _private if old.is_closed()]:
        _private.pop(old).supervisor.stop()
    if (registry := _private.get(loop)) is None or registry.closing:
        registry = _private[loop] = Registry({}, TRACE_CAPACITY)
    return registry


def _discard(endpoint: Endpoint) -> None:
    registry = _private.get(endpoint.supervisor.loop)
    if registry is not None and registry.supervisor is endpoint.supervisor:
        try:
            endpoint.supervisor.loop.call_soon_threadsafe(registry.discard, endpoint)
        except RuntimeError:  # The loop is closed.
            pass


def _discard_all(endpoints: dict[asyncio.AbstractEventLoop, Endpoint]) -> None:
    for endpoint in list(endpoints.values()):
        _discard(endpoint)


def _after_fork() -> None:
    # The child shares the parent's timers and selectors, so it must neither use nor close them.
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_private.values())
    _private.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
