"""Cross-attention masks: a request's own rows, and the bit-packed form that fused kernels read."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ROW_ALIGNMENT = 128
COLUMN_ALIGNMENT = 256


def mask_rows(mask: NDArray[np.bool_], positions: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The rows for these positions of the decoder. A short mask repeats its last row."""
    return mask[np.minimum(positions, len(mask) - 1)]


def pack_mask(
    mask: NDArray[np.bool_], query_lengths: Sequence[int], key_lengths: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The words, as [rows, columns / 32], and the row at which each sequence starts.

    Each 64 x 64 tile takes 128 words: one for each thread of the four warps that multiply it.
    """
    starts = np.cumsum([0, *(_round_up(rows, ROW_ALIGNMENT) for rows in query_lengths)])
    columns = _round_up(mask.shape[1], COLUMN_ALIGNMENT)
    padded = np.zeros((starts[-1], columns), bool)
    token = 0
    for start, rows, keys in zip(starts, query_lengths, key_lengths):
        padded[start : start + rows, :keys] = mask[token : token + rows, :keys]
        token += rows
    # A row is (tile, warp, half, quad) and a column is (tile, group, thread, pair).
    split = padded.reshape(-1, 4, 2, 8, columns // 64, 8, 4, 2)
    bits = split.transpose(0, 4, 1, 3, 6, 5, 2, 7).reshape(-1, 32)
    words = np.packbits(bits, axis=1, bitorder="little").view("<i4")
    return words.reshape(-1, columns // 32), starts.astype(np.int32)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
