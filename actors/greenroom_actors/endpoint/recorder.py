"""The one way into a model's counters, its history, the trace and the observers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from greenroom_actors.core.errors import Error, describe
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import Held, Incident, IncidentKind, WaitReason
from greenroom_actors.core.request import InputSpec, Options, Refused, Request
from greenroom_actors.endpoint.counters import Counters
from greenroom_actors.endpoint.history import HOLDS_KEPT, History
from greenroom_runtime.actor import Actor, direct_call
from greenroom_runtime.supervisor import Supervisor

MAX_CAUSE_LENGTH = 1000

_NO_OPTIONS = Options()


class Observer(Protocol):
    """Follows each request, in every engine of the process. It is called on the engine's loop."""

    def admitted(self, recorder: Recorder, request: Request) -> None:
        """In the caller's context."""

    def refused(self, recorder: Recorder, options: Options | None, failure: str) -> None:
        """In the caller's context."""

    def ran(self, recorder: Recorder, job: Job) -> None:
        """A batch has left the model, with or without an error."""

    def ended(self, recorder: Recorder, requests: Sequence[Request]) -> None:
        """Some may have ended before."""


observers: list[Observer] = []


class Recorder:
    """Implements `messages.RecorderRef`. Its cost is for each batch, not for each request."""

    def __init__(
        self,
        actor: Actor[Any],
        model_name: str,
        version: int,
        supervisor: Supervisor,
        count_live: Callable[[], int],
    ) -> None:
        self.actor = actor
        self.model_name = model_name
        self.version = version
        self.supervisor = supervisor
        self.counters = Counters()
        self.history = History(count_live)
        self.formed = self._trace = supervisor.trace.record
        self._traces = supervisor.trace.capacity > 0
        self._now = supervisor.clock.now

    @direct_call
    def ran(self, job: Job) -> None:
        self.counters.count_batch(job.record)
        for observer in observers:
            observer.ran(self, job)

    def ended(
        self, requests: Sequence[Request], arrivals_ns: list[int], now_ns: int, one_run: bool
    ) -> None:
        """These have just ended, and `arrivals_ns` are those of the ones that succeeded.

        With `one_run`, none ran twice, and those that ran are in front and shared a batch.
        """
        served = requests
        if not (all_ok := len(arrivals_ns) == len(requests)):
            served = [request for request in requests if request.failure is None]
        if served:
            arrivals_ns.sort()
            self.counters.count_successes(served, arrivals_ns, now_ns, one_run)
        for observer in observers:
            observer.ended(self, requests)
        if self._traces:
            self.history.ended(requests, now_ns, all_ok, arrivals_ns[0] if served else now_ns)

    def failed(self, request: Request, error: Error | None, now_ns: int) -> None:
        """With no error, it was cancelled. `ended` follows."""
        self.counters.count_failure(request, error, now_ns)
        if error is not None and error.limit and self._traces:
            self.history.limited(error.limit, now_ns)

    @direct_call
    def refused(self, error: Error, options: Options | None, spec: InputSpec | None) -> None:
        self.counters.refused[type(error).__name__] += 1
        asked, failure = options or _NO_OPTIONS, describe(error)
        if self._traces:
            refusal = Refused(
                self.model_name,
                asked.request_id,
                self._now(),
                spec.rows if spec else 0,
                failure,
                version=self.version,
                spec=spec,
                priority=asked.priority,
                timeout_ns=asked.timeout_ns,
            )
            self._trace(refusal)
            self.history.refused(refusal)
            if error.limit:
                self.history.limited(error.limit, refusal.at_ns)
        for observer in observers:
            observer.refused(self, options, failure)

    @direct_call
    def waiting(self, queue: str, reason: WaitReason | None, now_ns: int, level: int = 0) -> None:
        if waited := self.history.waiting(queue, reason, now_ns, level):
            self._trace(waited)

    @direct_call
    def incident(self, actor: str, kind: IncidentKind, cause: str) -> None:
        self.counters.restarts += kind == "replaced"
        self.history.note_incident(Incident(actor, self._now(), kind, cause[:MAX_CAUSE_LENGTH]))

    @direct_call
    def hold(self, request: Request, reason: WaitReason | None, at_ns: int | None = None) -> None:
        self._trace(held := Held(request.number, reason, self._now() if at_ns is None else at_ns))
        if (holds := request.holds) is None:
            request.holds = [held]
        elif len(holds) < HOLDS_KEPT:
            holds.append(held)
        elif len(holds) == HOLDS_KEPT:  # The rest of its holds are only in the trace.
            holds.append(Held(held.request, None, held.at_ns))

    @direct_call
    def count(self, /, **amounts: int) -> None:
        for name, amount in amounts.items():
            setattr(self.counters, name, getattr(self.counters, name) + amount)

    @direct_call
    def count_generation(self, amounts: Mapping[str, int]) -> None:
        self.counters.generation.update(amounts)

    def first_response(self, request: Request) -> None:
        self.counters.first_response.add([request.arrived_ns], self._now())
