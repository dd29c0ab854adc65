"""The supervision tree: each actor's load, who writes to it, and its crashes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from heapq import nsmallest
from operator import itemgetter

from msgspec.structs import replace

from greenroom.dashboard.period import period_of
from greenroom.dashboard.views import Json, incident_rows, label
from greenroom.dashboard.views.timeline import latest_batches
from greenroom.observe.explain import stopped_ns
from greenroom.observe.tracefile.format import ActorEntry, load_name, model_key
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom_actors.endpoint.history import SECOND_NS

MAX_ACTORS = 1000
MAX_INCIDENTS = 64
RATE_SECONDS = 5


def actors(snapshot: EngineSnapshot, before: Mapping[str, ActorEntry]) -> Json:
    """Rates are those since `before`, and for an actor that is not there, since its start."""
    entries = [_since(entry, before.get(entry.name)) for entry in snapshot.actors[:MAX_ACTORS]]
    names = {entry.name for entry in entries}
    children: defaultdict[str | None, list[ActorEntry]] = defaultdict(list)
    senders: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for entry in entries:
        children[_parent(entry.name, names)].append(entry)
        for receiver, count in entry.sent.items():
            if count > 0:
                senders[receiver][entry.name] = _rate(count, entry)
    # A request is a call to its endpoint, not a message.
    periods = {m.key: period_of(m, snapshot.now_ns, RATE_SECONDS + 1) for m in snapshot.models}
    endpoints: dict[str, Json] = {
        key: {"request_rate": period.rate(period.ended) if snapshot.capacity else None}
        for key, period in periods.items()
    }
    more, rows = endpoints | _instances(snapshot), []
    stack: list[tuple[ActorEntry, str | None, int]]
    stack = [(entry, None, 0) for entry in reversed(children.pop(None, []))]
    while stack:
        entry, parent, depth = stack.pop()
        row = _row(entry, parent, depth, senders[entry.name]) | more.get(entry.name, {})
        # To a reader, an instance that starts another copy of its model has restarted.
        row["restarts"] += row.pop("copies_lost", 0)
        row["last_error"] = row.pop("last_cause", None) or row["last_error"]
        rows.append(row)
        below = reversed(children.pop(entry.name, []))
        stack += [(child, entry.name, depth + 1) for child in below]
    incidents = [
        {"model": label(snapshot, model.key)} | row
        for model in snapshot.models
        for row in incident_rows(snapshot, model)
    ]
    return {
        "actors": rows,
        "left_out": len(snapshot.actors) - len(rows),
        "incidents": nsmallest(MAX_INCIDENTS, incidents, key=itemgetter("ago")),
    }


def _row(entry: ActorEntry, parent: str | None, depth: int, senders: dict[str, float]) -> Json:
    return {
        "name": entry.name,
        "parent": parent,
        "depth": depth,
        "kind": entry.kind,
        "mailbox": entry.mailbox,
        "message_rate": _rate(entry.messages, entry),
        "senders": senders,
        "loop_share": min(max(entry.busy_ns / max(entry.span_ns, 1), 0), 1),
        "restarts": entry.restarts,
        "last_error": entry.last_error,
    }


def _rate(count: int, entry: ActorEntry) -> float:
    return count * 1e9 / entry.span_ns if entry.span_ns > 0 else 0


def _parent(name: str, names: set[str]) -> str | None:
    """A load is under its model, and all else under its load. A model's name may have slashes."""
    above = load_name(name), model_key(name)
    return next((each for each in above if each != name and each in names), None)


def _since(entry: ActorEntry, before: ActorEntry | None) -> ActorEntry:
    if before is None or before.span_ns >= entry.span_ns or before.messages > entry.messages:
        return entry
    return replace(
        entry,
        span_ns=entry.span_ns - before.span_ns,
        messages=entry.messages - before.messages,
        busy_ns=entry.busy_ns - before.busy_ns,
        sent={name: count - before.sent.get(name, 0) for name, count in entry.sent.items()},
    )


def _instances(snapshot: EngineSnapshot) -> dict[str, Json]:
    """An instance's actor does little. What matters is how much of the time its model runs."""
    batches, start_ns = latest_batches(snapshot)
    start_ns, now_ns = max(start_ns, snapshot.now_ns - RATE_SECONDS * SECOND_NS), snapshot.now_ns
    busy_ns: Counter[tuple[str, int]] = Counter()
    for batch in batches:
        if (until_ns := stopped_ns(batch, now_ns)) > start_ns:
            busy_ns[batch.queue, batch.instance] += until_ns - max(batch.started_ns, start_ns)
    by_name: Counter[str] = Counter()
    for (queue, index), total_ns in busy_ns.items():
        by_name[f"{load_name(queue)}/instance {index}"] += total_ns
    return {
        (name := f"{model.settings.load}/instance {instance.index}"): {
            "state": instance.state,
            "device": instance.device,
            "copies_lost": instance.restarts,
            "last_cause": instance.last_error,
            "busy_share": min(by_name[name] / max(now_ns - max(start_ns, model.loaded_ns), 1), 1)
            if snapshot.capacity
            else None,
        }
        for model in snapshot.models
        for instance in model.totals.instances
    }
