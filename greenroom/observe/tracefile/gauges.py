"""Reads a live model's settings and totals, and an actor's, as the trace file's entries."""

from collections import Counter
from itertools import islice
from typing import Any

from msgspec import convert
from msgspec.structs import astuple

from greenroom.observe.stats import model_stats
from greenroom.observe.tracefile.format import (
    ActorEntry,
    Batching,
    Kind,
    ModelEntry,
    QueueLimits,
    Seat,
    Seating,
    SecondEntry,
    Settings,
    Totals,
)
from greenroom_actors.collector.items import ItemValidator
from greenroom_actors.config import DynamicBatching, Oldest, QueuePolicy
from greenroom_actors.core.model import is_async
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.dynamic.scheduler import DynamicScheduler
from greenroom_actors.schedulers.generation.scheduler import GenerationScheduler
from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler
from greenroom_runtime.actor import Actor
from greenroom_runtime.supervisor import MAX_RESTARTS, Supervisor

MAX_SEATS = 256
MAX_ENDINGS = 256


def model_entry(endpoint: Endpoint) -> ModelEntry:
    scheduler = endpoint.scheduler
    return ModelEntry(
        key=endpoint.name,
        name=endpoint.model_name,
        version=int(endpoint.version),
        loaded_ns=endpoint.born_ns,
        settings=_settings(scheduler),
        totals=convert(model_stats(endpoint), Totals, from_attributes=True),
        seconds=tuple(SecondEntry(*astuple(second)) for second in endpoint.recent.seconds()),
        seating=_seating(scheduler) if isinstance(scheduler, SequenceScheduler) else None,
    )


def actor_entries(supervisor: Supervisor, now_ns: int) -> list[ActorEntry]:
    """With those that crashed too often, whose last error is the one that matters most."""
    return [_actor(actor, now_ns) for actor in supervisor.actors] + [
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


def _actor(actor: Actor[Any], now_ns: int) -> ActorEntry:
    return ActorEntry(
        name=actor.name,
        kind=type(actor).__name__,
        mailbox=len(actor.mailbox),
        restarts=actor.restarts,
        last_error=actor.last_error,
        span_ns=now_ns - actor.born_ns,
        messages=actor.handled,
        busy_ns=actor.busy_ns,
        sent=actor.sent.copy(),
    )


def _settings(scheduler: Scheduler) -> Settings:
    config, definition = scheduler.config, scheduler.definition
    batching, sequences = _batching(scheduler), config.sequence_batching
    serving = [instance for instance in scheduler.instances if not instance.retiring]
    return Settings(
        scheduler=_kind(scheduler),
        load=scheduler.name,
        max_batch_size=config.max_batch_size,
        instances=len(serving),
        batching=_plain(batching) if batching else None,
        hooks=bool(batching and batching.hooks),
        pads=definition.validator.pads,
        function=isinstance(definition.validator, ItemValidator),
        on_loop=is_async(definition.model.execute),
        streams=scheduler.streams,
        cache=config.response_cache is not None,
        rate_limited=any(instance.permit for instance in serving),
        max_pending_requests=config.max_pending_requests,
        max_pending_bytes=config.max_pending_bytes,
        max_sequence_idle=sequences.max_sequence_idle if sequences else None,
    )


def _kind(scheduler: Scheduler) -> Kind:
    if isinstance(scheduler, DynamicScheduler):
        return "dynamic"
    if isinstance(scheduler, SequenceScheduler):
        return "sequence"
    return "generation" if isinstance(scheduler, GenerationScheduler) else "ensemble"


def _batching(scheduler: Scheduler) -> DynamicBatching | None:
    config = scheduler.config
    if (sequences := config.sequence_batching) is None:
        if config.dynamic_batching is False or _kind(scheduler) == "ensemble":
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


def _seating(scheduler: SequenceScheduler) -> Seating:
    roster = scheduler.roster
    seats = [
        Seat(
            sequence=str(sequence.id),
            instance=sequence.batcher.instances[0].index,
            slot=sequence.slot,
            state="running" if sequence.running else "waiting" if sequence.current else "idle",
            last_reply_ns=sequence.last_reply_ns,
        )
        for sequence in islice(roster.sequences, MAX_SEATS)
        if sequence.batcher is not None
    ]
    endings = Counter[str](roster.endings.latest(MAX_ENDINGS))
    return Seating(seats=tuple(seats), endings=dict(endings))
