"""From a moment to the trace file's plain data."""

from collections.abc import Hashable, Iterable
from functools import partial
from heapq import nsmallest
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from greenroom.observe.tracefile.format import (
    FORMAT,
    VERSION,
    BatchEntry,
    CrashEntry,
    FormEntry,
    MemoryEntry,
    RefusalEntry,
    RequestEntry,
    SavedTrace,
    StoryEntry,
    Tokens,
    WaitEntry,
    model_key,
)
from greenroom.observe.tracefile.snapshot import EngineSnapshot, Memory
from greenroom_actors.core.records import BatchRecord, Waited
from greenroom_actors.core.request import InputSpec, Options, Refused, Request
from greenroom_actors.endpoint.history import RequestTimeline
from greenroom_runtime.trace import ActorCrashed

MAX_LIVE = 1024  # For each model, the oldest. Those that the ring holds are all saved.

_MARKS = "started_ns", "collected_ns", "computed_ns", "split_ns", "given_up_ns"
_NO_OPTIONS = Options()
_number = attrgetter("number")


def shared_fields(source: Struct, kind: type[Struct]) -> dict[str, Any]:
    """The values of the fields that `kind` has too."""
    own = source.__struct_fields__
    return {name: getattr(source, name) for name in kind.__struct_fields__ if name in own}


def flatten(moment: EngineSnapshot) -> SavedTrace:
    tables = _Tables()
    ring, batches = moment.all(Request), moment.batches
    requests = tuple(map(tables.request, ring))
    refusals = tuple(map(tables.refusal, moment.all(Refused)))
    memories = {key: tables.memory(memory) for key, memory in moment.memories.items()}
    earlier = tuple(map(tables.request, sorted(tables.remembered.difference(ring), key=_number)))
    for batch in batches:
        tables.batch_number(batch)
    batch_entry = partial(_batch, moment.now_ns)
    before = sorted(tables.batches.difference(batches), key=_number)
    return SavedTrace(
        format=FORMAT,
        version=VERSION,
        unix_time=moment.unix_time,
        start_ns=moment.start_ns,
        now_ns=moment.now_ns,
        capacity=moment.capacity,
        run=moment.run,
        models=tuple(moment.models),
        actors=tuple(moment.actors),
        forms=tuple(tables.forms),
        requests=requests,
        refusals=refusals,
        batches=tuple(map(batch_entry, batches)),
        waits=_waits(moment.all(Waited)),
        crashes=tuple(
            CrashEntry(actor=c.actor, at_ns=c.at_ns, error=c.error, restarted=c.restarted)
            for c in moment.all(ActorCrashed)
        ),
        memories=memories,
        earlier_requests=earlier,
        earlier_batches=tuple(map(batch_entry, before)),
    )


class _Tables:
    """Turns references into numbers, and notes what was referred to."""

    def __init__(self) -> None:
        self.forms: dict[FormEntry, int] = {}
        self.batches: set[BatchRecord] = set()
        self.remembered: set[Request] = set()
        self._indexes: dict[InputSpec, int] = {}
        self._keys: dict[Hashable, int] = {}  # A key may hold a shape tensor's values.

    def request(self, request: Request) -> RequestEntry:
        options, made = request.options or _NO_OPTIONS, request.progress
        return RequestEntry(
            number=request.number,
            model=model_key(request.queue),
            queue=request.queue,
            form=self._spec(request.spec),
            arrived_ns=request.arrived_ns,
            queued_ns=request.queued_ns,
            ended_ns=request.ended_ns,
            failure=request.failure,
            batch=self.batch_number(request.batch),
            first_batch=self.batch_number(made.first_step if made else request.first_batch),
            id=options.request_id,
            caller_id=options.caller_id,
            sequence_id=options.sequence_id,
            priority=options.priority,
            level=request.level,
            timeout_ns=options.timeout_ns,
            stream=options.stream,
            parent=options.parent,
            holds=tuple((h.reason, h.at_ns) for h in request.holds) if request.holds else (),
            tokens=Tokens(**shared_fields(made, Tokens)) if made else None,
        )

    def refusal(self, refusal: Refused) -> RefusalEntry:
        return RefusalEntry(
            model=f"{refusal.model}/{refusal.version}",
            at_ns=refusal.at_ns,
            failure=refusal.failure,
            rows=refusal.rows,
            form=self._spec(refusal.spec) if refusal.spec else None,
            id=refusal.request_id,
            priority=refusal.priority,
            timeout_ns=refusal.timeout_ns,
        )

    def memory(self, memory: Memory) -> MemoryEntry:
        return MemoryEntry(
            sample=tuple(map(self._remember, memory.sample)),
            live=tuple(map(self._remember, nsmallest(MAX_LIVE, memory.live, key=_number))),
            slowest=tuple(map(self._story, memory.slowest)),
            failed=tuple(self._story(f) for f in memory.failures if isinstance(f, RequestTimeline)),
            refused=tuple(self.refusal(f) for f in memory.failures if isinstance(f, Refused)),
            waits=_waits(memory.waits),
            known_from_ns=memory.known_from_ns,
            running=tuple(filter(None, map(self.batch_number, memory.running))),
            levels={level: tuple(map(self._remember, own)) for level, own in memory.levels.items()},
        )

    def batch_number(self, batch: BatchRecord | None) -> int | None:
        if batch is None or batch.reason == "warmup":
            return None
        if batch not in self.batches:
            self.batches.add(batch)
            self.batch_number(batch.retry_of)
        return batch.number

    def _remember(self, request: Request) -> int:
        self.remembered.add(request)
        return request.number

    def _story(self, story: RequestTimeline) -> StoryEntry:
        return StoryEntry(
            request=self._remember(story.request),
            waits=_waits(story.waits),
            known_from_ns=story.known_from_ns,
        )

    def _spec(self, spec: InputSpec) -> int:
        if (index := self._indexes.get(spec)) is None:
            entry = FormEntry(
                rows=spec.rows,
                size=spec.size,
                key=self._keys.setdefault(spec.key, len(self._keys)),
                nbytes=spec.nbytes,
                extent=spec.extent,
                cost=spec.cost,
                inputs=tuple((name, str(dtype), shape) for name, dtype, shape in spec.signature),
            )
            index = self._indexes[spec] = self.forms.setdefault(entry, len(self.forms))
        return index


def _batch(now_ns: int, batch: BatchRecord) -> BatchEntry:
    """Its instance goes on while the trace is written, so what came after the moment is undone."""
    fields = shared_fields(batch, BatchEntry)
    for mark in _MARKS:
        if fields[mark] > now_ns:
            fields[mark] = -1
    if fields["computed_ns"] < 0 and fields["given_up_ns"] < 0:
        fields["failure"] = None
    fields["retry_of"] = batch.retry_of and batch.retry_of.number
    return BatchEntry(**fields)


def _waits(waits: Iterable[Waited]) -> tuple[WaitEntry, ...]:
    return tuple(WaitEntry(*astuple(wait)) for wait in waits)
