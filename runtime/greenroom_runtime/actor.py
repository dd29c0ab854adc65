"""The actor: a mailbox and a handler, run as callbacks on the event loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from contextvars import Context
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from greenroom_runtime.supervisor import Supervisor

Message = TypeVar("Message")

MESSAGES_PER_SLICE = 256


class Actor(ABC, Generic[Message]):
    """Handles messages one at a time, and settles once after each run of them.

    An actor is not a task: waking it costs one loop callback, and an idle one costs nothing.
    Sends are never refused. What bounds a mailbox is admission, since every message is about a
    request or batch that was admitted.
    """

    def __init__(self, name: str, supervisor: Supervisor) -> None:
        self.name = name
        self.supervisor = supervisor
        self.mailbox: deque[Message] = deque()
        self.awake = False
        self.stopped = False
        self.handled = 0
        self.restarts = 0
        self.last_error: str | None = None
        self._handling = False
        self._call_soon = supervisor.loop.call_soon
        self._context = Context()  # Keeps the senders' context variables out.
        supervisor.adopt(self)

    @abstractmethod
    def receive(self, message: Message) -> None: ...

    def settle(self) -> None:
        """Act on everything received so far."""
        return

    def restart(self) -> None:
        """Rebuild the state that a crash may have left half changed."""
        return

    @abstractmethod
    def give_up(self, error: Exception) -> None:
        """The restart limit is spent: fail whoever depends on this actor."""

    def send(self, message: Message) -> None:
        """Queue a message for the loop's next turn."""
        self.mailbox.append(message)
        self.wake()

    def deliver(self, message: Message) -> None:
        """Handle a message now, or after the current one if the actor is at work."""
        self.mailbox.append(message)
        if not self._handling:
            self._drain()

    def wake(self) -> None:
        """Have `settle` run on the loop's next turn."""
        if not self.awake and not self.stopped:
            self.awake = True
            self._call_soon(self._woken, context=self._context)

    def stop(self) -> None:
        self.stopped = True
        self.mailbox.clear()
        self.supervisor.forget(self)

    def _woken(self) -> None:
        self.awake = False
        self._drain()

    def _drain(self) -> None:
        mailbox = self.mailbox
        if self.stopped:
            mailbox.clear()
            return
        self._handling = True
        try:
            count = 0
            while mailbox and count < MESSAGES_PER_SLICE:
                count += 1
                self.receive(mailbox.popleft())
            self.handled += count
            if not self.stopped:
                self.settle()
        except Exception as error:
            self.supervisor.crashed(self, error)
        finally:
            self._handling = False
        if mailbox:
            self.wake()
