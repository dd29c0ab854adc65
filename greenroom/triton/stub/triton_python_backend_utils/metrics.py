"""A model's own metrics. Their values are kept by the engine, where all instances share them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import pairwise

from .link import process
from .values import TritonModelException, checked_text


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class MetricFamily:
    """It is served for as long as some model holds a family of its name."""

    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self.name, self.kind, link = checked_text("name", name), MetricKind(kind), process.link
        link.ask("hold_family", self.name, checked_text("description", description), kind.value)
        weakref.finalize(self, link.tell, "release_family", self.name).atexit = False

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        bounds = () if buckets is None else tuple(map(float, buckets))
        if (buckets is None) is (self.kind is MetricKind.HISTOGRAM):
            raise TritonModelException("A histogram needs buckets, and no other kind has them.")
        if not all(low < high for low, high in pairwise(bounds)):
            raise TritonModelException(f"Each bucket must be above the one before: {bounds}.")
        pairs = [(checked_text("A label", k), str(v)) for k, v in (labels or {}).items()]
        process.link.ask("add_series", self.name, key := tuple(sorted(pairs)), bounds)
        return Metric(self, key)


class Metric:
    def __init__(self, family: MetricFamily, labels: tuple[tuple[str, str], ...]) -> None:
        self._family = weakref.ref(family)
        self._labels = labels

    def increment(self, value: float) -> None:
        family = self._checked("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if family.kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"A counter only rises, so it cannot be given {value}.")
        process.link.tell("record", family.name, self._labels, float(value), False)

    def set(self, value: float) -> None:
        family = self._checked("set", MetricKind.GAUGE)
        process.link.tell("record", family.name, self._labels, float(value), True)

    def observe(self, value: float) -> None:
        family = self._checked("observe", MetricKind.HISTOGRAM)
        process.link.tell("record", family.name, self._labels, float(value), False)

    def value(self) -> float:
        family = self._checked("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(process.link.ask("metric_value", family.name, self._labels))

    def _checked(self, method: str, *kinds: MetricKind) -> MetricFamily:
        if (family := self._family()) is None:
            raise TritonModelException(
                "Invalid metric operation as the corresponding 'MetricFamily' has been deleted. "
                "Keep the family for as long as its metrics."
            )
        if family.kind not in kinds:
            raise TritonModelException(f"A {family.kind.value} has no {method}().")
        return family
