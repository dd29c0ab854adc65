"""What each metric is called, and where its value comes from."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import ceil, nan

from greenroom.observe.statistics import statistics
from greenroom.observe.stats import ModelStats, model_stats
from greenroom_actors.core.request import Request
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.endpoint.counters import BOUNDS_NS, Counters, Histogram
from greenroom_runtime.supervisor import Supervisor

Sample = tuple[str, str, dict[str, str], float]  # Family, suffix, labels and value.

# prometheus-client adds `_total` to the name of a counter, and Triton's names have none.
_TOTAL = "untyped"
_LATENCY = "greenroom_request_duration_seconds"
_STAGES = "queue", "compute_input", "compute_infer", "compute_output"
_QUANTILES = 0.5, 0.9, 0.95, 0.99, 0.999
_ROW_BOUNDS = tuple(2**power for power in range(13))
_FAILURES = {"QueueTimeout": "REJECTED", "ModelError": "BACKEND"}
_TIMES = {
    "request": "from admission to the end",
    "queue": "before running",
    "compute_input": "gathering inputs",
    "compute_infer": "in the model",
    "compute_output": "splitting outputs",
}

FAMILIES = {
    "nv_inference_request_success": (_TOTAL, "Requests that succeeded"),
    "nv_inference_request_failure": (_TOTAL, "Admitted requests that failed"),
    "nv_inference_count": (_TOTAL, "Rows of the requests that ran and succeeded"),
    "nv_inference_exec_count": (_TOTAL, "Batches that ran to their end"),
    "nv_inference_pending_request_count": ("gauge", "Requests admitted and not dispatched"),
    **{
        f"nv_inference_{stage}_duration_us": (_TOTAL, f"Requests' summed microseconds {where}")
        for stage, where in _TIMES.items()
    },
    **{
        f"nv_inference_{stage}_summary_us": ("summary", f"A request's microseconds {where}")
        for stage, where in _TIMES.items()
    },
    "nv_inference_first_response_histogram_ms": ("histogram", "Time to a stream's first response"),
    "nv_cache_num_hits_per_model": (_TOTAL, "Requests that the response cache answered"),
    "nv_cache_num_misses_per_model": (_TOTAL, "Requests that the response cache could not answer"),
    "nv_cache_hit_duration_per_model": (_TOTAL, "Summed microseconds of look-ups that hit"),
    "nv_cache_miss_duration_per_model": (_TOTAL, "Summed microseconds of look-ups that missed"),
    "greenroom_model_ready": ("gauge", "1 if the model can serve"),
    "greenroom_instances": ("gauge", "Instances, by state"),
    "greenroom_running_requests": ("gauge", "Requests in a dispatched batch"),
    "greenroom_pending_bytes": ("gauge", "Input bytes of the live requests"),
    _LATENCY: ("histogram", "Time of a request that succeeded"),
    "greenroom_refusals": ("counter", "Requests that were not admitted, by error"),
    "greenroom_batches": ("counter", "Batches, by why they left"),
    "greenroom_batch_rows": ("histogram", "Rows in a batch"),
    "greenroom_busy_seconds": ("counter", "Time that instances spent on batches"),
    "greenroom_useful_cost": ("counter", "Cost of padded batches, less their padding"),
    "greenroom_padded_cost": ("counter", "Cost of padded batches"),
    "greenroom_abandoned_calls": ("counter", "Calls that passed execution_timeout"),
    "greenroom_instance_restarts": ("counter", "Copies of the model that were lost"),
    "greenroom_sequences": ("gauge", "Sequences that have not ended"),
    "greenroom_sequence_backlog": ("gauge", "Sequences that wait for a slot"),
    "greenroom_sequence_slots": ("gauge", "Sequence slots, by state"),
    "greenroom_llm_tokens": ("counter", "Tokens, by kind"),
    "greenroom_llm_preemptions": ("counter", "Generations that had to give up their blocks"),
    "greenroom_llm_active_requests": ("gauge", "Generations that hold a slot"),
    "greenroom_kv_blocks": ("gauge", "KV cache blocks, by state"),
    "greenroom_actor_messages_waiting": ("gauge", "Messages in all mailboxes"),
    "greenroom_actor_restarts": ("gauge", "Restarts of the actors that are alive"),
}


def describe_actors(supervisor: Supervisor) -> Iterator[Sample]:
    actors = supervisor.snapshots()
    yield "greenroom_actor_messages_waiting", "", {}, sum(actor.mailbox for actor in actors)
    yield "greenroom_actor_restarts", "", {}, sum(actor.restarts for actor in actors)


def describe_model(endpoint: Endpoint, recent: list[Request]) -> Iterator[Sample]:
    # A name that came from a file system may not be valid Unicode.
    name = endpoint.model_name.encode(errors="replace").decode()
    stats, model = model_stats(endpoint), {"model": name, "version": str(endpoint.version)}
    for samples in (
        _as_in_triton(endpoint, stats, recent),
        _batching(endpoint, stats),
        _state(endpoint, stats),
    ):
        for family, suffix, labels, value in samples:
            yield family, suffix, model | labels, value


def _as_in_triton(endpoint: Endpoint, stats: ModelStats, recent: list[Request]) -> Iterator[Sample]:
    totals = statistics(endpoint)
    times = totals.inference_stats
    yield "nv_inference_request_success", "", {}, times.success.count
    failures = Counter(REJECTED=0, CANCELED=stats.cancelled, BACKEND=0, OTHER=0)
    for error, count in stats.failed.items():
        failures[_FAILURES.get(error, "OTHER")] += count
    yield from _by("nv_inference_request_failure", "", "reason", failures)
    yield "nv_inference_count", "", {}, totals.inference_count
    yield "nv_inference_exec_count", "", {}, totals.execution_count
    yield "nv_inference_pending_request_count", "", {}, stats.pending
    durations = {"request": times.success} | {stage: getattr(times, stage) for stage in _STAGES}
    for (stage, duration), times_ns in zip(durations.items(), _times_ns(recent)):
        yield f"nv_inference_{stage}_duration_us", "", {}, duration.ns // 1000
        family = f"nv_inference_{stage}_summary_us"
        # Not NumPy, whose brief releases of the GIL keep the waiting loop from ever getting it.
        ranked: Sequence[float] = sorted(times_ns) if times_ns else [nan]
        quantiles = [ranked[ceil(share * len(ranked)) - 1] / 1000 for share in _QUANTILES]
        yield from _by(family, "", "quantile", dict(zip(map(str, _QUANTILES), quantiles)))
        yield family, "_count", {}, duration.count
        yield family, "_sum", {}, duration.ns // 1000
    if any((first := endpoint.recorder.counters.first_response).counts):
        yield from _durations("nv_inference_first_response_histogram_ms", first, 10**6)
    if endpoint.scheduler.config.response_cache:
        yield "nv_cache_num_hits_per_model", "", {}, times.cache_hit.count
        yield "nv_cache_num_misses_per_model", "", {}, times.cache_miss.count
        yield "nv_cache_hit_duration_per_model", "", {}, times.cache_hit.ns // 1000
        yield "nv_cache_miss_duration_per_model", "", {}, times.cache_miss.ns // 1000


def _times_ns(requests: list[Request]) -> list[list[int]]:
    """Each request's whole time, and then its time in each stage."""
    columns = [[request.ended_ns - request.arrived_ns for request in requests], [], [], [], []]
    for request in requests:
        marks = request.marks_ns() if request.ran else (request.ended_ns,)
        for column, (began, ended) in zip(columns[1:], pairwise((request.arrived_ns, *marks))):
            column.append(ended - began)
    return columns


