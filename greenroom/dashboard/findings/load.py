"""Rules for a model that is asked for more than it can give in time."""

from statistics import median

from greenroom.dashboard.findings.evidence import (
    ENOUGH_REQUESTS,
    Evidence,
    Verdict,
    lately_ran,
    of_newest_load,
)
from greenroom.dashboard.period import PERIOD_SECONDS
from greenroom.observe.explain import runs_of, waits_of
from greenroom.observe.words import duration
from greenroom_actors.core.request import Request

HELD_UP_NS = 50_000_000
URGENT_CONSIDERED = 32

_CAPACITY = "Add instances or raise `max_batch_size`."


def overload(seen: Evidence) -> Verdict | None:
    """It shows as refusals, as callers that give up, or as a queue that grows."""
    return _turned_away(seen) or _given_up(seen) or _growing(seen, 9) or _growing(seen, 60)


def urgent_behind_bulk(seen: Evidence) -> Verdict | None:
    settings, levels = seen.model.settings, seen.memory.levels
    if settings.scheduler != "dynamic" or settings.batching is None:
        return None
    targets = settings.batching.latency_target
    for level in sorted(levels):
        if isinstance(targets, dict) and level in targets:
            continue
        ran = lately_ran(of_newest_load(seen.model, levels[level]), seen.now_ns)
        urgent = [request for request, _ in ran[-URGENT_CONSIDERED:]]
        if verdict := _held_up(seen, level, urgent):
            return verdict
    return None


def _turned_away(seen: Evidence) -> Verdict | None:
    period = seen.period
    if period.limits.total() < max(5, period.ended / 20):
        return None
    (limit, count), *_ = period.limits.most_common()
    return Verdict(
        f"`{limit}` turned away {count} requests in the last {PERIOD_SECONDS} s, while "
        f"{period.succeeded} succeeded.",
        f"{_CAPACITY} If the load only comes in bursts, raise `{limit}`.",
    )


def _given_up(seen: Evidence) -> Verdict | None:
    """A caller that leaves a stream once it has read enough has not waited for most of its time."""
    period = seen.period
    ended = [request for request in seen.sample if request.ended_ns >= period.since_ns]
    tired = [r for r in ended if r.failure == "Cancelled" and _mostly_queued(r)]
    if len(tired) < max(5, len(ended) / 5):
        return None
    patience = duration(median(request.ended_ns - request.arrived_ns for request in tired) / 1e9)
    return Verdict(
        f"Callers cancelled {period.cancelled} of the {period.ended} requests that ended in the "
        f"last {PERIOD_SECONDS} s, typically after {patience}, most of it in the queue.",
        f"{_CAPACITY} A `max_pending_requests` that keeps the wait within the callers' timeout "
        "refuses the excess at once, so that the rest are served.",
    )


def _mostly_queued(request: Request) -> bool:
    if request.ran and request.batch is None:  # An ensemble's, whose steps do the queueing.
        return False
    first = request.first_batch or next(iter(runs_of(request)), None)
    began_ns = first.started_ns if first else request.ended_ns
    return began_ns - request.arrived_ns > request.ended_ns - began_ns


def _growing(seen: Evidence, span: int) -> Verdict | None:
    """Over `span` active seconds. A burst makes one step up and then falls; growth makes two."""
    settings, totals = seen.model.settings, seen.model.totals
    seconds = [s for s in seen.model.seconds[-span:] if s.start_ns >= seen.reloaded_ns]
    if not (third := len(seconds) // 3) or seconds[-1].start_ns < seen.period.since_ns:
        return None
    seconds = seconds[-3 * third :]
    first, middle, last = [
        median(second.live for second in seconds[at : at + third]) for at in (0, third, 2 * third)
    ]
    queued, growth, batch = (
        totals.pending,
        last - first,
        settings.max_batch_size * settings.instances,
    )
    steady = min(middle - first, last - middle) > growth / 5 and queued + totals.running >= last
    if not (steady and growth > max(batch, ENOUGH_REQUESTS) and queued > 2 * batch):
        return None
    since_ns = seconds[0].start_ns
    return Verdict(
        f"{queued} requests are queued. {(seen.now_ns - since_ns) / 1e9:.0f} s ago there were "
        f"{seconds[0].live}, and the queue has grown ever since.",
        f"{_CAPACITY} To refuse the excess instead of queueing it, lower `max_pending_requests`, "
        f"which is {settings.max_pending_requests}.",
    )


def _held_up(seen: Evidence, level: int, urgent: list[Request]) -> Verdict | None:
    # The batches that it waits behind must be large enough for a smaller one to help.
    lower = [own for other, own in seen.memory.levels.items() if other > level]
    bulk = [request.batch.rows for own in lower for request in own if request.batch]
    if not (urgent and bulk) or median(bulk) < 4 * median(r.spec.rows for r in urgent):
        return None
    waits = [_behind_lower_ns(seen, request) for request in urgent]
    long = [wait_ns for wait_ns in waits if wait_ns >= HELD_UP_NS]
    if len(long) < max(3, len(urgent) / 4):
        return None
    target = float(f"{median(long) / 2e9:.1g}")
    return Verdict(
        f"{len(long)} of the last {len(urgent)} requests at priority {level} waited about "
        f"{duration(median(long) / 1e9)} behind a batch of a lower priority. Those batches "
        f"typically have {median(bulk):g} rows.",
        f"Give the level a target of its own, such as `latency_target={{{level}: {target:g}}}`. "
        "Work at the levels that are left out then runs in batches small enough to keep it, and "
        "is never shed.",
    )


def _behind_lower_ns(seen: Evidence, request: Request) -> int:
    waits = waits_of(seen.snapshot, seen.snapshot.story(request))
    return sum(until - since for reason, since, until in waits if reason == "lower_priority")
