"""The metrics that models define for themselves, as a model.py does with `MetricFamily`."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from msgspec import Struct

from greenroom.observe.families import FAMILIES
from greenroom_actors.core.errors import InvalidRequest

MAX_FAMILIES = 1024
MAX_SAMPLES = 2**16  # A histogram has one for each bucket.

Labels = tuple[tuple[str, str], ...]

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")


class _Series(Struct):
    bounds: tuple[float, ...]
    counts: list[int]  # A histogram's, for each bound and then for the rest.
    value: float = 0  # A histogram's sum.


class CustomFamily(Struct):
    kind: str
    description: str
    series: dict[Labels, _Series] = {}
    holders: int = 0

    def samples(self) -> Iterator[tuple[str, dict[str, str], float]]:
        """Each one's suffix, labels and value."""
        for pairs, series in list(self.series.items()):  # A scraper's thread may be reading.
            labels = {key: text.encode(errors="replace").decode() for key, text in pairs}
            if self.kind != "histogram":
                yield "", labels, series.value
                continue
            totals = list(accumulate(series.counts))
            bounds = [repr(bound).removesuffix(".0") for bound in series.bounds]
            for bound, total in zip([*bounds, "+Inf"], totals):
                yield "_bucket", labels | {"le": bound}, total
            yield "_count", labels, totals[-1]
            yield "_sum", labels, series.value


class CustomMetrics:
    """An engine's. Models and instances that use one name share its values.

    The loop writes them. A refusal is an InvalidRequest.
    """

    def __init__(self) -> None:
        self.families: dict[str, CustomFamily] = {}
        self._samples = 0

    def hold(self, name: str, description: str, kind: str) -> None:
        """Make a family, or join one. The first description stays."""
        if (family := self.families.get(name)) is None:
            if not _NAME.fullmatch(name) or name in FAMILIES:
                raise InvalidRequest(
                    f"{name!r} cannot name a metric. Use letters, digits, '_' and ':', and none "
                    "of the server's own names."
                )
            if len(self.families) >= MAX_FAMILIES:
                raise InvalidRequest(f"Models may have {MAX_FAMILIES:,} metric families in all.")
            text = description.encode(errors="replace").decode()
            family = self.families[name] = CustomFamily(kind, text)
        if family.kind != kind:
            raise InvalidRequest(f"The metric {name!r} is already a {family.kind}, not a {kind}.")
        family.holders += 1

    def release(self, name: str) -> None:
        family = self.families[name]
        family.holders -= 1
        if not family.holders:
            self._samples -= sum(len(series.counts) for series in family.series.values())
            del self.families[name]

    def add_series(self, name: str, labels: Labels, bounds: tuple[float, ...]) -> None:
        if labels in (family := self.families[name]).series:
            return
        for key, _ in labels:
            if not _LABEL.fullmatch(key) or (key, family.kind) == ("le", "histogram"):
                raise InvalidRequest(f"{key!r} cannot name a label of the metric {name!r}.")
        bounds = tuple(bound for bound in bounds if bound != float("inf"))
        if self._samples + len(bounds) >= MAX_SAMPLES:
            raise InvalidRequest(
                f"Models' metrics may have {MAX_SAMPLES:,} samples in all. Give {name!r} labels "
                "that take fewer values."
            )
        self._samples += len(bounds) + 1
        family.series[labels] = _Series(bounds, [0] * (len(bounds) + 1))

    def record(self, name: str, labels: Labels, value: float, replaces: bool) -> None:
        """Add to a series, or set it. A forked process may outlive the family that it knew."""
        if (family := self.families.get(name)) and (series := family.series.get(labels)):
            series.value = value if replaces else series.value + value
            series.counts[bisect_left(series.bounds, value)] += 1

    def value(self, name: str, labels: Labels) -> float:
        return self.families[name].series[labels].value
