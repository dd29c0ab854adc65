"""An engine at one moment. Views read this, and cannot tell a live engine from a file."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, takewhile
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from greenroom.observe.stats import loads_of
from greenroom.observe.tracefile.format import ActorEntry, ModelEntry, model_key
from greenroom.observe.tracefile.gauges import actor_entries, model_entry
from greenroom_actors.core.records import BatchRecord, Waited
from greenroom_actors.core.request import Refused, Request
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.endpoint.history import WAITS_KEPT, RequestTimeline
from greenroom_actors.registry import Registry

TRACE_OFF = "The trace is off. Make the engine with a trace_capacity above 0."

Record = TypeVar("Record", bound=Struct)

_until_ns = attrgetter("until_ns")


class Memory(Struct, frozen=True):
    """What one model remembers beyond the ring."""

    sample: Sequence[Request] = ()
    live: Collection[Request] = ()
    slowest: Sequence[RequestTimeline] = ()
    failures: Sequence[RequestTimeline | Refused] = ()
    waits: Sequence[Waited] = ()  # Oldest first, and with those that have not ended.
    known_from_ns: int = 0  # Earlier waits have been forgotten.
    running: Sequence[BatchRecord] = ()
    levels: Mapping[int, Sequence[Request]] = {}  # The latest that ended at each priority level.

    def stories(self) -> list[RequestTimeline]:
        """The slowest and the failed, which are kept with their waits."""
        return [s for s in (*self.slowest, *self.failures) if isinstance(s, RequestTimeline)]

    def requests(self) -> Iterator[Request]:
        """All the ended ones that it holds. Some come twice."""
        kept = [story.request for story in self.stories()]
        return chain(self.sample, kept, *self.levels.values())


class EngineSnapshot:
    """Each part is read when it is first asked for, so a view pays only for what it shows.

    A live one holds the engine's own records. Use it on the engine's loop, with no await between.
    """

    def __init__(
        self,
        *,
        now_ns: int,
        unix_time: float,
        capacity: int,
        run: str,
        records: Callable[[], Sequence[Struct]],
        models: Callable[[], Sequence[ModelEntry]],
        actors: Callable[[], Sequence[ActorEntry]],
        memories: Callable[[], Mapping[str, Memory]],
    ) -> None:
        self.now_ns = now_ns
        self.unix_time = unix_time
        self.capacity = capacity
        self.run = run
        self._records, self._models = records, models
        self._actors, self._memories = actors, memories

    @cached_property
    def records(self) -> Sequence[Struct]:
        return self._records()

    @cached_property
    def models(self) -> Sequence[ModelEntry]:
        return self._models()

    @cached_property
    def actors(self) -> Sequence[ActorEntry]:
        return self._actors()

    @cached_property
    def memories(self) -> Mapping[str, Memory]:
        return self._memories()

    @cached_property
    def versions(self) -> Counter[str]:
        """How many are loaded of each model."""
        return Counter(key.rpartition("/")[0] for key in self.memories)

    @cached_property
    def batches(self) -> list[BatchRecord]:
        return self.all(BatchRecord)

    @cached_property
    def waits(self) -> list[Waited]:
        """Those in the ring and those that have not ended, in the order of their ends."""
        ended = self.all(Waited)
        last = takewhile(lambda wait: wait.until_ns >= self.now_ns, reversed(ended))
        latest = (
            wait
            for memory in self.memories.values()
            for wait in takewhile(lambda wait: wait.until_ns >= self.now_ns, reversed(memory.waits))
        )
        return [*ended, *sorted(set(latest).difference(last), key=attrgetter("queue"))]

    @cached_property
    def start_ns(self) -> int:
        """From when the ring is complete."""
        if len(self.records) < self.capacity and self.models:
            first_load_ns = min(model.loaded_ns for model in self.models)
            return min(first_load_ns, next(self._times(), first_load_ns))
        return next(self._times(), self.now_ns)

    def detach(self) -> None:
        """Read every part now, and let go of the engine, whose unloaded models must be freed."""
        _ = self.records, self.models, self.actors, self.memories
        self._records = self._models = self._actors = tuple
        self._memories = dict

    def freeze(self) -> None:
        """Copy what the engine adds to or changes, so that another thread may read this."""
        self.detach()
        still: dict[int, Request] = {}
        self.memories = {
            key: replace(
                each,
                sample=[*each.sample],
                live=[still.setdefault(id(request), _copy(request)) for request in each.live],
                failures=[*each.failures],
                levels={level: [*own] for level, own in each.levels.items()},
            )
            for key, each in self.memories.items()
        }
        self.records = [still.get(id(record), record) for record in self.records]

    def all(self, kind: type[Record]) -> list[Record]:
        records = self.records if kind is Request else self._not_requests
        return [record for record in records if type(record) is kind]

    def requests(self) -> Iterator[Request]:
        """Those in the ring, then the live ones. Most of the live come twice."""
        return chain(self.all(Request), *(memory.live for memory in self.memories.values()))

    def unix_time_at(self, at_ns: int) -> float:
        return self.unix_time - (self.now_ns - at_ns) / 1e9

    def end_ns(self, request: Request) -> int:
        return request.ended_ns if request.ended_ns >= 0 else max(self.now_ns, request.arrived_ns)

    def story(self, request: Request) -> RequestTimeline:
        """With the waits from whichever reaches further back, its model's memory or the ring."""
        memory = self.memories.get(model_key(request.queue))
        queued_ns = request.queued_ns
        waits, known_from_ns = (memory.waits, memory.known_from_ns) if memory else ((), self.now_ns)
        if known_from_ns > queued_ns and self.start_ns < known_from_ns:
            waits, known_from_ns = self.waits, self.start_ns
        first = bisect_right(waits, queued_ns, key=_until_ns)
        left_ns = request.batch.formed_ns if request.batch else self.end_ns(request)
        own = []
        for index in range(first, len(waits)):
            if (wait := waits[index]).queue == request.queue:
                if wait.since_ns >= left_ns:
                    break
                own.append(wait)
        return RequestTimeline(request, tuple(own), known_from_ns)

    @cached_property
    def _not_requests(self) -> list[Struct]:
        """Few, under load. Each pass over the whole ring costs about a millisecond."""
        return [record for record in self.records if type(record) is not Request]

    def _times(self) -> Iterator[int]:
        for record in self.records:
            if isinstance(record, Request):
                yield record.arrived_ns
            elif isinstance(record, BatchRecord):
                yield record.formed_ns
            elif isinstance(record, Refused):
                yield record.at_ns


