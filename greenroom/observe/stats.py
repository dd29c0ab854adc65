"""What `engine.stats()` returns."""

from collections import Counter

from msgspec import Struct

from greenroom_actors.core.snapshots import (
    KVCacheSnapshot,
    PoolStats,
    SchedulerSnapshot,
    SequencesSnapshot,
)
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry


class InstanceStats(Struct, frozen=True, kw_only=True):
    index: int
    device: str
    state: str  # "loading", "idle", "busy" or "retiring"
    restarts: int  # How often its copy of the model was lost.
    last_error: str | None  # Why, or why the next could not load.


class SequenceStats(Struct, frozen=True, kw_only=True):
    live: int
    backlog: int
    slots: int
    slots_in_use: int


class GenerationStats(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int  # Those of the prompts that were found in the cache.
    generated_tokens: int
    preemptions: int
    draft_steps: int  # How often a request had drafts checked.
    draft_tokens: int
    accepted_tokens: int
    slots_in_use: int
    tokens_per_block: int
    pools: tuple[PoolStats, ...]  # The newest load's come first.

    @property
    def blocks_in_use(self) -> int:
        return sum(pool.used for pool in self.pools)

    @property
    def prefix_hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else None

    @property
    def accepted_length(self) -> float | None:
        """The tokens that a request gets from a step with drafts: its own, and those accepted."""
        return 1 + self.accepted_tokens / self.draft_steps if self.draft_steps else None


class ModelStats(Struct, frozen=True, kw_only=True):
    """Totals since the model was first loaded, and gauges of this moment."""

    name: str
    version: int
    ready: bool
    not_ready: str | None  # Why.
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
    restarts: int  # Copies of the model that were lost, to that or with their worker.
    truncated: int  # Texts that an encoder cut to its length.
    fast_paths: dict[str, str]  # On a GPU: for each, "used" or why not.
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
            mailbox=actor.mailbox,
            messages=actor.messages,
            restarts=actor.restarts,
            last_error=actor.last_error,
        )
        for actor in registry.supervisor.snapshots()
    )
    return EngineStats(models=models, actors=actors)


def model_stats(endpoint: Endpoint, loads: list[SchedulerSnapshot] | None = None) -> ModelStats:
    counters, loads = endpoint.recorder.counters, loads or loads_of(endpoint)
    running = sum(load.running for load in loads)
    sizes: Counter[int] = Counter()
    reasons: Counter[str] = Counter()
    for (rows, reason), count in counters.batches.items():
        sizes[rows] += count
        reasons[reason] += count
    stages, not_ready = counters.by_size.values(), endpoint.closed or _not_ready(loads[-1])
    return ModelStats(
        name=endpoint.model_name,
        version=endpoint.version,
        ready=not_ready is None,
        not_ready=not_ready,
        instances=tuple(
            InstanceStats(
                index=each.index,
                device=each.device,
                state=each.state,
                restarts=each.restarts,
                last_error=each.last_error,
            )
            for load in loads
            for each in load.instances
        ),
        pending=len(endpoint.requests.live) - running,
        running=running,
        pending_bytes=endpoint.requests.live_bytes,
        succeeded=counters.succeeded,
        cancelled=counters.cancelled,
        failed=dict(counters.failed),
        refused=dict(counters.refused),
        batches=sizes.total(),
        rows=sum(rows * count for rows, count in sizes.items()),
        batch_sizes=dict(sorted(sizes.items())),
        reasons=dict(reasons.most_common()),
        padding_share=1 - counters.cost / counters.padded_cost if counters.padded_cost else 0.0,
        request_seconds=counters.latency_ns / 1e9,
        collect_seconds=sum(each.collect_ns for each in stages) / 1e9,
        compute_seconds=sum(each.compute_ns for each in stages) / 1e9,
        split_seconds=sum(each.split_ns for each in stages) / 1e9,
        cache_hits=counters.cache_hits,
        cache_misses=counters.cache_misses,
        abandoned=counters.abandoned,
        restarts=counters.restarts,
        truncated=counters.truncated,
        fast_paths=loads[-1].fast_paths,
        sequences=_sequences([load.sequences for load in loads if load.sequences]),
        generation=_generation(
            [load.kv_cache for load in loads if load.kv_cache], counters.generation
        ),
        steps=tuple(step.model_name for step in loads[-1].config.ensemble_scheduling),
    )


def loads_of(endpoint: Endpoint) -> list[SchedulerSnapshot]:
    """Oldest first. A model that has stopped still shows its last."""
    return [scheduler.snapshot() for scheduler in [*endpoint.schedulers] or [endpoint.scheduler]]


def _not_ready(load: SchedulerSnapshot) -> str | None:
    if load.ready or load.broken:
        return load.broken
    if load.kind == "ensemble":
        return "One of the models that it runs is not ready, or not loaded."
    lost = next((each.last_error for each in load.instances if each.last_error), None)
    return f"{lost} Another copy is loading." if lost else "It is loading."


def _sequences(loads: list[SequencesSnapshot]) -> SequenceStats | None:
    names = SequenceStats.__struct_fields__
    totals = {name: sum(getattr(load, name) for load in loads) for name in names}
    return SequenceStats(**totals) if loads else None


def _generation(caches: list[KVCacheSnapshot], totals: Counter[str]) -> GenerationStats | None:
    if not caches:
        return None
    return GenerationStats(
        prompt_tokens=totals["prompt_tokens"],
        cached_tokens=totals["cached_tokens"],
        generated_tokens=totals["generated_tokens"],
        preemptions=totals["preemptions"],
        draft_steps=totals["draft_steps"],
        draft_tokens=totals["draft_tokens"],
        accepted_tokens=totals["accepted_tokens"],
        slots_in_use=sum(cache.requests for cache in caches),
        tokens_per_block=caches[-1].tokens_per_block,
        pools=tuple(pool for cache in reversed(caches) for pool in cache.pools),
    )