def _batching(endpoint: Endpoint, stats: ModelStats) -> Iterator[Sample]:
    counters = endpoint.recorder.counters
    yield "greenroom_model_ready", "", {}, stats.ready
    states = Counter(loading=0, idle=0, busy=0, retiring=0)
    states.update(instance.state for instance in stats.instances)
    yield from _by("greenroom_instances", "", "state", states)
    yield "greenroom_running_requests", "", {}, stats.running
    yield "greenroom_pending_bytes", "", {}, stats.pending_bytes
    for labels, histogram in _by_priority(counters):
        for family, suffix, own, value in _durations(_LATENCY, histogram, 10**9):
            yield family, suffix, labels | own, value
    # Prometheus sees no increase in a series that begins above zero.
    yield from _by("greenroom_refusals", "_total", "error", {"QueueFull": 0} | stats.refused)
    yield from _by("greenroom_batches", "_total", "reason", stats.reasons)
    counts = [0] * (len(_ROW_BOUNDS) + 1)
    for rows, count in stats.batch_sizes.items():
        counts[min(max(rows - 1, 0).bit_length(), len(_ROW_BOUNDS))] += count
    yield from _histogram("greenroom_batch_rows", _ROW_BOUNDS, counts, stats.rows)
    busy = stats.collect_seconds + stats.compute_seconds + stats.split_seconds
    yield "greenroom_busy_seconds", "_total", {}, busy
    if counters.padded_cost:
        yield "greenroom_useful_cost", "_total", {}, counters.cost
        yield "greenroom_padded_cost", "_total", {}, counters.padded_cost
    yield "greenroom_abandoned_calls", "_total", {}, stats.abandoned
    yield "greenroom_instance_restarts", "_total", {}, stats.restarts


