"""Listing, loading and unloading by name, over all of an engine's repositories."""

from __future__ import annotations

from typing import TYPE_CHECKING

from greenroom.triton.repository.repository import (
    IndexEntry,
    Repository,
    loaded_entries,
    unload_loaded,
)
from greenroom_actors.core.errors import NotLoaded

if TYPE_CHECKING:
    from greenroom.api.engine import Engine

_GRACE_SECONDS = 30


async def model_index(engine: Engine) -> list[IndexEntry]:
    """With the models that were loaded from no repository."""
    entries = [entry for found in list(engine.repositories) for entry in await found.index()]
    listed = {entry.name for entry in entries}
    for name in {name for name, _ in engine.registry.endpoints} - listed:
        entries += loaded_entries(engine, name)
    return sorted(entries, key=lambda entry: (entry.name, entry.version or 0))


async def load_model(engine: Engine, name: str) -> None:
    if (repository := await _holder(engine, name)) is None:
        raise NotLoaded(f"No repository has a model named {name!r}.")
    await repository.load(name)


async def unload_model(engine: Engine, name: str, *, dependents: bool = False) -> None:
    if (repository := await _holder(engine, name)) is not None:
        await repository.unload(name, dependents=dependents)
    elif name in engine:
        await unload_loaded(engine, name, dependents, _GRACE_SECONDS)
    else:
        raise NotLoaded(f"No model named {name!r} is loaded, or in a repository.")


async def _holder(engine: Engine, name: str) -> Repository | None:
    for repository in reversed(list(engine.repositories)):
        if name in await repository._names():
            return repository
    return None
