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
from greenroom.server.kserve.calls import InferCall, take_flag
from greenroom.server.kserve.extended import ExtendedModel
from greenroom.server.kserve.models import Document, ServedModel, ServedTensors
from greenroom.server.kserve.shared_memory import SharedRegions, regions_of
from greenroom.server.kserve.text_models import (
    ServedClassifier,
    ServedEmbedder,
    ServedFunction,
    ServedLanguage,
    ServedReranker,
)
from greenroom.server.limits import RequestPermit
from greenroom.triton.errors import NotSupported, for_failed_load, for_unknown_model
from greenroom.triton.repository.repository import (
    load_model,
    model_index,
    readiness_problem,
    unload_model,
)
from greenroom_actors.core.errors import Error, InvalidRequest, NotLoaded, Unavailable

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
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
        self._regions = regions_of(self._engine) if frontend.shared_memory else SharedRegions()

    def model(self, name: str, version: str, permit: RequestPermit | None = None) -> ServedModel:
        """An empty version is the highest."""
        try:
            endpoint, handle = self._frontend.find(name, _version_number(name, version), permit)
        except NotLoaded as error:
            raise for_unknown_model(error, name) from None
        return _SERVED_AS[type(handle)](endpoint, handle, self._frontend.limits)

    async def extended(
        self, model: ServedModel, call: InferCall, permit: RequestPermit
    ) -> ServedModel:
        """What to call in the model's place, where `call.options` is set."""
        assert call.options is not None
        extended = ExtendedModel(model, call.options, self._frontend)
        await extended.read_inputs(call, permit)
        return extended

    async def check_model_ready(self, name: str, version: str) -> None:
        if problem := await readiness_problem(self._engine, self.model(name, version).endpoint):
            raise Unavailable(problem)

    def metadata(self) -> Document:
        extensions = _EXTENSIONS + ["system_shared_memory"] * self._frontend.shared_memory
        return {"name": "greenroom", "version": release(), "extensions": extensions}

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
        config = parameters.pop("config", "")
        self._check_control(parameters)
        if not isinstance(config, str):
            raise InvalidRequest("The parameter config must be a string that holds JSON.")
        try:
            await load_model(self._engine, name, config=config)
        except Error as error:
            raise for_failed_load(error, name)  # noqa: B904 - it keeps the cause

    async def unload(self, name: str, parameters: dict[str, Any]) -> None:
        dependents = take_flag(parameters, "unload_dependents")
        self._check_control(parameters)
        await unload_model(self._engine, name, dependents=dependents)

    def regions(self, name: str) -> list[Document]:
        """With no name, all of them."""
        return self._regions.status(name)

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._frontend.check_shared_memory()
        self._regions.register(name, key, offset, byte_size)

    def unregister(self, name: str) -> None:
        """Clients begin with this, so it succeeds even where they may register nothing."""
        self._regions.unregister(name)

    def _check_control(self, parameters: dict[str, Any]) -> None:
        if not self._frontend.model_control:
            raise Forbidden(
                "Clients may not load or unload models. Start the server with model_control=True "
                "(--model-control) to allow it."
            )
        if parameters:
            raise InvalidRequest(
                f"The parameters {list(parameters)} are not supported. A model's files come only "
                "from the repository, since a client that could send some could run any code."
            )


def no_cuda_memory() -> NotSupported:
    return NotSupported("This server has no CUDA shared memory. Use system shared memory.")


def _version_number(name: str, version: str) -> int | None:
    if not version:
        return None
    if not (version.isascii() and version.isdigit() and len(version) < 20):
        raise NotFound(f"Model {name!r} has no version {version!r}; a version is a whole number.")
    return int(version)
