"""What each of the protocol's calls does, whichever way it came."""

from typing import Any

import msgspec

from greenroom.api.batched import FunctionHandle
from greenroom.api.encoders.handles import ClassifierHandle, EmbedderHandle, RerankerHandle
from greenroom.api.handle import Handle
from greenroom.api.llm.handle import LLMHandle
from greenroom.api.tensor import ModelHandle
from greenroom.observe.statistics import statistics
from greenroom.server.errors import Forbidden, NotFound, for_client
from greenroom.server.frontend import Frontend, release
from greenroom.server.kserve.calls import take_flag
from greenroom.server.kserve.models import Document, ServedModel, ServedTensors
from greenroom.server.kserve.text_models import (
    ServedClassifier,
    ServedEmbedder,
    ServedFunction,
    ServedLanguage,
    ServedReranker,
)
from greenroom.server.limits import RequestPermit
from greenroom.triton.repository.repository import load_model, model_index, unload_model
from greenroom_actors.core.errors import InvalidRequest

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
_SERVED_AS: dict[type[Handle], type[ServedModel]] = {
    ModelHandle: ServedTensors,
    FunctionHandle: ServedFunction,
    LLMHandle: ServedLanguage,
    EmbedderHandle: ServedEmbedder,
    ClassifierHandle: ServedClassifier,
    RerankerHandle: ServedReranker,
}


class InferenceService:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._engine = frontend.engine

    def model(self, name: str, version: str, permit: RequestPermit | None = None) -> ServedModel:
        """An empty version is the highest."""
        endpoint, handle = self._frontend.find(name, _version_number(name, version), permit)
        return _SERVED_AS[type(handle)](endpoint, handle, self._frontend.limits)

    def check_model_ready(self, name: str, version: str) -> None:
        self._frontend.check_ready(name, _version_number(name, version))

    def metadata(self) -> Document:
        return {"name": "greenroom", "version": release(), "extensions": _EXTENSIONS}

    def model_metadata(self, name: str, version: str) -> Document:
        model = self.model(name, version)
        versions = [model.endpoint.version] if version else self._engine.registry.versions(name)
        return model.metadata(versions)

    def model_config(self, name: str, version: str) -> Document:
        return self.model(name, version).triton_config()

    def statistics(self, name: str, version: str) -> Document:
        """For one version, all of one model's, or all models'."""
        loaded = self._engine.registry.endpoints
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
            for entry in await model_index(self._engine)
            if entry.state == "READY" or not only_ready
        ]

    async def load(self, name: str, parameters: dict[str, Any]) -> None:
        self._check_control(parameters)
        await load_model(self._engine, name)

    async def unload(self, name: str, parameters: dict[str, Any]) -> None:
        dependents = take_flag(parameters, "unload_dependents")
        self._check_control(parameters)
        await unload_model(self._engine, name, dependents=dependents)

    def _check_control(self, parameters: dict[str, Any]) -> None:
        if not self._frontend.model_control:
            raise Forbidden(
                "Clients may not load or unload models. Start the server with model_control=True "
                "(--model-control) to allow it."
            )
        if parameters:
            raise InvalidRequest(
                f"The parameters {list(parameters)} are not supported. A model's config and files "
                "come only from the repository."
            )


def _version_number(name: str, version: str) -> int | None:
    if not version:
        return None
    if not (version.isascii() and version.isdigit() and len(version) < 20):
        raise NotFound(f"Model {name!r} has no version {version!r}; a version is a whole number.")
    return int(version)
