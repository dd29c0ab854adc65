"""The engine: the public face of a set of models on one event loop."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from greenroom.api.batched import Batched
from greenroom.api.handles import ModelHandle
from greenroom.api.llm.handle import LLMHandle
from greenroom.api.llm.model import LLM
from greenroom.observe.explain import Explanation, explain
from greenroom.observe.stats import EngineStats, engine_stats
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.checks import is_seconds, is_whole
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_actors.core.model import FunctionModel, Model, overrides
from greenroom_actors.core.request import RequestId
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import TRACE_CAPACITY, Registry, read_off_loop
from greenroom_actors.schedulers.definition import ModelDefinition, tensor_definition
from greenroom_actors.schedulers.generation.scheduler import GenerationScheduler

if TYPE_CHECKING:
    from greenroom.triton.repository.repository import Repository

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        self._handles: dict[Endpoint, Any] = {}
        self._repositories: list[Repository] = []

    async def start(self) -> None:
        """Start on the running loop. A closed engine may start again, with no models."""
        if self._registry is not None and not self._registry.supervisor.stopped:
            self._running()
            return
        self._registry = Registry(self._resources, self._trace_capacity)
        self._handles.clear()
        self._repositories.clear()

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
        self, name: str, model: Batched[Item, Result], *, version: int | None = None
    ) -> Batched[Item, Result]: ...

    @overload
    async def load(
        self, name: str, model: ModelConfig, *, version: int | None = None
    ) -> ModelHandle: ...

    @overload
    async def load(
        self,
        name: str,
        model: LLM,
        config: ModelConfig | None = None,
        *,
        version: int | None = None,
    ) -> LLMHandle: ...

    @overload
    async def load(
        self,
        name: str,
        model: Model | Callable[[Batch], Any],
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
        registry = self._running()
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A model's name must be a string that is not empty, not {name!r}.")
        if version is not None and not is_whole(version, 1):
            raise ConfigError(f"version must be a whole number, 1 or more, not {version!r}.")
        adopting = isinstance(model, Batched)
        self._check_same_kind(registry, name, model)
        definition: ModelDefinition
        if isinstance(model, LLM):
            definition = await read_off_loop(name, lambda: model._definition(config))
        elif isinstance(model, ModelConfig):
            if config is not None or not model.ensemble_scheduling:
                raise ConfigError(
                    "Only an ensemble is loaded from a config alone. For any other model, write "
                    "engine.load(name, model, config)."
                )
            definition = tensor_definition(Model(), model)
        elif not adopting:
            model = _as_model(model)
            definition = tensor_definition(model, await _configure(name, model, config))
        elif config is None:
            definition = model._definition()
        else:
            raise ConfigError("A @batched function takes its options in the decorator, not here.")
        return await self._install(name, version, definition, model)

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
        registry = self._running()
        self._endpoint(name, version)
        endpoints = [
            self._endpoint(name, v) for v in ([version] if version else registry.versions(name))
        ]
        for endpoint in endpoints:
            self._handles.pop(endpoint, None)
        await registry.unload(endpoints, grace)

    def __getitem__(self, key: str | tuple[str, int]) -> ModelHandle:
        """`engine[name]` is the highest version; an adopted function comes back as itself."""
        endpoint = self._endpoint(*key) if isinstance(key, tuple) else self._endpoint(key, None)
        assert self._registry is not None
        return self._handle(endpoint, self._registry)  # type: ignore[no-any-return]

    def __contains__(self, name: object) -> bool:
        return self._registry is not None and any(name == n for n, _ in self._registry.endpoints)

    def stats(self) -> EngineStats:
        """A snapshot of every model and actor."""
        return engine_stats(self._registry)

    def explain(self, request_id: RequestId) -> Explanation:
        """A live or recent request's waits, with their reasons. It prints as plain words.

        Raises InvalidRequest (also a KeyError) for an id that the trace does not hold.
        """
        return explain(self._started(), request_id)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the trace to a file for `greenroom trace` and `greenroom tune`. It has no payloads.

        Call it on the engine's loop, before the engine closes.
        """
        from greenroom.observe import tracefile

        tracefile.save(tracefile.capture(self._running()), path)

    def _started(self) -> Registry:
        if self._registry is None:
            raise Unavailable(
                "The engine has not started. Use `async with gr.Engine() as engine`, or "
                "`await engine.start()`."
            )
        return self._registry

    def _running(self) -> Registry:
        if (registry := self._started()).closing:
            raise Unavailable("The engine is stopping, or has stopped.")
        registry.check_loop()
        return registry

    def _endpoint(self, name: str, version: int | None) -> Endpoint:
        return self._started().find(name, version)

    async def _install(
        self, name: str, version: int | None, definition: ModelDefinition, model: object = None
    ) -> Any:
        """`model` is given where it decides the kind of handle."""
        registry = self._running()
        self._check_same_kind(registry, name, model)
        endpoint = await registry.load(name, version, definition)
        self._handles = {s: h for s, h in self._handles.items() if s in registry.all_endpoints()}
        if isinstance(model, Batched):
            model._adopt(endpoint)
            self._handles[endpoint] = model
        return self._handle(endpoint, registry)

    def _handle(self, endpoint: Endpoint, registry: Registry) -> Any:
        if isinstance(endpoint.scheduler, GenerationScheduler):
            return self._handles.setdefault(endpoint, LLMHandle(endpoint))
        return self._handles.setdefault(endpoint, ModelHandle(endpoint, registry))

    def _check_same_kind(self, registry: Registry, name: str, model: object) -> None:
        kind = isinstance(model, Batched), isinstance(model, LLM)
        for version in registry.versions(name):
            handle = self._handles.get(registry.endpoints[name, version])
            if (isinstance(handle, Batched), isinstance(handle, LLMHandle)) != kind:
                raise ConfigError(
                    "A @batched function, a tensor model and a language model cannot share the "
                    f"name {name!r}. Unload it first, or choose another name."
                )


def _check_grace(grace: float) -> None:
    if not is_seconds(grace):
        raise ConfigError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")


def _as_model(model: object) -> Model:
    if isinstance(model, Model):
        if not overrides(model, "execute"):
            raise ConfigError(f"{type(model).__name__} must define execute(self, batch).")
        return model
    if inspect.isclass(model):
        raise ConfigError(f"Load an object, not a class: write {model.__name__}().")
    if any(cls.__module__ == "torch.nn.modules.module" for cls in type(model).__mro__):
        raise ConfigError("Wrap a PyTorch module for loading: gr.TorchModel(module).")
    if not callable(model):
        raise ConfigError(
            f"A model is a function, a gr.Model or a @batched function, not a "
            f"{type(model).__name__}. For an ONNX file, write gr.OnnxModel(path)."
        )
    return FunctionModel(model)


async def _configure(name: str, model: Model, config: ModelConfig | None) -> ModelConfig:
    if config is not None and not isinstance(config, ModelConfig):
        raise ConfigError(f"config must be a gr.ModelConfig, not a {type(config).__name__}.")
    if config is not None and config.ensemble_scheduling:
        raise ConfigError("An ensemble has no model of its own. Write engine.load(name, config).")
    if not overrides(model, "configure"):
        return model.configure(config)
    configured = await read_off_loop(name, lambda: model.configure(config))
    if not isinstance(configured, ModelConfig):
        raise ConfigError(f"configure must return a gr.ModelConfig, not {configured!r}.")
    return configured
