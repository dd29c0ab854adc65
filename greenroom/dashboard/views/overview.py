"""For each model: how much it serves now, how fast, and in what batches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from greenroom.dashboard.findings import TITLES, Finding, findings
from greenroom.dashboard.period import (
    PERCENTS,
    PERIOD_SECONDS,
    Period,
    latency_percentiles,
    period_of,
    succeeded_in,
)
from greenroom.dashboard.views import Json, incident_rows, label, latest, percentile, share
from greenroom.observe.tracefile.format import ModelEntry
from greenroom.observe.tracefile.snapshot import EngineSnapshot, Memory
from greenroom.observe.words import left
from greenroom_actors.core.request import Request
from greenroom_actors.endpoint.history import SECOND_NS, SECONDS_KEPT

MAX_BARS = 32


def overview(snapshot: EngineSnapshot) -> Json:
    """The model in most trouble comes first, and those in none keep their order."""
    found: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings(snapshot):
        found[finding.model].append(finding)
    models = [_model(snapshot, each, found[label(snapshot, each.key)]) for each in snapshot.models]
    return {"period": PERIOD_SECONDS, "models": sorted(models, key=_trouble)}


def _trouble(model: Json) -> tuple[bool, int, bool, bool]:
    """Made of nothing that changes with each poll, or the cards would keep changing places."""
    grave = [list(TITLES).index(each.rule) for each in model["findings"] if each.grave]
    served, failed, cancelled = [model[f"{n}_rate"] or 0 for n in ("success", "failure", "cancel")]
    failing = failed > served / 20 or cancelled > served
    return model["ready"], min(grave, default=len(TITLES)), not failing, not model["findings"]


def _model(snapshot: EngineSnapshot, model: ModelEntry, found: list[Finding]) -> Json:
    totals, settings, now_ns = model.totals, model.settings, snapshot.now_ns
    memory, period = snapshot.memories[model.key], period_of(model, now_ns)
    sample = _within(period, latest(snapshot, model.key))
    oldest_ns = min(map(attrgetter("arrived_ns"), memory.live), default=None)
    counts = {
        "rate": period.ended,
        "success_rate": period.succeeded,
        "cancel_rate": period.cancelled,
        "failure_rate": period.failed,
    }
    lookups, tracing = totals.cache_hits + totals.cache_misses, snapshot.capacity
    return {
        "key": model.key,
        "name": label(snapshot, model.key),
        "scheduler": settings.scheduler,
        "ready": totals.ready,
        "not_ready": totals.not_ready,
        "findings": found,
        "instances": totals.instances,
        "restarts": totals.restarts,
        "incidents": incident_rows(snapshot, model),
        "max_batch_size": settings.max_batch_size,
        "pending": totals.pending,
        "running": totals.running,
        "oldest": None if oldest_ns is None else (now_ns - oldest_ns) / 1e9,
        **{name: period.rate(count) if tracing else None for name, count in counts.items()},
        "history": _history(model, now_ns - now_ns % SECOND_NS) if tracing else None,
        "samples": sum(request.failure is None for request in sample),
        "latency": _latency(sample, period, memory, now_ns) if tracing else None,
        "priorities": _priorities(period, memory, now_ns) if tracing else [],
        "succeeded": totals.succeeded,
        "cancelled": totals.cancelled,
        "failed": totals.failed,
        "refused": totals.refused,
        "batches": totals.batches,
        "mean_batch": share(totals.rows, totals.batches),
        "batch_sizes": _bars(totals.batch_sizes, settings.max_batch_size),
        "reasons": [
            {"reason": reason, "words": left(reason), "batches": count}
            for reason, count in totals.reasons.items()
        ],
        "padding_share": totals.padding_share if settings.pads else None,
        "cache_hit_share": share(totals.cache_hits, lookups) if settings.cache else None,
    }


def _history(model: ModelEntry, this_second_ns: int) -> Json:
    """The whole seconds before this one, oldest first."""
    by_start = {second.start_ns: second for second in model.seconds}
    starts = range(this_second_ns - SECONDS_KEPT * SECOND_NS, this_second_ns, SECOND_NS)
    seconds = [by_start.get(start) for start in starts if start + SECOND_NS > model.loaded_ns]
    return {
        "ended": [each.ended if each else 0 for each in seconds],
        "succeeded": [succeeded_in(each) if each else 0 for each in seconds],
        "cancelled": [each.cancelled if each else 0 for each in seconds],
        "failed": [each.failed if each else 0 for each in seconds],
        "p50": [each.p50_ns / 1e9 if each and each.ended else None for each in seconds],
        "p99": [each.p99_ns / 1e9 if each and each.ended else None for each in seconds],
    }


def _within(period: Period, requests: Iterable[Request]) -> list[Request]:
    return [request for request in requests if request.ended_ns >= period.since_ns]


def _latency(sample: Sequence[Request], period: Period, memory: Memory, now_ns: int) -> Json | None:
    """Stages are those of the requests that ran. `reply` is the split and the way back."""
    if (total := latency_percentiles(sample, period.ended, memory.live, now_ns)) is None:
        return None
    rows = []
    for request in sample:
        if request.batch is not None and request.failure is None:
            arrived, ended = request.arrived_ns, request.ended_ns
            started, collected, computed, _ = request.marks_ns()
            if computed > ended:  # A stream that ended before the rest of its batch.
                computed = max(ended, collected)
            rows.append(
                (started - arrived, collected - started, computed - collected, ended - computed)
            )
    stages = zip(("queue", "collect", "compute", "reply"), map(sorted, zip(*rows)))
    return {"total": total.seconds, "at_least": total.at_least} | {
        name: {f"p{percent}": percentile(ordered, percent) / 1e9 for percent in PERCENTS}
        for name, ordered in stages
    }


def _priorities(period: Period, memory: Memory, now_ns: int) -> list[Json]:
    """The levels that have had a request in the period, or have one now."""
    live: defaultdict[int, list[Request]] = defaultdict(list)
    for request in filter(attrgetter("level"), memory.live):
        live[request.level].append(request)
    rows = []
    for level in sorted({*live, *memory.levels})[:MAX_BARS]:
        sample, ended = _within(period, memory.levels.get(level, ())), period.levels[level]
        if total := latency_percentiles(sample, ended, live[level], now_ns):
            served = share(sum(request.failure is None for request in sample), len(sample)) or 0
            rows.append(
                {
                    "priority": level,
                    "live": len(live[level]),
                    "success_rate": period.rate(round(served * ended)),
                    "latency": {"total": total.seconds, "at_least": total.at_least},
                }
            )
    return rows


def _bars(sizes: dict[int, int], max_batch_size: int) -> list[Json]:
    largest = max(1, max_batch_size, *sizes)
    width = -(-largest // MAX_BARS)
    counts: Counter[int] = Counter()
    for rows, count in sizes.items():
        counts[max(rows - 1, 0) // width] += count
    return [
        {"from": first + 1, "to": min(first + width, largest), "batches": counts[first // width]}
        for first in range(0, largest, width)
    ]
