"""The engine: the public face of a set of models on one event loop."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar, overload

from greenroom.api.handle import Handle, Loadable
from greenroom.api.loaded import Load, LoadedModels
from greenroom.api.loops import LoopThread, call_blocking, keep_inherited
from greenroom.api.sync import Sync, blocking, blocking_plain
from greenroom.api.tensor import ModelHandle, SyncModelHandle, TensorModel
from greenroom.observe.custom_metrics import CustomMetrics
from greenroom.observe.explain import Explanation, explain
from greenroom.observe.multiprocess import publish_metrics
from greenroom.observe.prometheus import EngineCollector
from greenroom.observe.stats import EngineStats, engine_stats
from greenroom.triton.repository.repository import Repository, open_repository
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.checks import is_seconds, is_whole
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError, Error, Unavailable, WrongLoop
from greenroom_actors.core.model import Model
from greenroom_actors.core.request import RequestId
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import TRACE_CAPACITY, Registry
from greenroom_actors.schedulers.definition import ModelDefinition

H = TypeVar("H", bound=Handle)
S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)

_JOIN_SECONDS = 1.0  # For a loop's thread, once its engine has closed.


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
        self._models: LoadedModels | None = None
        self._process = os.getpid()  # The one in which it started.
        self._sync = SyncEngine(self)
        self.repositories: list[Repository] = []
        self.custom_metrics = CustomMetrics()

    @property
    def sync(self) -> SyncEngine:
        """The same calls, blocking, for any thread but the loop's own.

        `with engine.sync` starts the engine on a thread and a loop of its own.
        """
        return self._sync

    async def start(self) -> None:
        """Start on the running loop. A closed engine may start again, with no models."""
        if self.active:
            self.running()
            return
        self._models = self._new_models()
        self.repositories.clear()
        self._process = os.getpid()

    async def aclose(self, grace: float = 30) -> None:
        """Refuse new work and finish the rest. After `grace` seconds it fails with Unavailable.

        Cancelling this call stops the engine at once.
        """
        _check_grace(grace)
        if self.active:
            models = self._started()
            models.registry.check_loop()
            try:
                await models.registry.close(grace)
            finally:
                models.clear()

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
        self._started().check_kind(name, source.handle_type)
        definition = await source.define(name, config)
        return await self.install(name, version, definition, source)

    async def load_repository(
        self, path: str | os.PathLike[str], *, models: Iterable[str] | None = None
    ) -> Repository:
        """Load every model of a Triton model repository, or only those in `models`.

        A model that fails is logged and put in the result's `errors`, and the others still load.
        Raises ConfigError for a path that is not a repository, or `models` that are not in it.
        """
        return await open_repository(self, path, models)

    async def unload(self, name: str, version: int | None = None, *, grace: float = 30) -> None:
        """Stop serving one version, or all. Work in hand has `grace` seconds to finish."""
        _check_grace(grace)
        self.running()
        await self._started().unload(name, version, grace)

    def __getitem__(self, key: str | tuple[str, int]) -> Any:
        """The handle that `load` returned. `engine[name]` is the highest version."""
        return self.handle(*key) if isinstance(key, tuple) else self.handle(key)

    def __contains__(self, name: object) -> bool:
        return self.started and isinstance(name, str) and bool(self.registry.versions(name))

    def stats(self) -> EngineStats:
        """A snapshot of every model and actor."""
        return engine_stats(self.registry if self.started else None)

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
        return self._models is not None

    @property
    def active(self) -> bool:
        """Whether it has started, and has not finished closing."""
        return self.started and not self.registry.supervisor.stopped

    @property
    def inherited(self) -> bool:
        """Whether it started in a process from which this one was forked."""
        return self._process != os.getpid()

    @property
    def registry(self) -> Registry:
        """That of the latest start, even if the engine has closed since."""
        return self._started().registry

    def running(self) -> Registry:
        """The registry, if the engine takes work and this is its loop."""
        if (registry := self.registry).closing:
            raise Unavailable("The engine is stopping, or has stopped.")
        registry.check_loop()
        return registry

    def handle(self, name: str, version: int | None = None) -> Handle:
        """A loaded model's handle, of whatever kind."""
        return self._started().handle(name, version)

    async def install(
        self,
        name: str,
        version: int | None,
        definition: ModelDefinition,
        source: Loadable[Handle] | None = None,
    ) -> Handle:
        """Serve a definition. With no `source`, it is a tensor model's."""
        self.running()
        return await self._started().install(name, version, Load(definition, source))

    def model_of(self, endpoint: Endpoint) -> Model | None:
        """None once it has been unloaded."""
        return self._started().model_of(endpoint)

    def find_loop(self) -> asyncio.AbstractEventLoop:
        """The loop for a blocking call."""
        if self.inherited:
            self.sync.restart_after_fork()
            if self.inherited:
                self.registry.check_loop()
        return self.registry.supervisor.loop

    def successor(self, endpoint: Endpoint) -> Endpoint:
        """The endpoint that has taken this one's place after a fork, or else itself."""
        return self._started().successors.get(endpoint, endpoint)

    async def reload_inherited(self) -> None:
        """Start on this loop, with the parent process's models. On an error nothing changes."""
        keep_inherited(parents := self._started())
        self._models = self._new_models()
        try:
            await self._models.inherit(parents)
        except BaseException:
            self._models = parents
            raise
        self._process = os.getpid()

    def _new_models(self) -> LoadedModels:
        publish_metrics(registry := Registry(self._resources, self._trace_capacity))
        return LoadedModels(registry, self)

    def _started(self) -> LoadedModels:
        if self._models is None:
            raise Unavailable(
                "The engine has not started. Use `async with gr.Engine() as engine` or "
                "`await engine.start()`; in blocking code, `with gr.Engine().sync as engine`."
            )
        return self._models


