"""Which of an ensemble's steps a request needs, and what each waits for. No clock, no I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec import Struct

from greenroom_actors.config import EnsembleStep


class Plan(Struct, frozen=True):
    """Steps that answer once. Then `source`, if any, streams, and `rest` runs on each response."""

    steps: tuple[EnsembleStep, ...]
    waits: tuple[int, ...]  # For each step, how many of the others it reads from.
    readers: tuple[tuple[int, ...], ...]  # For each step, the others that read from it.
    source: EnsembleStep | None = None
    rest: Plan | None = None


def needed_steps(ordered: Sequence[EnsembleStep], outputs: Collection[str]) -> list[EnsembleStep]:
    wanted, steps = set(outputs), list[EnsembleStep]()
    for step in reversed(ordered):
        if not wanted.isdisjoint(step.output_map.values()):
            steps.insert(0, step)
            wanted.update(step.input_map.values())
    return steps


def make_plan(ordered: Sequence[EnsembleStep], streaming: Sequence[EnsembleStep]) -> Plan:
    """`ordered` is in running order. Raises ValueError for streams that run side by side."""
    source: EnsembleStep | None = None
    streamed: set[str] = set()
    steps: list[EnsembleStep] = []
    later: list[EnsembleStep] = []
    for step in ordered:
        if not streamed.isdisjoint(step.input_map.values()):
            later.append(step)
        elif step not in streaming:
            steps.append(step)
            continue
        elif source is None:
            source = step
        else:
            raise ValueError(
                f"the steps {source.model_name!r} and {step.model_name!r} both answer many times, "
                "so one must read from the other"
            )
        streamed.update(step.output_map.values())
    readers = tuple(
        tuple(at for at, reader in enumerate(steps) if _feeds(step, reader)) for step in steps
    )
    waits = tuple(sum(at in fed for fed in readers) for at in range(len(steps)))
    rest = None if source is None else make_plan(later, streaming)
    return Plan(tuple(steps), waits, readers, source, rest)


def _feeds(step: EnsembleStep, reader: EnsembleStep) -> bool:
    return not set(step.output_map.values()).isdisjoint(reader.input_map.values())
