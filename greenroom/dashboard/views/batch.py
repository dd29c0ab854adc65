"""One batch: who was in it, why it left then, and why the next request was left out."""

from heapq import nsmallest
from itertools import chain
from operator import attrgetter

from greenroom.dashboard.views import Json, key_of, label, shapes
from greenroom.dashboard.views.timeline import remembered_batches
from greenroom.observe.explain import attempts, outcome_of, own_waits, stopped_ns
from greenroom.observe.tracefile.format import Settings, load_name, model_key
from greenroom.observe.tracefile.snapshot import EngineSnapshot, Memory
from greenroom.observe.words import duration, left, waited
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import Request

MAX_MEMBERS = 256
MAX_CONSIDERED = 1024

_OBSTACLES = {
    "preferred_size": "the batch stopped at a preferred size",
    "cost_budget": "its cost would have taken the batch past max_batch_cost",
    "padding_limit": "its length would have taken the batch past max_padding",
    "hook": "the batching hook refused it",
    "latency_target": "a larger batch would have missed latency_target",
    "unbatched": "this model runs requests singly",
}


def find_batch(snapshot: EngineSnapshot, number: int) -> BatchRecord | None:
    everywhere = chain(snapshot.batches, remembered_batches(snapshot))
    return next((batch for batch in everywhere if batch.number == number), None)


def company(snapshot: EngineSnapshot, batch: BatchRecord) -> tuple[list[Request], Request | None]:
    """The batch's members that are still known, and the first request that it left out."""
    load, number, formed_ns = load_name(batch.queue), batch.number, batch.formed_ns
    memory = snapshot.memories.get(model_key(batch.queue), Memory())
    known = [*snapshot.all(Request), *memory.live, *memory.requests()]
    queues = batch.queue, load
    around = [r for r in known if not 0 <= r.ended_ns < formed_ns and r.queue in queues]
    if len(around) > MAX_CONSIDERED:  # The back of a long queue has no bearing on the batch.
        queued = [request for request in around if request.batch is None]
        around = [request for request in around if request.batch is not None]
        around += nsmallest(MAX_CONSIDERED, queued, key=attrgetter("number"))
    earlier = {request for request in around if request.number < number}
    members = {request for request in earlier if _was_in(snapshot, request, batch)}
    waiting = [request for request in earlier - members if _still_to_run(request, number)]
    following = min(
        waiting, key=lambda r: (r.queued_ns > formed_ns, r.level, r.number), default=None
    )
    if following is None and not batch.left_waiting:
        later = (request for request in around if request.number > number)
        following = min(later, key=lambda request: request.number, default=None)
    ordered = sorted(members, key=lambda request: request.number)
    return ordered[:MAX_MEMBERS], None if batch.retry_of else following


def batch_view(
    snapshot: EngineSnapshot, batch: BatchRecord, members: list[Request], following: Request | None
) -> Json:
    key = model_key(batch.queue)
    settings = next((model.settings for model in snapshot.models if model.key == key), None)
    marks = [batch.started_ns, batch.collected_ns, batch.computed_ns, batch.split_ns]
    if -1 in marks[1:] and batch.started_ns >= 0:  # The stage that it is in, or that it ended in.
        marks[marks.index(-1)] = stopped_ns(batch, snapshot.now_ns)
    return {
        "number": batch.number,
        "model": label(snapshot, key),
        "instance": batch.instance,
        "requests": batch.requests,
        "rows": batch.rows,
        "seconds": (stopped_ns(batch, snapshot.now_ns) - batch.started_ns) / 1e9
        if batch.started_ns >= 0
        else 0,
        "stages": {
            stage: (until - since) / 1e9 if 0 <= since <= until else None
            for stage, since, until in zip(("collect", "compute", "split"), marks, marks[1:])
        },
        "running": stopped_ns(batch, snapshot.now_ns + 1) > snapshot.now_ns,
        "padding_share": 1 - batch.cost / batch.padded_cost if batch.padded_cost else None,
        "failure": batch.failure,
        "retry_of": batch.retry_of and batch.retry_of.number,
        "reason": batch.reason,
        "why": f"It left because {left(batch.reason)}.",
        "left_waiting": batch.left_waiting,
        "members": [_member(snapshot, request, batch) for request in members],
        "next": following and _member(snapshot, following, batch),
        "why_not_next": _why_not(snapshot, batch, members, following, settings),
    }


