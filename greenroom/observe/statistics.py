"""A model's totals, with the names and meanings of Triton's statistics extension."""

import time

from msgspec import Struct

from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.endpoint.counters import Stages


class Duration(Struct, frozen=True):
    count: int
    ns: int


class InferenceStats(Struct, frozen=True, kw_only=True):
    """Summed over requests. All but `fail` and the cache's two count those that succeeded."""

    success: Duration
    fail: Duration
    queue: Duration
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration
    cache_hit: Duration
    cache_miss: Duration


class BatchStats(Struct, frozen=True, kw_only=True):
    """Summed over the batches of one size."""

    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class Statistics(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    last_inference: int  # In milliseconds since the epoch, or 0.
    inference_count: int
    execution_count: int
    inference_stats: InferenceStats
    batch_stats: list[BatchStats]


def statistics(endpoint: Endpoint) -> Statistics:
    """`msgspec.to_builtins` turns it into one entry of the route's `model_stats`."""
    counters, last_ms = endpoint.recorder.counters, 0
    if counters.last_ended_ns is not None:
        ago_ns = endpoint.supervisor.clock.now() - counters.last_ended_ns
        last_ms = (time.time_ns() - ago_ns) // 10**6
    sizes = sorted(counters.by_size.items())
    runs = sum(stages.count for _, stages in sizes)
    return Statistics(
        name=endpoint.model_name,
        version=str(endpoint.version),
        last_inference=last_ms,
        inference_count=counters.rows,
        execution_count=counters.ran.count
        if endpoint.scheduler.config.ensemble_scheduling
        else runs,
        inference_stats=InferenceStats(
            success=Duration(counters.succeeded, counters.latency_ns),
            fail=Duration(counters.failed.total() + counters.cancelled, counters.failed_ns),
            queue=Duration(counters.succeeded, counters.queue_ns),
            **_computes(counters.ran),
            cache_hit=Duration(counters.cache_hits, counters.cache_hit_ns),
            cache_miss=Duration(counters.cache_misses, counters.cache_miss_ns),
        ),
        batch_stats=[BatchStats(batch_size=size, **_computes(stages)) for size, stages in sizes],
    )


def _computes(stages: Stages) -> dict[str, Duration]:
    return {
        "compute_input": Duration(stages.count, stages.collect_ns),
        "compute_infer": Duration(stages.count, stages.compute_ns),
        "compute_output": Duration(stages.count, stages.split_ns),
    }
