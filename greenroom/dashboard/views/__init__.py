"""Each view is a function from a snapshot to JSON. Times are seconds.

`overview`, `timeline`, `requests`, `slots` and `actors` each fill a tab of the page, and `batch`
the panel that a click opens. The dashboard's reader calls them, and this module has what they
share.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from greenroom.observe.tracefile.format import ModelEntry
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom_actors.core.request import InputSpec, Refused, Request

Json = dict[str, Any]

_SAMPLES_IN_ALL = 3072
_FEWEST_SAMPLES = 64


def latest(snapshot: EngineSnapshot, key: str) -> list[Request]:
    """A model's sample, newest first. All models share one budget, which bounds a poll's work."""
    share = max(_SAMPLES_IN_ALL // len(snapshot.memories), _FEWEST_SAMPLES)
    return list(islice(reversed(snapshot.memories[key].sample), share))


def key_of(snapshot: EngineSnapshot, request: Request | Refused) -> str:
    """What opens a request. An id cannot, since ids are optional and may be used again."""
    if isinstance(request, Request):
        return f"{snapshot.run}-{request.number}"
    about = f"{request.at_ns}-{request.failure}-{request.request_id}-{request.model}"
    return f"{snapshot.run}-refused-{about}"


def label(snapshot: EngineSnapshot, key: str) -> str:
    """A model's name, with its version only where that tells it from another."""
    name = key.rpartition("/")[0]
    return key if snapshot.versions[name] > 1 else name


def incident_rows(snapshot: EngineSnapshot, model: ModelEntry) -> list[Json]:
    """The latest first."""
    return [
        {
            "actor": each.actor,
            "kind": each.kind,
            "cause": each.cause,
            "times": each.times,
            "ago": (snapshot.now_ns - each.at_ns) / 1e9,
        }
        for each in reversed(model.incidents)
    ]


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def percentile(ordered: Sequence[int], percent: int) -> int:
    return ordered[len(ordered) * percent // 100]


def shapes(spec: InputSpec) -> str:
    if spec.signature:
        return ", ".join(f"{name} {dtype}{list(shape)}" for name, dtype, shape in spec.signature)
    return f"cost {spec.cost:g}" if spec.extent else ""
