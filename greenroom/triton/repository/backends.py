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
from greenroom.triton.repository.configs import ConfigSource, onnx_config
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


def read_definition(name: str, file: Path, source: ConfigSource) -> ModelDefinition:
    """For an ONNX or PyTorch file."""
    backend = source.outline.backend
    if backend == "onnxruntime" and file.is_dir():  # With its weights in files beside it.
        file = file / FILE_NAMES[backend]
    check_contents(file)
    parameters = source.parameters()
    read = {_THREADS} if backend == "onnxruntime" else set()
    if unread := [key for key in parameters if key not in read]:
        log.warning("Model %r: these parameters have no effect in greenroom: %s.", name, unread)
    if backend == "pytorch":
        config, module = source.read(), _read_torch_file(file)
        # Not `configure`'s guess at a batch size: nothing in the file says which axis is the batch.
        made = module.configure(config)
        made = replace(made, max_batch_size=config.max_batch_size, parameters=config.parameters)
        return tensor_definition(module, source.final(made))
    graph = OnnxModel(file, threads=_threads(parameters))
    return tensor_definition(graph, source.final(onnx_config(graph, source, name)))


def check_contents(file: Path) -> None:
    try:
        with file.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except OSError as error:
        raise ConfigError(f"{file} cannot be read ({error.strerror}).") from error
    if start == _LFS_POINTER:
        raise ConfigError(f"{file} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if b"\0" in start and file.suffix == ".py":
        raise ConfigError(f"{file} has zero bytes, as UTF-16 does. Save it as UTF-8, for Python.")


def _threads(parameters: dict[str, str]) -> int | None:
    text = parameters.get(_THREADS, "0").strip()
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
