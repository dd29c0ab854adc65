"""The way from any thread of a stub, or of a process forked from it, to the engine."""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from typing import Any

from .values import TritonModelException
from .wire import FrameReader, Message, frame


class EngineLink:
    """The engine acts on messages in the order of sending. A thread of the link's reads replies."""

    def __init__(self, connection: socket.socket, on_notice: Callable[[], object]) -> None:
        self._socket = connection
        self._on_notice = on_notice
        self._process = os.getpid()
        self._numbers = count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._unsent: deque[list[bytes | memoryview]] = deque()
        self._lock = threading.RLock()
        self._sending = False
        threading.Thread(target=self._read, name="greenroom link", daemon=True).start()

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid()

    def tell(self, *message: Any) -> int:
        """Gives the bytes sent. Safe in a `__del__`, which may interrupt this on its thread."""
        if self.inherited:
            return 0
        pieces = frame(message)
        with self._lock:
            self._unsent.append(pieces)
            while self._unsent and not self._sending:
                self._sending = True
                try:
                    for piece in self._unsent.popleft():
                        self._socket.sendall(piece)
                except ConnectionError:  # The engine has gone, and this process is about to.
                    pass
                finally:
                    self._sending = False
        return sum(map(len, pieces))

    def start(self, verb: str, *arguments: Any) -> Future[Any]:
        """Ask a question. If the engine refuses, the future has a TritonModelException."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._waiting[number := next(self._numbers)] = future
        self.tell("ask", number, verb, arguments)
        return future

    def ask(self, verb: str, *arguments: Any) -> Any:
        return self.start(verb, *arguments).result()

    def _read(self) -> None:
        read_messages(self._socket, self._on_message)
        while self._waiting:
            self._waiting.popitem()[1].set_exception(TritonModelException("The engine has gone."))

    def _on_message(self, message: Message) -> None:
        match message:
            case "answer", number, value:
                self._waiting.pop(number).set_result(value)
            case "refusal", number, why:
                self._waiting.pop(number).set_exception(TritonModelException(why))
            case _:
                self._on_notice()


def read_messages(connection: socket.socket, on_message: Callable[[Message], object]) -> None:
    """Until the engine closes its end."""
    reader = FrameReader(on_message)
    try:
        while received := connection.recv_into(reader.get_buffer()):
            reader.buffer_updated(received)
    except ConnectionError:
        pass


class StubProcess:
    """What all of a model's code shares. `main` sets it up."""

    def __init__(self) -> None:
        self.model_dir = ""
        self.blocking_threads: set[int] = set()  # While these wait, so does the instance.
        self._link: EngineLink | None = None
        self._forks: socket.socket | None = None
        self._lock = threading.Lock()

    def connect(self, link: EngineLink, forks: socket.socket) -> None:
        self._link, self._forks = link, forks
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def link(self) -> EngineLink:
        """A forked process makes its own on first use, and passes the engine the other end."""
        if (link := self._link) is not None:
            return link
        if self._forks is None:
            raise TritonModelException(
                "This works only in a model's own process, or in one that was forked from it."
            )
        with self._lock:
            if self._link is None:
                near, far = socket.socketpair()
                near.settimeout(None)
                with far:
                    socket.send_fds(self._forks, [b"+"], [far.fileno()])
                self._link = EngineLink(near, lambda: None)
            return self._link

    def _after_fork(self) -> None:
        self._link, self._lock = None, threading.Lock()


process = StubProcess()