def look(registry: Registry, max_records: int | None = None) -> EngineSnapshot:
    supervisor = registry.supervisor
    capacity = min(supervisor.trace.capacity, max_records or supervisor.trace.capacity)
    now_ns = supervisor.clock.now()
    # One that is being unloaded gives way to a new one with its name and version.
    endpoints = {endpoint.name: endpoint for endpoint in registry.all_endpoints()}
    return EngineSnapshot(
        now_ns=now_ns,
        unix_time=time.time(),
        capacity=capacity,
        run=registry.id,
        records=lambda: supervisor.trace.records(capacity),
        models=lambda: [model_entry(endpoint) for endpoint in endpoints.values()],
        actors=lambda: actor_entries(supervisor, now_ns),
        memories=lambda: {key: _memory(endpoint, now_ns) for key, endpoint in endpoints.items()},
    )


def _copy(request: Request) -> Request:
    holds, progress = (
        request.holds and [*request.holds],
        request.progress and copy(request.progress),
    )
    return replace(request, payload=None, holds=holds, progress=progress)


def _memory(endpoint: Endpoint, now_ns: int) -> Memory:
    recent = endpoint.recorder.history
    return Memory(
        recent.sample,
        endpoint.requests.live,
        recent.slowest(),
        recent.failures,
        [*recent.waits, *recent.open_waits(now_ns)],
        recent.waits[0].until_ns if len(recent.waits) == WAITS_KEPT else 0,
        [batch for load in loads_of(endpoint) for each in load.instances for batch in each.batches],
        recent.levels,
    )
