"""What a config asks of any adapter, whatever its runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from greenroom_actors.config import ModelConfig
from greenroom_actors.core.batch import Batch
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, filled

DEFAULT_BATCH_SIZE = 32
# The companions of a tokenizer's ids, for which zero always means padding.
ZERO_PADDED = ("attention_mask", "token_type_ids")


def batch_size_is_open(config: ModelConfig | None) -> bool:
    """Whether the adapter chooses `max_batch_size`: batching is wanted, and no size is given."""
    if config is None:
        return True
    # Listed dims include the first axis when max_batch_size is 0, so a size would change them.
    listed = config.inputs or config.outputs
    return bool(config.dynamic_batching) and not config.max_batch_size and not listed


def supplied_inputs(config: ModelConfig) -> list[str]:
    """The inputs that the scheduler adds to a batch, and callers never send."""
    names = [spec.target_name for spec in config.batch_input]
    if sequences := config.sequence_batching:
        names += [control.name for control in sequences.control_input]
        names += [state.input_name for state in sequences.state]
    return names


def state_outputs(config: ModelConfig) -> list[str]:
    sequences = config.sequence_batching
    return [state.output_name for state in sequences.state] if sequences else []


def returned_outputs(config: ModelConfig) -> list[str]:
    """All that the model must return, or nothing if the config leaves that open."""
    listed = [spec.name for spec in config.outputs]
    return list(dict.fromkeys(listed + state_outputs(config))) if listed else []


def has_no_work(batch: Batch, config: ModelConfig) -> bool:
    """Whether a batch is only last steps that brought no inputs."""
    if config.max_batch_size or not config.sequence_batching:
        return batch.size == 0
    rows = batch.requests[0].rows  # Without batching, such a step still counts as a batch of one.
    return bool(rows.start == rows.stop)


def empty_answers(batch: Batch, config: ModelConfig) -> list[dict[str, Any] | None]:
    """Outputs with no rows. Many graphs fail on an empty batch, in a reshape to (rows, -1)."""
    outputs = {}
    for spec in config.outputs if config.max_batch_size else ():
        dims = spec.dims if spec.reshape is None else spec.reshape
        if not spec.is_shape_tensor:
            shape = [0, *(max(size, 0) for size in dims)]
            outputs[spec.name] = filled(shape, numpy_type(spec.data_type))
    return [outputs or None] * len(batch.requests)


def ones(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Input for a trial run. Unlike zero, one is a valid length, mask and divisor."""
    return filled(shape, dtype, b"1" if dtype.hasobject else 1)
