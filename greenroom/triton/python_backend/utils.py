"""What a model.py gets when it imports `triton_python_backend_utils`."""

import logging
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from greenroom.triton.python_backend.auto_complete import AutoCompleteConfig
from greenroom.triton.python_backend.context import calling_context
from greenroom.triton.python_backend.requests import (
    RELEASE_ALL,
    RELEASE_RESCHEDULE,
    SEQUENCE_END,
    SEQUENCE_START,
)
from greenroom.triton.python_backend.requests import InferenceRequest as InferenceRequest
from greenroom.triton.python_backend.senders import COMPLETE_FINAL
from greenroom.triton.python_backend.values import TYPE_NAMES
from greenroom.triton.python_backend.values import InferenceResponse as InferenceResponse
from greenroom.triton.python_backend.values import Tensor as Tensor
from greenroom.triton.python_backend.values import TritonError as TritonError
from greenroom.triton.python_backend.values import TritonModelException as TritonModelException
from greenroom_actors.config.export import triton_type
from greenroom_actors.core.errors import Error, NotLoaded
from greenroom_runtime.tensors.dtypes import numpy_type, type_name
from greenroom_runtime.tensors.host import Array

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = RELEASE_RESCHEDULE
TRITONSERVER_RESPONSE_COMPLETE_FINAL = COMPLETE_FINAL
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 1
TRITON_STRING_TO_NUMPY = {triton_type(name): numpy_type(name).type for name in TYPE_NAMES[:-1]}

ModelConfig = AutoCompleteConfig

_log = logging.getLogger("greenroom.models")


class PreferredMemory:
    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = preferred_memory_type
        self.preferred_device_id = preferred_device_id


class Logger:
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    @staticmethod
    def log(message: object, level: int = INFO) -> None:
        _log.log(level, "%s", message)

    log_info = staticmethod(partial(log, level=INFO))
    log_warn = staticmethod(partial(log, level=WARNING))
    log_error = staticmethod(partial(log, level=ERROR))
    log_verbose = staticmethod(partial(log, level=VERBOSE))


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((t for t in inference_response.output_tensors() if t.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((spec for spec in model_config.get("input", ()) if spec["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((spec for spec in model_config.get("output", ()) if spec["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return numpy_type(type_name(triton_type_string)).type


def triton_to_numpy_type(data_type: int) -> Any:
    return numpy_type(TYPE_NAMES[data_type - 1]).type if 0 < data_type <= len(TYPE_NAMES) else None


def numpy_to_triton_type(data_type: Any) -> int:
    return TYPE_NAMES.index(type_name(data_type)) + 1


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    items = Tensor("", input_tensor).as_numpy().flat
    return b"".join(len(item).to_bytes(4, "little") + item for item in items)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    data, items, end = bytes(encoded_tensor), list[bytes](), 0
    while end < len(data):
        start = end + 4
        if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
            raise TritonModelException(f"The data ends inside string {len(items) + 1}.")
        items.append(data[start:end])
    return np.array(items, object)


def get_model_dir() -> str:
    return str(calling_context().folder)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    registry = calling_context().registry

    async def ready() -> bool:
        try:
            endpoint = registry.find(model_name, int(model_version) if model_version else None)
        except NotLoaded:
            return False
        return endpoint.scheduler.ready

    return bool(_on_engine(ready()))


def load_model(model_name: str, config: str = "", files: Any = None) -> None:
    if config or files:
        raise TritonModelException(
            "greenroom loads a model only from its repository. Leave out config and files."
        )
    _on_engine(calling_context().control.load(model_name))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    context = calling_context()
    unloading = context.control.unload(model_name, dependents=unload_dependents)
    if model_name == context.name:  # It cannot end before this call has.
        context.start(unloading)
    else:
        _on_engine(unloading)


def _on_engine(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return calling_context().run(work)
    except Error as error:
        raise TritonModelException(str(error)) from error


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"greenroom's triton_python_backend_utils has no {name!r}. docs/reference/triton.md lists "
        "what it has."
    )
