"""The actor: a mailbox and a handler, run as callbacks on the event loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from contextvars import Context
from time import perf_counter_ns
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from greenroom_runtime.supervisor import Supervisor

Message = TypeVar("Message")

MESSAGES_PER_SLICE = 256
TURNS_PER_TIMING = 13  # Reading the clock on every turn would slow small batches.
MAX_RECEIVERS = 64


class Actor(ABC, Generic[Message]):
    """Handles messages one at a time, and settles once after each run of them.

    An actor is not a task: waking it costs one loop callback, and an idle one costs nothing.
    Sends are never refused. What bounds a mailbox is admission, since every message is about a
    request or batch that was admitted.
    """

    # CPython reads attributes more slowly from an object that has 30 or more outside its slots.
    __slots__ = (
        "_call_soon",
        "_context",
        "_handling",
        "_untimed_turns",
        "awake",
        "born_ns",
        "busy_ns",
        "handled",
        "last_error",
        "mailbox",
        "name",
        "restarts",
        "sent",
        "stopped",
        "supervisor",
    )

    def __init__(self, name: str, supervisor: Supervisor) -> None:
        self.name = name
        self.supervisor = supervisor
        self.mailbox: deque[Message] = deque()
        self.awake = False
        self.stopped = False
        self.handled = 0
        self.restarts = 0
        self.last_error: str | None = None
        self.born_ns = supervisor.clock.now()
        self.busy_ns = 0  # An estimate, less the time of the actors that it delivered to.
        self.sent: dict[str, int] = {}  # Messages, by their receiver's name.
        self._untimed_turns = 1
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
        self._post(message)
        self.wake()

    def deliver(self, message: Message) -> None:
        """Handle a message now, or after the current one if the actor is at work."""
        self._post(message)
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

    def _post(self, message: Message) -> None:
        self.mailbox.append(message)
        if (sender := self.supervisor.acting) is not None:
            try:
                sender.sent[self.name] += 1
            except KeyError:
                if len(sender.sent) >= MAX_RECEIVERS:  # Every reload brings new names.
                    del sender.sent[next(iter(sender.sent))]
                sender.sent[self.name] = 1

    def _woken(self) -> None:
        self.awake = False
        self._drain()

    def _drain(self) -> None:
        mailbox = self.mailbox
        if self.stopped:
            mailbox.clear()
            return
        supervisor = self.supervisor
        outer, supervisor.acting, self._handling = supervisor.acting, self, True
        self._untimed_turns = untimed = (self._untimed_turns + 1) % TURNS_PER_TIMING
        began_ns = 0 if untimed else perf_counter_ns()
        try:
            count = 0
            while mailbox and count < MESSAGES_PER_SLICE:
                count += 1
                self.receive(mailbox.popleft())
            self.handled += count
            if not self.stopped:
                self.settle()
        except Exception as error:
            supervisor.crashed(self, error)
        finally:
            supervisor.acting, self._handling = outer, False
        if began_ns:
            self.busy_ns += (spent_ns := (perf_counter_ns() - began_ns) * TURNS_PER_TIMING)
            if outer is not None:
                outer.busy_ns -= spent_ns
        if mailbox:
            self.wake()
