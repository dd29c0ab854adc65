"""The engine: the public face of a set of models on one event loop."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload
from weakref import WeakValueDictionary

from greenroom.api.handle import Handle, Loadable
from greenroom.api.tensor import ModelHandle, TensorModel
from greenroom.observe.explain import Explanation, explain
from greenroom.observe.stats import EngineStats, engine_stats
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.checks import is_seconds, is_whole
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_actors.core.model import Model
from greenroom_actors.core.request import RequestId
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import TRACE_CAPACITY, Registry
from greenroom_actors.schedulers.definition import ModelDefinition

if TYPE_CHECKING:
    from greenroom.triton.repository.repository import Repository

H = TypeVar("H", bound=Handle)


class Engine:
    """Runs models on the event loop that starts it. Use `async with`, or `start` and `aclose`.

    `resources` gives the total of each named resource that rate limiters share. The trace, which
    `explain` reads, keeps the latest `trace_capacity` records; 0 turns it off.
    """

    def __init__(
        self, *, resources: Mapping[str, int] | None = None, trace_capacity: int = TRACE_CAPACITY
    ) -> None:
        self._resources = dict(resources or {})
        counts = [(name, count, 1) for name, count in self._resources.items()]
        for name, count, least in [*counts, ("trace_capacity", trace_capacity, 0)]:
            if not is_whole(count, least):
                raise ConfigError(f"{name} must be a whole number, {least} or more, not {count!r}.")
        self._trace_capacity = trace_capacity
        self._registry: Registry | None = None
        self._handles: dict[Endpoint, Handle] = {}
        self._handle_types: dict[str, type[Handle]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.repositories: list[Repository] = []

    async def start(self) -> None:
        """Start on the running loop. A closed engine may start again, with no models."""
        if self._registry is not None and not self._registry.supervisor.stopped:
            self.running()
            return
        self._registry = Registry(self._resources, self._trace_capacity)
        self._handles.clear()
        self.repositories.clear()

    async def aclose(self, grace: float = 30) -> None:
        """Refuse new work and finish the rest. After `grace` seconds it fails with Unavailable.

        Cancelling this call stops the engine at once.
        """
        _check_grace(grace)
        if (registry := self._registry) is not None and not registry.supervisor.stopped:
            registry.check_loop()
            await registry.close(grace)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
            await self.aclose(grace=0)
        else:
            await self.aclose()

    @overload
    async def load(
        self,
        name: str,
        model: Loadable[H],
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> H: ...

    @overload
    async def load(
        self,
        name: str,
        model: Model | Callable[[Batch], Any] | ModelConfig,
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> ModelHandle: ...

    async def load(
        self,
        name: str,
        model: Any,
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> Any:
        """Load and warm up a model, then serve it. Raises ConfigError or ModelError.

        If that name and version (by default the highest loaded, or 1) is already serving, the new
        model is swapped in: handles stay valid and no request is lost. A failed or cancelled load
        leaves the old model serving. An ensemble is loaded from its config alone.
        """
        self.running()
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A model's name must be a string that is not empty, not {name!r}.")
        if version is not None and not is_whole(version, 1):
            raise ConfigError(f"version must be a whole number, 1 or more, not {version!r}.")
        source = model if isinstance(model, Loadable) else TensorModel(model)
        self._check_same_kind(name, source.handle_type)
        definition = await source.define(name, config)
        handle = await self.install(name, version, definition, source.handle_type)
        source.on_load(self.registry.find(name, handle.version), definition)
        return handle

    async def load_repository(
        self, path: str | os.PathLike[str], *, models: Iterable[str] | None = None
    ) -> Repository:
        """Load every model of a Triton model repository, or only those in `models`.

        A model that fails is logged and put in the result's `errors`, and the others still load.
        Raises ConfigError for a path that is not a repository, or `models` that are not in it.
        """
        from greenroom.triton.repository.repository import open_repository

        return await open_repository(self, path, models)

    async def unload(self, name: str, version: int | None = None, *, grace: float = 30) -> None:
        """Stop serving one version, or all. Work in hand has `grace` seconds to finish."""
        _check_grace(grace)
        registry = self.running()
        registry.find(name, version)
        endpoints = [
            registry.find(name, v) for v in ([version] if version else registry.versions(name))
        ]
        for endpoint in endpoints:
            self._handles.pop(endpoint, None)
        await registry.unload(endpoints, grace)

    def __getitem__(self, key: str | tuple[str, int]) -> Any:
        """The handle that `load` returned. `engine[name]` is the highest version."""
        return self.handle(*key) if isinstance(key, tuple) else self.handle(key)

    def __contains__(self, name: object) -> bool:
        return self._registry is not None and any(name == n for n, _ in self._registry.endpoints)

    def stats(self) -> EngineStats:
        """A snapshot of every model and actor."""
        return engine_stats(self._registry)

    def explain(self, request_id: RequestId) -> Explanation:
        """A live or recent request's waits, with their reasons. It prints as plain words.

        Raises InvalidRequest (also a KeyError) for an id that the trace does not hold.
        """
        return explain(self.registry, request_id)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the trace to a file for `greenroom trace` and `greenroom tune`. It has no payloads.

        Call it on the engine's loop, before the engine closes.
        """
        from greenroom.observe import tracefile

        tracefile.save(tracefile.capture(self.running()), path)

    # The rest is for greenroom's own servers, repositories and dashboard.

    @property
    def started(self) -> bool:
        return self._registry is not None

    @property
    def registry(self) -> Registry:
        """That of the latest start, even if the engine has closed since."""
        if self._registry is None:
            raise Unavailable(
                "The engine has not started. Use `async with gr.Engine() as engine`, or "
                "`await engine.start()`."
            )
        return self._registry

    def running(self) -> Registry:
        """The registry, if the engine takes work and this is its loop."""
        if (registry := self.registry).closing:
            raise Unavailable("The engine is stopping, or has stopped.")
        registry.check_loop()
        return registry

    def handle(self, name: str, version: int | None = None) -> Handle:
        """A loaded model's handle, of whatever kind."""
        endpoint = self.registry.find(name, version)
        if (handle := self._handles.get(endpoint)) is None:
            handle = self._handles[endpoint] = self._handle_types[name](endpoint, self.registry)
        return handle

    async def install(
        self,
        name: str,
        version: int | None,
        definition: ModelDefinition,
        handle_type: type[Handle] = ModelHandle,
    ) -> Handle:
        """Serve a definition that is ready made."""
        registry = self.running()
        async with self._locks.setdefault(name, asyncio.Lock()):
            self._check_same_kind(name, handle_type)
            self._handle_types[name] = handle_type
            endpoint = await registry.load(name, version, definition)
        return self.handle(name, endpoint.version)

    def _check_same_kind(self, name: str, handle_type: type[Handle]) -> None:
        serving = self._handle_types.get(name, handle_type)
        if serving is not handle_type and name in self:
            raise ConfigError(
                f"Models of two kinds cannot share the name {name!r}: its callers hold a "
                f"{serving.__name__}, and this one needs a {handle_type.__name__}. Unload it "
                "first, or choose another name."
            )


def _check_grace(grace: float) -> None:
    if not is_seconds(grace):
        raise ConfigError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
