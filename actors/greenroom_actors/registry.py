"""A running engine's models: loading, swapping and unloading them.

The registry is not an actor. Its methods run in their caller's task, send messages, and wait.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import anyio

from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.core.errors import ConfigError, NotLoaded, Unavailable, WrongLoop, blame
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.pool import placements
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.messages import Close, Drain, Install, Resize, SchedulerRef
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_actors.schedulers.dynamic.scheduler import DynamicScheduler
from greenroom_actors.schedulers.ensemble.scheduler import EnsembleScheduler
from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler
from greenroom_runtime.supervisor import Supervisor
from greenroom_runtime.threads import run_off_loop

T = TypeVar("T")

TRACE_CAPACITY = 16_384

_STOPPING = "The engine is stopping."

_registries: "WeakSet[Registry]" = WeakSet()


class Registry:
    def __init__(self, resources: Mapping[str, int], trace_capacity: int) -> None:
        self.endpoints: dict[tuple[str, int], Endpoint] = {}
        self.closing = False
        self.id = os.urandom(4).hex()  # For links, since numbers start afresh in each registry.
        self.on_load: list[Callable[[Endpoint], None]] = []
        self.supervisor = Supervisor(trace_capacity=trace_capacity, on_stop=self._forget_all)
        self._process = os.getpid()
        self._limiter = Limiter(self.supervisor, resources)
        self._numbers = count(1)
        self._loads: WeakKeyDictionary[Endpoint, int] = WeakKeyDictionary()
        self._found: dict[tuple[str, int | None], Endpoint] = {}
        self._leaving: set[Endpoint] = set()
        self._loading: set[SchedulerRef] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        _registries.add(self)

    def check_loop(self) -> None:
        if os.getpid() != self._process or not self.supervisor.on_loop():
            raise WrongLoop(
                "This engine runs on another event loop, or in another process. Make a new Engine "
                "here, or use asyncio.run_coroutine_threadsafe with the engine's loop."
            )

    def versions(self, name: str) -> list[int]:
        return sorted(version for loaded, version in self.endpoints if loaded == name)

    def all_endpoints(self) -> list[Endpoint]:
        return [*self._leaving, *self.endpoints.values()]

    def find(self, name: str, version: int | None) -> Endpoint:
        """By default the highest version. While the engine drains, models can still find others."""
        if (endpoint := self._found.get((name, version))) is not None:
            return endpoint
        draining = self.closing and not self.supervisor.stopped
        endpoints = self.all_endpoints() if draining else self.endpoints.values()
        versions = {each.version: each for each in endpoints if each.model_name == name}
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
        """Add a model as a version of its own. Its first requests wait for it to load."""
        endpoint = Endpoint(name, next(self._numbers), self.supervisor, self._numbers)
        config, done = definition.config, self.supervisor.loop.create_future()
        try:
            endpoint.deliver(Install(scheduler := self._new_scheduler(endpoint, definition)))
            scheduler.deliver(Resize(config, placements(config.instance_group), done, waits=False))
            if done.done():
                done.result()
        except BaseException:
            endpoint.stop()
            raise
        self._add(endpoint)
        return endpoint

    async def load(self, name: str, version: int | None, definition: ModelDefinition) -> Endpoint:
        """Load a model and swap it in. On an error, what was serving goes on serving."""
        async with self._lock(name):
            self._check_open()
            key = name, version or max(self.versions(name), default=1)
            serving = self.endpoints.get(key)
            if serving is None or serving.stopped:
                endpoint = Endpoint(*key, self.supervisor, self._numbers)
            else:
                endpoint = serving
            scheduler = None
            try:
                self._loading.add(scheduler := self._new_scheduler(endpoint, definition))
                if endpoint is not serving:  # No caller can find it yet.
                    endpoint.deliver(Install(scheduler))
                await self._resize(scheduler, scheduler.config)
                self._check_open()
                if endpoint.closed or scheduler.stopped:
                    raise Unavailable(endpoint.closed or "The model stopped while it loaded.")
                older = [other for other in endpoint.schedulers if other is not scheduler]
                self._add(endpoint)
            except BaseException:
                if scheduler is not None:
                    scheduler.stop()
                if endpoint is not serving:
                    endpoint.stop()
                await _unloaded(filter(None, [scheduler]))
                raise
            finally:
                self._loading.discard(scheduler)
            endpoint.deliver(Install(scheduler))
        # One that was idle has stopped, and its memory should be free when the load returns.
        await _unloaded(other for other in older if other.stopped)
        return endpoint

    async def resize(self, endpoint: Endpoint, groups: Sequence[InstanceGroup]) -> None:
        """Move a model to these instances. On an error nothing changes."""
        endpoint.check_caller()
        async with self._lock(endpoint.model_name):
            endpoint.check_caller()
            scheduler = endpoint.scheduler
            await self._resize(scheduler, replace(scheduler.config, instance_group=groups))

    def drain(self) -> None:
        """From now on no batch waits to fill."""
        for endpoint in self.all_endpoints():
            for scheduler in list(endpoint.schedulers):
                scheduler.deliver(Drain())

    async def unload(self, endpoints: list[Endpoint], grace: float, why: str | None = None) -> None:
        """Refuse new work, give the rest `grace` seconds, then fail what is left."""
        await _unloaded(await self._stop(endpoints, grace, why))

    def discard(self, endpoint: Endpoint) -> None:
        """Unload, in the background, a model whose callers are gone or have moved."""
        self.supervisor.spawn(partial(self._unload_when_idle, endpoint))

    async def close(self, grace: float) -> None:
        """It takes at most `grace`, and then the supervisor's CLEAN_UP_SECONDS for unloading."""
        self.closing = True
        try:
            for scheduler in list(self._loading):
                scheduler.stop()
            await self._stop([*self.endpoints.values(), *self._leaving], grace, _STOPPING)
        finally:
            self.supervisor.stop()
            with anyio.CancelScope(shield=True):
                await self.supervisor.stopped_fully()

    def _new_scheduler(self, endpoint: Endpoint, definition: ModelDefinition) -> SchedulerRef:
        self._loads[endpoint] = loads = self._loads.get(endpoint, 0) + 1
        name, config = f"{endpoint.name}/load {loads}", definition.config
        if (own := definition.make_scheduler(name, endpoint, self._limiter)) is not None:
            return own
        if config.ensemble_scheduling:
            return EnsembleScheduler(name, endpoint, definition, self.find)
        kind = SequenceScheduler if config.sequence_batching else DynamicScheduler
        return kind(name, endpoint, definition, self._limiter)

    async def _resize(self, scheduler: SchedulerRef, config: ModelConfig) -> None:
        if all(group.device == "cpu" for group in config.instance_group):
            wanted = placements(config.instance_group)
        else:  # Starting CUDA takes up to seconds.
            wanted = await asyncio.to_thread(placements, config.instance_group)
        done = self.supervisor.loop.create_future()
        try:
            scheduler.deliver(Resize(config, wanted, done))
            if not done.done():
                await asyncio.wait([done, scheduler.drained], return_when=asyncio.FIRST_COMPLETED)
            if not done.done():
                raise Unavailable("The model was stopped or replaced while it loaded.")
            done.result()
        finally:
            done.cancel()

    async def _stop(
        self, endpoints: list[Endpoint], grace: float, why: str | None
    ) -> list[SchedulerRef]:
        schedulers = [scheduler for endpoint in endpoints for scheduler in endpoint.schedulers]
        whys = {
            each: each.closed or why or f"Model {each.model_name!r} was unloaded."
            for each in endpoints
        }
        try:
            for endpoint, reason in whys.items():
                self._forget(endpoint)
                self._leaving.add(endpoint)
                endpoint.deliver(Close(reason))
            if grace:
                await _drained(schedulers, grace)
        finally:
            for endpoint, reason in whys.items():
                self._leaving.discard(endpoint)
                late = f"{reason} The request did not finish within {grace:g} s."
                endpoint.deliver(Close(late, at_once=True))
        return schedulers

    async def _unload_when_idle(self, endpoint: Endpoint) -> None:
        await _drained(list(endpoint.schedulers), None)
        await self.unload([endpoint], 0)

    def _lock(self, name: str) -> asyncio.Lock:
        """Loads and updates of one model take turns."""
        return self._locks.setdefault(name, asyncio.Lock())

    def _add(self, endpoint: Endpoint) -> None:
        self.endpoints[endpoint.model_name, endpoint.version] = endpoint
        self._found.clear()
        for call in self.on_load:
            call(endpoint)

    def _forget(self, endpoint: Endpoint) -> None:
        if self.endpoints.get(key := (endpoint.model_name, endpoint.version)) is endpoint:
            del self.endpoints[key]
            self._found.clear()

    def _forget_all(self) -> None:
        self.closing = True
        self.endpoints.clear()
        self._found.clear()

    def _check_open(self) -> None:
        if self.closing:
            raise Unavailable(_STOPPING)


async def _drained(schedulers: list[SchedulerRef], seconds: float | None) -> None:
    for scheduler in schedulers:
        scheduler.deliver(Drain())
    if schedulers:
        await asyncio.wait([scheduler.drained for scheduler in schedulers], timeout=seconds)


async def _unloaded(schedulers: Iterable[SchedulerRef]) -> None:
    if unloading := [future for scheduler in schedulers for future in scheduler.unloading]:
        await asyncio.wait(unloading)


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
            endpoint.requests.recheck_callers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
