"""The owner of an engine's actors, background tasks, clock and trace."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from traceback import walk_tb
from typing import Any, TypeVar

import anyio

from greenroom_runtime.actor import Actor, ActorSnapshot, Address, Message
from greenroom_runtime.clock import Clock
from greenroom_runtime.logs import log_exception
from greenroom_runtime.trace import ActorCrashed, Trace

T = TypeVar("T")

MAX_RESTARTS = 5
RESTART_WINDOW_NS = 60 * 10**9
CLEAN_UP_SECONDS = 5.0  # How long stopping waits for what `run_shielded` runs.
GIVEN_UP_KEPT = 16
CRASHES_KEPT = 64


class Supervisor:
    """Restarts actors that crash, and runs background work in a task of its own.

    That task has an empty context and no tie to its creator, so the supervisor may be made in one
    task and closed in another, and never cancels its host. `on_stop` runs once, when the
    supervisor is closed or its loop shuts down.
    """

    def __init__(self, *, trace_capacity: int, on_stop: Callable[[], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.clock = Clock(self.loop)
        self.trace = Trace(trace_capacity)
        self.actors: dict[Actor[Any], deque[int]] = {}  # Each with its recent crash times.
        self.given_up: deque[ActorCrashed] = deque(maxlen=GIVEN_UP_KEPT)
        self.crashes: deque[ActorCrashed] = deque(maxlen=CRASHES_KEPT)  # These outlast the trace.
        self.acting: Actor[Any] | None = None  # The one that is at work now.
        self.stopped = False
        self._on_stop = on_stop
        self._to_start: deque[asyncio.Future[Any]] = deque()
        self._more: asyncio.Future[None] = self.loop.create_future()
        self._unstarted: dict[asyncio.Future[Any], Coroutine[Any, Any, None]] = {}
        self._results: set[asyncio.Future[Any]] = set()
        self._shielded: set[asyncio.Task[None]] = set()
        self._task = self._start_task(self._supervise())
        self._task.add_done_callback(self._ended, context=Context())

    def on_loop(self) -> bool:
        """Whether its loop is the one that runs the caller."""
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def adopt(self, actor: Actor[Any]) -> None:
        self.actors[actor] = deque(maxlen=MAX_RESTARTS)

    def snapshots(self) -> list[ActorSnapshot]:
        return [actor.actor_snapshot() for actor in list(self.actors)]

    def addresses(self, kind: type[Actor[Message]]) -> list[Address[Message]]:
        return [actor for actor in self.actors if isinstance(actor, kind)]

    def forget(self, actor: Actor[Any]) -> None:
        self.actors.pop(actor, None)

    def report_crash(self, actor: Actor[Any], error: BaseException) -> tuple[str, bool]:
        log_exception(f"Actor {actor.name!r} crashed", error)
        # The exception's message may quote a request, so the trace says only where it was raised.
        places = [frame.f_code.co_qualname for frame, _ in walk_tb(error.__traceback__)]
        described = " in ".join([type(error).__name__, *places[-1:]])
        if (crashes := self.actors.get(actor)) is None:
            return described, False
        now = self.clock.now()
        restarts = len(crashes) < MAX_RESTARTS or now - crashes[0] > RESTART_WINDOW_NS
        crashes.append(now)
        self.trace.record(crash := ActorCrashed(actor.name, now, described, restarts))
        self.crashes.append(crash)
        if not restarts:
            self.given_up.append(crash)
        return described, restarts

    def spawn(self, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Run `work` in the background. Cancelling the future that comes back does not stop it."""
        result: asyncio.Future[T] = self.loop.create_future()

        async def run() -> None:
            del self._unstarted[result]
            try:
                value = await work()
            except Exception as error:
                if not result.done():
                    result.set_exception(error)
            else:
                if not result.done():
                    result.set_result(value)

        if self.stopped:
            result.cancel()
            return result
        self._results.add(result)
        result.add_done_callback(self._results.discard)
        self._unstarted[result] = run()
        self._to_start.append(result)  # anyio starts tasks only from a task, not from a callback.
        if not self._more.done():
            self._more.set_result(None)
        return result

    def spawn_for(self, actor: Actor[Any], work: Callable[[], Awaitable[object]]) -> None:
        """Run an actor's own coroutine. What it raises is that actor's crash."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                actor.crashed(error)

        self.spawn(run)

    def run_shielded(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Future[None]:
        """Run clean-up that `stop` does not cancel. The supervisor's task stays a while for it."""
        if self.loop.is_closed():
            return self.loop.create_future()
        task = self._start_task(work())
        self._shielded.add(task)
        task.add_done_callback(self._shielded.discard)
        return task

    def stop(self) -> None:
        """Stop at once. Safe to call again, and after the loop has closed."""
        if self.stopped:
            return
        self.stopped = True
        try:
            self._on_stop()
        finally:
            for actor in list(self.actors):
                actor.stop()
            self.clock.close()
            if not self.loop.is_closed():
                if asyncio.current_task(self.loop) is not self._task:
                    self._task.cancel()
                for result in list(self._results):
                    result.cancel()

    async def stopped_fully(self) -> None:
        """Wait until the supervisor's task has ended."""
        await asyncio.wait([self._task])

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.loop.create_task(work, name="greenroom", context=Context())
        # A loop closed without cancelling its tasks is the host's choice, not worth a warning.
        task._log_destroy_pending = False  # type: ignore[attr-defined]
        return task

    def _ended(self, _: object) -> None:
        self.stop()
        while self._unstarted:  # Cancelled before their first step, as the loop shut down.
            self._unstarted.popitem()[1].close()

    async def _supervise(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                try:
                    while True:
                        while self._to_start:
                            group.start_soon(self._unstarted.__getitem__, self._to_start.popleft())
                        self._more = self.loop.create_future()
                        await self._more
                finally:
                    self.stop()  # Before the group waits for work that may be waiting for this.
        finally:
            if self._shielded and self.on_loop():
                for task in (await asyncio.wait(self._shielded, timeout=CLEAN_UP_SECONDS))[1]:
                    task.cancel()
