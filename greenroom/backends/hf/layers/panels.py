"""Linear layers whose weights are packed into panels for the C kernels."""

import ctypes
import functools
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from greenroom.backends.hf.layers.linear import Linear
from greenroom.backends.hf.layers.quantization import (
    GROUP,
    QuantizedWeight,
    Weight,
    combine_rows,
    quantize,
    rows_at_once,
)
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import NoKernels, address

# In the order of `Format` in tile.h.
_FORMATS = torch.float32, torch.bfloat16, torch.float16, 8, 4
_ARENA_BYTES = 64 * 2**20


class CWeights(ctypes.Structure):
    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("format", ctypes.c_int64),
    )


class Arena:
    """Memory for one model's panels, end to end on huge pages, which are quicker to read."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            pages = mmap.mmap(-1, max(size, _ARENA_BYTES), access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Only some builds of Linux have them.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken


class PanelLinear(Linear):
    """Sums in float32. Floats are kept in 16 bits if those hold them exactly.

    That halves the reading for most checkpoints, whatever dtype they are run in.
    """

    def __init__(self, weight: Weight, bias: Tensor | None, arena: Arena | None = None) -> None:
        super().__init__(weight, bias)
        self._kernels = DECODER_KERNELS.load()
        width, (outputs, inputs) = 2 * self._kernels.vector_lanes(), weight.shape
        self.format = weight.bits if isinstance(weight, QuantizedWeight) else _narrowest(weight)
        if isinstance(self.format, int):
            row_bytes = -(-inputs // GROUP) * (2 + GROUP * self.format // 8)
        else:
            row_bytes = inputs * self.format.itemsize
        padded = outputs + -outputs % width
        size = padded * row_bytes
        self._panels = arena.take(size) if arena else torch.empty(size, dtype=torch.uint8)
        self._bias = None if bias is None else pad_rows(bias.float(), width).clone()
        self.weights = CWeights(
            address(self._panels, torch.uint8, size),
            address(self._bias, torch.float32, padded),
            inputs,
            outputs,
            _FORMATS.index(self.format),
        )
        step = -(-4 * rows_at_once(inputs) // width) * width
        for start in range(0, outputs, step):
            part = combine_rows(lambda p: pad_rows(p[0], width), [weight[start : start + step]])
            self._pack(part, start // width, part.shape[0] // width)

    def forward(self, x: Tensor) -> Tensor:
        rows, leading = x.float().contiguous(), x.shape[:-1]
        out = rows.new_empty(*leading, self.out_features)
        if not self._kernels.linear(
            ctypes.byref(self.weights),
            address(rows, torch.float32, *leading, self.in_features),
            leading.numel(),
            out.data_ptr(),
            torch.get_num_threads(),
        ):
            raise MemoryError("There is no memory left for a linear layer to work in.")
        return out.to(x.dtype)

    def rows(self, indices: Tensor) -> Tensor:
        """Of the weight, in float32."""
        flat = indices.long().flatten().contiguous()
        out = torch.empty(*indices.shape, self.in_features, dtype=torch.float32, device="cpu")
        self._kernels.read_rows(
            ctypes.byref(self.weights),
            indices_below(self.out_features, flat, len(flat)),
            len(flat),
            out.data_ptr(),
        )
        return out

    def _pack(self, part: Weight, first_panel: int, panels: int) -> None:
        outputs, inputs = part.shape
        if isinstance(part, QuantizedWeight):
            groups, kept = -(-inputs // GROUP), (part.values.contiguous(), part.scales.contiguous())
            values = address(kept[0], torch.int8, outputs, groups * GROUP)
            scales = address(kept[1], torch.float16, outputs, groups)
        else:
            assert isinstance(self.format, torch.dtype)
            part = part.to(self.format).contiguous()
            values, scales = address(part, self.format, outputs, inputs), None
        self._kernels.pack_weights(
            ctypes.byref(self.weights), first_panel, panels, values, scales, torch.get_num_threads()
        )


@functools.cache
def check_kernels(kernels: ctypes.CDLL) -> None:
    """Each CPU and compiler makes code of its own, so PyTorch checks it. Raises NoKernels."""
    random = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(n, 70, generator=random, dtype=torch.float32) for n in (40, 11))
    for form in weight, weight.bfloat16(), weight.half(), quantize(weight, 8), quantize(weight, 4):
        linear = PanelLinear(form, None)
        for rows in x[:1], x:
            if not torch.allclose(linear(rows), rows @ form.float().T, atol=0.01, rtol=0):
                raise NoKernels(f"their product differs from PyTorch's, in format {linear.format}")


def indices_below(limit: int, indices: Tensor, count: int) -> int | None:
    """Their address, for C to trust."""
    found, values = address(indices, torch.int64, count), indices.tolist()
    if values and not 0 <= min(values) <= max(values) < limit:
        raise IndexError(f"Indices from {min(values)} to {max(values)} are not for {limit} rows.")
    return found


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    if not (missing := -len(tensor) % multiple):
        return tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])


def _narrowest(weight: Tensor) -> torch.dtype:
    halves = torch.bfloat16, torch.float16
    if weight.dtype in halves:
        return weight.dtype
    parts = torch.split(weight, rows_at_once(weight.shape[1]))
    exact = (half for half in halves if all(torch.equal(p.to(half).float(), p) for p in parts))
    return next(exact, torch.float32)
