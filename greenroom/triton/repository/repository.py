"""A model repository, and the listing, loading and unloading of models by name."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Protocol, TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from greenroom.observe.custom_metrics import CustomMetrics
from greenroom.triton.python_backend.model import PythonModel
from greenroom.triton.python_backend.services import ModelControl
from greenroom.triton.repository import folders
from greenroom.triton.repository.backends import check_contents, find_file, read_definition
from greenroom.triton.repository.configs import ConfigSource
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.model import chosen_versions
from greenroom_actors.core.errors import ConfigError, Error, NotLoaded, Unavailable, copies
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry, read_off_loop
from greenroom_actors.schedulers.definition import ModelDefinition

T = TypeVar("T")

_GRACE_SECONDS = 30

log = logging.getLogger("greenroom")


class RepositoryEngine(Protocol):
    """What a repository needs from `gr.Engine`, which imports this module."""

    repositories: list[Repository]
    custom_metrics: CustomMetrics

    @property
    def registry(self) -> Registry: ...

    def running(self) -> Registry: ...

    def __contains__(self, name: object) -> bool: ...

    def model_of(self, endpoint: Endpoint) -> object: ...

    async def load(self, name: str, model: ModelConfig, *, version: int) -> object: ...

    async def install(self, name: str, version: int, definition: ModelDefinition) -> object: ...

    async def unload(self, name: str, version: int | None = None, *, grace: float = 30) -> None: ...


class IndexEntry(Struct, frozen=True):
    """One version of a model, or a model with none loaded. `reason` is why a load failed."""

    name: str
    version: int | None
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str = ""


class Repository:
    """What `engine.load_repository` returns. `errors` has each model whose last load failed."""

    def __init__(self, engine: RepositoryEngine, path: Path) -> None:
        self.path = path
        self.errors: dict[str, Error] = {}
        self._engine = engine
        self._registry = engine.running()
        self._loading: set[str] = set()
        self._served: set[str] = set()  # Which stay in service if their folders are deleted.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._given_files: dict[str, TemporaryDirectory[str]] = {}  # Of models loaded from those.

    async def index(self) -> list[IndexEntry]:
        """Every model that has a folder now or is still serving, and the state of its versions."""
        entries = []
        for name in sorted({*await self.names(), *filter(self._serves, self._served)}):
            reason = str(self.errors.get(name, ""))
            if loaded := _loaded_entries(self._engine, name, reason):
                entries += loaded
            elif name in self._loading:
                entries.append(IndexEntry(name, None, "LOADING"))
            else:
                entries.append(IndexEntry(name, None, "UNAVAILABLE", reason or "unloaded"))
        return entries

    async def load(self, name: str) -> None:
        """Load a model, or reload it from its files. An ensemble brings the models it lacks.

        Raises ConfigError or ModelError, and then what was serving goes on serving. A name that is
        not a folder of the repository raises Unavailable (also a KeyError).
        """
        await self._load(name, ())
        self._keep_files(name, None)

    async def load_override(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        """Load with a config in Triton's JSON. Any `files` stand in for the model's folder."""
        if not files:
            await self._load(name, (), override=config)
            self._keep_files(name, None)
            return
        if not config or name != Path(name).name or name == "..":
            raise ConfigError(f"Loading {name!r} from files needs a config, and a plain name.")
        given = TemporaryDirectory(prefix="greenroom-", ignore_cleanup_errors=True)
        try:
            await _read(name, folders.write_files, folder := Path(given.name, name), files)
            await self._load(name, (), override=config, folder=folder)
        except BaseException:
            given.cleanup()
            raise
        self._keep_files(name, given)

    async def unload(self, name: str, *, dependents: bool = False, grace: float = 30) -> None:
        """Unload every version, and with `dependents` the models of an ensemble's steps too."""
        if not self._serves(name):
            await _read(name, folders.model_folder, self.path, name)
        async with self._lock(name):
            self.errors.pop(name, None)
            self._served.discard(name)
            await _unload_loaded(self._engine, name, dependents, grace)
            self._keep_files(name, None)

    def __repr__(self) -> str:
        return f"<greenroom repository {str(self.path)!r}>"

    def _serves(self, name: str) -> bool:
        return name in self._served and name in self._engine

    def _keep_files(self, name: str, given: TemporaryDirectory[str] | None) -> None:
        if (earlier := self._given_files.pop(name, None)) is not None:
            earlier.cleanup()
        if given is not None:
            self._given_files[name] = given

    async def names(self) -> list[str]:
        """The models that have a folder now."""
        return await _read("repository", folders.model_names, self.path)

    async def load_each(self, names: list[str]) -> None:
        """Load these models, and put each failure in `errors`."""
        # One at a time, since two threads that import one library can deadlock.
        settled: set[str] = set()
        for name in names:
            if name not in settled:
                try:
                    await self._load(name, (), settled)
                except Error:
                    if self._registry.closing:
                        raise

    async def _load(
        self,
        name: str,
        above: tuple[str, ...],
        settled: set[str] | None = None,
        *,
        override: str = "",
        folder: Path | None = None,
    ) -> None:
        """`above` has the ensembles that wait for this one, and `settled` the models just tried."""
        self._engine.running()
        folder = folder or await _read(name, folders.model_folder, self.path, name)
        settled = set() if settled is None else settled
        settled.add(name)
        try:
            source, versions = await _read(name, _read_folder, folder, override)
            for step in source.outline.ensemble_scheduling:
                await self._load_step(step.model_name, (*above, name), settled)
            async with self._lock(name):
                await self._load_versions(source, versions)
        except Error as error:
            if not self._registry.closing:
                self.errors[name] = copies(error, 1)[0]
                cause = None if isinstance(error, ConfigError) else error.__cause__
                log.error("Model %r did not load: %s", name, error, exc_info=cause)
            raise
        self.errors.pop(name, None)

    async def _load_step(self, name: str, above: tuple[str, ...], settled: set[str]) -> None:
        if name in above:
            circle = " -> ".join(map(repr, (*above, name)))
            raise ConfigError(f"Ensemble {above[-1]!r} contains itself: {circle}.")
        if name in self._engine:
            return
        try:
            if name not in settled:
                await self._load(name, above, settled)
            elif name in self.errors:
                raise self.errors[name]
        except Error as error:
            if type(error) is Unavailable:
                raise
            if name in self._engine:  # Another of its versions did load.
                return
            raise ConfigError(f"Ensemble {above[-1]!r} needs the model {name!r}. {error}") from None

    async def _load_versions(self, source: ConfigSource, versions: list[int]) -> None:
        engine, name, failures = self._engine, source.folder.name, list[Error]()
        self._loading.add(name)
        self._served.add(name)
        try:
            for version in reversed(versions):  # Or an old one would pass for the latest a while.
                try:
                    if source.outline.ensemble_scheduling:
                        config = await _read(name, source.read)
                        await engine.load(name, config, version=version)
                    else:
                        folder = source.folder / str(version)
                        file, outline = await _read(name, find_file, folder, source.outline)
                        await load_file(
                            engine, name, version, file, replace(source, outline=outline)
                        )
                except Error as error:
                    failures.append(error)
            if failures:
                raise failures[0]
            for version in self._registry.versions(name):
                if version not in versions and (name, version) in self._registry.endpoints:
                    await engine.unload(name, version)
        finally:
            self._loading.discard(name)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


