"""A pool of KV blocks, and the keys under which requests share them."""

from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

NO_BLOCK = 0


class BlockPool:
    """A block is free, held, or idle: held by no one, but kept for its contents until needed."""

    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self._holders = [0]  # For each block that has ever been taken, after NO_BLOCK.
        # The last freed is the first taken, so memory that is never needed is never touched.
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size + 1 - len(self._holders) + len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def take(self) -> int:
        """A block to write. One must be available."""
        if self._free:
            block = self._free.pop()
        elif (block := len(self._holders)) <= self.size:
            self._holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, key: bytes) -> int:
        """Hold the block that was published under this key."""
        block = self._by_key[key]
        self._idle.pop(block, None)
        self._holders[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """The block is computed, and will not be written again."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        """Of those that become idle, the first given is the first to be overwritten."""
        for block in blocks:
            if block == NO_BLOCK:
                continue
            assert self._holders[block] > 0, f"block {block} was released twice"
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)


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

    def salted(self, salt: bytes) -> "PrefixKeys":
        """Keys for the same request, still to be extended, that match none of these."""
        return PrefixKeys(self._block_tokens, self._root, np.frombuffer(salt, np.uint8))

    def of_source(self, columns: int) -> list[bytes]:
        """The keys of the encoder's blocks, each of which depends on all of its input."""
        return [self._root + column.to_bytes(4) for column in range(columns)]
