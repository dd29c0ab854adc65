"""Reads a live model's settings and totals, and an actor's, as the trace file's entries."""

from operator import attrgetter

from msgspec import convert
from msgspec.structs import asdict, astuple

from greenroom.observe.stats import loads_of, model_stats
from greenroom.observe.tracefile.format import (
    ActorEntry,
    Batching,
    IncidentEntry,
    ModelEntry,
    QueueLimits,
    Seat,
    Seating,
    SecondEntry,
    Settings,
    Totals,
    model_key,
)
from greenroom_actors.config import DynamicBatching, Oldest, QueuePolicy
from greenroom_actors.core.snapshots import SchedulerSnapshot, SequencesSnapshot
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.actor import ActorSnapshot
from greenroom_runtime.supervisor import MAX_RESTARTS, Supervisor


def model_entry(endpoint: Endpoint) -> ModelEntry:
    loads, history = loads_of(endpoint), endpoint.recorder.history
    return ModelEntry(
        key=endpoint.name,
        name=endpoint.model_name,
        version=int(endpoint.version),
        loaded_ns=endpoint.born_ns,
        settings=_settings(newest := loads[-1]),
        totals=convert(model_stats(endpoint, loads), Totals, from_attributes=True),
        seconds=tuple(SecondEntry(*astuple(second)) for second in history.seconds()),
        seating=_seating(newest.sequences) if newest.sequences else None,
        incidents=_incidents(endpoint),
    )


def actor_entries(supervisor: Supervisor, now_ns: int) -> list[ActorEntry]:
    """With those that crashed too often, whose last error is the one that matters most."""
    return [_actor(actor, now_ns) for actor in supervisor.snapshots()] + [
        ActorEntry(
            name=crash.actor,
            kind="stopped for good",
            mailbox=0,
            restarts=MAX_RESTARTS,
            last_error=crash.error,
            span_ns=0,
            messages=0,
            busy_ns=0,
        )
        for crash in supervisor.given_up
    ]


def _incidents(endpoint: Endpoint) -> tuple[IncidentEntry, ...]:
    entries = [IncidentEntry(**asdict(each)) for each in endpoint.recorder.history.incidents] + [
        IncidentEntry(actor=crash.actor, at_ns=crash.at_ns, kind="crashed", cause=crash.error)
        for crash in endpoint.supervisor.crashes
        if model_key(crash.actor) == endpoint.name and crash.at_ns >= endpoint.born_ns
    ]
    return tuple(sorted(entries, key=attrgetter("at_ns")))


def _actor(actor: ActorSnapshot, now_ns: int) -> ActorEntry:
    return ActorEntry(
        name=actor.name,
        kind=actor.kind,
        mailbox=actor.mailbox,
        restarts=actor.restarts,
        last_error=actor.last_error,
        span_ns=now_ns - actor.born_ns,
        messages=actor.messages,
        busy_ns=actor.busy_ns,
        sent=actor.sent,
    )


def _settings(load: SchedulerSnapshot) -> Settings:
    config = load.config
    batching, sequences = _batching(load), config.sequence_batching
    serving = [instance for instance in load.instances if instance.state != "retiring"]
    return Settings(
        scheduler=load.kind,
        load=load.name,
        max_batch_size=config.max_batch_size,
        instances=len(serving),
        batching=_plain(batching) if batching else None,
        hooks=bool(batching and batching.hooks),
        pads=load.pads,
        function=load.function,
        on_loop=load.on_loop,
        streams=load.streams,
        cache=config.response_cache is not None,
        rate_limited=any(instance.rate_limited for instance in serving),
        max_pending_requests=config.max_pending_requests,
        max_pending_bytes=config.max_pending_bytes,
        max_sequence_idle=sequences.max_sequence_idle if sequences else None,
        execution_timeout=config.execution_timeout,
    )


def _batching(load: SchedulerSnapshot) -> DynamicBatching | None:
    config = load.config
    if (sequences := config.sequence_batching) is None:
        if config.dynamic_batching is False or load.kind == "ensemble":
            return None
        return config.dynamic_batching or DynamicBatching()
    if sequences.direct:
        return None
    oldest = sequences.oldest or Oldest()
    return DynamicBatching(
        preferred_batch_size=oldest.preferred_batch_size,
        max_queue_delay=oldest.max_queue_delay,
        preserve_ordering=oldest.preserve_ordering,
    )


def _plain(batching: DynamicBatching) -> Batching:
    def limits(policy: QueuePolicy) -> QueueLimits:
        return QueueLimits(**{n: getattr(policy, n) for n in QueueLimits.__struct_fields__})

    settings = {name: getattr(batching, name) for name in Batching.__struct_fields__}
    settings["default_queue_policy"] = limits(batching.default_queue_policy)
    levels = batching.priority_queue_policy.items()
    settings["priority_queue_policy"] = {int(level): limits(each) for level, each in levels}
    return Batching(**settings)


def _seating(sequences: SequencesSnapshot) -> Seating:
    seats = [
        Seat(
            sequence=str(holder.sequence_id),
            instance=holder.instance,
            slot=holder.slot,
            state=holder.state,
            last_reply_ns=holder.last_reply_ns,
        )
        for holder in sequences.holders
    ]
    return Seating(seats=tuple(seats), endings=sequences.endings)
