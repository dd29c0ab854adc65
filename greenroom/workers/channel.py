"""Messages between two processes: pickles on a socket, with large buffers in shared memory.

The memory has no name, and is passed as a file descriptor. So it goes when both processes have,
however they end.
"""

import mmap
import os
import pickle
import socket
import struct
import tempfile
import weakref
from itertools import accumulate
from math import inf
from typing import Any

import numpy as np

from greenroom.workers.link import pickled
from greenroom_runtime.tensors.host import Array

SHARED_BYTES = 32 * 2**10  # Below this, the socket is faster.
MAX_SEGMENTS = 8  # Each way. Past that, buffers take the socket.
_ALIGNMENT = 64

# The pickle's length, the number of shared buffers, their segment, and a bit for each of the
# reader's own segments that the writer no longer views. The buffers' lengths and the pickle follow.
_HEADER = struct.Struct("<QIHH")
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # The host may have given SIGPIPE its default.


class Channel:
    """One thread may send while another receives. Both raise OSError or EOFError at the end.

    A message's arrays are views of a segment, which is not written again while any of them lives.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._own: list[Array | None] = [None] * MAX_SEGMENTS
        self._lent = [False] * MAX_SEGMENTS
        self._theirs: dict[int, mmap.mmap] = {}
        self._views: dict[int, weakref.ref[Array]] = {}
        self._unviewed: list[int] = []

    def send(self, message: object) -> None:
        body, shared = pickled(message, inf if all(self._lent) else SHARED_BYTES)
        index, descriptor = self._share(shared) if shared else (0, None)
        freed = 0
        while self._unviewed:
            freed |= 1 << self._unviewed.pop()
        header = _HEADER.pack(len(body), len(shared), index, freed)
        lengths = struct.pack(f"<{len(shared)}Q", *map(len, shared))
        if descriptor is not None:
            try:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
                header = header[self._socket.sendmsg([header], [rights], _NO_SIGNAL) :]
            finally:
                os.close(descriptor)
        self._socket.sendall(header + lengths + body, _NO_SIGNAL)

    def receive(self) -> Any:
        header, passed, _, _ = self._socket.recvmsg(_HEADER.size, _ONE_DESCRIPTOR)
        if len(header) < _HEADER.size:
            header += self._read(_HEADER.size - len(header))
        length, count, index, freed = _HEADER.unpack(header)
        for _, _, data in passed:
            (descriptor,) = struct.unpack("i", data)
            try:
                self._theirs[index] = mmap.mmap(descriptor, 0)
            finally:
                os.close(descriptor)
        while freed:
            self._lent[own := freed.bit_length() - 1] = False
            freed ^= 1 << own
        body = self._read(8 * count + length)
        if not count:
            return pickle.loads(body)
        whole = np.frombuffer(self._theirs[index], np.uint8)
        unviewed = self._unviewed
        self._views[index] = weakref.ref(whole, lambda _: unviewed.append(index))
        lengths = struct.unpack_from(f"<{count}Q", body)
        buffers = [whole[at : at + size] for at, size in zip(_offsets(lengths), lengths)]
        return pickle.loads(memoryview(body)[8 * count :], buffers=buffers)

    def close(self) -> None:
        self._socket.close()
        self._own = [None] * MAX_SEGMENTS
        self._theirs.clear()

    def _share(self, buffers: list[Array]) -> tuple[int, int | None]:
        """Copy into a free segment. Gives its index, and its descriptor if it is new."""
        *starts, size = _offsets([len(buffer) for buffer in buffers])
        index, descriptor = self._lent.index(False), None
        if (segment := self._own[index]) is None or len(segment) < size:
            descriptor = _anonymous_file()
            try:
                # Pages that are never touched cost nothing.
                os.ftruncate(descriptor, 1 << (size - 1).bit_length())
                segment = self._own[index] = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
            except BaseException:
                os.close(descriptor)
                raise
        for start, buffer in zip(starts, buffers):
            segment[start : start + len(buffer)] = buffer
        self._lent[index] = True
        return index, descriptor

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data


def _offsets(lengths: Any) -> list[int]:
    return [0, *accumulate(-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths)]


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it is not cut to 64 MB in a container.
        return os.memfd_create("greenroom")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
