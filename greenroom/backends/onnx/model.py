"""The ONNX Runtime adapter."""

import copy
import ctypes
import os
import threading
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from greenroom.backends.batch_check import MIXES, ProbeInput, batching_problem, warn_unbatched
from greenroom.backends.contract import (
    DEFAULT_BATCH_SIZE,
    batch_size_is_open,
    empty_answers,
    has_no_work,
    ones,
    returned_outputs,
)
from greenroom.backends.onnx.config import (
    GraphSignature,
    GraphTensor,
    complete,
    first_axis_looks_like_batch,
    first_axis_names,
)
from greenroom_actors.config import ModelConfig
from greenroom_actors.config.checks import is_whole
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, as_tensor, filled, on_host
from greenroom_runtime.threads import usable_cores

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_BFLOAT16 = 16  # In ONNX's TensorProto.DataType.
# The sizes tried for variable dimensions, until the graph runs: for text, images and sound.
_TRIAL_SIZES = (8, 64, 224, 4096)
_MAX_TRIAL_ELEMENTS = 2**22


class OnnxModel(Model):
    """Serves an ONNX file. The config is read from the graph, where `engine.load` is given none.

    `threads` is how many threads each instance computes with. By default the instances share the
    cores equally. Raises ConfigError for a missing file, and ImportError without the `onnx` extra.
    """

    # ONNX Runtime has its own streams and allocator, and uploads fastest from pinned memory.
    input_memory = ("pinned", "host")

    def __init__(self, path: str | os.PathLike[str], *, threads: int | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"OnnxModel takes the path of a file, not a {type(path).__name__}.")
        if threads is not None and not is_whole(threads, 1):
            raise ConfigError(f"threads must be a whole number, 1 or more, not {threads!r}.")
        self.path = Path(path).expanduser().absolute()
        self.threads = threads
        self._check_file()
        _runtime()
        self._lock = threading.Lock()
        self._shared: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def configure(self, config: ModelConfig | None) -> ModelConfig:
        self._check_file()
        self._shared = WeakValueDictionary()  # A reload must read the file again.
        runtime = _runtime()
        options = _options(self.threads or usable_cores())
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.log_severity_level = 4  # A trial run may fail, and that is no error.
        providers = [_CPU]
        on_gpu = config and any(group.device != "cpu" for group in config.instance_group)
        if on_gpu and _CUDA in runtime.get_available_providers():
            providers.append(_CUDA)  # Some operators exist only there.
        try:
            session = runtime.InferenceSession(self.path, options, providers=providers)
        except Exception as error:
            raise ConfigError(f"ONNX Runtime cannot load {self.path}: {error}") from error
        graph, given = GraphSignature.of(session), config or ModelConfig()
        if batch_size_is_open(config) and first_axis_looks_like_batch(graph):
            batched = complete(replace(given, max_batch_size=DEFAULT_BATCH_SIZE), graph)
            if (problem := self._batching_problem(session, batched)) is None:
                return batched
            warn_unbatched(self, problem)
        return complete(given, graph)

    def load(self, instance: InstanceInfo) -> None:
        threads = self.threads or _share_of_cores(instance.config)
        # With no thread pool to fight over, instances can share one session. That keeps one copy
        # of the weights in memory, and in the processor's cache.
        if threads == 1 and instance.device == "cpu":
            with self._lock:
                session = self._shared["cpu"] = self._shared.get("cpu") or self._open("cpu", 1)
        else:
            session = self._open(instance.device, threads)
        self._attach(session, instance.config)

    def execute(self, batch: Batch) -> Any:
        if has_no_work(batch, self._config):
            return empty_answers(batch, self._config)
        outputs = self._run(batch)
        if self._fixed_rows > batch.size:
            for name in outputs.keys() - self._rowless:
                outputs[name] = outputs[name][: batch.size]
        return outputs

    def unload(self) -> None:
        self._session: Any = None

    def __repr__(self) -> str:
        return f"OnnxModel({str(self.path)!r}, threads={self.threads})"

    def _attach(self, session: Any, config: ModelConfig) -> None:
        self._session, self._config = session, config
        graph = GraphSignature.of(self._session)
        inputs = graph.inputs | graph.defaults
        self._outputs = returned_outputs(config) or [
            name for name, port in graph.outputs.items() if port.data_type
        ]
        self._fixed_rows = max(graph.fixed_rows(config).values(), default=0)
        self._rowless = {s.name for s in (*config.inputs, *config.outputs) if s.is_shape_tensor}
        self._strings = {name for name, port in inputs.items() if port.data_type == "BYTES"}
        self._bf16_inputs = {name for name, port in inputs.items() if port.data_type == "BF16"}
        self._bf16_outputs = any(graph.outputs[name].data_type == "BF16" for name in self._outputs)
        if self._strings and self._bf16_outputs:
            raise ConfigError(
                "ONNX Runtime's Python API cannot take strings and give BF16 in one run. Export "
                "the model with FP32 outputs."
            )

    def _batching_problem(self, session: Any, config: ModelConfig) -> str | None:
        trial = copy.copy(self)
        trial._attach(session, config)
        graph = GraphSignature.of(session)
        ports = [(port, numpy_type(port.data_type or "")) for port in graph.inputs.values()]
        scalars = {port.name: ones((), dtype) for port, dtype in ports if not port.shape}

        def run(inputs: dict[str, Array]) -> dict[str, Array]:
            return {name: on_host(as_tensor(array)) for name, array in trial._run(inputs).items()}

        tried: list[dict[str, list[int]]] = []
        for size in _TRIAL_SIZES:
            shapes = {port.name: _trial_shape(port, size) for port, _ in ports if port.shape}
            if tried and (shapes in tried or sum(map(prod, shapes.values())) > _MAX_TRIAL_ELEMENTS):
                break
            tried.append(shapes)
            inputs = {
                p.name: _probe_input(p.name, dtype, shapes[p.name]) for p, dtype in ports if p.shape
            }
            if (problem := batching_problem(run, inputs, scalars)) in (None, MIXES):
                break
        if problem is None and len(first_axis_names(graph)) > 1:
            # A name of its own may mean a filter. That drops zeros, if it drops anything.
            return batching_problem(lambda given: run(_zero_floats(given)), inputs, scalars)
        return problem

    def _check_file(self) -> None:
        if not self.path.is_file():
            problem = "is a folder" if self.path.is_dir() else "does not exist"
            raise ConfigError(f"{self.path} {problem}. Give OnnxModel the path of an .onnx file.")

    def _open(self, device: str, threads: int) -> Any:
        runtime, options = _runtime(), _options(threads)
        if device == "cpu":
            return runtime.InferenceSession(self.path, options, providers=[_CPU])
        if _CUDA in runtime.get_available_providers():
            cuda = _CUDA, {"device_id": int(device.partition(":")[2])}
            session = runtime.InferenceSession(self.path, options, providers=[cuda, _CPU])
            if _CUDA in session.get_providers():  # It falls back to the CPU with only a warning.
                session.disable_fallback()
                return session
        raise ConfigError(
            f"An instance is on {device}, but this ONNX Runtime cannot start {_CUDA}. Install "
            "onnxruntime-gpu, with the CUDA and cuDNN libraries it needs, or use device='cpu'."
        )

    def _prepare(self, name: str, tensor: Any) -> Any:
        array = tensor if type(tensor) is np.ndarray else on_host(as_tensor(tensor))
        if self._fixed_rows and name not in self._rowless:
            array = _fill_rows(array, self._fixed_rows)
        if name in self._strings:
            return _decode(name, array)
        if name in self._bf16_inputs:
            bits = np.asarray(array, order="C").view(np.uint16)
            return _runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16)
        return array

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        feed = {name: self._prepare(name, tensor) for name, tensor in inputs.items()}
        if not self._bf16_outputs:
            return dict(zip(self._outputs, self._session.run(self._outputs, feed)))
        wrap = _runtime().OrtValue.ortvalue_from_numpy
        values = {
            name: wrap(np.asarray(value, order="C")) if type(value) is np.ndarray else value
            for name, value in feed.items()
        }
        outputs = self._session.run_with_ort_values(self._outputs, values)
        return dict(zip(self._outputs, map(_to_numpy, outputs)))