def _by_priority(counters: Counters) -> Iterator[tuple[dict[str, str], Histogram]]:
    """Requests with no level have no label. A model may gain levels while it serves."""
    for level, histogram in sorted(counters.latency.items()) or [(0, Histogram())]:
        yield {"priority": str(level)} if level else {}, histogram


def _state(endpoint: Endpoint, stats: ModelStats) -> Iterator[Sample]:
    if sequences := stats.sequences:
        yield "greenroom_sequences", "", {}, sequences.live
        yield "greenroom_sequence_backlog", "", {}, sequences.backlog
        slots = {"used": sequences.slots_in_use, "free": sequences.slots - sequences.slots_in_use}
        yield from _by("greenroom_sequence_slots", "", "state", slots)
    if generation := stats.generation:
        tokens = {"prompt": 0, "cached": 0, "generated": 0}
        for name, count in endpoint.recorder.counters.generation.items():
            if name.endswith("_tokens"):
                tokens[name.removesuffix("_tokens")] = count
        yield from _by("greenroom_llm_tokens", "_total", "kind", tokens)
        yield "greenroom_llm_preemptions", "_total", {}, generation.preemptions
        yield "greenroom_llm_active_requests", "", {}, generation.slots_in_use
        blocks: Counter[str] = Counter()
        for pool in generation.pools:
            free = pool.blocks - pool.used - pool.cached
            blocks.update({"used": pool.used, "cached": pool.cached, "free": free})
        yield from _by("greenroom_kv_blocks", "", "state", blocks)


def _by(family: str, suffix: str, label: str, values: Mapping[str, float]) -> Iterator[Sample]:
    for key, value in values.items():
        yield family, suffix, {label: key}, value


def _durations(family: str, histogram: Histogram, unit_ns: int) -> Iterator[Sample]:
    bounds = [bound / unit_ns for bound in BOUNDS_NS]
    return _histogram(family, bounds, histogram.counts.copy(), histogram.total_ns / unit_ns)


def _histogram(
    family: str, bounds: Sequence[float], counts: list[int], total: float
) -> Iterator[Sample]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    yield from _by(family, "_bucket", "le", dict(zip(names, accumulate(counts))))
    yield family, "_count", {}, sum(counts)
    yield family, "_sum", {}, total
