"""What a model.py gets when it imports `triton_python_backend_utils`.

`main` imports the model, and calls it when the engine says. The model handles the classes of
`values`, `requests`, `bls`, `metrics` and `auto_complete`, which reach the engine through `link`.
`wire` has the messages, and is all that the engine's side imports.
"""

import logging
from collections.abc import Mapping
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn

import numpy as np

from greenroom_runtime.tensors.dtypes import numpy_type, type_name
from greenroom_runtime.tensors.host import Array

from .auto_complete import AutoCompleteConfig
from .bls import InferenceRequest as InferenceRequest
from .bls import InferenceTrace as InferenceTrace
from .bls import PreferredMemory as PreferredMemory
from .link import process
from .metrics import MetricFamily as MetricFamily
from .requests import COMPLETE_FINAL, RELEASE_ALL, RELEASE_RESCHEDULE
from .values import TYPE_NAMES, checked_text, message_text
from .values import InferenceResponse as InferenceResponse
from .values import Tensor as Tensor
from .values import TritonError as TritonError
from .values import TritonModelException as TritonModelException
from .wire import SEQUENCE_END, SEQUENCE_START

ModelConfig = AutoCompleteConfig

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = RELEASE_RESCHEDULE
TRITONSERVER_RESPONSE_COMPLETE_FINAL = COMPLETE_FINAL
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 1
TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name.replace('BYTES', 'STRING')}": numpy_type(name).type for name in TYPE_NAMES[:-1]
}


class LogLevel(IntEnum):
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG


class Logger:
    """Writes to the engine's `greenroom.models` logger."""

    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: object, level: LogLevel = LogLevel.INFO) -> None:
        if not isinstance(level, LogLevel):
            raise TypeError(f"level must be one such as Logger.INFO, not {level!r:.80}.")
        process.link.tell("log", int(level), message_text(message))

    log_info = staticmethod(partial(log, level=LogLevel.INFO))
    log_warn = staticmethod(partial(log, level=LogLevel.WARNING))
    log_error = staticmethod(partial(log, level=LogLevel.ERROR))
    log_verbose = staticmethod(partial(log, level=LogLevel.VERBOSE))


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
    items = Tensor("strings", input_tensor).as_numpy().flat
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
    return process.model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    name = checked_text("model_name", model_name)
    return bool(process.link.ask("is_ready", name, int(model_version or -1)))


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    name, text = checked_text("model_name", model_name), checked_text("config", config)
    given = {checked_text("A file's name", key): bytes(data) for key, data in (files or {}).items()}
    process.link.ask("load", name, text, given)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    process.link.ask("unload", checked_text("model_name", model_name), bool(unload_dependents))


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"greenroom's triton_python_backend_utils has no {name!r}. docs/reference/triton.md lists "
        "what it has."
    )
