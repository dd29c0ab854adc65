"""For each model: how much it serves, how fast, and in what batches."""

from collections import Counter

from greenroom.dashboard.views import Json, label, latest, percentile, share
from greenroom.observe.tracefile.format import ModelEntry
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom.observe.words import left
from greenroom_actors.core.request import Request
from greenroom_actors.endpoint.history import SECOND_NS, SECONDS_KEPT

RATE_SECONDS = 5
MAX_BARS = 32


def overview(snapshot: EngineSnapshot) -> Json:
    return {"models": [_model(snapshot, model) for model in snapshot.models]}


def rates(snapshot: EngineSnapshot, model: ModelEntry) -> tuple[float | None, float | None]:
    """Requests a second that have lately ended, and that have failed or been refused."""
    if not snapshot.capacity:
        return None, None
    since_ns = snapshot.now_ns - snapshot.now_ns % SECOND_NS - RATE_SECONDS * SECOND_NS
    recent = [second for second in model.seconds if second.start_ns >= since_ns]
    span = (snapshot.now_ns - max(since_ns, model.loaded_ns)) / 1e9
    ended, failed = sum(each.ended for each in recent), sum(each.failed for each in recent)
    return share(ended, span), share(failed, span)


def _model(snapshot: EngineSnapshot, model: ModelEntry) -> Json:
    totals, settings = model.totals, model.settings
    this_second_ns = snapshot.now_ns - snapshot.now_ns % SECOND_NS
    rate, failure_rate = rates(snapshot, model)
    served = [request for request in latest(snapshot, model.key) if request.failure is None]
    lookups = totals.cache_hits + totals.cache_misses
    return {
        "key": model.key,
        "name": label(snapshot, model.key),
        "scheduler": settings.scheduler,
        "ready": totals.ready,
        "instances": totals.instances,
        "max_batch_size": settings.max_batch_size,
        "pending": totals.pending,
        "running": totals.running,
        "rate": rate,
        "failure_rate": failure_rate,
        "history": _history(model, this_second_ns) if snapshot.capacity else None,
        "samples": len(served),
        "latency": _latency(served) if served else None,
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
        "failed": [each.failed if each else 0 for each in seconds],
        "p50": [each.p50_ns / 1e9 if each and each.ended else None for each in seconds],
        "p99": [each.p99_ns / 1e9 if each and each.ended else None for each in seconds],
    }


def _latency(requests: list[Request]) -> Json:
    """Stages are those of the requests that ran. `reply` is the split and the way back."""
    rows = []
    for request in requests:
        if request.batch is not None:
            arrived, ended = request.arrived_ns, request.ended_ns
            started, collected, computed, _ = request.marks_ns()
            if computed > ended:  # A stream that ended before the rest of its batch.
                computed = max(ended, collected)
            rows.append(
                (started - arrived, collected - started, computed - collected, ended - computed)
            )
    total = [request.ended_ns - request.arrived_ns for request in requests]
    names = "total", "queue", "collect", "compute", "reply"
    return {
        name: {f"p{percent}": percentile(ordered, percent) / 1e9 for percent in (50, 90, 99)}
        for name, ordered in zip(names, map(sorted, [total, *zip(*rows)]))
    }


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
