"""Rules for settings and habits that waste a model's time."""

from statistics import median

from greenroom.dashboard.findings.evidence import ENOUGH_REQUESTS, Evidence, Verdict
from greenroom.observe.words import duration
from greenroom_actors.endpoint.history import SECOND_NS

BLOCKING_NS = 10_000_000
LATE_NS = 2_000_000
FORGOTTEN_NS = 60 * SECOND_NS  # A sequence that is idle for so long, or with a backlog:
IN_THE_WAY_NS = 10 * SECOND_NS


def unequal_shapes(seen: Evidence) -> Verdict | None:
    limit, ran = seen.model.settings.max_batch_size, seen.ran
    cut = [
        batch.rows
        for _, batch in ran
        if batch.reason in ("shape_change", "delay_expired")
        and batch.left_waiting
        and batch.rows <= limit / 2
    ]
    if len(ran) < ENOUGH_REQUESTS or len(cut) < 0.3 * len(ran):
        return None
    kinds = {request.spec.key: request.spec for request, _ in ran}
    if len(kinds) < 2:
        return None
    shapes: dict[str, set[tuple[int, ...]]] = {}
    for spec in kinds.values():
        for name, _, shape in spec.signature:
            shapes.setdefault(name, set()).add(shape[1:])
    name = max(shapes, key=lambda name: len(shapes[name]), default="x")
    return Verdict(
        f"{len(cut) / len(ran):.0%} of requests ran in a batch that another shape cut short, "
        f"typically at {median(cut):g} of {limit} rows. They came in {len(kinds)} shapes.",
        f"Give the input {name!r} a `pad_value` and list the outputs, or `allow_ragged_batch=True` "
        "if the model takes rows joined end to end. If shapes must stay exact, "
        "`group_by_length=True` gathers equal ones.",
    )


def useless_delay(seen: Evidence) -> Verdict | None:
    batching = seen.model.settings.batching
    if batching is None or not batching.max_queue_delay:
        return None
    fills = {(w.queue, w.until_ns): w.since_ns for w in seen.memory.waits if w.reason == "filling"}
    known = [(r, batch) for r, batch in seen.ran if batch.formed_ns >= seen.memory.known_from_ns]
    delayed = [
        (request.queued_ns - since_ns, batch.formed_ns - since_ns)
        for request, batch in known
        if (since_ns := fills.get((batch.queue, batch.formed_ns))) is not None
    ]
    joined = sum(late_ns > fill_ns / 10 for late_ns, fill_ns in delayed)
    if len(delayed) < max(ENOUGH_REQUESTS, len(known) / 2) or joined > len(delayed) / 10:
        return None
    return Verdict(
        f"Batches typically waited {duration(median(fill for _, fill in delayed) / 1e9)} to fill "
        f"while an instance was free, and {joined or 'none'} of their {len(delayed)} requests came "
        "in that time.",
        "Set `max_queue_delay=0`. Requests still form batches while the instances are busy.",
    )


def blocked_loop(seen: Evidence) -> Verdict | None:
    batches = {batch for _, batch in seen.ran}
    held = [batch.held_loop_ns for batch in batches if batch.held_loop_ns >= BLOCKING_NS]
    if len(held) < max(3, len(batches) / 2):
        return None
    return Verdict(
        f"It is an `async def`, and in {len(held)} of {len(batches)} batches it went about "
        f"{duration(median(held) / 1e9)} without awaiting. Nothing else in the service ran then.",
        "Make it a plain `def`, which runs on a thread of its own, or move the slow call into "
        "`await asyncio.to_thread(...)`.",
    )


def starved_instances(seen: Evidence) -> Verdict | None:
    if len(seen.ran) < ENOUGH_REQUESTS:
        return None
    batching = seen.model.settings.batching
    since_ns = max(seen.memory.known_from_ns, min(request.arrived_ns for request, _ in seen.ran))
    span_ns = max(request.ended_ns for request, _ in seen.ran) - since_ns
    limited = [w for w in seen.memory.waits if w.reason == "rate_limited" and w.until_ns > since_ns]
    limited_ns = sum(wait.until_ns - max(wait.since_ns, since_ns) for wait in limited)
    if limited_ns > 0.3 * span_ns > 0:
        return Verdict(
            f"For {min(limited_ns / span_ns, 1):.0%} of the time a batch was ready and an instance "
            "was free, but the rate limiter had given its resources to others.",
            "Raise the total in `gr.Engine(resources=...)`, give this model a lower number as its "
            "`RateLimiter(priority=...)`, or load fewer instances.",
        )
    if (batching and batching.preserve_ordering) or seen.model.settings.streams:
        return None  # Their results wait for other reasons than the loop.
    # A staged batch hides one run's worth of the loop's delay.
    late = [
        late_ns
        for request, batch in seen.ran
        if batch.left_waiting and batch.split_ns >= 0
        if (late_ns := request.ended_ns - batch.split_ns) > LATE_NS
        and late_ns > 2 * (batch.split_ns - batch.started_ns)
    ]
    if len(late) < len(seen.ran) / 2:
        return None
    return Verdict(
        f"With more requests queued, a finished batch typically waited "
        f"{duration(median(late) / 1e9)} for the event loop, over twice as long as it ran.",
        "The event loop is the bottleneck, so more instances will not help. Move work off it, "
        "raise `max_batch_size` so that each turn does more, or run more processes.",
    )


def endless_sequences(seen: Evidence) -> Verdict | None:
    seating, sequences = seen.model.seating, seen.model.totals.sequences
    if seating is None or sequences is None:
        return None
    limit_ns = IN_THE_WAY_NS if sequences.backlog else FORGOTTEN_NS
    idle = [
        seat
        for seat in seating.seats
        if seat.state == "idle" and seen.now_ns - seat.last_reply_ns > limit_ns
    ]
    expired, ended = seating.endings.get("expired", 0), sum(seating.endings.values())
    if idle and len(idle) >= max(len(seating.seats) / 2, 1 if sequences.backlog else 5):
        return Verdict(
            f"{len(idle)} of the {len(seating.seats)} longest-held slots have had no step for over "
            f"{limit_ns // SECOND_NS} s, with {sequences.backlog} in the backlog.",
            "Leave `async with model.sequence()` when its work is done, or set a shorter "
            "`max_sequence_idle` so that idle sequences give their slots back.",
        )
    if expired >= max(5, ended / 2):
        return Verdict(
            f"{expired} of the last {ended} sequences were left to expire, and each held its slot "
            "idle until then.",
            "Send `end=True` with the last step, or use `async with model.sequence()`. If they "
            "were only pausing, raise `max_sequence_idle`.",
        )
    return None


def wasted_padding(seen: Evidence) -> Verdict | None:
    batches = {batch for _, batch in seen.ran}
    cost, padded = sum(b.cost for b in batches), sum(b.padded_cost for b in batches)
    if len(seen.ran) < ENOUGH_REQUESTS or cost >= 0.7 * padded:
        return None
    return Verdict(
        f"{1 - cost / padded:.0%} of what the model computed in its latest batches was padding.",
        "Lower `max_padding`, and leave `group_by_length` on.",
    )


def small_kv_cache(seen: Evidence) -> Verdict | None:
    made = [request.progress for request, _ in seen.ran if request.progress]
    preempted = sum(progress.preemptions > 0 for progress in made)
    if preempted < max(3, len(made) / 5):
        return None
    return Verdict(
        f"{preempted} of the last {len(made)} had to give up their KV blocks at least once.",
        "Raise `gr.KVCache(max_tokens=...)`. If they gave way to higher priorities, raise "
        "`max_batch_size` too.",
    )
