"""A running engine's models: loading, swapping and retiring them."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import TypeVar
from weakref import WeakSet, WeakValueDictionary

import anyio

from greenroom_actors.blueprint import Blueprint
from greenroom_actors.dynamic.scheduler import DynamicScheduler
from greenroom_actors.ensemble.scheduler import EnsembleScheduler
from greenroom_actors.errors import ConfigError, NotLoaded, Unavailable, WrongLoop, blame
from greenroom_actors.generation.scheduler import GenerationBlueprint, GenerationScheduler
from greenroom_actors.rate_limiter import Limiter
from greenroom_actors.scheduler import Scheduler
from greenroom_actors.sequence.scheduler import SequenceScheduler
from greenroom_actors.shell import Shell
from greenroom_runtime.supervisor import Supervisor
from greenroom_runtime.threads import run_off_loop

T = TypeVar("T")

TRACE_CAPACITY = 16_384

_STOPPED = "The engine has stopped."

_registries: "WeakSet[Registry]" = WeakSet()


class ScheduledBlueprint(Blueprint, frozen=True, kw_only=True):
    """For a backend that brings its own scheduler."""

    make_scheduler: Callable[[Shell, Blueprint, Limiter], Scheduler]


class Registry:
    def __init__(self, resources: Mapping[str, int], trace_capacity: int) -> None:
        self.shells: dict[tuple[str, int], Shell] = {}
        self.closing = False
        self.supervisor = Supervisor(trace_capacity=trace_capacity, on_stop=self._stop_all)
        self._process = os.getpid()
        self._limiter = Limiter(self.supervisor, resources)
        self._numbers = count(1)
        self._found: dict[tuple[str, int | None], Shell] = {}
        self._leaving: set[Shell] = set()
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
        return sorted(version for loaded, version in self.shells if loaded == name)

    def find(self, name: str, version: int | None) -> Shell:
        """By default the highest version. While the engine drains, models can still find others."""
        if (shell := self._found.get((name, version))) is not None:
            return shell
        shells = (
            self.all_shells()
            if self.closing and not self.supervisor.stopped
            else self.shells.values()
        )
        versions = {shell.version: shell for shell in shells if shell.model_name == name}
        if shell := versions.get(max(versions, default=0) if version is None else version):
            self._found[name, version] = shell
            return shell
        if versions:
            raise NotLoaded(
                f"Model {name!r} has no version {version!r}; it has {sorted(versions)}."
            )
        loaded = sorted({shell.model_name for shell in shells})
        raise NotLoaded(f"No model named {name!r} is loaded. The models are {loaded}.")

    def load_now(self, name: str, blueprint: Blueprint) -> Shell:
        """Add a model that has nothing to load, as a version of its own."""
        version = next(self._numbers)
        shell = self.shells[name, version] = Shell(name, version, self.supervisor, self._numbers)
        shell.install(scheduler := self._scheduler(shell, blueprint))
        self._found.clear()
        scheduler.start_now()
        return shell

    async def load(self, name: str, version: int | None, blueprint: Blueprint) -> Shell:
        """Load a model and swap it in. On an error, what was serving goes on serving."""
        async with self.lock(name):
            self._check_open()
            key = name, version or max(self.versions(name), default=1)
            shell = self.shells.get(key)
            if fresh := shell is None or shell.stopped:
                shell = Shell(*key, self.supervisor, self._numbers)
            assert shell is not None
            scheduler = None
            try:
                self._loading.add(scheduler := self._scheduler(shell, blueprint))
                await scheduler.place(blueprint.config.instance_group)
                self._check_open()
                if shell.closed:
                    raise Unavailable(shell.closed)
            except BaseException:
                if fresh:
                    shell.stop()
                if scheduler is not None:
                    await self._settled(self._retire(scheduler, at_once=True))
                raise
            finally:
                self._loading.discard(scheduler)
            self.shells[key] = shell
            self._found.clear()
            older = list(shell.schedulers)
            shell.install(scheduler)
            for other in older:
                other.hand_over(scheduler)
        if older:
            idle = older[-1].idle
            retired = self._retire(older[-1])
            if idle:  # So that its memory is free when the load returns.
                await self._settled(retired)
        return shell

    async def unload(self, shells: list[Shell], grace: float, why: str | None = None) -> None:
        """Refuse new work, give the rest `grace` seconds, then fail what is left."""
        for shell in shells:
            self._forget(shell)
            self._leaving.add(shell)
            shell.close(why or f"Model {shell.model_name!r} was unloaded.")
        schedulers = [scheduler for shell in shells for scheduler in shell.schedulers]
        try:
            if grace and (drains := [scheduler.drain() for scheduler in schedulers]):
                await asyncio.wait(drains, timeout=grace)
        finally:
            for shell in shells:
                self._leaving.discard(shell)
                shell.shut_down(f"{shell.closed} The request did not finish within {grace:g} s.")
        for scheduler in schedulers:
            await scheduler.unloaded()

    def discard(self, shell: Shell) -> None:
        """Unload, in the background, a model whose callers are gone or have moved."""
        self._track(self.supervisor.spawn(partial(self._unload_when_idle, shell)))

    async def close(self, grace: float) -> None:
        self.closing = True
        try:
            for scheduler in list(self._loading):
                self._retire(scheduler, at_once=True)
            shells = [*self.shells.values(), *self._leaving]
            await self.unload(shells, grace, "The engine is stopping.")
            await self._settled(*self._retiring)
        finally:
            self.supervisor.stop()
            with anyio.CancelScope(shield=True):  # Brief, and lets models unload.
                await self.supervisor.stopped_fully()

    def all_shells(self) -> list[Shell]:
        return [*self._leaving, *self.shells.values()]

    def _scheduler(self, shell: Shell, blueprint: Blueprint) -> Scheduler:
        if isinstance(blueprint, GenerationBlueprint):
            return GenerationScheduler(shell, blueprint, self._limiter)
        if isinstance(blueprint, ScheduledBlueprint):
            return blueprint.make_scheduler(shell, blueprint, self._limiter)
        if blueprint.config.ensemble_scheduling:
            return EnsembleScheduler(shell, blueprint, self._limiter, self.find)
        if blueprint.config.sequence_batching:
            return SequenceScheduler(shell, blueprint, self._limiter)
        return DynamicScheduler(shell, blueprint, self._limiter)

    def _retire(self, scheduler: Scheduler, *, at_once: bool = False) -> asyncio.Future[None]:
        if at_once:
            scheduler.halt()

        async def retire() -> None:
            await asyncio.wait([scheduler.drain()])
            scheduler.halt()
            await scheduler.unloaded()

        return self._track(self.supervisor.spawn(retire))

    async def _unload_when_idle(self, shell: Shell) -> None:
        if drains := [scheduler.drain() for scheduler in shell.schedulers]:
            await asyncio.wait(drains)
        await self.unload([shell], 0)

    def _track(self, work: asyncio.Future[None]) -> asyncio.Future[None]:
        self._retiring.add(work)
        work.add_done_callback(self._retiring.discard)
        return work

    async def _settled(self, *work: asyncio.Future[None]) -> None:
        if work:
            await asyncio.wait(work)

    def _forget(self, shell: Shell) -> None:
        if self.shells.get(key := (shell.model_name, shell.version)) is shell:
            del self.shells[key]
            self._found.clear()

    def _check_open(self) -> None:
        if self.closing:
            raise Unavailable("The engine is stopping.")

    def _stop_all(self) -> None:
        self.closing = True
        for scheduler in self._loading:
            scheduler.halt()
        for shell in self.all_shells():
            shell.shut_down(_STOPPED)
        self.shells.clear()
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
        for shell in registry.all_shells():
            shell.recheck_callers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
