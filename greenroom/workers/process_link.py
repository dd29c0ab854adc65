"""The link to a worker in a child process, and that process's main function."""

import io
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from greenroom.workers.channel import Channel
from greenroom.workers.link import Call, Gone, Reply
from greenroom.workers.service import Service
from greenroom_runtime.processes import Child

EXIT_SECONDS = 3.0  # For its `atexit` functions and its threads.
_NOTICE = struct.Struct("<Q")


class ProcessLink:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._lock = threading.Lock()
        self._killed = False

    def open(self, on_end: Callable[[Gone], None]) -> None:
        def ended() -> None:
            with self._lock:  # It may have ended before `Child` returned.
                on_end(self._gone())

        with self._lock:
            self._child = child = Child(f"{__name__}:serve", sockets=2, on_exit=ended)
        calls, self._notices = child.sockets
        self._channel = Channel(calls)
        self._notices.setblocking(False)
        if self._killed:
            child.kill()

    def send(self, call: Call) -> None:
        try:
            self._channel.send(call)
        except OSError as error:
            self._broken(error)

    def receive(self) -> Reply:
        try:
            reply: Reply = self._channel.receive()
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
        raise Gone(f"the link to process {self._child.pid} broke with {error!r}") from error

    def _gone(self) -> Gone:
        assert self._child is not None
        return Gone(f"process {self._child.pid} {self._child.ending}")


def serve(calls: socket.socket, notices: socket.socket) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a crash would lose what was printed.
    service, channel = Service(), Channel(calls)
    threading.Thread(target=_listen, args=(notices, service), daemon=True).start()
    try:
        while True:
            channel.send(service.answer(channel.receive()))
    except (EOFError, ConnectionError):
        pass


def _listen(notices: socket.socket, service: Service) -> None:
    while data := notices.recv(4096 * _NOTICE.size):
        service.notice([number for (number,) in _NOTICE.iter_unpack(data)])
