"""Tells what the command was given to serve, and loads it."""

import os
import re
from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from greenroom.api.encoders.models import Classifier, Embedder, Reranker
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
_KINDS: dict[str, Any] = {
    "embedder": Embedder,
    "reranker": Reranker,
    "classifier": Classifier,
    "llm": LLM,
}


class ModelSource(NamedTuple):
    """One model on the command line: its default name, and what loads it under a name."""

    name: str
    load: Callable[[str, Engine], Awaitable[None]]


def choose_loader(options: Namespace) -> Loader:
    """Raises ConfigError at once, before a port is taken or a library is imported."""
    found = [_identify(options, source) for source in options.sources]
    roots = [each for each in found if isinstance(each, Path)]
    models = [each for each in found if isinstance(each, ModelSource)]
    if len(roots) > 1:
        raise ConfigError(f"{roots[0]} and {roots[1]} are both repositories. Give one at most.")
    if not roots:
        _refuse(options, ("model_control", "load_model"), "models that are in no repository")
    if not models:
        _refuse(options, ("name",), "a repository, whose models have folders with their names")
    names = options.name or [model.name for model in models]
    if len(names) != len(models):
        raise ConfigError(f"Give --name once for each of the {len(models)} models, or not at all.")
    for name in names:
        if names.count(name) > 1 or any(os.path.isdir(root / name) for root in roots):
            raise ConfigError(f"Two models would be named {name!r}. Tell them apart with --name.")

    async def load(engine: Engine) -> None:
        for name, model in zip(names, models):
            await model.load(name, engine)
        for root in roots:
            await _load_repository(options, root, engine)

    return load


def _identify(options: Namespace, source: str) -> ModelSource | Path:
    """A path is a repository's."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if path.name == folders.CONFIG_FILE:
            folders.checked_root(path.parent)
        if _is_gguf(source):
            return ModelSource(path.stem, partial(_load_checkpoint, options, str(path)))
        _refuse(options, ("dtype", "quantize"), "a model file")
        backend = backend_of(path)
        return ModelSource(path.stem, partial(_load_file, options, path.absolute(), backend))
    if source and os.path.isdir(path):
        if any(os.path.isfile(path / name) for name in ("config.json", "modules.json")):
            name = Path(os.path.abspath(path)).name
            return ModelSource(name, partial(_load_checkpoint, options, str(path)))
        flags = "device", "max_batch_size", "dtype", "quantize", "latency_target"
        _refuse(options, flags, "a repository, whose models have configs of their own")
        return folders.checked_root(path)
    like_file = path.suffix in SUFFIXES or _is_gguf(source) or os.path.isdir(path.parent)
    if _HUB_NAME.fullmatch(source) and not like_file:
        return ModelSource(source, partial(_load_checkpoint, options, source))
    raise ConfigError(
        f"{source!r} does not exist. Give the path of a model repository or of a model file, "
        "or a Hugging Face name with its owner, such as openai-community/gpt2."
    )


def _is_gguf(source: str) -> bool:
    return source.lower().endswith(".gguf")


def _refuse(options: Namespace, flags: tuple[str, ...], what: str) -> None:
    for flag in flags:
        if getattr(options, flag) not in (None, False):
            raise ConfigError(f"--{flag.replace('_', '-')} does not apply to {what}. Leave it out.")


async def _load_repository(options: Namespace, root: Path, engine: Engine) -> None:
    others = len(engine.stats().models)
    repository = await engine.load_repository(root, models=options.load_model)
    if options.model_control or len(engine.stats().models) > others:
        return
    if repository.errors:
        raise ConfigError(f"No model of {root} loaded, for the reasons above.")
    raise ConfigError(
        f"There is no model to serve in {root}. A repository holds a folder for each model, such "
        "as resnet/1/model.onnx. To load models later, add --model-control."
    )


async def _load_file(
    options: Namespace, file: Path, backend: str, name: str, engine: Engine
) -> None:
    config = ModelConfig(
        backend=backend,
        default_model_filename=file.name,
        dynamic_batching=False,
        instance_group=[InstanceGroup(device=options.device or "cpu")],
    )
    if options.max_batch_size:
        config = replace(config, max_batch_size=options.max_batch_size, dynamic_batching=None)
    if options.latency_target:
        config = replace(config, dynamic_batching=options.latency_target)
    read = partial(file_definition, engine, name, 1, file, config)
    await engine.install(name, 1, await read_off_loop(name, read, "while loading"))


async def _load_checkpoint(options: Namespace, source: str, name: str, engine: Engine) -> None:
    flags = "device", "max_batch_size", "dtype", "quantize"
    given, kind = {flag: getattr(options, flag) for flag in flags}, "llm"
    if not _is_gguf(source):
        kind = await read_off_loop(name, partial(checkpoint_kind, source), "while loading")
    if kind == "llm":
        _refuse(options, ("latency_target",), "a language model")
    else:
        _refuse(options, ("quantize",), "an encoder")
    model = _KINDS[kind](source, **{k: v for k, v in given.items() if v})
    await engine.load(name, model, ModelConfig(dynamic_batching=options.latency_target))
