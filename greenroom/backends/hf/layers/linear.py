"""One interface for linear layers: load, shard, apply.

A model loads with transformers' dense layers, which `dense_weights` reads. A rank shards those in
place. Last, each becomes a `Linear`, which keeps the weights in a form of its own and applies
them. To add a form, subclass `Linear` and pick it in `replace.LinearFactory`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from greenroom.backends.hf.layers.quantization import (
    QuantizedWeight,
    Weight,
    quantize,
    rows_at_once,
)
from greenroom.backends.hf.layers.stored import read_weight

DENSE_LAYERS = nn.Linear, Conv1D
_TYPICAL_ROWS = 32


class Linear(nn.Module, ABC):
    """Made from a weight of [out_features, in_features], which it need not keep."""

    weight = None  # Some models look at their layers' weights, and accept this.

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(
                f"A bias of {tuple(bias.shape)} is not for a weight of {weight.shape}."
            )

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """From [..., in_features] to [..., out_features]."""


class TorchLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._weight, self._bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self._weight, self._bias)


class TorchQuantizedLinear(Linear):
    """Keeps its weight quantised, and turns a little of it into floats at a time."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._bias, self._scales, self._bits = bias, weight.scales, weight.bits
        values = weight.values
        self._values = values if weight.bits == 8 else (values[:, ::2] & 15) | values[:, 1::2] << 4

    def forward(self, x: Tensor) -> Tensor:
        floats, step = x.float(), rows_at_once(self.in_features)
        starts = range(0, self.out_features, step)
        out = torch.cat([floats @ self.rows(slice(at, at + step)).T for at in starts], -1)
        return (out if self._bias is None else out + self._bias).to(x.dtype)

    def rows(self, indices: Tensor | slice) -> Tensor:
        """Of the weight, in float32."""
        values = self._values[indices]
        if self._bits == 4:
            values = torch.stack([values << 4 >> 4, values >> 4], -1).flatten(-2)
        return QuantizedWeight(values, self._scales[indices], self._bits, self.in_features).float()


class PrepackedLinear(Linear):
    """Its weight is put into oneDNN's order once, not on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias, self._dtype = bias, weight.dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)  # In float16, T5 keeps some layers in float32.
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.out_features)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self._packed, self._bias, "none", [], ""
        )
        return out

    @classmethod
    def works(cls, dtype: torch.dtype) -> bool:
        """The operators are private to PyTorch, and not every build or CPU has them."""
        try:
            ones = torch.ones(2, 2, dtype=dtype)
            return torch.equal(cls(ones, None)(ones), 2 * ones)
        except (AttributeError, RuntimeError):
            return False


class PackedTable:
    """Takes the place of an embedding's weight, and reads its rows from a linear layer.

    So a weight that the output layer shares is still kept only once, and the embedding's own code,
    which may scale the rows, still runs.
    """

    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        self.linear, self.dtype, self.device = linear, dtype, torch.device("cpu")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.embedding:
            return NotImplemented
        token_ids, table = args
        return table.linear.rows(token_ids).to(table.dtype)


def dense_weights(layer: Any, bits: int | None = None) -> tuple[Weight, Tensor | None]:
    """The weight, as [out_features, in_features] and in no more than these bits, and the bias."""
    weight = read_weight(layer.weight)
    if isinstance(layer, Conv1D):
        assert isinstance(weight, Tensor)
        weight = weight.T
    return weight if bits is None else quantize(weight, bits), getattr(layer, "bias", None)


def shard_outputs(layer: Any, own: Sequence[int]) -> None:
    transposed = isinstance(layer, Conv1D)
    layer.weight = select(layer.weight, int(transposed), own)
    if layer.bias is not None:
        layer.bias = select(layer.bias, 0, own)
    setattr(layer, "nf" if transposed else "out_features", len(own))


def shard_inputs(layer: Any, own: range, *, with_bias: bool) -> None:
    """The ranks' outputs are summed, so only one of them adds the bias."""
    transposed = isinstance(layer, Conv1D)
    layer.weight = select(layer.weight, int(not transposed), own)
    if layer.bias is not None and not with_bias:
        layer.bias = nn.Parameter(torch.zeros_like(layer.bias), requires_grad=False)
    setattr(layer, "nx" if transposed else "in_features", len(own))


def select(weight: Tensor, dim: int, own: Sequence[int]) -> nn.Parameter:
    """A range gives a view, so that nothing is read from a mapped file."""
    if isinstance(own, range):
        return nn.Parameter(weight.narrow(dim, own.start, len(own)), requires_grad=False)
    return nn.Parameter(weight.index_select(dim, torch.tensor(own)), requires_grad=False)
