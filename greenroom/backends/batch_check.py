"""Checks a guess that a model's first axis is the batch.

If that axis is really time, or the model normalises across it, joining requests would mix their
answers with no error. So two made-up requests are run alone and then together, and compared.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from greenroom_runtime.tensors.dtypes import describe
from greenroom_runtime.tensors.host import Array

Run = Callable[[dict[str, Array]], Mapping[str, Array]]

# What rounding may change, as a share of an output's largest value.
_TOLERANCES = {"FP16": 2e-2, "BF16": 5e-2, "FP32": 1e-3, "FP64": 1e-3}
MIXES = "a row's outputs depend on the other rows"

log = logging.getLogger("greenroom")


class ProbeInput(Struct, frozen=True):
    """How to make up one input. Unless it is a float, its values come from the two lists."""

    dtype: np.dtype[Any]
    row_shape: Sequence[int]
    valid: Sequence[object]
    likely_valid: Sequence[object] = ()  # To make rows differ. They are left out if a run fails.

    @property
    def is_float(self) -> bool:
        return describe(self.dtype) in _TOLERANCES


def batching_problem(
    run: Run, inputs: Mapping[str, ProbeInput], scalars: Mapping[str, Array] | None = None
) -> str | None:
    """Why requests must not be joined, or None if they may. `run` must return its own arrays."""
    for with_likely in True, False:
        first, second = (_request(inputs, rows, with_likely) for rows in (1, 2))
        joined = {name: np.concatenate([first[name], second[name]]) for name in inputs}
        try:
            alone = [run(request | dict(scalars or {})) for request in (first, second)]
            break
        except Exception as error:
            problem = f"a trial run on made-up inputs raised {type(error).__name__}"
    else:
        return problem
    try:
        together = run(joined | dict(scalars or {}))
    except Exception as error:
        return f"two requests that ran alone raised {type(error).__name__} together"
    for name, output in together.items():
        parts = [outputs.get(name, np.empty(())) for outputs in alone]
        if [array.shape for array in (*parts, output)] != [
            (n, *output.shape[1:]) for n in (1, 2, 3)
        ]:
            return f"output {name!r} does not have a row for each row of input"
        if not _close(np.concatenate(parts), output):
            return MIXES
    return None


def can_differ(inputs: Collection[ProbeInput]) -> bool:
    """Whether the made-up rows differ. If they are all alike, their mixing may not show."""
    return any(
        all(spec.row_shape) and (spec.is_float or len({*spec.valid, *spec.likely_valid}) > 1)
        for spec in inputs
    )


def warn_unbatched(model: object, problem: str) -> None:
    log.warning(
        "%r runs requests singly, since %s. If its first axis is a batch, give it a config with "
        "max_batch_size.",
        model,
        problem,
    )


def _request(inputs: Mapping[str, ProbeInput], rows: int, with_likely: bool) -> dict[str, Array]:
    random, made = np.random.default_rng(rows), {}
    for name, spec in inputs.items():
        shape = (rows, *spec.row_shape)
        if spec.is_float:
            # Between 0 and 1, which nearly every model takes, and on a scale of its own.
            made[name] = (random.uniform(0.05, 1, shape) * rows**2 / 4).astype(spec.dtype)
            continue
        listed = [*spec.valid, *(spec.likely_valid if with_likely else ())]
        values = np.unique(np.array(listed or [0], spec.dtype))
        made[name] = random.choice(values, shape)
        made[name].flat[:1] = values[1 - rows]  # The least in one request, the most in the other.
    return made


def _close(expected: Array, got: Array) -> bool:
    if (tolerance := _TOLERANCES.get(describe(got.dtype))) is None:
        return np.array_equal(expected, got)
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(expected, got, rtol=0, atol=tolerance * largest, equal_nan=True)
