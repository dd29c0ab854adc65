"""What all the routes of one app, or of one gRPC server, share."""

import asyncio
import hmac
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from typing import TypeVar, TypeVarTuple

from greenroom.api.engine import Engine
from greenroom.api.handle import Handle
from greenroom.server.errors import Forbidden, Unauthorized
from greenroom.server.limits import Capacity, RequestPermit, ServerLimits
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_actors.endpoint.actor import Endpoint

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Past these, a request is read or a reply written off the loop. Each takes a few milliseconds.
LARGE_BYTES = 2**17
LARGE_VALUES = 2**14


class Frontend:
    """The engine, with the key and the limits that stand before it. Raises ConfigError."""

    def __init__(
        self,
        engine: Engine,
        api_key: object,
        model_control: object,
        limits: object,
        shared_memory: object = False,
    ):
        if not isinstance(engine, Engine):
            raise ConfigError(f"Serve a gr.Engine, not a {type(engine).__name__}.")
        for option, value in ("model_control", model_control), ("shared_memory", shared_memory):
            if not isinstance(value, bool):
                raise ConfigError(f"{option} must be True or False, not {value!r}.")
        if shared_memory and sys.platform != "linux":
            raise ConfigError("shared_memory needs Linux.")
        if not isinstance(limits, ServerLimits | None):
            raise ConfigError(f"limits must be a gr.ServerLimits, not a {type(limits).__name__}.")
        self.engine = engine
        self.model_control = bool(model_control)
        self.shared_memory = bool(shared_memory)
        self.limits = limits or ServerLimits()
        self.capacity = Capacity(self.limits)
        self.has_key = api_key is not None
        self._key = _checked_key(api_key) if self.has_key else b""
        # Few, since the loop competes with each for the GIL. They start on first use.
        self._threads = ThreadPoolExecutor(2, "greenroom server")

    def check_key(self, authorization: bytes) -> None:
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key):
            raise Unauthorized(
                f"The API key is {'wrong' if key else 'missing'}. Send it in the header "
                "'authorization: Bearer <key>'."
            )

    def check_shared_memory(self) -> None:
        if not self.shared_memory:
            raise Forbidden(
                "Clients may not use shared memory, since it lets them name the server's. To allow "
                "it, start the server with shared_memory=True (--allow-client-shm)."
            )

    def find(
        self, name: str, version: int | None = None, permit: RequestPermit | None = None
    ) -> tuple[Endpoint, Handle]:
        """A loaded model. The request that holds `permit` counts towards its share from here on."""
        if (registry := self.engine.registry).closing:
            raise Unavailable("The engine is stopping, or has stopped.")
        endpoint = registry.find(name, version)
        if permit is not None and len(registry.endpoints) > 1:
            permit.assign(endpoint.name)
        return endpoint, self.engine.handle(name, version)

    def handles(self) -> dict[str, Handle]:
        """The highest version of each model, in the order of loading."""
        return {name: self.engine.handle(name) for name, _ in self.engine.running().endpoints}

    def ready(self) -> bool:
        if not self.engine.started or (registry := self.engine.registry).closing:
            return False
        return not any(
            endpoint.closed or endpoint.scheduler.broken for endpoint in registry.endpoints.values()
        )

    def check_ready(self, name: str, version: int | None = None) -> None:
        endpoint, _ = self.find(name, version)
        if endpoint.closed or not endpoint.scheduler.ready:
            why = endpoint.closed or endpoint.scheduler.broken
            raise Unavailable(why or f"Model {name!r} is loaded, but cannot run a request yet.")

    async def run(
        self, large: bool, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Call a function: here, or on a thread if its work is `large`.

        A call into C keeps the GIL, so the function must also take its data a slice at a time.
        """
        if not large:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


@cache
def release() -> str:
    try:
        return metadata.version("greenroom")
    except metadata.PackageNotFoundError:  # Run from a checkout that was never installed.
        return "unknown"


def _checked_key(key: object) -> bytes:
    # An empty key is most likely an unset variable, which must not open the server.
    if not isinstance(key, str) or not key or not all("!" <= letter <= "~" for letter in key):
        raise ConfigError(
            "api_key must be None, or ASCII text that is not empty and has no spaces or line ends."
        )
    return key.encode()
