"""What an executor needs from its connection to a worker, and the messages that it carries."""

import pickle
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np

from greenroom_actors.core.request import Options, SequenceId
from greenroom_runtime.tensors.host import Array

# Messages are tuples, which pickle several times faster than objects. Whatever is the user's own
# is `Packed` first, so a message itself can always be sent and read.
Packed = Any
Verb = Literal["install", "hook", "run", "resume", "close"]  # The methods of `WorkerService`.
WorkerCall = tuple[Verb, tuple[Any, ...]]
WorkerReply = tuple[bool, Any]  # What the method returned, or with False its packed exception.

# A sequence's id, and the step's start, end and rowless flags. None marks a filler.
StepInfo = tuple[SequenceId, bool, bool, bool] | None
# The batch's number and reason, and for each request its number, rows, options and step.
BatchInfo = tuple[int, str, list[int], list[int], list[Options | None], list[StepInfo] | None]


class WorkerGone(Exception):
    """The worker has ended. The message says how."""


class Transport(Protocol):
    """Calls are answered in order. One thread at a time sends, and one receives."""

    def open(self, on_end: Callable[[WorkerGone], None]) -> None:
        """Start the worker. `on_end` is called on any thread, once it has ended."""

    def send(self, call: WorkerCall) -> None:
        """Raises WorkerGone."""

    def receive(self) -> WorkerReply:
        """Blocks. Raises WorkerGone."""

    def notify(self, ended: list[int]) -> None:
        """Name requests that have ended, ahead of any calls. It never blocks, and may be lost."""

    def kill(self) -> None:
        """It never blocks, and may come at any time, even before `open`."""

    def close(self) -> None:
        """Let the worker exit, or kill it, and wait until it has gone."""


def pickled(message: object, large_bytes: float) -> tuple[bytes, list[Array]]:
    """A message, and apart from it its large buffers, which are not copied."""
    large: list[Array] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < large_bytes:
            return True
        large.append(np.frombuffer(raw, np.uint8))
        return False

    return pickle.dumps(message, 5, buffer_callback=in_band), large
