"""From a model's file and config to what the engine loads. Everything here reads the disk."""

from __future__ import annotations

import logging
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from greenroom.backends.onnx.model import OnnxModel
from greenroom.backends.pytorch.model import TorchModel
from greenroom.triton.python_backend.auto_complete import DEFAULT_BATCHING
from greenroom.triton.python_backend.context import ModelControl
from greenroom.triton.repository.folders import FILE_NAMES, file_inside, listing
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.schedulers.definition import ModelDefinition, tensor_definition
from greenroom_runtime.extras import require

SUFFIXES = {
    ".onnx": "onnxruntime",
    ".pt": "pytorch",
    ".pth": "pytorch",
    ".pt2": "pytorch",
    ".py": "python",
}

_LFS_POINTER = b"version https://git-lfs"
_THREADS = "intra_op_thread_count"

log = logging.getLogger("greenroom")


def find_file(folder: Path, config: ModelConfig) -> tuple[Path, ModelConfig]:
    """The model's file in a version folder, and the config with its backend filled in."""
    backend, name = config.backend, config.default_model_filename
    if backend and backend not in FILE_NAMES:
        raise ConfigError(
            f"{folder.parent} needs the backend {backend!r}, and greenroom runs "
            f"{', '.join(FILE_NAMES)}. Export the model to one of those."
        )
    names = [name] if name else [FILE_NAMES[backend]] if backend else list(FILE_NAMES.values())
    for candidate in names:
        if os.path.exists(file := file_inside(folder, candidate)):
            backend = backend or backend_of(file)
            return file, replace(config, backend=backend, default_model_filename=candidate)
    raise ConfigError(
        f"{folder} has no {' or '.join(names)}; it holds {listing(folder)}. Rename the model's "
        "file, or give its name as default_model_filename."
    )


def backend_of(file: Path) -> str:
    if (backend := SUFFIXES.get(file.suffix.lower())) is None:
        raise ConfigError(f"{file} is of no known kind. Model files end in {', '.join(SUFFIXES)}.")
    return backend


def read_definition(
    control: ModelControl, name: str, version: int, file: Path, config: ModelConfig
) -> ModelDefinition:
    if config.backend == "onnxruntime" and file.is_dir():  # With its weights in files beside it.
        file = file / FILE_NAMES[config.backend]
    _check_contents(file)
    if config.backend == "python":
        from greenroom.triton.python_backend.model import PythonModel, python_definition

        python = PythonModel(control, name, version, file)
        return python_definition(python, _with_warmup_rows(config, python.configure(config)))
    read = {_THREADS} if config.backend == "onnxruntime" else set()
    if unread := [key for key in config.parameters if key not in read]:
        log.warning("Model %r: these parameters have no effect in greenroom: %s.", name, unread)
    if config.backend == "pytorch":
        module = _read_torch_file(file)
        # Not `configure`'s guess at a batch size: nothing in the file says which axis is the batch.
        made = module.configure(config)
        made = replace(made, max_batch_size=config.max_batch_size, parameters=config.parameters)
        return tensor_definition(module, made)
    graph = OnnxModel(file, threads=_threads(config))
    if not (config.inputs and config.outputs) and config.dynamic_batching is False:
        # Triton turns batching on for a config that it has to complete.
        config = replace(config, dynamic_batching=DEFAULT_BATCHING)
    made = _with_warmup_rows(config, graph.configure(config))
    return tensor_definition(graph, made if made.max_batch_size else _unbatched(made))


def _with_warmup_rows(given: ModelConfig, completed: ModelConfig) -> ModelConfig:
    """Warm-up data was read with no rows, if it is the model that turned out to batch."""
    if given.max_batch_size or not completed.max_batch_size:
        return completed
    rowless = {spec.name for spec in completed.inputs if spec.is_shape_tensor}
    warmups = [
        replace(
            warmup, inputs={n: a if n in rowless else a[None] for n, a in warmup.inputs.items()}
        )
        for warmup in completed.model_warmup
    ]
    return replace(completed, model_warmup=warmups)


def _unbatched(config: ModelConfig) -> ModelConfig:
    mine = config.dynamic_batching is DEFAULT_BATCHING
    return replace(config, dynamic_batching=False) if mine else config


def _check_contents(file: Path) -> None:
    try:
        with file.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except OSError as error:
        raise ConfigError(f"{file} cannot be read ({error.strerror}).") from error
    if start == _LFS_POINTER:
        raise ConfigError(f"{file} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if b"\0" in start and file.suffix == ".py":
        raise ConfigError(f"{file} has zero bytes, as UTF-16 does. Save it as UTF-8, for Python.")


def _threads(config: ModelConfig) -> int | None:
    text = config.parameters.get(_THREADS, "0").strip()
    if not (text.isascii() and text.isdecimal()):
        raise ConfigError(f"{_THREADS} must be a whole number, not {text!r}.")
    return int(text) or None


def _read_torch_file(file: Path) -> TorchModel:
    torch: Any = require("torch", extra="torch", needed_for="A PyTorch model file")
    try:
        if file.suffix.lower() == ".pt2":
            return TorchModel(torch.export.load(file).module())
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return TorchModel(torch.jit.load(file, map_location="cpu"))
    except Exception as error:
        raise ConfigError(
            f"PyTorch cannot load {file}: {str(error).partition('. ')[0]}. It must come from "
            "torch.jit.save, or from torch.export.save as a .pt2; torch.save is not enough."
        ) from error
