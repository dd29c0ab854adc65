"""The processes of every rank but the first, which is the engine's own."""

import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from greenroom_runtime.processes import Child

_TARGET = "greenroom.backends.llm.parallel.follower:follow"
_LOAD_SECONDS = 600.0
_EXIT_SECONDS = 10.0


class Line:
    """Pickles to and from a process of our own. Raises ConnectionError when it has gone."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        self.socket.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (EOFError, pickle.UnpicklingError):
            raise ConnectionError("The line has closed.") from None

    def hang_up(self) -> None:
        """Say no more, and wait until the other side has closed."""
        self.socket.shutdown(socket.SHUT_WR)
        self._reader.read()

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


class Followers:
    """A follower says None once it has loaded and once it has connected, and then why it ends."""

    def __init__(self, on_exit: Callable[[], object]) -> None:
        self._on_exit = on_exit
        self._children: list[Child] = []
        self._lines: list[Line] = []
        self._last_words: dict[Line, str] = {}
        self._one_ended = threading.Event()
        self._killed = False

    def start(self, plans: Sequence[object]) -> None:
        for plan in plans:
            child = Child(_TARGET, env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"}, on_exit=self._ended)
            self._children.append(child)
            self._lines.append(line := Line(child.sockets[0]))
            if self._killed:
                child.kill()
            line.socket.settimeout(_LOAD_SECONDS)
            line.send(plan)

    def wait_until_ready(self) -> None:
        for line in self._lines:
            if (problem := line.receive()) is not None:
                self._last_words[line] = problem
                raise ConnectionError(problem)

    def limit_waits(self, seconds: float) -> None:
        for line in self._lines:
            line.socket.settimeout(seconds)

    def tell(self, message: object) -> None:
        for line in self._lines:
            line.send(message)

    def endings(self) -> list[str]:
        """How each that has gone came to its end. Its links close a moment before that is known."""
        self._one_ended.wait(_EXIT_SECONDS)
        return [
            f"rank {rank} (process {child.pid}) {self._said(line) or child.ending}"
            for rank, (child, line) in enumerate(zip(self._children, self._lines), 1)
            if child.ending is not None
        ]

    def kill(self) -> None:
        """From any thread, even before `start`."""
        self._killed = True
        for child in self._children:
            child.kill()

    def join(self) -> None:
        for child, line in zip(self._children, self._lines):
            child.wait(_EXIT_SECONDS)
            line.close()
        self._children, self._lines = [], []

    def _ended(self) -> None:
        self._one_ended.set()
        self._on_exit()

    def _said(self, line: Line) -> str | None:
        try:
            return self._last_words.get(line) or line.receive()
        except OSError:
            return None
