"""What every kind of model gives `engine.load`, and what every handle has."""

import asyncio
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from greenroom.api.sync import Sync
from greenroom_actors.config import ModelConfig
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry
from greenroom_actors.schedulers.definition import ModelDefinition


class HandleOwner(Protocol):
    """The engine, as its handles see it."""

    @property
    def registry(self) -> Registry: ...

    def find_loop(self) -> asyncio.AbstractEventLoop: ...

    def successor(self, endpoint: Endpoint) -> Endpoint: ...


class Handle:
    """Answers for one name and version of an engine, through reloads, until it is unloaded."""

    def __init__(self, endpoint: Endpoint, engine: HandleOwner) -> None:
        self._endpoint = endpoint
        self._engine = engine

    @property
    def name(self) -> str:
        return self._endpoint.model_name

    @property
    def version(self) -> int:
        return self._endpoint.version

    def find_loop(self) -> asyncio.AbstractEventLoop:
        """The loop for a blocking call. After a fork, this moves the handle to the new load."""
        loop = self._engine.find_loop()
        self._endpoint = self._engine.successor(self._endpoint)
        return loop

    def __repr__(self) -> str:
        return f"<greenroom {type(self).__name__} {self.name!r}, version {self.version}>"


H_co = TypeVar("H_co", bound=Handle, covariant=True)


class SyncHandle(Sync[H_co]):
    """The base of each handle's `.sync`. A subclass lists the calls, each wrapped in `blocking`."""

    def __init__(self, handle: H_co) -> None:
        super().__init__(handle, handle.find_loop)

    @property
    def name(self) -> str:
        return self._target.name

    @property
    def version(self) -> int:
        return self._target.version


class Loadable(ABC, Generic[H_co]):
    """A kind of model. Its definition names the scheduler, and `handle_type` the handle."""

    handle_type: type[H_co]

    @abstractmethod
    async def define(self, name: str, config: ModelConfig | None) -> ModelDefinition:
        """Check the config given to `engine.load`. Read any files with `read_off_loop`."""

    def on_load(self, endpoint: Endpoint) -> None:
        """The endpoint now serves its definition."""

    def before_unload(self, endpoint: Endpoint) -> None:
        """A swap or an unload has begun. If the swap fails, `on_load` is called again."""
