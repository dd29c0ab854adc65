"""A whole file, made into a ModelConfig, with its instance groups, backend and versions."""

import os
import warnings
from typing import Any

from greenroom_actors.config.instances import InstanceGroup, RateLimiter
from greenroom_actors.config.model import PLATFORMS, ModelConfig, ResponseCache, VersionPolicy
from greenroom_actors.config.pbtxt.block import Block, quote
from greenroom_actors.config.pbtxt.files import find_config, read_lines
from greenroom_actors.config.pbtxt.parser import parse
from greenroom_actors.config.pbtxt.schedulers import (
    read_dynamic_batching,
    read_sequence_batching,
    read_steps,
)
from greenroom_actors.config.pbtxt.tensors import (
    read_batch_inputs,
    read_batch_outputs,
    read_inputs,
    read_outputs,
)
from greenroom_actors.config.pbtxt.warmup import WarmupReader


def read_config(path: str | os.PathLike[str]) -> ModelConfig:
    """Read a `config.pbtxt`, or the one in a folder.

    Raises ConfigError with the file, line and cause. Fields with no effect here are named in one
    UserWarning.
    """
    config, ignored = read_config_and_ignored(path)
    if ignored:
        warnings.warn(
            f"{find_config(path)}: these fields have no effect in greenroom: {', '.join(ignored)}.",
            UserWarning,
            stacklevel=3,  # Whoever called ModelConfig.from_pbtxt.
        )
    return config


def read_config_and_ignored(path: str | os.PathLike[str]) -> tuple[ModelConfig, list[str]]:
    """As `read_config`, but the fields with no effect come back as a list, in file order."""
    file = find_config(path)
    root = parse(file, read_lines(file))
    if not root.lines:
        root.refuse("the file holds no settings; give at least max_batch_size")
    return read_model(root)


def read_model(root: Block) -> tuple[ModelConfig, list[str]]:
    config = _read_model(root)
    return config, [description for _, description in sorted(root.ignored())]


def read_outline(root: Block) -> ModelConfig:
    if _is_ensemble(root):
        return _read_model(root)
    return root.make(ModelConfig, name=root.take("name"), **_read_source(root))


def _is_ensemble(root: Block) -> bool:
    return "ensemble_scheduling" in root.lines or bool(root.values.platform == "ensemble")


def _read_model(root: Block) -> ModelConfig:
    if (size := root.take("max_batch_size")) < 0:
        root.refuse(f"max_batch_size must be 0 or more, not {size}", "max_batch_size")
    if _is_ensemble(root):
        return _read_ensemble(root, size)
    supplied: set[str] = set()
    dynamic = sequences = None
    for block in root.blocks("dynamic_batching"):
        dynamic = read_dynamic_batching(block, size)
    for block in root.blocks("sequence_batching"):
        sequences = read_sequence_batching(block, size, supplied)
    targets = {name for block in root.blocks("batch_input") for name in block.values.target_name}
    inputs, outputs = read_inputs(root, supplied | targets), read_outputs(root)
    batch_inputs = read_batch_inputs(root, inputs, supplied)
    decoupled = root.block("model_transaction_policy").take("decoupled")
    cached = root.block("response_cache").take("enable")
    if cached and (sequences or decoupled):
        root.refuse(
            f"a {'decoupled model' if decoupled else 'model with sequence_batching'} cannot have "
            "a response_cache; turn the cache off",
            "response_cache",
        )
    return root.make(
        ModelConfig,
        name=root.take("name"),
        max_batch_size=size,
        inputs=inputs,
        outputs=outputs,
        batch_input=batch_inputs,
        batch_output=read_batch_outputs(root, inputs, outputs),
        dynamic_batching=dynamic or (None if sequences else False),
        sequence_batching=sequences,
        instance_group=_read_instance_groups(root),
        response_cache=ResponseCache() if cached else None,
        model_warmup=WarmupReader(size, inputs, supplied).read(root),
        parameters={
            key: value.take("string_value") for key, value in root.entries("parameters").items()
        },
        decoupled=decoupled,
        **_read_source(root),
    )


