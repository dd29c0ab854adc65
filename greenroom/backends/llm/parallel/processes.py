"""The processes of every rank but the first, which is the engine's own."""

import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from greenroom_runtime.processes import Child

_TARGET = "greenroom.backends.llm.parallel.worker:main"
_LOAD_SECONDS = 600.0
_EXIT_SECONDS = 10.0


class RankChannel:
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
            raise ConnectionError("The channel has closed.") from None

    def hang_up(self) -> None:
        """Say no more, and wait until the other side has closed."""
        self.socket.shutdown(socket.SHUT_WR)
        self._reader.read()

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


class RankProcesses:
    """A worker says None once it has loaded and once it has connected, and then why it ends."""

    def __init__(self, on_exit: Callable[[], object]) -> None:
        self._on_exit = on_exit
        self._children: list[Child] = []
        self._channels: list[RankChannel] = []
        self._last_words: dict[RankChannel, str] = {}
        self._one_ended = threading.Event()
        self._killed = False

    def start(self, configs: Sequence[object]) -> None:
        for config in configs:
            child = Child(_TARGET, env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"}, on_exit=self._ended)
            self._children.append(child)
            self._channels.append(channel := RankChannel(child.sockets[0]))
            if self._killed:
                child.kill()
            channel.socket.settimeout(_LOAD_SECONDS)
            channel.send(config)

    def wait_until_ready(self) -> None:
        for channel in self._channels:
            if (problem := channel.receive()) is not None:
                self._last_words[channel] = problem
                raise ConnectionError(problem)

    def limit_waits(self, seconds: float) -> None:
        for channel in self._channels:
            channel.socket.settimeout(seconds)

    def tell(self, message: object) -> None:
        for channel in self._channels:
            channel.send(message)

    def endings(self) -> list[str]:
        """How each that has gone ended. Its sockets close a moment before that is known."""
        self._one_ended.wait(_EXIT_SECONDS)
        return [
            f"rank {rank} (process {child.pid}) {self._said(channel) or child.ending}"
            for rank, (child, channel) in enumerate(zip(self._children, self._channels), 1)
            if child.ending is not None
        ]

    def kill(self) -> None:
        """From any thread, even before `start`."""
        self._killed = True
        for child in self._children:
            child.kill()

    def join(self) -> None:
        for child, channel in zip(self._children, self._channels):
            child.wait(_EXIT_SECONDS)
            channel.close()
        self._children, self._channels = [], []

    def _ended(self) -> None:
        self._one_ended.set()
        self._on_exit()

    def _said(self, channel: RankChannel) -> str | None:
        try:
            return self._last_words.get(channel) or channel.receive()
        except OSError:
            return None
