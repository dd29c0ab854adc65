"""An output as its highest classes, for a client that asks for a classification."""

from collections.abc import Sequence
from math import prod

import numpy as np

from greenroom.server.errors import TooLarge
from greenroom.server.limits import ServerLimits
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import InvalidRequest, NotLoaded
from greenroom_actors.registry import Registry
from greenroom_runtime.tensors.host import Array


def labels_of(registry: Registry, config: ModelConfig, output: str) -> Sequence[str]:
    """An ensemble's output with no labels of its own has those of the step that makes it."""
    if labels := next((spec.labels for spec in config.outputs if spec.name == output), ()):
        return labels
    for step in config.ensemble_scheduling:
        for inner in [inner for inner, outer in step.output_map.items() if outer == output]:
            version = None if step.model_version == -1 else step.model_version
            try:
                maker = registry.find(step.model_name, version).scheduler.config
            except NotLoaded:
                return ()
            return labels_of(registry, maker, inner)
    return ()


def classify(
    name: str, array: Array, has_rows: bool, count: int, labels: Sequence[str], limits: ServerLimits
) -> Array:
    """Each row's highest values, as "value:index" or "value:index:label". Ties go by index."""
    if array.dtype.kind in "Ob":
        raise InvalidRequest(f"Output {name!r} holds no numbers, so it has no classification.")
    rows = array.shape[:1] if has_rows else ()
    scores = array.reshape(prod(rows), prod(array.shape[len(rows) :]))
    if len(scores) * (count := min(count, scores.shape[1])) > limits.max_values:
        raise TooLarge(
            f"The classification of {name!r} would hold more than {limits.max_values:,} values, "
            "which is max_values. Ask for fewer classes."
        )
    is_whole = scores.dtype.kind in "iu"
    scores = scores if is_whole else scores.astype(np.float64)
    # The complement reverses the order of whole numbers, and cannot overflow as a minus could.
    highest = np.argsort(~scores if is_whole else -scores, axis=1, kind="stable")[:, :count]
    texts = np.empty(highest.size, object)
    values = np.take_along_axis(scores, highest, axis=1).ravel().tolist()
    for place, (value, index) in enumerate(zip(values, highest.ravel().tolist())):
        text = f"{value}:{index}" if is_whole else f"{value:f}:{index}"
        label = labels[index] if index < len(labels) else ""
        texts[place] = (f"{text}:{label}" if label else text).encode(errors="replace")
    return texts.reshape(*rows, count)
