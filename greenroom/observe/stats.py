"""What `engine.stats()` returns."""

from collections import Counter

from msgspec import Struct

from greenroom.observe.llm_stats import GenerationStats, generation_stats
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.actor import Instance
from greenroom_actors.registry import Registry
from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler


class InstanceStats(Struct, frozen=True, kw_only=True):
    index: int
    device: str
    state: str  # "loading", "idle", "busy" or "retiring"


class SequenceStats(Struct, frozen=True, kw_only=True):
    live: int
    backlog: int
    slots: int
    slots_in_use: int


class ModelStats(Struct, frozen=True, kw_only=True):
    """Totals since the model was first loaded, and gauges of this moment."""

    name: str
    version: int
    ready: bool
    instances: tuple[InstanceStats, ...]
    pending: int  # Admitted, and not yet dispatched.
    running: int
    pending_bytes: int
    succeeded: int
    cancelled: int
    failed: dict[str, int]  # By error class.
    refused: dict[str, int]
    batches: int
    rows: int
    batch_sizes: dict[int, int]
    reasons: dict[str, int]
    padding_share: float
    request_seconds: float  # Summed over the requests that succeeded.
    collect_seconds: float  # These three are summed over batches.
    compute_seconds: float
    split_seconds: float
    cache_hits: int
    cache_misses: int
    abandoned: int  # Calls that passed execution_timeout.
    truncated: int  # Texts that an encoder cut to its length.
    sequences: SequenceStats | None
    generation: GenerationStats | None
    steps: tuple[str, ...]  # The models that an ensemble runs.


class ActorStats(Struct, frozen=True, kw_only=True):
    name: str
    mailbox: int
    messages: int
    restarts: int
    last_error: str | None


class EngineStats(Struct, frozen=True, kw_only=True):
    """`models` has each model's highest version under its name, and others as "name/version"."""

    models: dict[str, ModelStats]
    actors: tuple[ActorStats, ...]


def engine_stats(registry: Registry | None) -> EngineStats:
    if registry is None:
        return EngineStats(models={}, actors=())
    models: dict[str, ModelStats] = {}
    for endpoint in sorted(
        registry.all_endpoints(), key=lambda endpoint: (bool(endpoint.closed), -endpoint.version)
    ):
        key = endpoint.name if endpoint.model_name in models else endpoint.model_name
        models[key] = model_stats(endpoint)
    actors = tuple(
        ActorStats(
            name=actor.name,
            mailbox=len(actor.mailbox),
            messages=actor.handled,
            restarts=actor.restarts,
            last_error=actor.last_error,
        )
        for actor in registry.supervisor.actors
    )
    return EngineStats(models=models, actors=actors)


def model_stats(endpoint: Endpoint) -> ModelStats:
    counters, schedulers = endpoint.counters, endpoint.schedulers
    running = sum(scheduler.running for scheduler in schedulers)
    sizes: Counter[int] = Counter()
    reasons: Counter[str] = Counter()
    for (rows, reason), count in counters.batches.items():
        sizes[rows] += count
        reasons[reason] += count
    stages = counters.by_size.values()
    return ModelStats(
        name=endpoint.model_name,
        version=endpoint.version,
        ready=not endpoint.closed and endpoint.scheduler.ready,
        instances=tuple(_instance(i) for scheduler in schedulers for i in scheduler.instances),
        pending=len(endpoint.live) - running,
        running=running,
        pending_bytes=endpoint.live_bytes,
        succeeded=counters.succeeded,
        cancelled=counters.cancelled,
        failed=dict(counters.failed),
        refused=dict(counters.refused),
        batches=sizes.total(),
        rows=sum(rows * count for rows, count in sizes.items()),
        batch_sizes=dict(sorted(sizes.items())),
        reasons=dict(reasons.most_common()),
        padding_share=1 - counters.cost / counters.padded_cost if counters.padded_cost else 0.0,
        request_seconds=counters.latency.total_ns / 1e9,
        collect_seconds=sum(each.collect_ns for each in stages) / 1e9,
        compute_seconds=sum(each.compute_ns for each in stages) / 1e9,
        split_seconds=sum(each.split_ns for each in stages) / 1e9,
        cache_hits=counters.cache_hits,
        cache_misses=counters.cache_misses,
        abandoned=counters.abandoned,
        truncated=counters.truncated,
        sequences=_sequences([s for s in schedulers if isinstance(s, SequenceScheduler)]),
        generation=generation_stats(endpoint),
        steps=tuple(step.model_name for step in endpoint.scheduler.config.ensemble_scheduling),
    )


def _sequences(schedulers: list[SequenceScheduler]) -> SequenceStats | None:
    if not schedulers:
        return None
    return SequenceStats(
        live=sum(not sequence.finished for s in schedulers for sequence in s.roster.sequences),
        backlog=sum(len(s.roster.slots.backlog) for s in schedulers),
        slots=sum(s.roster.slots.per_place * len(s.batchers) for s in schedulers),
        slots_in_use=sum(s.roster.slots.in_use(b) for s in schedulers for b in s.batchers),
    )


def _instance(instance: Instance) -> InstanceStats:
    state = "busy" if instance.jobs else "idle"
    if instance.retiring or not instance.ready:
        state = "retiring" if instance.retiring else "loading"
    return InstanceStats(index=instance.index, device=instance.placement.device, state=state)
