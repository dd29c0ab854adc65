"""What an engine knows of its models beyond the registry: their kinds, handles and sources."""

import asyncio
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from greenroom.api.handle import Handle, HandleOwner, Loadable
from greenroom.api.tensor import ModelHandle
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.core.model import Model
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry
from greenroom_actors.schedulers.definition import ModelDefinition


class Load(Struct, frozen=True):
    """What an endpoint serves. With no source, it is a tensor model."""

    definition: ModelDefinition
    source: Loadable[Handle] | None = None

    @property
    def handle_type(self) -> type[Handle]:
        return ModelHandle if self.source is None else self.source.handle_type


class LoadedModels:
    """The models of one start of an engine."""

    def __init__(self, registry: Registry, engine: HandleOwner) -> None:
        self.registry = registry
        self.loads: dict[Endpoint, Load] = {}
        self.successors: dict[Endpoint, Endpoint] = {}  # A parent process's, and their reloads.
        self._engine = engine
        self._handles: dict[Endpoint, Handle] = {}
        self._handle_types: dict[str, type[Handle]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def handle(self, name: str, version: int | None) -> Handle:
        endpoint = self.registry.find(name, version)
        if (handle := self._handles.get(endpoint)) is None:
            handle = self._handles[endpoint] = self._handle_types[name](endpoint, self._engine)
        return handle

    def model_of(self, endpoint: Endpoint) -> Model | None:
        load = self.loads.get(endpoint)
        return None if load is None else load.definition.model

    def check_kind(self, name: str, handle_type: type[Handle]) -> None:
        serving = self._handle_types.get(name, handle_type)
        if serving is not handle_type and self.registry.versions(name):
            raise ConfigError(
                f"Models of two kinds cannot share the name {name!r}: its callers hold a "
                f"{serving.__name__}, and this one needs a {handle_type.__name__}. Unload it "
                "first, or choose another name."
            )

    async def install(self, name: str, version: int | None, load: Load) -> Handle:
        async with self._locks.setdefault(name, asyncio.Lock()):
            self.check_kind(name, load.handle_type)
            self._handle_types[name] = load.handle_type
            before = {endpoint: endpoint.scheduler.name for endpoint in self._endpoints(name)}
            for endpoint in before:
                self._warn_source(endpoint)
            try:
                loaded = await self.registry.load(name, version, load.definition)
            finally:  # A load that is cancelled while the old model unloads has still swapped in.
                for endpoint in self._endpoints(name):
                    kept = endpoint.scheduler.name == before.get(endpoint)
                    self._put(endpoint, self.loads[endpoint] if kept else load)
                self._forget_gone(name, list(before))
        if loaded.closed:  # It was unloaded in that same time.
            return load.handle_type(loaded, self._engine)
        return self.handle(name, loaded.version)

    async def unload(self, name: str, version: int | None, grace: float) -> None:
        found = self.registry.find(name, version)
        endpoints = [found] if version else self._endpoints(name)
        for endpoint in endpoints:
            self._drop(endpoint)
        await self.registry.unload(endpoints, grace)
        if name not in self._locks:  # Or a load is under way, and will do this.
            self._forget_gone(name, [])

    async def inherit(self, parents: "LoadedModels") -> None:
        """Load again what was serving in the process from which this one was forked."""
        successors = {}
        for old in _steps_first(list(parents.registry.endpoints.values())):
            load = parents.loads[old]
            load = Load(replace(load.definition, config=old.scheduler.config), load.source)
            await self.install(old.model_name, old.version, load)
            successors[old] = self.registry.find(old.model_name, old.version)
        earlier = {old: successors.get(new, new) for old, new in parents.successors.items()}
        self.successors = earlier | successors

    def clear(self) -> None:
        """Let go of every model, once the registry has closed."""
        for endpoint in list(self.loads):
            self._drop(endpoint)
        self._handles.clear()

    def _endpoints(self, name: str) -> list[Endpoint]:
        return [self.registry.endpoints[name, version] for version in self.registry.versions(name)]

    def _put(self, endpoint: Endpoint, load: Load) -> None:
        self.loads[endpoint] = load
        if load.source is not None:
            load.source.on_load(endpoint)

    def _warn_source(self, endpoint: Endpoint) -> None:
        if (load := self.loads.get(endpoint)) is not None and load.source is not None:
            load.source.before_unload(endpoint)

    def _drop(self, endpoint: Endpoint) -> None:
        self._warn_source(endpoint)
        self.loads.pop(endpoint, None)
        self._handles.pop(endpoint, None)

    def _forget_gone(self, name: str, endpoints: list[Endpoint]) -> None:
        serving = self._endpoints(name)
        for endpoint in endpoints:
            if endpoint not in serving:  # It had stopped, and a new endpoint has its place.
                self._drop(endpoint)
        if not serving and not self.registry.closing:  # While it drains, handles are still made.
            self._handle_types.pop(name, None)


def _steps_first(endpoints: list[Endpoint]) -> list[Endpoint]:
    """Each ensemble after the models that it runs. One that has lost a step is left out."""
    ordered: list[Endpoint] = []
    while True:
        loaded = {e.model_name for e in ordered} - {e.model_name for e in endpoints}
        ready = [
            endpoint
            for endpoint in endpoints
            if all(s.model_name in loaded for s in endpoint.scheduler.config.ensemble_scheduling)
        ]
        if not ready:
            return ordered
        ordered += ready
        endpoints = [endpoint for endpoint in endpoints if endpoint not in ready]
