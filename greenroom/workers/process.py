"""A worker in a child process: the transport to it, and its main function.

Messages are pickles on a socket, with large buffers in shared memory. That memory has no name, and
is passed as a file descriptor. So it goes when both processes have, however they end.
"""

import io
import mmap
import os
import pickle
import socket
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from itertools import accumulate
from math import inf
from typing import Any, NoReturn

import numpy as np

from greenroom.workers.service import WorkerService
from greenroom.workers.transport import WorkerCall, WorkerGone, WorkerReply, pickled
from greenroom_runtime.processes import Child
from greenroom_runtime.tensors.host import Array

EXIT_SECONDS = 3.0  # For its `atexit` functions and its threads.
_NOTICE = struct.Struct("<Q")


SHARED_BYTES = 32 * 2**10  # Below this, the socket is faster.
MAX_SEGMENTS = 8  # Each way. Past that, buffers take the socket.
_ALIGNMENT = 64

# The pickle's length, the number of shared buffers, their segment, and a bit for each of the
# reader's own segments that the writer no longer views. The buffers' lengths and the pickle follow.
_HEADER = struct.Struct("<QIHH")
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # The host may have given SIGPIPE its default.


class SocketChannel:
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


class ProcessTransport:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._lock = threading.Lock()
        self._killed = False

    def open(self, on_end: Callable[[WorkerGone], None]) -> None:
        def ended() -> None:
            with self._lock:  # It may have ended before `Child` returned.
                on_end(self._gone())

        with self._lock:
            self._child = child = Child(f"{__name__}:serve", sockets=2, on_exit=ended)
        calls, self._notices = child.sockets
        self._channel = SocketChannel(calls)
        self._notices.setblocking(False)
        if self._killed:
            child.kill()

    def send(self, call: WorkerCall) -> None:
        try:
            self._channel.send(call)
        except OSError as error:
            self._broken(error)

    def receive(self) -> WorkerReply:
        try:
            reply: WorkerReply = self._channel.receive()
        except Exception as error:
            self._broken(error)
        return reply

    def notify(self, ended: list[int]) -> None:
        try:
            for number in ended:  # Singly, since so small a write is never cut short.
                self._notices.send(_NOTICE.pack(number))
        except OSError:
            pass

    def kill(self) -> None:
        self._killed = True
        if self._child is not None:
            self._child.kill()

    def close(self) -> None:
        if (child := self._child) is None:
            return
        try:
            child.sockets[0].shutdown(socket.SHUT_WR)
        except OSError:
            pass
        if not child.wait(EXIT_SECONDS):
            child.kill()
            child.wait(EXIT_SECONDS)
        self._channel.close()
        self._notices.close()

    def _broken(self, error: Exception) -> NoReturn:
        assert self._child is not None
        if self._child.wait(EXIT_SECONDS):
            raise self._gone() from None
        self._child.kill()  # Calls and replies may no longer match.
        raise WorkerGone(
            f"the transport to process {self._child.pid} broke with {error!r}"
        ) from error

    def _gone(self) -> WorkerGone:
        assert self._child is not None
        return WorkerGone(f"process {self._child.pid} {self._child.ending}")


def serve(calls: socket.socket, notices: socket.socket) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a crash would lose what was printed.
    service, channel = WorkerService(), SocketChannel(calls)
    threading.Thread(target=_listen, args=(notices, service), daemon=True).start()
    try:
        while True:
            channel.send(service.answer(channel.receive()))
    except (EOFError, ConnectionError):
        pass


def _listen(notices: socket.socket, service: WorkerService) -> None:
    while data := notices.recv(4096 * _NOTICE.size):
        service.notice([number for (number,) in _NOTICE.iter_unpack(data)])