async def _read(name: str, read: Callable[..., T], *args: object) -> T:
    try:
        return await read_off_loop(name, partial(read, *args), doing="while loading")
    except ImportError as error:
        raise _cannot_import(name, error) from error


def _cannot_import(name: str, error: ImportError) -> ConfigError:
    return ConfigError(f"Model {name!r} cannot import what it needs: {error}")


async def open_repository(
    engine: RepositoryEngine, path: str | os.PathLike[str], models: Iterable[str] | None
) -> Repository:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"load_repository takes a folder's path, not a {type(path).__name__}.")
    if isinstance(models, str):
        raise ConfigError(f"models is a list of names. Write models=[{models!r}].")
    root = await read_off_loop("repository", partial(folders.checked_root, path))
    same = (known for known in engine.repositories if known.path == root)
    repository = next(same, None) or Repository(engine, root)
    present = await repository.names()
    wanted = present if models is None else list(models)
    if unknown := [name for name in wanted if name not in present]:
        raise ConfigError(f"{root} has no model named {unknown[0]!r}. Its models are {present}.")
    if repository not in engine.repositories:
        engine.repositories.append(repository)
    await repository.load_each(wanted)
    return repository


async def model_index(engine: RepositoryEngine) -> list[IndexEntry]:
    """With the models that were loaded from no repository."""
    entries = [entry for found in list(engine.repositories) for entry in await found.index()]
    listed = {entry.name for entry in entries}
    for name in {name for name, _ in engine.registry.endpoints} - listed:
        entries += _loaded_entries(engine, name)
    return sorted(entries, key=lambda entry: (entry.name, entry.version or 0))


