"""One model's part of a trace: its settings, its traffic and how long its batches took."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from math import inf
from statistics import median
from typing import Literal

from msgspec import Struct

from greenroom.observe.tracefile.format import (
    BatchEntry,
    ModelEntry,
    RefusalEntry,
    RequestEntry,
    SavedTrace,
    Settings,
)
from greenroom.observe.tracefile.revive import spec_of
from greenroom.tools.tune.simulator import RecordedRequest, Result, Workload, summarize
from greenroom.tools.tune.timing import MeasuredBatch, ServiceTimes, fit_service
from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.core.request import Options

FEWEST_REQUESTS = 100
MOST_REQUESTS = 16_384  # The latest are replayed. More would only make the search slow.

_SAME_TURN_NS = 50_000
_CLOSED_SHARE = 0.85
_LOSSES = "QueueTimeout", "QueueFull"  # What the policy does, which a replay does too.
_KINDS = {"sequence": "stateful", "generation": "a language model", "ensemble": "an ensemble"}


class Recording(Struct, frozen=True, kw_only=True):
    name: str
    settings: Settings
    config: ModelConfig
    workload: Workload
    service: ServiceTimes
    observed: Result
    fit_error: float  # How far a typical batch lies from the curve, as a share of its time.
    cache_hits: int  # They are left out.
    failures: int  # Requests that failed or were cancelled, and succeed in a replay.


def read_recording(
    trace: SavedTrace, name: str | None = None, traffic: Literal["open", "closed"] | None = None
) -> Recording:
    """Of the model with that name or key, or else the busiest. Raises ConfigError."""
    model = _choose(trace, name)
    settings, own = model.settings, _own(trace, model)
    requests = [r for r in own if r.batch is not None or r.failure or r.ended_ns < 0]
    cache_hits, until_ns = len(own) - len(requests), inf
    while requests and requests[-1].ended_ns < 0:  # Only the replay would know their latency.
        until_ns = requests.pop().arrived_ns
    requests = requests[-MOST_REQUESTS:]
    members: defaultdict[int | None, list[RequestEntry]] = defaultdict(list)
    for request in requests:
        members[request.batch].append(request)
    batches = [b for b in trace.batches if b.number in members]
    whole = [b for b in batches if b.split_ns >= 0 and len(members[b.number]) == b.requests]
    served = [(r.arrived_ns, r.ended_ns) for r in requests if r.ended_ns >= 0 and not r.failure]
    if len(served) < FEWEST_REQUESTS or not whole:
        raise ConfigError(
            f"The trace holds {len(served)} answered requests of {model.name!r}, and tuning needs "
            f"{FEWEST_REQUESTS}. Save one after more traffic, or raise trace_capacity."
        )
    refusals = [
        refusal
        for refusal in trace.refusals
        if (refusal.model, refusal.failure) == (model.key, "QueueFull")
        and refusal.form is not None
        and requests[0].arrived_ns <= refusal.at_ns < until_ns
    ]
    lost = len(refusals) + sum(request.failure in _LOSSES for request in requests)
    measured = _measured(trace, whole, members)
    service, fit_error = fit_service(measured, stages=not settings.on_loop)
    arrivals = _arrivals(trace, requests, refusals)
    callers, think_ns, seems_closed = _callers(requests)
    closed = traffic == "closed" if traffic else seems_closed and not lost
    return Recording(
        name=model.name,
        settings=settings,
        config=_config(settings),
        workload=Workload(arrivals, callers, think_ns) if closed else Workload(arrivals),
        service=service,
        observed=summarize(served, len(served) + lost, sum(b.rows for b in whole) / len(whole)),
        fit_error=fit_error,
        cache_hits=cache_hits,
        failures=sum(request.failure not in (None, *_LOSSES) for request in requests),
    )


def _own(trace: SavedTrace, model: ModelEntry) -> list[RequestEntry]:
    """Those of its last load. A model that was unloaded before it had queues of the same names."""
    prefix, since_ns = f"{model.settings.load}/", model.loaded_ns
    recent = [request for request in trace.requests if request.arrived_ns >= since_ns]
    return [request for request in recent if f"{request.queue}/".startswith(prefix)]


def _choose(trace: SavedTrace, name: str | None) -> ModelEntry:
    named = [model for model in trace.models if name in (None, model.name, model.key)]
    if not named:
        keys = [model.key for model in trace.models]
        raise ConfigError(
            f"The trace has no model named {name!r}. It has {keys}."
            if name is not None
            else "The trace holds no model. Save it while the model is loaded."
        )
    model = max(named, key=lambda m: (m.settings.scheduler == "dynamic", len(_own(trace, m))))
    if kind := _KINDS.get(model.settings.scheduler):
        raise ConfigError(
            f"Model {model.name!r} is {kind}, and only dynamic batching can be tuned. Name a "
            "stateless model with --model."
        )
    return model


def _config(settings: Settings) -> ModelConfig:
    return ModelConfig(
        max_batch_size=settings.max_batch_size,
        dynamic_batching=settings.batching.config() if settings.batching else False,
        instance_group=[InstanceGroup(max(settings.instances, 1))],
        max_pending_requests=settings.max_pending_requests,
        max_pending_bytes=settings.max_pending_bytes,
    )


def _measured(
    trace: SavedTrace, batches: list[BatchEntry], members: dict[int | None, list[RequestEntry]]
) -> list[MeasuredBatch]:
    filled_ns = {wait.until_ns for wait in trace.waits if wait.reason == "filling"}
    measured = []
    for batch in batches:
        requests = members[batch.number]
        work = batch.padded_cost or sum(trace.forms[request.form].cost for request in requests)
        due_ns = batch.formed_ns if batch.formed_ns in filled_ns else requests[-1].queued_ns
        measured.append(MeasuredBatch(batch, work, due_ns, max(r.ended_ns for r in requests)))
    return measured


def _arrivals(
    trace: SavedTrace, requests: list[RequestEntry], refusals: list[RefusalEntry]
) -> list[RecordedRequest]:
    forms = [spec_of(entry) for entry in trace.forms]
    calls = [(r.arrived_ns, r.form, r.priority, r.timeout_ns, True) for r in requests]
    calls += [(r.at_ns, r.form or 0, r.priority, r.timeout_ns, False) for r in refusals]
    calls.sort(key=lambda call: call[0])
    turns = _SchedulerTurns(trace, requests)
    arrivals: list[RecordedRequest] = []
    queued = False
    for at_ns, form, priority, timeout_ns, admitted in calls[-2 * MOST_REQUESTS :]:
        same_turn = bool(arrivals) and turns.none_between(arrivals[-1].at_ns, at_ns, queued)
        options = Options(None, priority, timeout_ns) if priority or timeout_ns else None
        arrivals.append(RecordedRequest(at_ns, forms[form], options, same_turn))
        queued = admitted
    return arrivals


class _SchedulerTurns:
    """When the scheduler is known to have had a turn of the loop."""

    def __init__(self, trace: SavedTrace, requests: list[RequestEntry]) -> None:
        queue, memory = requests[0].queue, trace.memories[requests[0].model]
        waits = {
            (w.since_ns, w.until_ns) for w in (*trace.waits, *memory.waits) if w.queue == queue
        }
        self._waits = sorted(waits)
        self._times = sorted(
            [
                *(batch.formed_ns for batch in trace.batches if batch.queue == queue),
                *(request.ended_ns for request in requests),
                *(since_ns for since_ns, _ in waits),
            ]
        )

    def none_between(self, before_ns: int, at_ns: int, queued: bool) -> bool:
        if bisect_left(self._times, before_ns) < bisect_left(self._times, at_ns):
            return False
        # A look at a queue that is already waiting leaves no sign, so only a short gap can tell.
        begun = bisect_right(self._waits, (before_ns, inf))
        waiting = begun > 0 and self._waits[begun - 1][1] > before_ns
        return (queued and not waiting) or at_ns - before_ns <= _SAME_TURN_NS


def _callers(requests: list[RequestEntry]) -> tuple[int, int, bool]:
    """If callers each waited for an answer: how many, how soon they sent again, and if it fits."""
    ends = sorted(request.ended_ns for request in requests if request.ended_ns >= 0)
    arrivals = [request.arrived_ns for request in requests]
    live = [count - bisect_right(ends, at_ns) for count, at_ns in enumerate(arrivals, 1)]
    callers = max(*live, 1)
    # Were that so, each request would follow the answer that lies `callers` places before it.
    gaps = [arrived - ended for arrived, ended in zip(arrivals[callers:], ends)]
    waited_ns = sum(ended - arrived for arrived, ended in zip(arrivals, ends))
    fits = 4 * callers <= len(requests) and waited_ns >= _CLOSED_SHARE * (waited_ns + sum(gaps))
    # Of callers that are answered together, the later ones also wait for the earlier.
    first = [gap for at, gap in enumerate(gaps) if at == 0 or ends[at] != ends[at - 1]]
    return callers, round(median(first or [0])), fits
