"""Tells what the command was given to serve, and loads it."""

import os
import re
from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.api.encoders.models import Embedder
from greenroom.api.engine import Engine
from greenroom.api.llm.model import LLM
from greenroom.backends.encoder.files import checkpoint_kind
from greenroom.triton.repository import folders
from greenroom.triton.repository.backends import SUFFIXES, backend_of
from greenroom.triton.repository.repository import file_definition
from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.registry import read_off_loop

Loader = Callable[[Engine], Awaitable[None]]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REPOSITORY_FLAGS = "model_control", "load_model"
_MODEL_FLAGS = "name", "device", "max_batch_size", "dtype"


def choose_loader(options: Namespace) -> Loader:
    """Raises ConfigError at once, before a port is taken or a library is imported."""
    source: str = options.source
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if path.name == folders.CONFIG_FILE:
            folders.checked_root(path.parent)
        _refuse(options, (*_REPOSITORY_FLAGS, "dtype"), "a model file")
        return partial(_load_file, options, path.absolute(), backend_of(path))
    if source and os.path.isdir(path) and not os.path.isfile(path / "config.json"):
        _refuse(options, _MODEL_FLAGS, "a repository, whose models have configs of their own")
        return partial(_load_repository, options, folders.checked_root(path))
    if source and os.path.isdir(path):
        source, name = str(path), Path(os.path.abspath(path)).name
    elif _HUB_NAME.fullmatch(source) and not (
        path.suffix in SUFFIXES or os.path.isdir(path.parent)
    ):
        name = source
    else:
        raise ConfigError(
            f"{source!r} does not exist. Give the path of a model repository or of a model file, "
            "or a Hugging Face name with its owner, such as openai-community/gpt2."
        )
    _refuse(options, _REPOSITORY_FLAGS, "a Hugging Face model")
    return partial(_load_checkpoint, options, source, options.name or name)


def _refuse(options: Namespace, flags: tuple[str, ...], what: str) -> None:
    for flag in flags:
        if getattr(options, flag) not in (None, False):
            raise ConfigError(f"--{flag.replace('_', '-')} does not apply to {what}. Leave it out.")


async def _load_repository(options: Namespace, root: Path, engine: Engine) -> None:
    repository = await engine.load_repository(root, models=options.load_model)
    if options.model_control or engine.stats().models:
        return
    if repository.errors:
        raise ConfigError(f"No model of {root} loaded, for the reasons above.")
    raise ConfigError(
        f"There is no model to serve in {root}. A repository holds a folder for each model, such "
        "as resnet/1/model.onnx. To load models later, add --model-control."
    )


async def _load_file(options: Namespace, file: Path, backend: str, engine: Engine) -> None:
    name = options.name or file.stem
    config = ModelConfig(
        backend=backend,
        default_model_filename=file.name,
        dynamic_batching=False,
        instance_group=[InstanceGroup(device=options.device or "cpu")],
    )
    if options.max_batch_size:
        config = replace(config, max_batch_size=options.max_batch_size, dynamic_batching=None)
    read = partial(file_definition, engine, name, 1, file, config)
    await engine.install(name, 1, await read_off_loop(name, read, "while loading"))


async def _load_checkpoint(options: Namespace, source: str, name: str, engine: Engine) -> None:
    given = {flag: getattr(options, flag) for flag in ("device", "max_batch_size", "dtype")}
    chosen: dict[str, Any] = {flag: value for flag, value in given.items() if value}
    if await read_off_loop(name, partial(checkpoint_kind, source), "while loading") == "embedder":
        await engine.load(name, Embedder(source, **chosen))
    else:
        await engine.load(name, LLM(source, **chosen))
