"""A model's present: what ended in the last few seconds, and what is still live."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice

from msgspec import Struct

from greenroom.observe.tracefile.format import ModelEntry, SecondEntry
from greenroom_actors.core.request import Request
from greenroom_actors.endpoint.history import SECOND_NS

PERIOD_SECONDS = 10
PERCENTS = 50, 90, 99

_LIVE_SAMPLED = 512


class Period(Struct, frozen=True):
    """The requests that ended, or were refused, from `since_ns` until now."""

    since_ns: int
    seconds: float
    ended: int
    succeeded: int
    cancelled: int
    failed: int  # Refusals too.
    limits: Counter[str]  # Those of the failed that each setting turned away.
    levels: Counter[int]

    def rate(self, count: int) -> float | None:
        return count / self.seconds if self.seconds else None


def period_of(
    model: ModelEntry, now_ns: int, seconds: int = PERIOD_SECONDS, not_before_ns: int = 0
) -> Period:
    """Counts are kept for whole seconds, so the one that is not over is the last of them."""
    since_ns = max(now_ns - now_ns % SECOND_NS - (seconds - 1) * SECOND_NS, not_before_ns)
    inside = [second for second in model.seconds if second.start_ns >= since_ns]
    return Period(
        since_ns,
        (now_ns - max(since_ns, model.loaded_ns)) / 1e9,
        sum(second.ended for second in inside),
        sum(map(succeeded_in, inside)),
        sum(second.cancelled for second in inside),
        sum(second.failed for second in inside),
        sum((Counter(second.limits) for second in inside), Counter()),
        sum((Counter(second.levels) for second in inside), Counter()),
    )


def succeeded_in(second: SecondEntry) -> int:
    return second.ended if second.succeeded is None else second.succeeded


class Percentiles(Struct, frozen=True):
    seconds: dict[str, float]  # By name, such as "p50".
    at_least: list[str]  # Those that no request has reached its answer by, so far.


def latency_percentiles(
    sample: Sequence[Request], ended: int, live: Collection[Request], now_ns: int
) -> Percentiles | None:
    """The time to an answer. `sample` stands for `ended` requests.

    A request that is live, or has ended with no answer, is known only to need longer than it has
    had. Leaving those out would make a model that hangs look quick, and counting them as answered
    would make a busy one look quick. The Kaplan-Meier estimate does neither.
    """
    some = list(islice(live, _LIVE_SAMPLED))
    times = [(now_ns - r.arrived_ns, True, len(live) / len(some)) for r in some]
    each = max(ended / len(sample), 1) if sample else 0
    times += [(r.ended_ns - r.arrived_ns, r.failure is not None, each) for r in sample]
    if not times:
        return None
    times.sort()
    found: dict[str, float] = {}
    ahead, left, unanswered = list(PERCENTS), sum(weight for *_, weight in times), 100.0
    for took_ns, open_ended, weight in times:
        if not open_ended:
            unanswered *= 1 - weight / left
            while ahead and unanswered < 100 - ahead[0] - 1e-6:
                found[f"p{ahead.pop(0)}"] = took_ns / 1e9
        left -= weight
    at_least = [f"p{percent}" for percent in ahead]
    return Percentiles(found | dict.fromkeys(at_least, times[-1][0] / 1e9), at_least)
