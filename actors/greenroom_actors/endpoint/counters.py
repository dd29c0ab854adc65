"""A model's running totals, which survive its reloads. They cost a batch, not each request."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct, field

from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import MAX_LEVELS, Request, by_level

# From 100 µs to 50 s. A bucket holds the times up to its bound, and a last one holds the rest.
BOUNDS_NS = tuple(step * 10**power for power in range(4, 10) for step in (10, 25, 50))


class Histogram(Struct, gc=False):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_NS) + 1))
    total_ns: int = 0

    def add(self, starts_ns: list[int], now_ns: int) -> int:
        """Count the time from each of the sorted starts until now. Gives the sum of the starts."""
        left, counts = len(starts_ns), self.counts
        self.total_ns += left * now_ns - (sum_ns := sum(starts_ns))
        bucket = bisect_left(BOUNDS_NS, now_ns - starts_ns[-1])
        while bucket < len(BOUNDS_NS) and now_ns - starts_ns[0] > BOUNDS_NS[bucket]:
            slower = bisect_left(starts_ns, now_ns - BOUNDS_NS[bucket])
            counts[bucket] += left - slower
            left, bucket = slower, bucket + 1
        counts[bucket] += left
        return sum_ns


class Stages(Struct, gc=False):
    """How many requests or batches ran, and their summed time in each stage."""

    count: int = 0
    collect_ns: int = 0
    compute_ns: int = 0
    split_ns: int = 0


class Counters(Struct):
    # Requests that succeeded. One that the cache answered has queued, but has not run.
    # `latency` is by priority level, and 0 stands for none.
    succeeded: int = 0
    latency: defaultdict[int, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    queue_ns: int = 0
    ran: Stages = field(default_factory=Stages)  # Each is charged all of its batch's time.
    rows: int = 0
    first_response: Histogram = field(default_factory=Histogram)  # Of streams.

    cancelled: int = 0
    failed: Counter[str] = field(default_factory=Counter)
    failed_ns: int = 0  # Of the cancelled too.
    refused: Counter[str] = field(default_factory=Counter)

    batches: Counter[tuple[int, str]] = field(default_factory=Counter)  # By rows and reason.
    by_size: defaultdict[int, Stages] = field(default_factory=lambda: defaultdict(Stages))
    cost: float = 0
    padded_cost: float = 0

    cache_hits: int = 0
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    abandoned: int = 0
    restarts: int = 0  # Copies of the model that were lost.
    truncated: int = 0
    last_ended_ns: int | None = None
    generation: Counter[str] = field(default_factory=Counter)

    @property
    def latency_ns(self) -> int:
        return sum([histogram.total_ns for histogram in self.latency.values()])

    def count_batch(self, batch: BatchRecord) -> None:
        """`by_size` has only the batches that ran to their end."""
        self.batches[batch.rows, batch.reason] += 1
        if batch.padded_cost:
            self.cost += batch.cost
            self.padded_cost += batch.padded_cost
        if batch.split_ns >= 0:
            stages = self.by_size[batch.rows]
            stages.count += 1
            stages.collect_ns += batch.collected_ns - batch.started_ns
            stages.compute_ns += batch.computed_ns - batch.collected_ns
            stages.split_ns += batch.split_ns - batch.computed_ns

    def count_successes(
        self, requests: Sequence[Request], arrivals_ns: list[int], now_ns: int, one_run: bool
    ) -> None:
        """With `one_run`, none ran twice, and those that ran are in front and shared a batch."""
        self.succeeded += (count := len(requests))
        self.last_ended_ns = now_ns
        if requests[0].level:
            arrived_ns = self._count_by_level(requests, now_ns)
        else:
            arrived_ns = self.latency[0].add(arrivals_ns, now_ns)
        batch = requests[-1].batch
        if not one_run or batch is None or batch.split_ns < 0:
            for request in requests:
                self._count_stages(request, now_ns)
            return
        self.queue_ns += count * batch.started_ns - arrived_ns
        self.rows += batch.rows if count == batch.requests else sum([r.spec.rows for r in requests])
        ran = self.ran
        ran.count += count
        ran.collect_ns += count * (batch.collected_ns - batch.started_ns)
        ran.compute_ns += count * (batch.computed_ns - batch.collected_ns)
        ran.split_ns += count * (batch.split_ns - batch.computed_ns)

    def count_failure(self, request: Request, error: Exception | None, now_ns: int) -> None:
        """With no error, it was cancelled."""
        self.last_ended_ns = now_ns
        self.failed_ns += now_ns - request.arrived_ns
        if error is None:
            self.cancelled += 1
        else:
            self.failed[type(error).__name__] += 1

    def _count_by_level(self, requests: Sequence[Request], now_ns: int) -> int:
        """Gives the sum of their arrivals."""
        latency, arrived_ns = self.latency, 0
        for level, own in by_level(requests).items():
            histogram = latency[level if level in latency or len(latency) < MAX_LEVELS else 0]
            arrived_ns += histogram.add(sorted([request.arrived_ns for request in own]), now_ns)
        return arrived_ns

    def _count_stages(self, request: Request, now_ns: int) -> None:
        if not request.ran:
            self.queue_ns += now_ns - request.arrived_ns
            return
        started_ns, collected_ns, computed_ns, split_ns = request.marks_ns()
        self.queue_ns += started_ns - request.arrived_ns
        self.rows += request.spec.rows
        ran = self.ran
        ran.count += 1
        ran.collect_ns += collected_ns - started_ns
        ran.compute_ns += computed_ns - collected_ns
        ran.split_ns += split_ns - computed_ns
