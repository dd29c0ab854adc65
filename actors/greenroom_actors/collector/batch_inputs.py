"""The inputs that tell a model how a batch is laid out."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from greenroom_actors.config import BatchInput
from greenroom_runtime.tensors.dtypes import numpy_type
from greenroom_runtime.tensors.host import Array, Tensor


def make_batch_input(spec: BatchInput, payloads: Sequence[Mapping[str, Tensor]]) -> Array:
    """Element counts have an entry for each request, and item shapes one for each row."""
    dtype, source = numpy_type(spec.data_type), spec.source_input
    shapes = [payload[source].shape if source in payload else (0,) for payload in payloads]
    counts = [prod(shape) for shape in shapes]
    match spec.kind:
        case "BATCH_ELEMENT_COUNT":
            return np.array(counts, dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT":
            return np.cumsum(counts).astype(dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.cumsum([0, *counts]).astype(dtype)
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(max(counts), dtype)
    items = np.repeat(np.array([s[1:] for s in shapes], dtype), [s[0] for s in shapes], axis=0)
    return items if spec.kind == "BATCH_ITEM_SHAPE" else items.reshape(-1)
