"""The endpoint actor: a model's name and version, and the loads that have served under it."""

from collections.abc import Iterator
from functools import partial
from typing import assert_never

from greenroom_actors.core.errors import Cancelled
from greenroom_actors.core.request import Request, SequenceId
from greenroom_actors.endpoint.recorder import Recorder
from greenroom_actors.endpoint.requests import RequestTable
from greenroom_actors.messages import (
    Cancel,
    Close,
    DeadlineDue,
    Drain,
    EndpointMessage,
    GaveUp,
    Install,
    ReplyDropped,
    SchedulerRef,
    Uninstall,
)
from greenroom_runtime.actor import Actor
from greenroom_runtime.clock import Alarm
from greenroom_runtime.supervisor import Supervisor


class Endpoint(Actor[EndpointMessage]):
    kind = "Endpoint"

    scheduler: SchedulerRef  # The newest, which takes new work.

    def __init__(
        self, name: str, version: int, supervisor: Supervisor, numbers: Iterator[int]
    ) -> None:
        self.model_name = name
        self.version = version
        self.supervisor = supervisor
        self.numbers = numbers
        self.schedulers: list[SchedulerRef] = []  # Oldest first. All but the last are draining.
        self.recorder = Recorder(self, name, version, supervisor, lambda: len(self.requests.live))
        alarm = Alarm(supervisor.clock, partial(self.deliver, DeadlineDue()))
        self.requests = RequestTable(self.recorder, self.schedulers, numbers, alarm)
        self._last_words = "The engine has stopped."
        super().__init__(f"{name}/{version}", supervisor)

    @property
    def closed(self) -> str | None:
        """Why new work is refused."""
        return self.requests.closed

    def check_caller(self, *, even_if_closed: bool = False) -> None:
        """Raises WrongLoop or Unavailable."""
        self.requests.check_caller(even_if_closed=even_if_closed)

    def scheduler_for(self, sequence_id: SequenceId | None) -> SchedulerRef:
        if len(self.schedulers) > 1:
            for scheduler in reversed(self.schedulers):
                if scheduler.owns_sequence(sequence_id):
                    return scheduler
        return self.scheduler

    def cancel(self, request: Request) -> None:
        if request.reply is not None and not self.supervisor.loop.is_closed():
            self.deliver(Cancel(request))

    def abandon(self, request: Request) -> None:
        """Its caller has left without its result, which may have come in the same moment."""
        if request.failure is None and not self.supervisor.loop.is_closed():
            self.deliver(Cancel(request, awaiting=True))

    def receive(self, message: EndpointMessage) -> None:
        match message:
            case Cancel(request, awaiting):
                self._cancel(request, awaiting)
            case DeadlineDue():
                self.requests.expire(self.supervisor.clock.now())
            case Install(scheduler):
                self._install(scheduler)
            case Uninstall(scheduler):
                self.schedulers[:] = [other for other in self.schedulers if other is not scheduler]
            case Close(why, at_once):
                self.requests.close(why)
                if at_once:
                    self._last_words = why
                    self.stop()
            case GaveUp(why):
                self.give_up(why)
                self.stop()
            case _:
                assert_never(message)

    def restart(self, error: BaseException) -> None:
        self.requests.recount()
        self.send(DeadlineDue())

    def give_up(self, why: str) -> None:
        self._last_words = f"Model {self.model_name!r} stopped after repeated crashes: {why}."

    def on_stop(self) -> None:
        self.requests.fail_all(self._last_words)
        while self.schedulers:
            self.schedulers.pop(0).stop()

    def _cancel(self, request: Request, awaiting: bool) -> None:
        options = request.options
        sequence_id = options.sequence_id if options and not options.end else None
        if not request.ended:
            self.requests.abort([request], Cancelled("The caller cancelled the request."))
        elif awaiting and sequence_id and not request.failure:
            self.scheduler_for(sequence_id).deliver(ReplyDropped(sequence_id))

    def _install(self, scheduler: SchedulerRef) -> None:
        older = [other for other in self.schedulers if other is not scheduler]
        self.schedulers[:] = *older, scheduler
        self.scheduler = scheduler
        self.requests.configure(scheduler.config)
        for other in older:
            other.deliver(Drain(scheduler))
