"""One model's part of a trace: its settings, its traffic and how long its batches took."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from statistics import median

from msgspec import Struct

from greenroom.tracefile.format import (
    BatchEntry,
    ModelEntry,
    RefusalEntry,
    RequestEntry,
    SavedTrace,
    Settings,
)
from greenroom.tracefile.revive import form_of
from greenroom.tuning.service import Service, fit_curve, noise_of
from greenroom.tuning.simulator import Result, summarize
from greenroom.tuning.workload import Arrival, Workload
from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.errors import ConfigError
from greenroom_actors.request import Options

FEWEST_REQUESTS = 100
MOST_REQUESTS = 16_384  # The latest are replayed. More would only make the search slow.

_SAME_TURN_NS = 50_000
_AT_ONCE_NS = 500_000
_CLOSED_SHARE = 0.85
_KINDS = {"sequence": "stateful", "generation": "a language model", "ensemble": "an ensemble"}


class Recording(Struct, frozen=True, kw_only=True):
    name: str
    settings: Settings
    config: ModelConfig
    workload: Workload
    service: Service
    observed: Result
    fit_error: float  # How far a typical batch lies from the curve, as a share of its time.
    cache_hits: int  # They are left out.


def read_recording(trace: SavedTrace, name: str | None = None) -> Recording:
    """Of the model with that name or key, or else the busiest. Raises ConfigError."""
    model = _choose(trace, name)
    settings, prefix = model.settings, f"{model.settings.load}/"
    own = [request for request in trace.requests if request.queue.startswith(prefix)]
    requests = [r for r in own if r.batch is not None or r.failure or r.ended_ns < 0]
    cache_hits, requests = len(own) - len(requests), requests[-MOST_REQUESTS:]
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
        and refusal.at_ns >= requests[0].arrived_ns
    ]
    lost = len(refusals) + sum(request.failure == "QueueTimeout" for request in requests)
    timed = [
        (
            batch.padded_cost or sum(trace.forms[r.form].cost for r in members[batch.number]),
            batch.split_ns - batch.started_ns,
        )
        for batch in whole
    ]
    curve = fit_curve(timed)
    noise = [noise_of(curve, work, took_ns) for work, took_ns in timed]
    answered = {b.number: max(r.ended_ns for r in members[b.number]) for b in whole}
    arrivals = _arrivals(trace, requests, refusals, batches)
    return Recording(
        name=model.name,
        settings=settings,
        config=_config(settings),
        workload=Workload(arrivals) if lost else Workload(arrivals, *_callers(requests)),
        service=Service(curve, noise, not settings.on_loop, *_overheads(whole, answered)),
        observed=summarize(served, len(served) + lost, sum(b.rows for b in whole) / len(whole)),
        fit_error=median(abs(factor - 1) for factor, _ in noise),
        cache_hits=cache_hits,
    )


def _choose(trace: SavedTrace, name: str | None) -> ModelEntry:
    named = [model for model in trace.models if name in (None, model.name, model.key)]
    if not named:
        keys = [model.key for model in trace.models]
        raise ConfigError(
            f"The trace has no model named {name!r}. It has {keys}."
            if name is not None
            else "The trace holds no model. Save it while the model is loaded."
        )
    counts = Counter(request.model for request in trace.requests)
    model = max(named, key=lambda m: (m.settings.scheduler == "dynamic", counts[m.key]))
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


def _arrivals(
    trace: SavedTrace,
    requests: list[RequestEntry],
    refusals: list[RefusalEntry],
    batches: list[BatchEntry],
) -> list[Arrival]:
    forms = [form_of(entry) for entry in trace.forms]
    calls = [(r.arrived_ns, r.form, r.priority, r.timeout_ns) for r in requests]
    calls += [(r.at_ns, r.form or 0, r.priority, r.timeout_ns) for r in refusals]
    calls.sort(key=lambda call: call[0])
    # Calls that come close together, with no sign of the scheduler between them, held the loop.
    signs = sorted([*(b.formed_ns for b in batches), *(r.ended_ns for r in requests)])
    arrivals: list[Arrival] = []
    for at_ns, form, priority, timeout_ns in calls[-2 * MOST_REQUESTS :]:
        before_ns = arrivals[-1].at_ns if arrivals else at_ns - 2 * _SAME_TURN_NS
        same_turn = at_ns == before_ns or (
            at_ns - before_ns <= _SAME_TURN_NS
            and bisect_left(signs, before_ns) == bisect_right(signs, at_ns)
        )
        options = Options(None, priority, timeout_ns) if priority or timeout_ns else None
        arrivals.append(Arrival(at_ns, forms[form], options, same_turn))
    return arrivals


def _callers(requests: list[RequestEntry]) -> tuple[int, int]:
    """How many callers each waited for an answer and soon sent again, and how soon. Or zeros."""
    ends = sorted(request.ended_ns for request in requests if request.ended_ns >= 0)
    arrivals = [request.arrived_ns for request in requests]
    live = [count - bisect_right(ends, at_ns) for count, at_ns in enumerate(arrivals, 1)]
    if (callers := max(live)) * 4 > len(requests):
        return 0, 0
    # Were that so, each request would follow the answer that lies `callers` places before it.
    gaps = [arrived - ended for arrived, ended in zip(arrivals[callers:], ends)]
    waited_ns = sum(ended - arrived for arrived, ended in zip(arrivals, ends))
    if waited_ns < _CLOSED_SHARE * (waited_ns + sum(gaps)):
        return 0, 0
    # Of callers that are answered together, the later ones also wait for the earlier.
    first = [gap for at, gap in enumerate(gaps) if at == 0 or ends[at] != ends[at - 1]]
    return callers, round(median(first))


def _overheads(batches: list[BatchEntry], answered: dict[int, int]) -> list[list[int]]:
    """The last four fields of a Service."""
    from_idle, from_answer, from_staged, way_back = [], [], [], []
    before: dict[int, BatchEntry] = {}
    for batch in sorted(batches, key=lambda batch: batch.started_ns):
        last, before[batch.instance] = before.get(batch.instance), batch
        if answered[batch.number] >= batch.split_ns:
            way_back.append(answered[batch.number] - batch.split_ns)
        if last is None or batch.retry_of is not None:
            continue
        if batch.formed_ns < last.split_ns:
            from_staged.append(max(batch.started_ns - last.split_ns, 0))
        elif last.left_waiting and 0 <= batch.formed_ns - answered[last.number] <= _AT_ONCE_NS:
            from_answer.append(batch.started_ns - answered[last.number])
        else:
            from_idle.append(batch.started_ns - batch.formed_ns)
    return [
        from_idle or from_answer or [0],
        from_answer or from_idle or [0],
        from_staged or [0],
        way_back or [0],
    ]
