"""A model's running totals, which survive its reloads."""

from collections import Counter

from msgspec import Struct, field

from greenroom_actors.records import BatchRecord


class Counters(Struct):
    succeeded: int = 0
    cancelled: int = 0
    failed: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    batches: Counter[tuple[int, str]] = field(default_factory=Counter)  # By rows and reason.
    cost: float = 0
    padded_cost: float = 0
    request_ns: int = 0
    collect_ns: int = 0
    compute_ns: int = 0
    split_ns: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    abandoned: int = 0
    generation: Counter[str] = field(default_factory=Counter)

    def count_batch(self, batch: BatchRecord) -> None:
        self.batches[batch.rows, batch.reason] += 1
        if batch.padded_cost:
            self.cost += batch.cost
            self.padded_cost += batch.padded_cost
        if batch.split_ns >= 0:
            self.collect_ns += batch.collected_ns - batch.started_ns
            self.compute_ns += batch.computed_ns - batch.collected_ns
            self.split_ns += batch.split_ns - batch.computed_ns
