"""All-reduce through output buffers that every rank on one Linux machine can read.

Between CPU ranks, waking gloo's threads takes longer than a small layer does.
"""

import mmap
import os
import select
import time
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

BUFFER_BYTES = 2 * 2**20

# A rank that sleeps tends to be woken on the core of the one that rang, and they then take turns.
_SPIN_SECONDS = 0.002


class SharedMemoryAllReduce:
    """Each rank writes its part to its own buffer, rings the others, and adds up all the buffers.

    It has two, used in turn: once all have rung for one sum, none still reads the one before.
    """

    def __init__(self, path: str, rank: int, size: int) -> None:
        """All must have done this before any calls `connect`."""
        self._path, self._rank, self._size = path, rank, size
        self._peers = [peer for peer in range(size) if peer != rank]
        Path(f"{path}-{rank}").write_bytes(bytes(2 * BUFFER_BYTES))
        for peer in self._peers:
            os.mkfifo(f"{path}-{peer}-to-{rank}", 0o600)
        self._ears = [_open(f"{path}-{peer}-to-{rank}", "r") for peer in self._peers]
        self._bells: list[FileIO] = []
        self._memory: list[Tensor] = []
        self._views: dict[object, list[list[Tensor]]] = {}
        self._turn = 0

    def connect(self) -> None:
        self._bells = [_open(f"{self._path}-{self._rank}-to-{peer}", "w") for peer in self._peers]
        for rank in range(self._size):
            with open(f"{self._path}-{rank}", "r+b") as file:
                mapped = mmap.mmap(file.fileno(), 0)
            self._memory.append(torch.frombuffer(mapped, dtype=torch.uint8).view(2, -1))

    def output_buffer(self, like: Tensor) -> Tensor:
        return self._buffers(like)[self._rank]

    def all_reduce(self, part: Tensor, seconds: float) -> Tensor:
        parts = self._buffers(part)
        if part is not parts[self._rank]:
            parts[self._rank].copy_(part)
        for bell in self._bells:
            bell.write(b".")
        for ear in self._ears:
            _listen(ear, seconds)
        self._turn ^= 1
        total = parts[0] + parts[1]
        for other in parts[2:]:
            total += other
        return total

    def close(self) -> None:
        for pipe in *self._ears, *self._bells:
            pipe.close()

    def _buffers(self, like: Tensor) -> list[Tensor]:
        if (form := (like.shape, like.dtype)) not in self._views:
            self._views = {
                form: [
                    [
                        own[turn, : like.nbytes].view(like.dtype).view_as(like)
                        for own in self._memory
                    ]
                    for turn in (0, 1)
                ]
            }
        return self._views[form][self._turn]


def _open(path: str, mode: str) -> FileIO:
    return FileIO(path, mode, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))


def _listen(ear: FileIO, seconds: float) -> None:
    restless_until = time.monotonic() + _SPIN_SECONDS
    while (heard := ear.read(1)) is None:
        if time.monotonic() < restless_until:
            os.sched_yield()
            continue
        waiting = select.poll()
        waiting.register(ear, select.POLLIN)
        if not waiting.poll(min(seconds * 1000, 2**31 - 1)):
            raise TimeoutError
    if not heard:
        raise ConnectionError("A rank has gone.")
