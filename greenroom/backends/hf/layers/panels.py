"""Linear layers whose weights are packed into panels for the C kernels."""

import ctypes

import torch
from torch import Tensor, nn

from greenroom.backends.hf.layers.linear import Linear
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import address

_PACKED_AT_ONCE = 2**20  # Weights, so that packing needs little memory of its own.


class CWeights(ctypes.Structure):
    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("half", ctypes.c_int64),
    )


class PanelLinear(Linear):
    """Sums in float32. Weights that bfloat16 holds exactly are kept so, which halves the reading.

    That is so for the many checkpoints published in bfloat16, whatever dtype they are run in.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._kernels = DECODER_KERNELS.load()
        self._lanes = lanes = self._kernels.vector_lanes()
        outputs, inputs = weight.shape
        step = max(_PACKED_AT_ONCE // inputs // (2 * lanes), 1)
        parts = torch.split(weight, step * 2 * lanes)
        self._half = all(torch.equal(part.bfloat16().to(part.dtype), part) for part in parts)
        shape = -(-outputs // (2 * lanes)), inputs, 2 * lanes
        self._panels = torch.empty(shape, dtype=torch.bfloat16 if self._half else torch.float32)
        for into, part in zip(torch.split(self._panels, step), parts):
            halves = pad_rows(part, 2 * lanes).view(-1, 2, lanes, inputs)
            ordered = halves.permute(0, 3, 2, 1) if self._half else halves.permute(0, 3, 1, 2)
            into.view(ordered.shape).copy_(ordered)
        self._bias = None if bias is None else pad_rows(bias.float(), 2 * lanes)
        padded_bias = address(self._bias, torch.float32, shape[0] * shape[2])
        panels = address(self._panels, self._panels.dtype, *shape)
        self.weights = CWeights(panels, padded_bias, inputs, outputs, self._half)

    def forward(self, x: Tensor) -> Tensor:
        rows, leading = x.float().contiguous(), x.shape[:-1]
        out = rows.new_empty(*leading, self.out_features)
        self._kernels.linear(
            ctypes.byref(self.weights),
            address(rows, torch.float32, *leading, self.in_features),
            leading.numel(),
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out.to(x.dtype)

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the original weight, for an embedding that shared it."""
        lanes = self._lanes
        column = indices % (2 * lanes)
        if self._half:
            column = column % lanes * 2 + column // lanes
        return self._panels[indices // (2 * lanes), :, column]


class TiedEmbedding(nn.Module):
    """Reads the output layer's panels, so that a shared weight is still kept only once."""

    def __init__(self, head: PanelLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self._rows = head.rows
        self._dtype = dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._rows(token_ids).to(self._dtype)


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(-len(tensor) % multiple, *tensor.shape[1:])])
