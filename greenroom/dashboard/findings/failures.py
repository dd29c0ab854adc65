"""Rules for a model that is down, stuck, slowed or failing."""

from collections import Counter
from collections.abc import Collection
from operator import attrgetter
from statistics import median

from greenroom.dashboard.findings.evidence import Evidence, Verdict
from greenroom.dashboard.period import PERIOD_SECONDS
from greenroom.observe.tracefile.format import IncidentEntry, load_name
from greenroom.observe.words import duration
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.endpoint.history import SECOND_NS

INCIDENT_MINUTES = 5  # For how long a restart stays a finding.
FAR_LONGER = 10  # Times the usual.
LEAST_STUCK_NS = SECOND_NS
LEAST_SLOW_NS = SECOND_NS // 10
FIRST_BATCH_NS = 30 * SECOND_NS  # Until one has ended, nothing is usual.
ENOUGH_BATCHES = 5


def not_ready(seen: Evidence) -> Verdict | None:
    if (why := seen.model.totals.not_ready) is None:
        return None
    if seen.model.settings.scheduler == "ensemble":
        return Verdict(why, "Load the models that its steps name.")
    if not _incidents(seen):  # It is on its way in, or out.
        return None
    return Verdict(
        why,
        "Remove the cause. A load that failed is tried again by itself, at least every 30 s; "
        "otherwise call `engine.load` again. The `greenroom` logger has the details.",
    )


def lost_instance(seen: Evidence) -> Verdict | None:
    recent = [each for each in _incidents(seen) if _is_recent(seen, each)]
    if not recent:
        return None
    lost = [each for each in recent if each.kind != "load_failed"]
    last = (lost or recent)[-1]
    evidence = (
        f"{len(lost)} lost in the last {INCIDENT_MINUTES} minutes."
        if lost
        else "One cannot load again."
    )
    evidence += f" The latest, {(seen.now_ns - last.at_ns) // SECOND_NS} s ago: {last.cause}"
    if "execution_timeout" in last.cause:
        remedy = "Find what the model waits for. If it is only slow, raise `execution_timeout`."
    else:
        remedy = (
            "A process that SIGKILL ends has usually run out of memory: lower `max_batch_size`, "
            "or load fewer instances. The `greenroom` logger has the details."
        )
    return Verdict(evidence, remedy)


def crashed_actor(seen: Evidence) -> Verdict | None:
    actor = max(seen.actors, key=lambda actor: actor.restarts, default=None)
    crashes = [each for each in seen.model.incidents if each.kind == "crashed"]
    over = crashes and seen.model.totals.ready and not _is_recent(seen, crashes[-1])
    if actor is None or not actor.restarts or over:
        return None
    return Verdict(
        f"{actor.name!r} (restarts: {actor.restarts}) last raised {actor.last_error}",
        "This is a bug in greenroom. The `greenroom` logger has the traceback to report.",
    )


def stuck_batch(seen: Evidence) -> Verdict | None:
    # A stream's batch lasts as long as it likes, so its time counts from its latest response.
    running = {
        batch: seen.now_ns - max(batch.started_ns, batch.computed_ns)
        for batch in seen.memory.running
        if batch.started_ns >= 0 > batch.split_ns
        and load_name(batch.queue) == seen.model.settings.load
    }
    running = {batch: ran_ns for batch, ran_ns in running.items() if ran_ns > LEAST_STUCK_NS}
    if not running:
        return None
    if past := _finished(seen):
        usual, longest_ns = _UsualBatch(past), max(map(_took_ns, past))
        limits = {b: max(FAR_LONGER * usual.scaled_ns(b), 2 * longest_ns) for b in running}
        known = f"The model usually takes {duration(usual.took_ns / 1e9)}."
    else:
        limits, known = dict.fromkeys(running, FIRST_BATCH_NS), "No batch is known to have ended."
    if not (stuck := [batch for batch, ran_ns in running.items() if ran_ns > limits[batch]]):
        return None
    worst, timeout = max(stuck, key=running.__getitem__), seen.model.settings.execution_timeout
    return Verdict(
        f"Instance {worst.instance} has been in one batch for {running[worst] / 1e9:.0f} s, with "
        f"{seen.model.totals.pending} queued. {known}",
        "Set `execution_timeout`, so that an instance that hangs is replaced, and find what the "
        "model waits for."
        if timeout is None
        else f"It will be replaced after {timeout:g} s. Lower `execution_timeout` to recover "
        "sooner, and find what the model waits for.",
        tuple(sorted({batch.instance for batch in stuck})),
    )


def slowed_model(seen: Evidence) -> Verdict | None:
    past, since_ns = _finished(seen), seen.period.since_ns
    earlier = [batch for batch in past if batch.split_ns < since_ns]
    recent = [batch for batch in past if batch.split_ns >= since_ns]
    if len(earlier) < ENOUGH_BATCHES or not recent or seen.model.settings.streams:
        return None
    earlier.sort(key=attrgetter("number"))  # The later of them may be slow already.
    usual = _UsualBatch(earlier[: max(len(earlier) // 2, ENOUGH_BATCHES)])
    slow = [
        took_ns
        for batch in recent
        if (took_ns := _took_ns(batch)) > max(FAR_LONGER * usual.scaled_ns(batch), LEAST_SLOW_NS)
    ]
    if len(slow) <= len(recent) / 2:
        return None
    return Verdict(
        f"In the last {PERIOD_SECONDS} s its batches took about {duration(median(slow) / 1e9)}. "
        f"Before, they took {duration(usual.took_ns / 1e9)}.",
        "Look at what the model depends on: its inputs, a service that it calls, and what else "
        "uses its cores or its GPU. `execution_timeout` puts a limit on a batch.",
    )


def failing_requests(seen: Evidence) -> Verdict | None:
    ended = [request for request in seen.sample if request.ended_ns >= seen.period.since_ns]
    errors = Counter(r.failure for r in ended if r.failure and r.failure.startswith("ModelError"))
    if errors.total() < max(5, len(ended) / 5):
        return None
    return Verdict(
        f"{errors.total() / len(ended):.0%} of the requests that ended in the last "
        f"{PERIOD_SECONDS} s failed in the model, mostly with {errors.most_common(1)[0][0]}.",
        "Read the message in a caller's error, or in the `greenroom` logger. Then mend the model "
        "or its inputs.",
    )


class _UsualBatch:
    def __init__(self, batches: Collection[BatchRecord]) -> None:
        self.took_ns = median(map(_took_ns, batches))
        self._work = median(map(_work, batches))

    def scaled_ns(self, batch: BatchRecord) -> float:
        """The most that a batch of this size should take."""
        return self.took_ns * max(_work(batch) / self._work, 1)


def _finished(seen: Evidence) -> set[BatchRecord]:
    batches = {batch for request in seen.sample for batch in (request.batch, request.first_batch)}
    return {batch for batch in batches if batch and batch.split_ns >= 0}


def _took_ns(batch: BatchRecord) -> int:
    return batch.split_ns - batch.started_ns


def _work(batch: BatchRecord) -> float:
    return batch.padded_cost or batch.rows or 1


def _incidents(seen: Evidence) -> list[IncidentEntry]:
    own = [e for e in seen.model.incidents if load_name(e.actor) == seen.model.settings.load]
    return [each for each in own if each.kind != "crashed"]


def _is_recent(seen: Evidence, incident: IncidentEntry) -> bool:
    return seen.now_ns - incident.at_ns < INCIDENT_MINUTES * 60 * SECOND_NS