def prometheus_collector(engine: Engine) -> EngineCollector:
    """For `prometheus_client.REGISTRY.register`. Needs the `metrics` extra.

    It may be made before the engine starts, and scraped from any thread. In prometheus-client's
    multiprocess mode it gives nothing, since `MultiProcessCollector` has the metrics.
    """
    if not isinstance(engine, Engine):
        raise ConfigError(f"prometheus_collector takes a gr.Engine, not a {type(engine).__name__}.")
    return EngineCollector(
        lambda: engine.registry if engine.started else None, engine.custom_metrics
    )


class _HasSync(Protocol[S_co]):
    @property
    def sync(self) -> S_co: ...


class _LoadsAs(Protocol[S_co]):
    """A Loadable, seen by the type of its handle's `.sync`."""

    @property
    def handle_type(self) -> type[_HasSync[S_co]]: ...


class SyncEngine(Sync[Engine]):
    """An engine's `.sync`. Its handles block too.

    An engine that this starts has a thread and a loop of its own. In a forked process, the first
    call starts those again and reloads its models.
    """

    unload = blocking(Engine.unload)
    stats = blocking_plain(Engine.stats)
    explain = blocking_plain(Engine.explain)
    save_trace = blocking_plain(Engine.save_trace)

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, engine.find_loop)
        self._thread: LoopThread | None = None
        self._locks: dict[int, threading.Lock] = {}  # By process, since a fork may copy one held.

    def start(self) -> None:
        """Start on a thread of its own, unless the engine runs already."""
        with self._lock():
            if not self._target.active:
                self._start_thread(self._target.start)

    def close(self, grace: float = 30) -> None:
        """As `Engine.aclose`. Ctrl-C stops the engine at once."""
        _check_grace(grace)
        engine = self._target
        if self._thread is not None and engine.inherited:  # Nothing runs in this process.
            self._thread = None
            return
        thread = self._thread
        try:
            if engine.active:
                self.run(lambda engine: engine.aclose(grace))
        except WrongLoop:
            thread = None
            raise
        finally:
            if thread is not None:
                self._thread = None
                thread.stop()
                thread.join(_JOIN_SECONDS)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.close(grace=0)
        else:
            self.close()

    @overload
    def load(
        self,
        name: str,
        model: _LoadsAs[S],
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> S: ...

    @overload
    def load(
        self,
        name: str,
        model: Model | Callable[[Batch], Any] | ModelConfig,
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> SyncModelHandle: ...

    def load(
        self,
        name: str,
        model: Any,
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> Any:
        """As `Engine.load`. Returns the handle's `.sync`."""
        return self.run(lambda engine: engine.load(name, model, config, version=version)).sync

    def load_repository(
        self, path: str | os.PathLike[str], *, models: Iterable[str] | None = None
    ) -> SyncRepository:
        """As `Engine.load_repository`."""
        repository = self.run(lambda engine: engine.load_repository(path, models=models))
        return SyncRepository(repository, self._find_loop)

    def __getitem__(self, key: str | tuple[str, int]) -> Any:
        return self.run(lambda engine: engine[key].sync)

    def __contains__(self, name: object) -> bool:
        return self._target.active and bool(self.run(lambda engine: name in engine))

    def restart_after_fork(self) -> None:
        """An engine on its service's loop has no thread to restart, and stays the parent's."""
        with self._lock():
            if self._thread is not None and self._target.inherited:
                self._start_thread(self._target.reload_inherited)

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _start_thread(self, start: Callable[[], Any]) -> None:
        thread = LoopThread("greenroom engine")
        try:
            call_blocking(thread.loop, start)
        except BaseException:
            thread.stop()
            raise
        self._thread = thread


class SyncRepository(Sync[Repository]):
    index = blocking(Repository.index)
    load = blocking(Repository.load)
    unload = blocking(Repository.unload)

    @property
    def path(self) -> Path:
        return self._target.path

    @property
    def errors(self) -> dict[str, Error]:
        return self._target.errors


def _check_grace(grace: float) -> None:
    if not is_seconds(grace):
        raise ConfigError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