def _was_in(snapshot: EngineSnapshot, request: Request, batch: BatchRecord) -> bool:
    if request.batch is batch or batch in attempts(request):
        return True
    first = request.first_batch or (request.progress and request.progress.first_step)
    if not first or first.number > batch.number or first.queue != batch.queue:
        return False
    # It runs step after step, so it was in each of them unless it was held back.
    after_last = request.batch is not None and request.batch.number < batch.number
    return not after_last and _held(snapshot, request, batch) in (None, "iterating")


def _still_to_run(request: Request, number: int) -> bool:
    if request.batch is None:
        return request.ended_ns < 0 or request.failure is not None  # Else the cache answered it.
    return (request.batch if request.progress else attempts(request)[0]).number > number


def _held(snapshot: EngineSnapshot, request: Request, batch: BatchRecord) -> str | None:
    """Why the request alone was waiting once the batch had been formed, if it was."""
    at_ns = max(batch.started_ns, batch.formed_ns)
    return next((why for why, a, b in own_waits(snapshot, request) if a <= at_ns < b), None)


def _member(snapshot: EngineSnapshot, request: Request, batch: BatchRecord) -> Json:
    sequence = request.options and request.options.sequence_id
    return {
        "key": key_of(snapshot, request),
        "id": str(request.id),
        "sequence": None if sequence is None else str(sequence),
        "rows": request.spec.rows,
        "shapes": shapes(request.spec),
        "priority": request.level,
        "age": (batch.formed_ns - request.arrived_ns) / 1e9,
        "outcome": outcome_of(request),
    }


def _why_not(
    snapshot: EngineSnapshot,
    batch: BatchRecord,
    members: list[Request],
    following: Request | None,
    settings: Settings | None,
) -> str:
    if batch.retry_of is not None:
        return "No other request joins a batch that is run again."
    if following is None:
        if batch.left_waiting:
            return f"{batch.left_waiting} more were queued, and the trace no longer holds them."
        return "No other request was queued, and none came after it."
    name = f"Request {following.id!r}"
    if following.number > batch.number:
        late = duration(max(following.arrived_ns - batch.formed_ns, 0) / 1e9)
        return f"{name} arrived {late} after the batch had left."
    if held := _held(snapshot, following, batch):
        return f"{name} was waiting {waited(held)}."
    if following.queued_ns > batch.formed_ns:
        return f"{name} was waiting {waited('previous_step')}."
    if following.progress is not None:
        at_ns, waits = batch.formed_ns, snapshot.story(following).waits
        reason = next((w.reason for w in waits if w.since_ns <= at_ns < w.until_ns), "token_budget")
        return f"{name} was waiting {waited(reason)}."
    return f"{name} was left out because {_obstacle(batch, members, following, settings)}."


def _obstacle(
    batch: BatchRecord, members: list[Request], following: Request, settings: Settings | None
) -> str:
    limit, spec = settings.max_batch_size if settings else 0, following.spec
    if batch.reason == "full" or 0 < limit == batch.rows:
        return f"the batch had reached max_batch_size, which is {batch.rows}"
    if batch.reason == "unbatched":
        return _OBSTACLES[batch.reason]
    if members and spec.key != members[0].spec.key:
        return f"it has {shapes(spec)}, and the batch has {shapes(members[0].spec)}"
    if 0 < limit < batch.rows + spec.size:
        return f"its {spec.rows} rows and the batch's {batch.rows} pass max_batch_size ({limit})"
    if batch.reason in _OBSTACLES:
        return _OBSTACLES[batch.reason]
    # The delay ran out first, so that is the recorded reason. These are the limits that remain.
    batching = settings and settings.batching
    limits = {
        "max_padding": settings and settings.pads,
        "max_batch_cost": batching and batching.max_batch_cost,
        "the batching hook": settings and settings.hooks,
    }
    named = " or ".join(name for name, applies in limits.items() if applies)
    return f"{named} kept it out" if named else left(batch.reason)
