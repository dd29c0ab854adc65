"""Tells what the command was given to serve, and loads it."""

import os
import re
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from greenroom.api.encoders.models import Classifier, Embedder, Reranker
from greenroom.api.engine import Engine
from greenroom.api.llm.model import LLM, MODEL_LIMITS
from greenroom.backends.encoder.files import checkpoint_kind
from greenroom.triton.repository import folders
from greenroom.triton.repository.backends import SUFFIXES, backend_of
from greenroom.triton.repository.configs import ConfigSource
from greenroom.triton.repository.repository import load_file
from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.registry import read_off_loop
from greenroom_actors.schedulers.generation.limits import KVCache

Loader = Callable[[Engine], Awaitable[None]]


_CACHE_FLAGS = [f"kv_cache_{field.name}" for field in fields(KVCache)]
_LLM_FLAGS = [f.name for f in fields(LLM) if f.name not in ("source", "kv_cache")] + _CACHE_FLAGS
_FILE_FLAGS = "device", "max_batch_size"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REPOSITORY = "a repository, whose models have configs of their own"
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
    checkpoint: str | None = None


def choose_loader(options: Namespace) -> Loader:
    """Raises ConfigError at once, before a port is taken or a library is imported."""
    found = [_identify(options, source) for source in options.sources]
    roots = [each for each in found if isinstance(each, Path)]
    models = [each for each in found if isinstance(each, ModelSource)]
    if len(roots) > 1:
        raise ConfigError(f"{roots[0]} and {roots[1]} are both repositories. Give one at most.")
    if not roots:
        flags = ["model_control"] * options.model_control + ["load_model"]
        _refuse(options, flags, "models that are in no repository")
    if not models:
        _refuse(options, ("name",), "a repository, whose models have folders with their names")
    names = options.name or [model.name for model in models]
    if len(names) != len(models):
        raise ConfigError(f"Give --name once for each of the {len(models)} models, or not at all.")
    for name in names:
        if names.count(name) > 1 or any(os.path.isdir(root / name) for root in roots):
            raise ConfigError(f"Two models would be named {name!r}. Tell them apart with --name.")

    checkpoints = [model.checkpoint for model in models if model.checkpoint]
    if not checkpoints:
        what = "a model file" if models else _REPOSITORY
        _refuse(options, [flag for flag in _LLM_FLAGS if flag not in _FILE_FLAGS], what)

    async def load(engine: Engine) -> None:
        if checkpoints:
            await read_off_loop(names[0], partial(_check_flags, options, checkpoints))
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
            return ModelSource(path.stem, partial(_load_checkpoint, options, str(path)), str(path))
        backend = backend_of(path)
        return ModelSource(path.stem, partial(_load_file, options, path.absolute(), backend))
    if source and os.path.isdir(path):
        if any(os.path.isfile(path / name) for name in ("config.json", "modules.json")):
            name = Path(os.path.abspath(path)).name
            return ModelSource(name, partial(_load_checkpoint, options, str(path)), str(path))
        _refuse(options, [*_FILE_FLAGS, "latency_target", *MODEL_LIMITS], _REPOSITORY)
        return folders.checked_root(path)
    like_file = path.suffix in SUFFIXES or _is_gguf(source) or os.path.isdir(path.parent)
    if _HUB_NAME.fullmatch(source) and not like_file:
        return ModelSource(source, partial(_load_checkpoint, options, source), source)
    raise ConfigError(
        f"{source!r} does not exist. Give the path of a model repository or of a model file, "
        "or a Hugging Face name with its owner, such as openai-community/gpt2."
    )


def _is_gguf(source: str) -> bool:
    return source.lower().endswith(".gguf")


def _kind(source: str) -> str:
    return "llm" if _is_gguf(source) else checkpoint_kind(source)


def _refuse(options: Namespace, flags: Iterable[str], what: str) -> None:
    for flag in _given(options, flags):
        raise ConfigError(f"--{flag.replace('_', '-')} does not apply to {what}. Leave it out.")


def _given(options: Namespace, flags: Iterable[str]) -> dict[str, Any]:
    return {flag: value for flag in flags if (value := getattr(options, flag)) is not None}


def _flags_of(kind: str) -> list[str]:
    own = {field.name for field in fields(_KINDS[kind])}
    return _LLM_FLAGS if kind == "llm" else [flag for flag in _LLM_FLAGS if flag in own]


def _check_flags(options: Namespace, checkpoints: list[str]) -> None:
    """Each must apply to some model. It reads their files, so it runs on a thread."""
    kinds = set(map(_kind, checkpoints))
    if "llm" in kinds:
        _refuse(options, ["latency_target"], "a language model")
    used = {flag for kind in kinds for flag in _flags_of(kind)}
    unused = [flag for flag in _LLM_FLAGS if flag not in used]
    _refuse(options, unused, "embedders, rerankers or classifiers")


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
        **_given(options, MODEL_LIMITS),
    )
    if options.max_batch_size:
        config = replace(config, max_batch_size=options.max_batch_size, dynamic_batching=None)
    if options.latency_target:
        config = replace(config, dynamic_batching=options.latency_target)
    await load_file(engine, name, 1, file, ConfigSource(file.parent, config, lone_file=True))


async def _load_checkpoint(options: Namespace, source: str, name: str, engine: Engine) -> None:
    kind = await read_off_loop(name, partial(_kind, source), "while loading")
    given = _given(options, _flags_of(kind))
    if cache := {f.removeprefix("kv_cache_"): given.pop(f) for f in _CACHE_FLAGS if f in given}:
        given["kv_cache"] = KVCache(**cache)
    if pairs := given.get("adapters"):
        given["adapters"] = dict(pairs)
        if len(given["adapters"]) < len(pairs):
            raise ConfigError("Two of --adapters have one name. Give each its own.")
    config = ModelConfig(dynamic_batching=options.latency_target, **_given(options, MODEL_LIMITS))
    model = await engine.load(name, _KINDS[kind](source, **given), config)
    if kind == "llm" and model.tokenizer.audio:
        from greenroom.server.openai.audio import require_decoders

        require_decoders("Serving a speech model")
