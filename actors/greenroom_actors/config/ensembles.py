"""An ensemble's steps, and the order in which they can run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from graphlib import CycleError, TopologicalSorter

from greenroom_actors.config.checks import Fields, is_whole


@dataclass(frozen=True)
class EnsembleStep:
    """One call to a model. Each map goes from that model's tensor names to the ensemble's.

    A `model_version` of -1 means the highest that is loaded.
    """

    model_name: str
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    _: KW_ONLY
    model_version: int = -1

    def __post_init__(self) -> None:
        fields = Fields(self, self.model_name)
        fields.text("model_name")
        if self.model_version != -1 and not is_whole(self.model_version, 1):
            fields.refuse(
                f"model_version must be 1 or more, or -1 for the latest, not {self.model_version!r}"
            )
        for field in "input_map", "output_map":
            fields.mapping(field)
            names = getattr(self, field)
            if not names or not all(isinstance(n, str) and n for n in (*names, *names.values())):
                fields.refuse(f"{field} must map one or more tensor names, not {names!r}")


def in_running_order(
    steps: Sequence[EnsembleStep], inputs: Collection[str], outputs: Collection[str]
) -> list[EnsembleStep]:
    """The steps, each after those that it reads from. Raises ValueError for wrong wiring."""
    makers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for tensor in step.output_map.values():
            if tensor in inputs or tensor in makers:
                other = "an input" if tensor in inputs else "written by another output_map entry"
                raise ValueError(
                    f"step {step.model_name!r} writes the tensor {tensor!r}, which is already "
                    f"{other}; give it a name of its own"
                )
            makers[tensor] = index
    for step in steps:
        for tensor in step.input_map.values():
            if tensor not in inputs and tensor not in makers:
                raise ValueError(
                    f"step {step.model_name!r} reads the tensor {tensor!r}, which is neither an "
                    f"input nor written by a step; the tensors are {[*inputs, *makers]}"
                )
    if unmade := [name for name in outputs if name not in makers]:
        raise ValueError(f"no step writes the output {unmade[0]!r}; the steps write {[*makers]}")
    needs = {
        index: [makers[tensor] for tensor in step.input_map.values() if tensor in makers]
        for index, step in enumerate(steps)
    }
    try:
        return [steps[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        circle = " -> ".join(repr(steps[index].model_name) for index in error.args[1])
        raise ValueError(f"the steps wait for each other in a circle: {circle}") from None
