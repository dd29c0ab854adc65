"""Metrics for a service of several processes, through prometheus-client's multiprocess mode.

That mode has no place for a collector that reads its values when it is scraped. So each engine
copies its values into the client's own metrics, which keep them in files, and a scrape of any
process sums all the files.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from greenroom.observe.families import FAMILIES, Sample, describe_actors, describe_model
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry
from greenroom_runtime.logs import log

if TYPE_CHECKING:
    from prometheus_client import Counter, Gauge

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
PUBLISH_SECONDS = 1.0

_SUFFIXES = "", "_total", "_bucket", "_count", "_sum"

Series = tuple[str, str, tuple[tuple[str, str], ...]]  # Family, suffix and labels.


def is_multiprocess() -> bool:
    return FOLDER_VARIABLE in os.environ


def publish_metrics(registry: Registry) -> None:
    """Until the registry stops. Every process must, since a scrape reaches only one of them."""
    if is_multiprocess() and find_spec("prometheus_client"):
        publisher = _Publisher(registry)
        registry.on_load.append(publisher.follow)
        registry.supervisor.spawn(publisher.run)


def summed_samples() -> Iterator[Sample]:
    """What all the processes have published."""
    from prometheus_client.multiprocess import MultiProcessCollector

    names = {family + suffix: (family, suffix) for family in FAMILIES for suffix in _SUFFIXES}
    for metric in MultiProcessCollector(None).collect():  # type: ignore[no-untyped-call]
        for sample in metric.samples:
            if sample.name in names:
                yield *names[sample.name], sample.labels, sample.value


class _Publisher:
    """It adds what has changed, so totals outlast a model, an engine and a process."""

    def __init__(self, registry: Registry) -> None:
        self._supervisor = registry.supervisor
        self._models: dict[Endpoint, dict[Series, float]] = {}  # With what has been added so far.
        self._actors: dict[Series, float] = {}

    def follow(self, endpoint: Endpoint) -> None:
        self._models.setdefault(endpoint, {})

    async def run(self) -> None:
        try:
            try:
                while True:
                    _add(describe_actors(self._supervisor), self._actors)
                    for endpoint in list(self._models):
                        self._publish(endpoint)
                        await asyncio.sleep(0)
                    await asyncio.sleep(PUBLISH_SECONDS)
            except asyncio.CancelledError:
                _add(describe_actors(self._supervisor), self._actors, gone=True)
                for endpoint in list(self._models):
                    self._publish(endpoint, gone=True)
                raise
        except OSError as error:
            log.error("Metrics cannot be written to %s, and stop here: %s", FOLDER_VARIABLE, error)

    def _publish(self, endpoint: Endpoint, *, gone: bool = False) -> None:
        gone = gone or endpoint.stopped
        _add(describe_model(endpoint, []), self._models[endpoint], gone=gone)
        if gone:
            del self._models[endpoint]


def _add(samples: Iterable[Sample], added: dict[Series, float], *, gone: bool = False) -> None:
    for family, suffix, labels, value in samples:
        if "quantile" in labels:  # Those of several processes cannot be combined.
            continue
        if gone and FAMILIES[family][0] == "gauge":
            value = 0
        series = family, suffix, tuple(labels.items())
        if value != added.get(series):
            metric = _metric(family, suffix, tuple(labels))
            (metric.labels(**labels) if labels else metric).inc(value - added.get(series, 0))
            added[series] = value


@cache  # Two objects for one series would overwrite each other's value.
def _metric(family: str, suffix: str, labels: tuple[str, ...]) -> Counter | Gauge:
    from prometheus_client import Counter, Gauge

    kind, text = FAMILIES[family]
    if kind == "counter":
        return Counter(family, text, labels, registry=None)
    if kind == "gauge":
        return Gauge(family, text, labels, registry=None, multiprocess_mode="livesum")
    # A Counter would add `_total` to Triton's names, and a Histogram takes one value at a time.
    return Gauge(family + suffix, text, labels, registry=None, multiprocess_mode="sum")
