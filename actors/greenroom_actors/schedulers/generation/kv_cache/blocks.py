"""One pool of KV blocks: who holds each, and which hold a prefix that can be used again."""

from collections import OrderedDict
from collections.abc import Iterable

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
