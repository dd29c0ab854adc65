"""What a config asks of any adapter, whatever its runtime."""

from typing import Any

from greenroom_actors.batch import Batch
from greenroom_actors.config import ModelConfig
from greenroom_runtime.dtypes import numpy_type
from greenroom_runtime.tensors import filled

DEFAULT_BATCH_SIZE = 32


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
    """Whether a batch is only last steps with no rows, for a model with no control or state."""
    sequences = config.sequence_batching
    return batch.size == 0 and not (sequences and (sequences.control_input or sequences.state))


def empty_answers(batch: Batch, config: ModelConfig) -> list[dict[str, Any]]:
    """Outputs with no rows. Many graphs fail on an empty batch, in a reshape to (rows, -1)."""
    outputs = {}
    for spec in config.outputs:
        dims = spec.dims if spec.reshape is None else spec.reshape
        outputs[spec.name] = filled([0, *(max(n, 0) for n in dims)], numpy_type(spec.data_type))
    return [outputs] * len(batch.requests)
