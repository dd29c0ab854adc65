"""`dynamic_batching`, `sequence_batching` and `ensemble_scheduling`."""

from math import prod

import numpy as np

from greenroom_actors.config.batching import DynamicBatching, QueuePolicy
from greenroom_actors.config.ensembles import EnsembleStep
from greenroom_actors.config.pbtxt.block import Block, quote
from greenroom_actors.config.pbtxt.files import find_data_file
from greenroom_actors.config.pbtxt.tensors import claim
from greenroom_actors.config.sequences import (
    Control,
    Direct,
    InitialState,
    Oldest,
    SequenceBatching,
    State,
    fits,
)
from greenroom_runtime.tensors.dtypes import numpy_type

_FLAG_FIELDS = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


def read_dynamic_batching(block: Block, max_batch_size: int) -> DynamicBatching:
    levels = block.take("priority_levels")
    ordered = block.take("preserve_ordering")
    # Without levels Triton neither checks nor uses the other priority settings.
    default_level = block.take("default_priority_level") if levels else 0
    if levels and not 1 <= default_level <= levels:
        block.refuse(
            f"priority_levels is {levels}, so default_priority_level must be from 1 to {levels}, "
            f"not {default_level}",
            "default_priority_level" if default_level else "priority_levels",
        )
    for entry in block.blocks("priority_queue_policy"):
        if not levels:
            entry.drop("priority_levels is not set")
        elif not 1 <= entry.values.key <= levels:
            entry.refuse(
                f"key must be a priority level from 1 to {levels}, not {entry.values.key}", "key"
            )
    if ordered and levels > 1:
        block.refuse(
            f"preserve_ordering cannot be combined with {levels} priority_levels, which reorder "
            "requests; leave one out",
            "preserve_ordering",
        )
    policies = {
        level: _read_policy(policy, ordered)
        for level, policy in block.entries("priority_queue_policy").items()
    }
    return block.make(
        DynamicBatching,
        preferred_batch_size=_read_preferred_sizes(block, max_batch_size),
        max_queue_delay=block.seconds("max_queue_delay"),
        preserve_ordering=ordered,
        priority_levels=levels,
        needs_priority_levels=True,
        default_priority_level=default_level,
        default_queue_policy=_read_policy(block.block("default_queue_policy"), ordered),
        priority_queue_policy=policies if levels else {},
    )


def _read_preferred_sizes(block: Block, max_batch_size: int) -> list[int]:
    sizes = list(block.take("preferred_batch_size"))
    for size in sizes:
        if not 1 <= size <= max_batch_size:
            block.refuse(
                f"preferred_batch_size {size} must be from 1 to max_batch_size, which is "
                f"{max_batch_size}",
                "preferred_batch_size",
            )
    return sizes


def _read_policy(block: Block, ordered: bool) -> QueuePolicy:
    policy = block.make(
        QueuePolicy,
        max_queue_size=block.take("max_queue_size"),
        default_timeout=block.seconds("default_timeout"),
        timeout_action=block.choice("timeout_action"),
        allow_timeout_override=block.take("allow_timeout_override"),
    )
    if ordered and policy.timeout_action == "DELAY" and policy.default_timeout:
        block.refuse(
            "timeout_action DELAY reorders requests, so it cannot be combined with "
            "preserve_ordering; use REJECT or leave preserve_ordering out",
            "timeout_action",
        )
    return policy


def read_sequence_batching(
    block: Block, max_batch_size: int, supplied: set[str]
) -> SequenceBatching:
    oldest = _read_oldest(block.block("oldest"), max_batch_size) if block.blocks("oldest") else None
    return block.make(
        SequenceBatching,
        direct=None if oldest else _read_direct(block.block("direct")),
        oldest=oldest,
        max_sequence_idle=block.seconds("max_sequence_idle") or None,
        control_input=_read_controls(block, supplied),
        state=[_read_state(state, supplied) for state in block.blocks("state")],
        iterative_sequence=block.take("iterative_sequence"),
    )


def _read_direct(block: Block) -> Direct:
    share = _as_written(block.take("minimum_slot_utilization"))
    if not 0 <= share <= 1:
        block.refuse(
            f"minimum_slot_utilization must be from 0 to 1, not {share}", "minimum_slot_utilization"
        )
    return Direct(max_queue_delay=block.seconds("max_queue_delay"), minimum_slot_utilization=share)


