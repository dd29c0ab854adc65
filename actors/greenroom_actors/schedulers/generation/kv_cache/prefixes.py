"""The keys under which a request's blocks can be shared."""

from hashlib import sha256

import numpy as np
from numpy.typing import NDArray


class PrefixKeys:
    """Block n's key covers its tokens, all before them, and whatever else shaped their values."""

    def __init__(self, block_tokens: int, salt: bytes, *context: NDArray[np.generic] | None):
        digest = sha256(sha256(salt).digest())
        for array in context:
            digest.update(b"none" if array is None else f"{array.dtype}{array.shape}".encode())
            digest.update(b"" if array is None else array.tobytes())
        self._root = digest.digest()
        self._block_tokens = block_tokens
        self._keys: list[bytes] = []

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, column: int) -> bytes:
        return self._keys[column]

    def extend(self, tokens: list[int]) -> None:
        """Add the whole blocks of `tokens`, which start where the last key's block ended."""
        size, ids = self._block_tokens, np.array(tokens, np.int64)
        for start in range(0, len(ids) - size + 1, size):
            before = self._keys[-1] if self._keys else self._root
            self._keys.append(sha256(before + ids[start : start + size].tobytes()).digest())

    def of_source(self, columns: int) -> list[bytes]:
        """The keys of the encoder's blocks, each of which depends on all of its input."""
        return [self._root + column.to_bytes(4) for column in range(columns)]
