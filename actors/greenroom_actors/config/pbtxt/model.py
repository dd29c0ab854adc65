"""A whole file, made into a ModelConfig."""

import os
import warnings

from greenroom_actors.config.model import ModelConfig, ResponseCache
from greenroom_actors.config.pbtxt import tensors
from greenroom_actors.config.pbtxt.batching import read_dynamic_batching
from greenroom_actors.config.pbtxt.block import Block, quote
from greenroom_actors.config.pbtxt.ensembles import read_steps
from greenroom_actors.config.pbtxt.files import find_config, read_lines
from greenroom_actors.config.pbtxt.instances import read_instance_groups
from greenroom_actors.config.pbtxt.parser import parse
from greenroom_actors.config.pbtxt.sequences import read_sequence_batching
from greenroom_actors.config.pbtxt.source import read_source, read_version_policy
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


def read_config_and_ignored(
    path: str | os.PathLike[str], *, may_be_empty: bool = False
) -> tuple[ModelConfig, list[str]]:
    """As `read_config`, but the fields with no effect come back as a list, in file order."""
    file = find_config(path)
    root = parse(file, read_lines(file))
    if not (root.lines or may_be_empty):
        root.refuse("the file holds no settings; give at least max_batch_size")
    config = _read_model(root)
    return config, [description for _, description in sorted(root.ignored())]


def _read_model(root: Block) -> ModelConfig:
    if (size := root.take("max_batch_size")) < 0:
        root.refuse(f"max_batch_size must be 0 or more, not {size}", "max_batch_size")
    if "ensemble_scheduling" in root.lines or root.values.platform == "ensemble":
        return _read_ensemble(root, size)
    supplied: set[str] = set()
    dynamic = sequences = None
    for block in root.blocks("dynamic_batching"):
        dynamic = read_dynamic_batching(block, size)
    for block in root.blocks("sequence_batching"):
        sequences = read_sequence_batching(block, size, supplied)
    targets = {name for block in root.blocks("batch_input") for name in block.values.target_name}
    inputs, outputs = tensors.read_inputs(root, supplied | targets), tensors.read_outputs(root)
    batch_inputs = tensors.read_batch_inputs(root, inputs, supplied)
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
        batch_output=tensors.read_batch_outputs(root, inputs, outputs),
        dynamic_batching=dynamic or (None if sequences else False),
        sequence_batching=sequences,
        instance_group=read_instance_groups(root),
        response_cache=ResponseCache() if cached else None,
        model_warmup=WarmupReader(size, inputs, supplied).read(root),
        parameters={
            key: value.take("string_value") for key, value in root.entries("parameters").items()
        },
        decoupled=decoupled,
        **read_source(root),
    )


def _read_ensemble(root: Block, max_batch_size: int) -> ModelConfig:
    if (platform := root.take("platform")) not in ("", "ensemble"):
        root.refuse(f"an ensemble's platform is 'ensemble', not {quote(platform)}", "platform")
    steps = read_steps(root)
    return root.block("ensemble_scheduling").make(
        ModelConfig,
        name=root.take("name"),
        max_batch_size=max_batch_size,
        inputs=tensors.read_inputs(root, ()),
        outputs=tensors.read_outputs(root),
        ensemble_scheduling=steps,
        decoupled=root.block("model_transaction_policy").take("decoupled"),
        version_policy=read_version_policy(root),
    )
