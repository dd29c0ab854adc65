"""The actor: a mailbox and a handler, run as callbacks on the event loop.

An actor owns its fields, and others change them only by sending to its `Address`. A message for
each request would cost up to a quarter of a request's time, so the few calls on a request's path
are direct. `direct_call` marks them, and makes their time and exceptions the callee's.

An actor that raises is restarted on the loop's next turn, when none of its code is on the stack.
Until then its messages and direct calls wait. The one that it was handling is then tried once
more, so every handler must put up with a message that is stale or repeated.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial, wraps
from time import perf_counter_ns
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from msgspec import Struct

from greenroom_runtime.clock import Clock

Message = TypeVar("Message")
Sent = TypeVar("Sent", contravariant=True)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

MESSAGES_PER_SLICE = 256
TURNS_PER_TIMING = 13  # Reading the clock on every turn would slow small batches.
MAX_RECEIVERS = 64


class Address(Protocol[Sent]):
    """All that one actor may do to another."""

    name: str

    def send(self, message: Sent) -> None: ...

    def deliver(self, message: Sent) -> None: ...

    def stop(self) -> None: ...


class Supervision(Protocol):
    """What an actor needs from its supervisor."""

    loop: asyncio.AbstractEventLoop
    clock: Clock
    acting: Actor[Any] | None  # The one whose code is running now.

    def adopt(self, actor: Actor[Any]) -> None: ...

    def forget(self, actor: Actor[Any]) -> None: ...

    def report_crash(self, actor: Actor[Any], error: BaseException) -> tuple[str, bool]:
        """A description of the crash, and whether the actor may restart."""


class ActorSnapshot(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    born_ns: int
    mailbox: int
    messages: int
    busy_ns: int  # An estimate, without the time of the actors that it called.
    sent: dict[str, int]  # Messages, by their receiver's name.
    restarts: int
    last_error: str | None


class Actor(ABC, Generic[Message]):
    """Handles messages one at a time, and then acts on all that they said.

    An actor is not a task: waking it costs one loop callback, and an idle one costs nothing.
    Sends are never refused. What bounds a mailbox is admission, since every message is about a
    request or batch that was admitted.
    """

    kind: ClassVar[str]  # Stored in traces, so it stays the same when a class is renamed.

    # CPython reads attributes more slowly from an object that has 30 or more outside its slots.
    __slots__ = (
        "_busy_ns",
        "_call_soon",
        "_context",
        "_crash",
        "_handled",
        "_handling",
        "_last_error",
        "_mailbox",
        "_restarts",
        "_sent",
        "_supervisor",
        "_to_retry",
        "_untimed_turns",
        "actor",
        "awake",
        "born_ns",
        "name",
        "stopped",
    )

    def __init__(self, name: str, supervisor: Supervision) -> None:
        self.name = name
        self.actor: Actor[Any] = self  # For `direct_call`.
        self.awake = False
        self.stopped = False
        self.born_ns = supervisor.clock.now()
        self._supervisor = supervisor
        self._mailbox: deque[Message] = deque()
        self._handling = False
        self._crash: BaseException | None = None  # Set until the restart.
        self._to_retry: deque[Callable[[], object]] = deque()
        self._handled = self._restarts = self._busy_ns = 0
        self._last_error: str | None = None
        self._sent: dict[str, int] = {}
        self._untimed_turns = 1
        self._call_soon = supervisor.loop.call_soon
        self._context = Context()  # Keeps the senders' context variables out.
        supervisor.adopt(self)

    @abstractmethod
    def receive(self, message: Message) -> None: ...

    def after_messages(self) -> None:
        """Act on everything received so far."""
        return

    @abstractmethod
    def restart(self, error: BaseException) -> None:
        """Make its state whole again. Failing what it holds and starting empty will do."""

    @abstractmethod
    def give_up(self, why: str) -> None:
        """It has crashed too often, and is about to stop. Fail whoever depends on it."""

    def on_stop(self) -> None:
        """Free what it holds. If this raises it is called once more. The loop may be closed."""
        return

    def send(self, message: Message) -> None:
        """Queue a message for the loop's next turn."""
        if not self.stopped:
            self._mailbox.append(message)
            if (sender := self._supervisor.acting) is not None:
                sender._count_sent(self.name)
            if not self.awake:
                self.wake()

    def deliver(self, message: Message) -> None:
        """Handle a message now, or after the current one if the actor is at work."""
        if not self.stopped:
            self._mailbox.append(message)
            if (sender := self._supervisor.acting) is not None:
                try:
                    sender._sent[self.name] += 1
                except KeyError:
                    sender._count_sent(self.name)
            if not self._handling:
                self.take_turn()

    def deliver_when_done(self, future: asyncio.Future[Any], message: Message) -> None:
        future.add_done_callback(lambda _: self.deliver(message), context=self._context)

    def wake(self) -> None:
        """Have `after_messages` run on the loop's next turn."""
        if not self.awake and not self.stopped:
            self.awake = True
            try:
                self._call_soon(self._woken, context=self._context)
            except RuntimeError:  # The loop is closed.
                pass

    def take_turn(self) -> None:
        """Handle the messages that wait, and run `after_messages`."""
        if self._handling or self.stopped or self._crash:
            return
        supervisor, mailbox = self._supervisor, self._mailbox
        outer, supervisor.acting, self._handling = supervisor.acting, self, True
        self._untimed_turns = untimed = (self._untimed_turns + 1) % TURNS_PER_TIMING
        began_ns = 0 if untimed else perf_counter_ns()
        count, message = 0, None
        try:
            while True:
                if mailbox:
                    count += 1
                    self.receive(message := mailbox.popleft())
                    if self._crash or self.stopped:
                        break
                    if mailbox and count < MESSAGES_PER_SLICE:
                        continue
                    message = None
                self.after_messages()
                if not mailbox or self._crash:
                    break
                if count >= MESSAGES_PER_SLICE:
                    self.wake()
                    break
        except Exception as error:
            self.crashed(error, None if message is None else partial(self.receive, message))
        finally:
            supervisor.acting, self._handling = outer, False
        self._handled += count
        if began_ns:
            self._bill(outer, (perf_counter_ns() - began_ns) * TURNS_PER_TIMING)

    def timed(self, weight: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function as a sample of `weight` calls, whose time is this actor's."""
        supervisor = self._supervisor
        outer, supervisor.acting, began_ns = supervisor.acting, self, perf_counter_ns()
        try:
            return function(*arguments)
        finally:
            supervisor.acting = outer
            self._bill(outer, (perf_counter_ns() - began_ns) * weight)

    def crashed(self, error: BaseException, retry: Callable[[], object] | None = None) -> None:
        """Its code has raised. It will restart, and then call `retry`."""
        if retry is not None and not self.stopped:
            self._to_retry.append(retry)
        if self._crash:  # More of the same, since its state is known to be broken.
            return
        self._last_error, restarts = self._supervisor.report_crash(self, error)
        if not self.stopped and not self._supervisor.loop.is_closed():
            self._crash = error
            self._restarts += restarts
            self._call_soon(self._recover, restarts, context=self._context)

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped, self._crash = True, None
        self._mailbox.clear()
        self._supervisor.forget(self)
        self._to_retry.clear()
        for _ in range(2):
            try:
                return self.on_stop()
            except Exception as error:
                self.crashed(error)

    def actor_snapshot(self) -> ActorSnapshot:
        return ActorSnapshot(
            name=self.name,
            kind=self.kind,
            born_ns=self.born_ns,
            mailbox=len(self._mailbox),
            messages=self._handled,
            busy_ns=max(self._busy_ns, 0),
            sent=self._sent.copy(),
            restarts=self._restarts,
            last_error=self._last_error,
        )

    @staticmethod
    def direct_call(
        method: Callable[Concatenate[Part, Arguments], Result],
    ) -> Callable[Concatenate[Part, Arguments], Result | None]:
        """Marks a method that other actors call. It gives None if it has to wait for a restart."""

        @wraps(method)
        def call(part: Part, /, *args: Arguments.args, **named: Arguments.kwargs) -> Result | None:
            if (actor := part.actor)._crash:
                actor._to_retry.append(partial(method, part, *args, **named))
                return None
            supervisor = actor._supervisor
            outer, supervisor.acting = supervisor.acting, actor
            actor._untimed_turns = untimed = (actor._untimed_turns + 1) % TURNS_PER_TIMING
            began_ns = 0 if untimed else perf_counter_ns()
            try:
                return method(part, *args, **named)
            except Exception as error:
                actor.crashed(error, partial(method, part, *args, **named))
                return None
            finally:
                supervisor.acting = outer
                if began_ns:
                    actor._bill(outer, (perf_counter_ns() - began_ns) * TURNS_PER_TIMING)

        return call

    def _woken(self) -> None:
        self.awake = False
        self.take_turn()

    def _recover(self, restarts: bool) -> None:
        if (error := self._crash) is None:  # It has been stopped since.
            return
        self._crash, self._handling = None, True
        try:
            if not restarts:
                self.give_up(f"{self.name} kept crashing ({self._last_error})")
                return
            self.restart(error)
            while self._to_retry and not self._crash:
                self._to_retry.popleft()()
        except Exception as again:
            self.crashed(again)
        finally:
            self._handling = False
            if not restarts:
                self.stop()
        self.take_turn()

    def _bill(self, outer: Actor[Any] | None, spent_ns: int) -> None:
        self._busy_ns += spent_ns
        if outer is not None:
            outer._busy_ns -= spent_ns

    def _count_sent(self, receiver: str) -> None:
        sent = self._sent
        if receiver not in sent and len(sent) >= MAX_RECEIVERS:  # Every reload brings new names.
            del sent[next(iter(sent))]
        sent[receiver] = sent.get(receiver, 0) + 1


class PartOfActor(Protocol):
    """An actor, or an object that one owns."""

    actor: Actor[Any]


Part = TypeVar("Part", bound=PartOfActor)

direct_call = Actor.direct_call
