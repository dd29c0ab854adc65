"""A running engine's models: loading, swapping and retiring them."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import TypeVar
from weakref import WeakSet, WeakValueDictionary

import anyio

from greenroom_actors.core.errors import ConfigError, NotLoaded, Unavailable, WrongLoop, blame
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.dynamic.scheduler import DynamicScheduler
from greenroom_actors.schedulers.ensemble.scheduler import EnsembleScheduler
from greenroom_actors.schedulers.generation.scheduler import (
    GenerationDefinition,
    GenerationScheduler,
)
from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler
from greenroom_runtime.supervisor import Supervisor
from greenroom_runtime.threads import run_off_loop

T = TypeVar("T")

TRACE_CAPACITY = 16_384

_STOPPED = "The engine has stopped."

_registries: "WeakSet[Registry]" = WeakSet()


class ScheduledModelDefinition(ModelDefinition, frozen=True, kw_only=True):
    """For a backend that brings its own scheduler."""

    make_scheduler: Callable[[Endpoint, ModelDefinition, Limiter], Scheduler]


class Registry:
    def __init__(self, resources: Mapping[str, int], trace_capacity: int) -> None:
        self.endpoints: dict[tuple[str, int], Endpoint] = {}
        self.closing = False
        self.supervisor = Supervisor(trace_capacity=trace_capacity, on_stop=self._stop_all)
        self._process = os.getpid()
        self._limiter = Limiter(self.supervisor, resources)
        self._numbers = count(1)
        self._found: dict[tuple[str, int | None], Endpoint] = {}
        self._leaving: set[Endpoint] = set()
        self._loading: set[Scheduler] = set()
        self._retiring: set[asyncio.Future[None]] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        _registries.add(self)

    def check_loop(self) -> None:
        if os.getpid() != self._process or asyncio.get_running_loop() is not self.supervisor.loop:
            raise WrongLoop(
                "This engine runs on another event loop, or in another process. Make a new Engine "
                "here, or use asyncio.run_coroutine_threadsafe with the engine's loop."
            )

    def lock(self, name: str) -> asyncio.Lock:
        """Loads and updates of one model take turns."""
        return self._locks.setdefault(name, asyncio.Lock())

    def versions(self, name: str) -> list[int]:
        return sorted(version for loaded, version in self.endpoints if loaded == name)

    def find(self, name: str, version: int | None) -> Endpoint:
        """By default the highest version. While the engine drains, models can still find others."""
        if (endpoint := self._found.get((name, version))) is not None:
            return endpoint
        endpoints = (
            self.all_endpoints()
            if self.closing and not self.supervisor.stopped
            else self.endpoints.values()
        )
        versions = {
            endpoint.version: endpoint for endpoint in endpoints if endpoint.model_name == name
        }
        if endpoint := versions.get(max(versions, default=0) if version is None else version):
            self._found[name, version] = endpoint
            return endpoint
        if versions:
            raise NotLoaded(
                f"Model {name!r} has no version {version!r}; it has {sorted(versions)}."
            )
        loaded = sorted({endpoint.model_name for endpoint in endpoints})
        raise NotLoaded(f"No model named {name!r} is loaded. The models are {loaded}.")

    def load_now(self, name: str, definition: ModelDefinition) -> Endpoint:
        """Add a model that has nothing to load, as a version of its own."""
        version = next(self._numbers)
        endpoint = self.endpoints[name, version] = Endpoint(
            name, version, self.supervisor, self._numbers
        )
        endpoint.install(scheduler := self._scheduler(endpoint, definition))
        self._found.clear()
        scheduler.start_now()
        return endpoint

    async def load(self, name: str, version: int | None, definition: ModelDefinition) -> Endpoint:
        """Load a model and swap it in. On an error, what was serving goes on serving."""
        async with self.lock(name):
            self._check_open()
            key = name, version or max(self.versions(name), default=1)
            endpoint = self.endpoints.get(key)
            if fresh := endpoint is None or endpoint.stopped:
                endpoint = Endpoint(*key, self.supervisor, self._numbers)
            assert endpoint is not None
            scheduler = None
            try:
                self._loading.add(scheduler := self._scheduler(endpoint, definition))
                await scheduler.place(definition.config.instance_group)
                self._check_open()
                if endpoint.closed:
                    raise Unavailable(endpoint.closed)
            except BaseException:
                if fresh:
                    endpoint.stop()
                if scheduler is not None:
                    await self._settled(self._retire(scheduler, at_once=True))
                raise
            finally:
                self._loading.discard(scheduler)
            self.endpoints[key] = endpoint
            self._found.clear()
            older = list(endpoint.schedulers)
            endpoint.install(scheduler)
            for other in older:
                other.hand_over(scheduler)
        if older:
            idle = older[-1].idle
            retired = self._retire(older[-1])
            if idle:  # So that its memory is free when the load returns.
                await self._settled(retired)
        return endpoint

    async def unload(self, endpoints: list[Endpoint], grace: float, why: str | None = None) -> None:
        """Refuse new work, give the rest `grace` seconds, then fail what is left."""
        for endpoint in endpoints:
            self._forget(endpoint)
            self._leaving.add(endpoint)
            endpoint.close(why or f"Model {endpoint.model_name!r} was unloaded.")
        schedulers = [scheduler for endpoint in endpoints for scheduler in endpoint.schedulers]
        try:
            if grace and (drains := [scheduler.drain() for scheduler in schedulers]):
                await asyncio.wait(drains, timeout=grace)
        finally:
            for endpoint in endpoints:
                self._leaving.discard(endpoint)
                endpoint.shut_down(
                    f"{endpoint.closed} The request did not finish within {grace:g} s."
                )
        for scheduler in schedulers:
            await scheduler.unloaded()

    def discard(self, endpoint: Endpoint) -> None:
        """Unload, in the background, a model whose callers are gone or have moved."""
        self._track(self.supervisor.spawn(partial(self._unload_when_idle, endpoint)))

    async def close(self, grace: float) -> None:
        self.closing = True
        try:
            for scheduler in list(self._loading):
                self._retire(scheduler, at_once=True)
            endpoints = [*self.endpoints.values(), *self._leaving]
            await self.unload(endpoints, grace, "The engine is stopping.")
            await self._settled(*self._retiring)
        finally:
            self.supervisor.stop()
            with anyio.CancelScope(shield=True):  # Brief, and lets models unload.
                await self.supervisor.stopped_fully()

    def all_endpoints(self) -> list[Endpoint]:
        return [*self._leaving, *self.endpoints.values()]

    def _scheduler(self, endpoint: Endpoint, definition: ModelDefinition) -> Scheduler:
        if isinstance(definition, GenerationDefinition):
            return GenerationScheduler(endpoint, definition, self._limiter)
        if isinstance(definition, ScheduledModelDefinition):
            return definition.make_scheduler(endpoint, definition, self._limiter)
        if definition.config.ensemble_scheduling:
            return EnsembleScheduler(endpoint, definition, self._limiter, self.find)
        if definition.config.sequence_batching:
            return SequenceScheduler(endpoint, definition, self._limiter)
        return DynamicScheduler(endpoint, definition, self._limiter)

    def _retire(self, scheduler: Scheduler, *, at_once: bool = False) -> asyncio.Future[None]:
        if at_once:
            scheduler.halt()

        async def retire() -> None:
            await asyncio.wait([scheduler.drain()])
            scheduler.halt()
            await scheduler.unloaded()

        return self._track(self.supervisor.spawn(retire))

    async def _unload_when_idle(self, endpoint: Endpoint) -> None:
        if drains := [scheduler.drain() for scheduler in endpoint.schedulers]:
            await asyncio.wait(drains)
        await self.unload([endpoint], 0)

    def _track(self, work: asyncio.Future[None]) -> asyncio.Future[None]:
        self._retiring.add(work)
        work.add_done_callback(self._retiring.discard)
        return work

    async def _settled(self, *work: asyncio.Future[None]) -> None:
        if work:
            await asyncio.wait(work)

    def _forget(self, endpoint: Endpoint) -> None:
        if self.endpoints.get(key := (endpoint.model_name, endpoint.version)) is endpoint:
            del self.endpoints[key]
            self._found.clear()

    def _check_open(self) -> None:
        if self.closing:
            raise Unavailable("The engine is stopping.")

    def _stop_all(self) -> None:
        self.closing = True
        for scheduler in self._loading:
            scheduler.halt()
        for endpoint in self.all_endpoints():
            endpoint.shut_down(_STOPPED)
        self.endpoints.clear()
        self._found.clear()


async def read_off_loop(name: str, read: Callable[[], T], doing: str = "in configure") -> T:
    """Run what may open a model's files, or call its code."""
    try:
        return await run_off_loop(f"greenroom {name}", read)
    except (ConfigError, NotLoaded, ImportError, asyncio.CancelledError):
        raise
    except BaseException as raised:
        raise blame(f"Model {name!r}, {doing},", raised)  # noqa: B904 - blame sets the cause


def _after_fork() -> None:
    for registry in _registries:
        for endpoint in registry.all_endpoints():
            endpoint.recheck_callers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
