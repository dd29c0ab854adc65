"""Attention in C, which reads the cache's blocks where they lie."""

import ctypes

import torch
from torch import Tensor

from greenroom.backends.hf.attention.metadata import Context, LayerCache
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.linear import address


class _Context(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("slots", "key_counts", "starts", "slot_mapping")),
        *((name, ctypes.c_int64) for name in ("sequences", "widest", "pool_slots")),
        *((name, ctypes.c_int64) for name in ("causal", "window", "sinks", "half")),
        ("tree_mask", ctypes.c_void_p),
        ("tree_columns", ctypes.c_int64),
    )


class NativeAttention(TorchAttention):
    """It leaves to PyTorch the steps that have a mask of a request's own, or a position bias."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._kernels = DECODER_KERNELS.load()
        self._native: _Context | None = None
        self._starts = torch.tensor(context.query_starts)

    def attend(
        self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        context = self.context
        if context.mask is not None or context.distance_bias is not None:
            return super().attend(cache, queries, keys, values, scale)
        if self._native is None:
            tensors = context.key_slots, context.key_counts, self._starts, context.slot_mapping
            self._native = _Context(
                *(tensor.data_ptr() for tensor in tensors),
                *context.key_slots.shape,
                cache.keys.shape[1],
                context.causal,
                context.window or 0,
                context.sinks,
                cache.keys.dtype == torch.bfloat16,
                address(context.tree_mask),
                0 if context.tree_mask is None else context.tree_mask.shape[1],
            )
        dtype, (tokens, heads, size) = queries.dtype, queries.shape
        queries, keys, values = _float_rows(queries), _float_rows(keys), _float_rows(values)
        out = queries.new_empty(tokens, heads, size)
        if not self._kernels.attend(
            ctypes.byref(self._native),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            queries.data_ptr(),
            queries.stride(0),
            keys.data_ptr(),
            keys.stride(0),
            values.data_ptr(),
            values.stride(0),
            keys.shape[0],
            out.data_ptr(),
            heads,
            keys.shape[1],
            size,
            scale,
            torch.get_num_threads(),
        ):
            raise MemoryError("There is no memory left for attention to work in.")
        return out if dtype == torch.float32 else out.to(dtype)


def _float_rows(tensor: Tensor) -> Tensor:
    """As float32, with each token's heads end to end."""
    if tensor.dtype == torch.float32 and tensor.stride()[1:] == (tensor.shape[2], 1):
        return tensor
    return tensor.float().contiguous()