def _read_oldest(block: Block, max_batch_size: int) -> Oldest:
    candidates = block.take("max_candidate_sequences")
    return block.make(
        Oldest,
        max_candidate_sequences=candidates if candidates > 0 else max(max_batch_size, 1),
        preferred_batch_size=_read_preferred_sizes(block, max_batch_size),
        max_queue_delay=block.seconds("max_queue_delay"),
        preserve_ordering=block.take("preserve_ordering"),
    )


def _read_controls(block: Block, supplied: set[str]) -> list[Control]:
    controls: dict[str, Control] = {}
    for tensor in block.blocks("control_input"):
        name = tensor.required("name")
        if not tensor.blocks("control"):
            tensor.drop("it has no control")
        for given in tensor.blocks("control"):
            claim(tensor, "name", name, supplied)
            control = _read_control(given, name)
            if controls.setdefault(control.kind, control) is not control:
                given.refuse(f"there is already a {control.kind} control; keep one", "kind")
    return list(controls.values())


def _read_control(block: Block, name: str) -> Control:
    kind = block.choice("kind")
    given = [field for field in _FLAG_FIELDS if block.take(field)]
    if kind == "CONTROL_SEQUENCE_CORRID":
        if given:
            block.refuse(f"{kind} carries an id; give a data_type in place of {given[0]}", given[0])
        return block.make(Control, name, kind, block.data_type())
    if len(given) != 1:
        block.refuse(
            f"{kind} needs exactly one of {', '.join(_FLAG_FIELDS)}, and has {len(given)}", "kind"
        )
    values, data_type = list(block.take(given[0])), _FLAG_FIELDS[given[0]]
    if len(values) != 2:
        block.refuse(f"{given[0]} needs 2 values, false then true, not {len(values)}", given[0])
    if data_type == "FP32":
        values = [_as_written(value) for value in values]
    return block.make(Control, name, kind, data_type, false_true=values)


def _read_state(block: Block, supplied: set[str]) -> State:
    claim(block, "input_name", block.required("input_name"), supplied)
    data_type, dims = block.data_type(), list(block.take("dims"))
    initial = block.blocks("initial_state")
    if len(initial) > 1:
        initial[1].refuse(f"a state has at most one initial_state, not {len(initial)}")
    return block.make(
        State,
        block.take("input_name"),
        block.required("output_name"),
        data_type,
        dims,
        initial_state=_read_initial_state(initial[0], data_type, dims) if initial else None,
    )


def _read_initial_state(block: Block, data_type: str, state_dims: list[int]) -> InitialState:
    block.required("name")
    if block.data_type() != data_type:
        block.refuse(
            f"data_type must be the state's, {data_type}, not {block.data_type()}", "data_type"
        )
    dims = list(block.take("dims"))
    if min(dims, default=0) < 0 or not fits(dims, state_dims):
        block.refuse(
            f"dims must be fixed sizes that fit the state's {state_dims}, not {dims}", "dims"
        )
    if "zero_data" in block.lines:
        block.take("zero_data")  # Triton goes by its presence, whatever its value.
        return InitialState(dims)
    if "data_file" not in block.lines:
        block.refuse("give zero_data: true or a data_file")
    item_bytes = 4 if data_type == "BYTES" else numpy_type(data_type).itemsize
    return InitialState(
        dims, find_data_file(block, "data_file", "initial_state", prod(dims) * item_bytes)
    )


def _as_written(value: float) -> float:
    """Undo float32's rounding: 0.6 would be just above 3 slots of 5."""
    return float(str(np.float32(value)))


def read_steps(root: Block) -> list[EnsembleStep]:
    scheduling = root.block("ensemble_scheduling")
    if not (blocks := scheduling.blocks("step")):
        field = "ensemble_scheduling" if "ensemble_scheduling" in root.lines else "platform"
        root.refuse("an ensemble needs ensemble_scheduling with at least one step", field)
    return [
        block.make(
            EnsembleStep,
            block.required("model_name"),
            _read_map(block, "input_map"),
            _read_map(block, "output_map"),
            model_version=block.take("model_version") or -1,
        )
        for block in blocks
    ]


def _read_map(step: Block, field: str) -> dict[str, str]:
    entries: dict[str, Block] = {}
    for entry in step.blocks(field):
        if (key := entry.required("key")) in entries:
            entries[key].drop(f"a later entry has the key {quote(key)}")
        entries[key] = entry
    return {key: entry.required("value") for key, entry in entries.items()}