def _read_ensemble(root: Block, max_batch_size: int) -> ModelConfig:
    if (platform := root.take("platform")) not in ("", "ensemble"):
        root.refuse(f"an ensemble's platform is 'ensemble', not {quote(platform)}", "platform")
    steps = read_steps(root)
    return root.block("ensemble_scheduling").make(
        ModelConfig,
        name=root.take("name"),
        max_batch_size=max_batch_size,
        inputs=read_inputs(root, ()),
        outputs=read_outputs(root),
        ensemble_scheduling=steps,
        decoupled=root.block("model_transaction_policy").take("decoupled"),
        version_policy=_read_version_policy(root),
    )


def _read_instance_groups(root: Block) -> list[InstanceGroup]:
    if not (blocks := root.blocks("instance_group")):
        return [InstanceGroup(device="auto")]
    groups = []
    for block in blocks:
        block.take("name")  # Only a label.
        devices = _read_devices(block)
        if block.take("passive"):
            block.drop("passive instances get no requests")
            continue
        count = max(block.take("count"), 1)
        limiter = (
            _read_limiter(block.block("rate_limiter")) if "rate_limiter" in block.inner else None
        )
        groups += [block.make(InstanceGroup, count, device, limiter) for device in devices]
    if not groups:
        blocks[0].refuse("every group is passive, so no request could run; add one that is not")
    return groups


def _read_devices(block: Block) -> list[str]:
    kind, gpus = block.choice("kind"), block.take("gpus")
    if not gpus:
        return [{"KIND_GPU": "cuda:all", "KIND_AUTO": "auto"}.get(kind, "cpu")]
    if kind in ("KIND_CPU", "KIND_MODEL"):
        block.refuse(f"{kind} cannot have gpus; leave them out or use KIND_GPU", "gpus")
    if min(gpus) < 0:
        block.refuse(f"gpus are numbered from 0, so {min(gpus)} is not one", "gpus")
    # KIND_AUTO too: Triton does not load such a group where those GPUs are absent.
    return [f"cuda:{gpu}" for gpu in gpus]


def _read_limiter(block: Block) -> RateLimiter:
    resources: dict[tuple[str, bool], Block] = {}
    for resource in block.blocks("resources"):
        key = resource.take("name"), resource.take("global")
        if key in resources:
            resources[key].drop(f"a later resource is named {quote(key[0])}")
        resources[key] = resource
    counts: dict[bool, dict[str, int]] = {False: {}, True: {}}
    for (name, is_global), resource in resources.items():
        counts[is_global][name] = resource.take("count")
    return block.make(
        RateLimiter,
        resources=counts[False],
        global_resources=counts[True],
        priority=max(block.take("priority"), 1),
    )


def _read_source(root: Block) -> dict[str, Any]:
    return {
        "backend": _read_backend(root),
        "default_model_filename": root.take("default_model_filename"),
        "version_policy": _read_version_policy(root),
    }


def _read_version_policy(root: Block) -> VersionPolicy:
    policy = root.block("version_policy")
    if policy.blocks("all"):
        return VersionPolicy(latest=None)
    for latest in policy.blocks("latest"):
        return VersionPolicy(latest=latest.required("num_versions"))
    for specific in policy.blocks("specific"):
        return specific.make(VersionPolicy, specific=specific.required("versions"))
    return VersionPolicy()


def _read_backend(root: Block) -> str:
    backend, platform = root.take("backend"), root.values.platform
    implied = next((name for name, own in PLATFORMS.items() if own == platform), None)
    if backend and implied not in (None, backend):
        root.refuse(
            f"platform {quote(platform)} belongs to the backend {quote(implied)}, not to "
            f"{quote(backend)}; leave one out",
            "platform",
        )
    if implied or not backend:
        root.take("platform")
    return str(backend or implied or platform)
