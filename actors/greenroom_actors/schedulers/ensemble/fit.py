"""Whether an ensemble's tensors fit the models of its steps."""

from collections.abc import Sequence
from typing import Any

from greenroom_actors.config import EnsembleStep, ModelConfig
from greenroom_actors.config.tensors import TensorSpec
from greenroom_runtime.tensors.host import on_host

Link = tuple[str, TensorSpec, ModelConfig]  # A tensor's user in words, and what that expects.


def check_fit(ensemble: ModelConfig, models: Sequence[ModelConfig]) -> None:
    """`models` has the config of each step's model. Raises ValueError."""
    links: dict[str, list[Link]] = {
        spec.name: [("the ensemble", spec, ensemble)]
        for spec in (*ensemble.inputs, *ensemble.outputs)
    }
    for step, model in zip(ensemble.ensemble_scheduling, models, strict=True):
        _check_step(step, model, ensemble.max_batch_size)
        for specs, names in (model.inputs, step.input_map), (model.outputs, step.output_map):
            for spec in specs:
                if spec.name in names:
                    link = f"{spec.name!r} of {step.model_name!r}", spec, model
                    links.setdefault(names[spec.name], []).append(link)
    for tensor, (first, *others) in links.items():
        for other in others:
            if not _agree(first, other):
                raise ValueError(f"the tensor {tensor!r} is {_words(first)}, but {_words(other)}")


def with_rank(tensor: Any, spec: TensorSpec, max_batch_size: int) -> Any:
    """Between a model that batches and one that does not, a lone row gains or loses its axis."""
    extra = len(tensor.shape) - len(spec.dims)
    if max_batch_size and not spec.is_shape_tensor:
        return on_host(tensor)[None] if extra == 0 else tensor
    return on_host(tensor)[0, ...] if extra == 1 and tensor.shape[0] == 1 else tensor


def _check_step(step: EnsembleStep, model: ModelConfig, max_batch_size: int) -> None:
    name = step.model_name
    if 0 < model.max_batch_size < max_batch_size:
        raise ValueError(
            f"its max_batch_size is {max_batch_size}, but {name!r} takes only "
            f"{model.max_batch_size} rows"
        )
    sides = ("input", model.inputs, step.input_map), ("output", model.outputs, step.output_map)
    for kind, specs, mapped in sides:
        known = [spec.name for spec in specs]
        if known and (unknown := [key for key in mapped if key not in known]):
            raise ValueError(
                f"{kind}_map has the key {unknown[0]!r}, but the {kind}s of {name!r} are {known}"
            )
    for spec in model.inputs:
        if not spec.optional and spec.name not in step.input_map:
            raise ValueError(f"{name!r} needs the input {spec.name!r}, and its input_map has none")


def _agree(first: Link, second: Link) -> bool:
    if first[1].data_type != second[1].data_type:
        return False
    return any(
        len(ours) == len(theirs) and all(a == b or -1 in (a, b) for a, b in zip(ours, theirs))
        for ours, theirs in ((first[1].dims, second[1].dims), (_shape(first), _shape(second)))
    )


def _shape(link: Link) -> list[int]:
    _, spec, config = link
    return [-1] * bool(config.max_batch_size and not spec.is_shape_tensor) + list(spec.dims)


def _words(link: Link) -> str:
    return f"{link[1].data_type} {_shape(link)} for {link[0]}"
