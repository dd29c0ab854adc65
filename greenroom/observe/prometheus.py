"""An engine's metrics, for prometheus-client. They are read when scraped, and not before."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from greenroom.observe.custom_metrics import CustomMetrics
from greenroom.observe.families import FAMILIES, Sample, describe_actors, describe_model
from greenroom.observe.multiprocess import is_multiprocess, summed_samples
from greenroom.observe.recent import recent_requests
from greenroom_actors.registry import Registry
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from prometheus_client import Metric

_ATTEMPTS = 20


class EngineCollector:
    def __init__(self, find_registry: Callable[[], Registry | None], custom: CustomMetrics) -> None:
        self._custom = custom
        self._find_registry = find_registry
        self._client = require("prometheus_client", extra="metrics", needed_for="Serving metrics")

    def describe(self) -> list[Metric]:
        return [self._client.Metric(name, text, kind) for name, (kind, text) in FAMILIES.items()]

    def collect(self) -> list[Metric]:
        # A `MultiProcessCollector` gives these too, and may well be in the same registry.
        return [] if is_multiprocess() else self._metrics(self._samples())

    def exposition(self) -> tuple[bytes, str]:
        """The body of a `/metrics` reply, and its content type."""
        metrics = self._metrics(summed_samples() if is_multiprocess() else self._samples())
        body = self._client.generate_latest(SimpleNamespace(collect=lambda: metrics))
        for name, custom in list(self._custom.families.items()):
            if custom.kind == "counter":
                line = b"\n# TYPE %b " % name.encode()
                body = body.replace(line + b"untyped", line + b"counter")
        return body, "text/plain; version=0.0.4; charset=utf-8"

    def _metrics(self, samples: Iterable[Sample]) -> list[Metric]:
        metrics = {metric.name: metric for metric in self.describe()}
        for family, suffix, labels, value in samples:
            metrics[family].add_sample(family + suffix, labels, value)
        for name, custom in list(self._custom.families.items()):
            # prometheus-client would add `_total` to a counter's name.
            kind = "untyped" if custom.kind == "counter" else custom.kind
            metrics[name] = self._client.Metric(name, custom.description, kind)
            for suffix, labels, value in custom.samples():
                metrics[name].add_sample(name + suffix, labels, value)
        return [metric for metric in metrics.values() if metric.samples]

    def _samples(self) -> list[Sample]:
        # A scraper's thread must not wait for the loop, which may be the thing that is stuck.
        for _ in range(_ATTEMPTS):
            try:
                return self._read()
            except (RuntimeError, LookupError):  # The loop changed a table as it was being read.
                continue
        return self._read()

    def _read(self) -> list[Sample]:
        if (registry := self._find_registry()) is None:
            return []
        # One that is draining comes first, and gives way to a newer one of the same name.
        endpoints = {endpoint.name: endpoint for endpoint in registry.all_endpoints()}
        recent = recent_requests(registry.supervisor)
        samples = list(describe_actors(registry.supervisor))
        for name, endpoint in endpoints.items():
            # Earlier ones went to a model of the same name, since unloaded.
            own = [each for each in recent.get(name, ()) if each.arrived_ns >= endpoint.born_ns]
            samples += describe_model(endpoint, own)
        return samples
