"""What each of the protocol's calls does, whichever way it came."""

import hmac
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec

from greenroom.api.batched import FunctionHandle
from greenroom.api.engine import Engine
from greenroom.api.tensor import ModelHandle
from greenroom.observe.statistics import statistics
from greenroom.server.failures import Forbidden, NotFound, Unauthorized, for_client
from greenroom.server.kserve.calls import take_flag
from greenroom.server.kserve.models import Document, Served, ServedTensors
from greenroom.server.kserve.text_models import ServedFunction, ServedLanguage
from greenroom.server.limits import Capacity, checked_limits
from greenroom.triton.repository.control import load_model, model_index, unload_model
from greenroom_actors.core.errors import ConfigError, InvalidRequest, Unavailable

_EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "sequence(string_id)",
    "statistics",
]


class Service:
    def __init__(self, engine: Engine, api_key: object, model_control: object, limits: object):
        if not isinstance(engine, Engine):
            raise ConfigError(f"Serve a gr.Engine, not a {type(engine).__name__}.")
        if not isinstance(model_control, bool):
            raise ConfigError(f"model_control must be True or False, not {model_control!r}.")
        self.engine = engine
        self.limits = checked_limits(limits)
        self.capacity = Capacity(self.limits)
        self.has_key = api_key is not None
        self._key = _checked_key(api_key) if self.has_key else b""
        self._model_control = model_control

    def check_key(self, authorization: bytes) -> None:
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key):
            raise Unauthorized(
                f"The API key is {'wrong' if key else 'missing'}. Send it in the header "
                "'authorization: Bearer <key>'."
            )

    def model(self, name: str, version: str) -> Served:
        """An empty version is the highest."""
        engine = self.engine
        registry = engine.registry
        if registry.closing:
            raise Unavailable("The engine is stopping, or has stopped.")
        endpoint = engine.registry.find(name, _version_number(name, version) if version else None)
        handle = engine.handle(name, endpoint.version)
        if isinstance(handle, ModelHandle):
            return ServedTensors(endpoint, handle, self.limits)
        kind = ServedFunction if isinstance(handle, FunctionHandle) else ServedLanguage
        return kind(endpoint, handle, self.limits)

    def ready(self) -> bool:
        if not self.engine.started or (registry := self.engine.registry).closing:
            return False
        return not any(
            endpoint.closed or endpoint.scheduler.broken for endpoint in registry.endpoints.values()
        )

    def check_model_ready(self, name: str, version: str) -> None:
        endpoint = self.model(name, version).endpoint
        if endpoint.closed or not endpoint.scheduler.ready:
            why = endpoint.closed or endpoint.scheduler.broken
            raise Unavailable(why or f"Model {name!r} is loaded, but cannot run a request yet.")

    def metadata(self) -> Document:
        try:
            release = version("greenroom")
        except PackageNotFoundError:  # Run from a checkout that was never installed.
            release = "unknown"
        return {"name": "greenroom", "version": release, "extensions": _EXTENSIONS}

    def model_metadata(self, name: str, version: str) -> Document:
        model = self.model(name, version)
        versions = [model.endpoint.version] if version else self.engine.registry.versions(name)
        return model.metadata(versions)

    def model_config(self, name: str, version: str) -> Document:
        return self.model(name, version).triton_config()

    def statistics(self, name: str, version: str) -> Document:
        """For one version, all of one model's, or all models'."""
        loaded = self.engine.registry.endpoints
        endpoints = [loaded[key] for key in sorted(loaded) if name in ("", key[0])]
        if name or version:
            named = self.model(name, version).endpoint
            endpoints = [named] if version else endpoints
        return {
            "model_stats": [msgspec.to_builtins(statistics(endpoint)) for endpoint in endpoints]
        }

    async def index(self, only_ready: bool) -> list[Document]:
        return [
            {"name": for_client(entry.name), "state": entry.state}
            | ({"version": str(entry.version)} if entry.version else {})
            | ({"reason": for_client(entry.reason)} if entry.reason else {})
            for entry in await model_index(self.engine)
            if entry.state == "READY" or not only_ready
        ]

    async def load(self, name: str, parameters: dict[str, Any]) -> None:
        self._check_control(parameters)
        await load_model(self.engine, name)

    async def unload(self, name: str, parameters: dict[str, Any]) -> None:
        dependents = take_flag(parameters, "unload_dependents")
        self._check_control(parameters)
        await unload_model(self.engine, name, dependents=dependents)

    def _check_control(self, parameters: dict[str, Any]) -> None:
        if not self._model_control:
            raise Forbidden(
                "Clients may not load or unload models. Start the server with model_control=True "
                "(--model-control) to allow it."
            )
        if parameters:
            raise InvalidRequest(
                f"The parameters {list(parameters)} are not supported. A model's config and files "
                "come only from the repository."
            )


def _checked_key(key: object) -> bytes:
    # An empty key is most likely an unset variable, which must not open the server.
    if not isinstance(key, str) or not key or not all("!" <= letter <= "~" for letter in key):
        raise ConfigError(
            "api_key must be None, or ASCII text that is not empty and has no spaces or line ends."
        )
    return key.encode()


def _version_number(name: str, version: str) -> int:
    if not (version.isascii() and version.isdigit() and len(version) < 20):
        raise NotFound(f"Model {name!r} has no version {version!r}; a version is a whole number.")
    return int(version)
