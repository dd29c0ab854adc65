"""Attention in C, which reads the cache's blocks where they lie."""

import ctypes
from itertools import pairwise

import torch
from torch import Tensor

from greenroom.backends.hf.attention.metadata import AttentionMetadata, LayerCache, Scoring
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.native import DECODER_KERNELS
from greenroom.backends.hf.native.library import address


class _CMetadata(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("slots", "key_counts", "starts", "slot_mapping")),
        *((name, ctypes.c_int64) for name in ("sequences", "widest", "pool_slots")),
        *((name, ctypes.c_int64) for name in ("causal", "window", "sinks", "half")),
        ("tree_mask", ctypes.c_void_p),
        ("tree_columns", ctypes.c_int64),
    )


class NativeAttention(TorchAttention):
    """It leaves to PyTorch the steps that have a mask of a request's own, or a position bias."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        super().__init__(metadata)
        self._kernels = DECODER_KERNELS.load()
        self._native: _CMetadata | None = None
        self._starts = torch.tensor(metadata.query_starts)

    def attend(
        self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        metadata = self.metadata
        if metadata.mask is not None or metadata.distance_bias is not None:
            return super().attend(cache, queries, keys, values, scoring)
        native = self.describe(cache)
        dtype, (_, heads, size), kv_heads = queries.dtype, queries.shape, len(cache.keys)
        if not kv_heads or heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly.")
        tokens, new = metadata.query_starts[-1], metadata.slot_mapping.shape[0]
        queries = _float_rows(queries, tokens, heads, size)
        keys = _float_rows(keys, new, kv_heads, size)
        values = _float_rows(values, new, kv_heads, size)
        sink_logits = None if scoring.sink_logits is None else scoring.sink_logits.float()
        stored = torch.bfloat16 if native.half else torch.float32
        out = queries.new_empty(tokens, heads, size)
        if not self._kernels.attend(
            ctypes.byref(native),
            address(cache.keys, stored, kv_heads, native.pool_slots, size),
            address(cache.values, stored, kv_heads, native.pool_slots, size),
            queries.data_ptr(),
            queries.stride(0),
            keys.data_ptr(),
            keys.stride(0),
            values.data_ptr(),
            values.stride(0),
            new,
            out.data_ptr(),
            heads,
            kv_heads,
            size,
            scoring.scale,
            scoring.soft_cap or 0,
            address(sink_logits, torch.float32, heads),
            torch.get_num_threads(),
        ):
            raise MemoryError("There is no memory left for attention to work in.")
        return out if dtype == torch.float32 else out.to(dtype)

    def describe(self, cache: LayerCache) -> _CMetadata:
        """The metadata as C reads it, for this cache and any other of its pool."""
        self._native = self._native or self._checked(cache)
        return self._native

    def _checked(self, cache: LayerCache) -> _CMetadata:
        """Checks, once for all the layers, every number that C uses as an index."""
        metadata, pool_slots = self.metadata, cache.keys.shape[1]
        sequences, widest = metadata.key_slots.shape
        starts, tree = metadata.query_starts, metadata.tree_mask
        lengths = [stop - start for start, stop in pairwise(starts)]
        if starts[0] or not all(
            length >= 0 and length * metadata.causal <= count <= widest
            for length, count in zip(lengths, metadata.key_counts.tolist(), strict=True)
        ):
            raise ValueError(f"A step's queries and keys do not fit its {widest} slots a sequence.")
        for slots in metadata.key_slots.numpy(), metadata.slot_mapping.numpy():
            if slots.min(initial=0) < 0 or slots.max(initial=0) >= pool_slots:
                raise ValueError(f"A step names a slot outside the cache's {pool_slots}.")
        columns = 0 if tree is None else tree.shape[1]
        return _CMetadata(
            address(metadata.key_slots, torch.int64, sequences, widest),
            address(metadata.key_counts, torch.int64, sequences),
            address(self._starts, torch.int64, sequences + 1),
            address(metadata.slot_mapping, torch.int64, len(metadata.slot_mapping)),
            sequences,
            widest,
            pool_slots,
            metadata.causal,
            metadata.window or 0,
            metadata.sinks,
            cache.keys.dtype == torch.bfloat16,
            address(tree, torch.bool, starts[-1], columns),
            columns,
        )


def _float_rows(tensor: Tensor, *shape: int) -> Tensor:
    """As float32, with each token's heads end to end."""
    if tensor.shape != shape or not tensor.is_cpu:
        raise ValueError(
            f"Attention needs [tokens, heads, channels] of {shape} on the CPU. It was given "
            f"{tuple(tensor.shape)} on {tensor.device}."
        )
    if tensor.dtype is torch.float32 and tensor.stride()[1:] == (shape[2], 1):
        return tensor
    return tensor.float().contiguous()
