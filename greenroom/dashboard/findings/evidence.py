"""What a rule is given about one model, and what it answers."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from greenroom.dashboard.period import Period, period_of
from greenroom.dashboard.views import latest
from greenroom.observe.tracefile.format import ActorEntry, ModelEntry, model_key
from greenroom.observe.tracefile.snapshot import EngineSnapshot, Memory
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import Request
from greenroom_actors.endpoint.history import SECOND_NS

ENOUGH_REQUESTS = 20
EVIDENCE_NS = 60 * SECOND_NS

Ran = tuple[Request, BatchRecord]


class Evidence(Struct, frozen=True):
    """Of the newest load alone, since an earlier one says nothing about its settings."""

    snapshot: EngineSnapshot
    model: ModelEntry
    memory: Memory
    actors: Sequence[ActorEntry]
    reloaded_ns: int  # 0 on its first load.
    period: Period
    sample: Sequence[Request]  # The latest that ended, however long ago.
    ran: Sequence[Ran]  # Those of the last minute that were in a batch.

    @property
    def now_ns(self) -> int:
        return self.snapshot.now_ns


class Verdict(Struct, frozen=True):
    evidence: str
    remedy: str
    instances: tuple[int, ...] = ()  # Those at fault, if it is not the whole model.


def gather_evidence(snapshot: EngineSnapshot) -> Iterator[Evidence]:
    actors: dict[str, list[ActorEntry]] = {}
    for actor in snapshot.actors:
        actors.setdefault(model_key(actor.name), []).append(actor)
    now_ns = snapshot.now_ns
    for model in snapshot.models:
        own, load = actors.get(model.key, []), model.settings.load
        born = (now_ns - actor.span_ns for actor in own if actor.name == load)
        reloaded_ns = 0 if load.endswith("/load 1") else next(born, 0)
        sample = of_newest_load(model, latest(snapshot, model.key))
        yield Evidence(
            snapshot,
            model,
            snapshot.memories[model.key],
            own,
            reloaded_ns,
            period_of(model, now_ns, not_before_ns=reloaded_ns),
            sample,
            lately_ran(sample, now_ns),
        )


def of_newest_load(model: ModelEntry, requests: Iterable[Request]) -> list[Request]:
    load = model.settings.load
    return [request for request in requests if f"{request.queue}/".startswith(f"{load}/")]


def lately_ran(requests: Iterable[Request], now_ns: int) -> list[Ran]:
    return [(r, r.batch) for r in requests if r.batch and r.ended_ns >= now_ns - EVIDENCE_NS]
