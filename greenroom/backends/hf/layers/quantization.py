"""Weights as integers of 8 or 4 bits, with a float16 scale for each group of 32 in a row.

Those are the values that GGUF's Q8_0 and Q4_0 hold. Only weights are quantised, so PyTorch and the
C kernels agree to within rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 32

_AT_ONCE = 2**18  # Weights, so that the temporaries stay in the CPU's cache.
# The levels at which 4 bits may put a group's largest weight. Past -8 it is clipped, which gives
# the others finer steps.
_INT4_LEVELS = -7.0, -7.6, -8.2, -8.8


@dataclass(frozen=True)
class QuantizedWeight:
    values: Tensor  # int8 of [outputs, inputs], padded with zeros to whole groups.
    scales: Tensor  # float16 of [outputs, groups]
    bits: int
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.inputs

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.values[rows], self.scales[rows], self.bits, self.inputs)

    def float(self) -> Tensor:
        groups = torch.unflatten(self.values, -1, (-1, GROUP)) * self.scales.float()[..., None]
        return groups.flatten(-2)[..., : self.inputs]


Weight = Tensor | QuantizedWeight


def quantize(weight: Weight, bits: int) -> QuantizedWeight:
    """A weight that has no more bits than that keeps its values."""
    if isinstance(weight, QuantizedWeight) and weight.bits <= bits:
        return weight
    outputs, inputs = weight.shape
    return quantize_rows(lambda rows: weight[rows].float(), outputs, inputs, bits)


def quantize_rows(
    read: Callable[[slice], Tensor], outputs: int, inputs: int, bits: int
) -> QuantizedWeight:
    """For a weight that gives a few rows at a time, in float32."""
    groups, step = -(-inputs // GROUP), rows_at_once(inputs)
    values = torch.empty(outputs, groups, GROUP, dtype=torch.int8)
    scales = torch.empty(outputs, groups, 1, dtype=torch.float16)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        part = pad(read(rows), (0, -inputs % GROUP)) if inputs % GROUP else read(rows)
        part = part.contiguous().view(-1, groups, GROUP)
        scales[rows] = part.abs().amax(-1, True) / 127 if bits == 8 else _int4_scales(part)
        values[rows] = _nearest(part, scales[rows].float(), bits)
    return QuantizedWeight(values.flatten(1), scales.flatten(1), bits, inputs)


def combine_rows(combine: Callable[[list[Tensor]], Tensor], weights: Sequence[Weight]) -> Weight:
    """Apply a function that only moves, joins or adds rows. If one is quantised, all will be."""
    if len(floats := [weight for weight in weights if isinstance(weight, Tensor)]) == len(weights):
        return combine(floats)
    parts = [quantize(weight, 8) for weight in weights]
    return QuantizedWeight(
        combine([part.values for part in parts]),
        combine([part.scales for part in parts]),
        max(part.bits for part in parts),
        parts[0].inputs,
    )


def rows_at_once(inputs: int) -> int:
    return max(_AT_ONCE // inputs, 1)


def _nearest(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    gains = scales.reciprocal().nan_to_num_(0, 0, 0)
    return (groups * gains).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _int4_scales(groups: Tensor) -> Tensor:
    """For each level, round and then fit the scale by least squares. The least error wins."""
    high, low = groups.amax(-1, True), groups.amin(-1, True)
    largest = torch.where(high > -low, high, low)
    best, most_explained = largest / -8, torch.zeros_like(largest)
    for level in _INT4_LEVELS:
        values = _nearest(groups, largest / level, 4)
        products = (values * groups).sum(-1, True)
        scales = products / values.square_().sum(-1, True)
        better = (explained := scales * products) > most_explained
        best = torch.where(better, scales, best)
        most_explained = torch.where(better, explained, most_explained)
    return best
