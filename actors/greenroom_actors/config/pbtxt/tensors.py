"""Inputs and outputs, and those that are derived from each batch."""

from collections.abc import Collection, Sequence
from typing import Any

from greenroom_actors.config.pbtxt.block import Block, quote, suggest
from greenroom_actors.config.pbtxt.files import read_labels
from greenroom_actors.config.tensors import BatchInput, BatchOutput, Input, Output


def read_inputs(root: Block, supplied: Collection[str]) -> list[Input]:
    """`supplied` names the inputs that the scheduler makes, which override a caller's."""
    inputs: dict[str, Input] = {}
    for block in root.blocks("input"):
        spec = _read_spec(root, block)
        if block.values.format and len(spec["dims"]) != 3:
            block.refuse(
                f"{block.choice('format')} describes an image, so it needs 3 dims, not "
                f"{len(spec['dims'])}; correct dims or leave format out",
                "format",
            )
        ragged = not spec["is_shape_tensor"] and block.take("allow_ragged_batch")
        spec["format"] = block.choice("format")
        made = block.make(Input, **spec, optional=block.take("optional"), allow_ragged_batch=ragged)
        if made.name in supplied:
            block.drop(f"the scheduler supplies {quote(made.name)}")
        elif inputs.setdefault(made.name, made) is not made:
            block.drop(f"an earlier input is named {quote(made.name)}")
    return list(inputs.values())


def read_outputs(root: Block) -> list[Output]:
    outputs: dict[str, Output] = {}
    for block in root.blocks("output"):
        spec = _read_spec(root, block)
        if (labels := read_labels(block)) is not None:
            spec |= {"label_filename": block.take("label_filename"), "labels": labels}
        made = block.make(Output, **spec)
        if outputs.setdefault(made.name, made) is not made:
            block.drop(f"an earlier output is named {quote(made.name)}")
    return list(outputs.values())


def read_batch_inputs(root: Block, inputs: Sequence[Input], supplied: set[str]) -> list[BatchInput]:
    made = []
    for block in root.blocks("batch_input"):
        kind, data_type, source = block.choice("kind"), block.data_type(), _source(block, inputs)
        if data_type not in ("INT32", "FP32"):
            block.refuse(f"data_type must be TYPE_INT32 or TYPE_FP32, not {data_type}", "data_type")
        for target in _targets(block):
            claim(block, "target_name", target, supplied)
            made.append(block.make(BatchInput, kind, target, data_type, source))
    return made


def read_batch_outputs(
    root: Block, inputs: Sequence[Input], outputs: Sequence[Output]
) -> list[BatchOutput]:
    made: dict[str, BatchOutput] = {}
    names = {spec.name for spec in outputs}
    for block in root.blocks("batch_output"):
        source = _source(block, inputs)
        for target in _targets(block):
            _check_known(block, "target_name", target, names, "output")
            if target in made:
                block.refuse(f"{quote(target)} is a target_name twice; keep one", "target_name")
            made[target] = BatchOutput(target, source)
    return list(made.values())


def claim(block: Block, field: str, name: str, supplied: set[str]) -> None:
    """Add `name` to the inputs that the scheduler makes."""
    if name in supplied:
        block.refuse(
            f"{quote(name)} already names a control, state or batch input; give each its own name",
            field,
        )
    supplied.add(name)


def _read_spec(root: Block, block: Block) -> dict[str, Any]:
    spec = {
        "name": block.required("name"),
        "data_type": block.data_type(),
        "dims": block.required("dims"),
        "is_shape_tensor": block.take("is_shape_tensor"),
    }
    _check_sizes(block, "dims")
    for reshape in block.blocks("reshape"):
        spec["reshape"] = reshape.take("shape")
        _check_sizes(reshape, "shape")
        if not spec["reshape"] and not root.values.max_batch_size:
            block.refuse(
                "an empty reshape leaves only the batch dimension, so it needs max_batch_size > 0",
                "reshape",
            )
    return spec


def _check_sizes(block: Block, field: str) -> None:
    if (rank := len(block.take(field))) > 64:
        block.refuse(f"{field} has {rank:,} sizes, and a NumPy array can have 64", field)
    for size in block.take(field):
        if size < 1 and size != -1:
            block.refuse(
                f"each of {field} must be 1 or more, or -1 for any size, not {size}", field
            )


def _source(block: Block, inputs: Sequence[Input]) -> str:
    if len(sources := block.take("source_input")) != 1:
        block.refuse(f"give exactly one source_input, not {len(sources)}", "source_input")
    _check_known(block, "source_input", sources[0], [spec.name for spec in inputs], "input")
    return str(sources[0])


def _targets(block: Block) -> list[str]:
    if not (targets := list(block.take("target_name"))):
        block.drop("it has no target_name")
    return targets


def _check_known(block: Block, field: str, name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        block.refuse(f"{field} {quote(name)} is not a listed {what}{suggest(name, known)}", field)
