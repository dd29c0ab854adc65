"""From the trace file's plain data back to a moment."""

from collections.abc import Iterable
from typing import cast

from msgspec import Struct
from msgspec.structs import astuple

from greenroom.observe.tracefile.flatten import shared_fields
from greenroom.observe.tracefile.format import (
    FormEntry,
    MemoryEntry,
    RefusalEntry,
    RequestEntry,
    SavedTrace,
    StoryEntry,
    WaitEntry,
)
from greenroom.observe.tracefile.snapshot import EngineSnapshot, Memory
from greenroom_actors.core.records import BatchRecord, Held, Progress, Waited, WaitReason
from greenroom_actors.core.request import InputSpec, Options, Refused, Request
from greenroom_actors.endpoint.history import RequestTimeline
from greenroom_runtime.trace import ActorCrashed


def spec_of(entry: FormEntry) -> InputSpec:
    return InputSpec(**shared_fields(entry, InputSpec), signature=entry.inputs)


def revive(trace: SavedTrace) -> EngineSnapshot:
    revived = _Revived(trace)
    records: list[Struct] = [
        *(revived.requests[entry.number] for entry in trace.requests),
        *map(revived.refusal, trace.refusals),
        *(revived.batches[entry.number] for entry in trace.batches),
        *_waits(trace.waits),
        *(ActorCrashed(**shared_fields(entry, ActorCrashed)) for entry in trace.crashes),
    ]
    memories = {key: revived.memory(entry) for key, entry in trace.memories.items()}
    moment = EngineSnapshot(
        now_ns=trace.now_ns,
        unix_time=trace.unix_time,
        capacity=trace.capacity,
        run=trace.run,
        records=lambda: records,
        models=lambda: trace.models,
        actors=lambda: trace.actors,
        memories=lambda: memories,
    )
    moment.start_ns = trace.start_ns
    return moment


class _Revived:
    def __init__(self, trace: SavedTrace) -> None:
        self._specs = [spec_of(entry) for entry in trace.forms]
        self.batches: dict[int | None, BatchRecord] = {}
        for batch in sorted([*trace.earlier_batches, *trace.batches], key=lambda b: b.number):
            fields = shared_fields(batch, BatchRecord)
            fields["retry_of"] = self.batches.get(batch.retry_of)
            self.batches[batch.number] = BatchRecord(**fields)
        entries = *trace.earlier_requests, *trace.requests
        self.requests = {entry.number: self._request(entry) for entry in entries}

    def refusal(self, entry: RefusalEntry) -> Refused:
        name, _, version = entry.model.rpartition("/")
        return Refused(
            model=name,
            version=int(version) if version.isdecimal() else 0,
            request_id=entry.id,
            at_ns=entry.at_ns,
            rows=entry.rows,
            failure=entry.failure,
            spec=None if entry.form is None else self._specs[entry.form],
            priority=entry.priority,
            timeout_ns=entry.timeout_ns,
        )

    def memory(self, entry: MemoryEntry) -> Memory:
        return Memory(
            [self.requests[number] for number in entry.sample],
            [self.requests[number] for number in entry.live],
            list(map(self._story, entry.slowest)),
            [*map(self._story, entry.failed), *map(self.refusal, entry.refused)],
            _waits(entry.waits),
            entry.known_from_ns,
            [self.batches[number] for number in entry.running],
            {level: [self.requests[n] for n in own] for level, own in entry.levels.items()},
        )

    def _story(self, entry: StoryEntry) -> RequestTimeline:
        return RequestTimeline(
            self.requests[entry.request], _waits(entry.waits), entry.known_from_ns
        )

    def _request(self, entry: RequestEntry) -> Request:
        number, first = entry.number, self.batches.get(entry.first_batch)
        request = Request(
            number, None, self._specs[entry.form], None, entry.queue, entry.arrived_ns, 0
        )
        request.options = Options(request_id=entry.id, **shared_fields(entry, Options))
        request.queued_ns, request.ended_ns = entry.queued_ns, entry.ended_ns
        request.failure, request.level = entry.failure, entry.level
        request.batch, request.first_batch = self.batches.get(entry.batch), first
        request.holds = [Held(number, cast(WaitReason, why), at_ns) for why, at_ns in entry.holds]
        if (tokens := entry.tokens) is not None:
            request.progress = Progress(number, **shared_fields(tokens, Progress), first_step=first)
        return request


def _waits(entries: Iterable[WaitEntry]) -> tuple[Waited, ...]:
    return tuple(Waited(*astuple(entry)) for entry in entries)