def _runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
    return require("onnxruntime", extra="onnx", needed_for="gr.OnnxModel")


def _options(threads: int) -> Any:
    runtime = _runtime()
    runtime.disable_telemetry_events()  # For a runtime that was imported before we were.
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def _share_of_cores(config: ModelConfig) -> int:
    instances = sum(group.count for group in config.instance_group) or 1
    return max(1, usable_cores() // instances)


def _trial_shape(port: GraphTensor, size: int) -> list[int]:
    """One row's shape. Exporters often leave an image's channels variable, though they are not."""
    named = zip(port.dims[1:], port.shape[1:])
    return [dim if dim != -1 else 3 if "channel" in str(name) else size for dim, name in named]


def _probe_input(name: str, dtype: np.dtype[Any], row_shape: list[int]) -> ProbeInput:
    if dtype.hasobject:
        return ProbeInput(dtype, row_shape, [b"1", b"2"])
    if name == "token_type_ids":  # Many models have only one type.
        return ProbeInput(dtype, row_shape, [0])
    # No zero for other numbers: older runtimes crash on dividing an integer by it.
    return ProbeInput(dtype, row_shape, [1], [0 if "mask" in name or dtype.kind == "b" else 2])


def _zero_floats(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: np.zeros_like(a) if a.dtype.kind == "f" else a for name, a in arrays.items()}


def _fill_rows(array: Array, rows: int) -> Array:
    """Repeat the rows that are there: unlike zeros, they are surely valid input."""
    if array.ndim == 0 or len(array) >= rows:
        return array
    shape = rows, *array.shape[1:]
    return np.resize(array, shape) if array.size else filled(shape, array.dtype)


def _decode(name: str, array: Array) -> Array:
    """ONNX Runtime would turn bytes into their repr, "b'...'"."""
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"Input {name!r} must be UTF-8, as all ONNX strings are, but it is not: {error}."
        ) from error


def _to_numpy(value: Any) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    array = np.empty(value.shape(), numpy_type("BF16"))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