async def load_model(
    engine: RepositoryEngine, name: str, *, config: str = "", files: Mapping[str, bytes] = {}
) -> None:
    repository = await _holder(engine, name)
    if repository is None and files and engine.repositories:
        repository = engine.repositories[-1]
    if repository is None:
        raise NotLoaded(f"No repository has a model named {name!r}.")
    await (
        repository.load_override(name, config, files) if config or files else repository.load(name)
    )


async def unload_model(engine: RepositoryEngine, name: str, *, dependents: bool = False) -> None:
    if (repository := await _holder(engine, name)) is not None:
        await repository.unload(name, dependents=dependents)
    elif name in engine:
        await _unload_loaded(engine, name, dependents, _GRACE_SECONDS)
    else:
        raise NotLoaded(f"No model named {name!r} is loaded, or in a repository.")


async def _holder(engine: RepositoryEngine, name: str) -> Repository | None:
    for repository in reversed(list(engine.repositories)):
        if name in await repository.names():
            return repository
    return None


async def load_file(
    engine: RepositoryEngine, name: str, version: int, file: Path, source: ConfigSource
) -> None:
    """Serve a model's file, with the config that it completes."""
    if source.outline.backend != "python":
        await engine.install(name, version, await _read(name, read_definition, name, file, source))
        return
    await _read(name, check_contents, file)
    model = PythonModel(_control(engine), name, version, file)
    try:
        completed = await model.complete(partial(source.document, name))
        config = await _read(name, source.read, completed)
        await engine.install(name, version, model.definition(source.final(config)))
    except ImportError as error:
        raise _cannot_import(name, error) from error
    finally:
        model.discard()


async def readiness_problem(engine: RepositoryEngine, endpoint: Endpoint) -> str | None:
    """Why a model is not ready. A model.py may have a say in that."""
    name, scheduler = endpoint.model_name, endpoint.scheduler
    if endpoint.closed or not scheduler.ready:
        why = endpoint.closed or scheduler.broken
        return why or f"Model {name!r} is loaded, but cannot run a request yet."
    if not isinstance(model := engine.model_of(endpoint), PythonModel):
        return None
    problem = await model.readiness_problem()
    return problem and f"Model {name!r} is not ready: {problem}."


def _control(engine: RepositoryEngine) -> ModelControl:
    return ModelControl(
        lambda: engine.registry,
        engine.custom_metrics,
        partial(load_model, engine),
        partial(unload_model, engine),
        partial(readiness_problem, engine),
    )


def _loaded_entries(engine: RepositoryEngine, name: str, reason: str = "") -> list[IndexEntry]:
    registry, entries = engine.registry, []
    for version in registry.versions(name):
        scheduler = registry.endpoints[name, version].scheduler
        if scheduler.ready:
            entries.append(IndexEntry(name, version, "READY", reason))
        else:
            why = scheduler.broken or "an instance, or a step's model, is not loaded"
            entries.append(IndexEntry(name, version, "UNAVAILABLE", why))
    return entries


async def _unload_loaded(
    engine: RepositoryEngine, name: str, dependents: bool, grace: float
) -> None:
    """With `dependents`, a step's model goes too, unless another ensemble still runs it."""
    if name not in engine:
        return
    endpoints = engine.running().endpoints

    def steps(only: str | None = None) -> list[str]:
        configs = (s.scheduler.config for key, s in endpoints.items() if only in (None, key[0]))
        return [step.model_name for config in configs for step in config.ensemble_scheduling]

    inner = steps(name) if dependents else []
    await engine.unload(name, grace=grace)
    for step in inner:
        if step not in steps():
            await _unload_loaded(engine, step, dependents, grace)


def _read_folder(folder: Path, override: str) -> tuple[ConfigSource, list[int]]:
    config = (source := ConfigSource.of(folder, override)).outline
    if source.written and config.name not in ("", folder.name):
        raise ConfigError(
            f"{source.written.file} names the model {config.name!r}, but its folder is "
            f"{folder.name!r}. Make them agree, or leave name out."
        )
    present = folders.version_numbers(folder)
    if not present and not config.ensemble_scheduling:
        raise folders.no_version(folder)
    # An ensemble's version folders are empty, so Git does not keep them.
    versions = chosen_versions(config.version_policy, present or [1])
    if present and (missing := [version for version in versions if version not in present]):
        raise ConfigError(
            f"{folder}: version_policy asks for version {missing[0]}, but there are {present}."
        )
    return source, versions
