"""A lane for each queue, each instance and each stream of tokens."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import TypeVar

from greenroom.dashboard.views import Json, key_of, label
from greenroom.observe.explain import attempts, outcome_of, stopped_ns
from greenroom.observe.tracefile.format import ModelEntry, load_name, model_key
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom.observe.words import left, waited
from greenroom_actors.core.records import BatchRecord, Waited
from greenroom_actors.core.request import Request

Record = TypeVar("Record", BatchRecord, Waited)

MAX_BATCHES = 1000
MAX_STREAMS = 16  # For each model.

_LOOK_BACK = 256
_REMEMBERED_EACH_SIDE = 16
_number = attrgetter("number")


def remembered_batches(snapshot: EngineSnapshot) -> Iterator[BatchRecord]:
    """Those that the models hold, apart from the ring. Most come several times."""
    for memory in snapshot.memories.values():
        yield from memory.running
        for request in chain(memory.requests(), islice(memory.live, _LOOK_BACK)):
            yield from attempts(request)
            if request.batch is not None:
                yield request.batch


def latest_batches(
    snapshot: EngineSnapshot, before: int | None = None
) -> tuple[list[BatchRecord], int]:
    """Those that have begun, up to a limit and a number, and from when none is missing."""
    batches = snapshot.batches
    end = len(batches) if before is None else bisect_left(batches, before, key=_number)
    page = batches[max(end - MAX_BATCHES, 0) : end]
    start_ns = page[0].formed_ns if end > MAX_BATCHES else snapshot.start_ns
    # A slow model's batch may have been formed before a busy one filled the ring.
    older: set[BatchRecord] = set()
    for memory in snapshot.memories.values():
        older.update(memory.running)
        older.update(r.batch for r in islice(reversed(memory.sample), 8) if r.batch)
    first = page[0].number if page else before or float("inf")
    page[:0] = [
        batch
        for batch in sorted(older, key=_number)
        if 0 < batch.number < first and stopped_ns(batch, snapshot.now_ns) > start_ns
    ]
    # An instance's thread may start another while this is read.
    return [batch for batch in page if 0 <= batch.started_ns <= snapshot.now_ns], start_ns


def timeline(
    snapshot: EngineSnapshot, before: int | None = None, around: int | None = None
) -> Json:
    """Times count from the start of the window, which ended `ago` seconds before the snapshot."""
    ring, known_waits, end_ns = snapshot.batches, snapshot.waits, snapshot.now_ns
    if around is not None:
        at = bisect_left(ring, around, key=_number)
        after = ring[at + MAX_BATCHES // 2 : at + MAX_BATCHES // 2 + 1]
        before = after[0].number if after else None
    batches, start_ns = latest_batches(snapshot, before)
    if partial := around is not None and not (ring and ring[0].number <= around):
        batches = _remembered_around(snapshot, around or 0)
        start_ns = min([batch.formed_ns for batch in batches], default=end_ns)
        known_waits = [wait for memory in snapshot.memories.values() for wait in memory.waits]
    later = ring[bisect_right(ring, batches[-1].number, key=_number) :] if batches else []
    # A long batch may go on past the page's end, after which the other lanes are not known.
    if partial and batches:
        end_ns = stopped_ns(batches[-1], end_ns)
    elif before is not None and later:
        end_ns = max(later[0].formed_ns, later[0].started_ns)
    inside = [w for w in known_waits if w.until_ns > start_ns and w.since_ns < end_ns]
    inside = inside[-2 * MAX_BATCHES :]
    ran, waits = _by_model_and_queue(batches), _by_model_and_queue(inside)
    window = _Window(snapshot, start_ns, end_ns)
    first = next((batch.number for batch in batches if batch.formed_ns >= start_ns), None)
    return {
        "seconds": (end_ns - start_ns) / 1e9,
        "ago": (snapshot.now_ns - end_ns) / 1e9,
        "earlier": first if start_ns > snapshot.start_ns else None,
        # The page that is `around` this one begins where this page ends.
        "later": later[: MAX_BATCHES // 2 + 1][-1].number
        if later and (before or partial)
        else None,
        "partial": partial,
        "models": [
            {
                "name": label(snapshot, model.key),
                "lanes": list(window.lanes(model, waits[model.key], ran[model.key])),
            }
            for model in snapshot.models
        ],
        "left_because": {reason: left(reason) for reason in {batch.reason for batch in batches}},
        "waited": {reason: waited(reason) for reason in {wait.reason for wait in inside}},
    }


def _remembered_around(snapshot: EngineSnapshot, number: int) -> list[BatchRecord]:
    """The ring has moved on, so only the batches of sampled, slow and failed requests are left."""
    begun = {batch for batch in remembered_batches(snapshot) if batch.started_ns >= 0}
    ordered = sorted((batch for batch in begun if batch.number), key=_number)
    at = bisect_left(ordered, number, key=_number)
    return ordered[max(at - _REMEMBERED_EACH_SIDE, 0) : at + _REMEMBERED_EACH_SIDE + 1]


def _by_model_and_queue(records: list[Record]) -> defaultdict[str, dict[str, list[Record]]]:
    by_queue: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_queue[record.queue].append(record)
    by_model: defaultdict[str, dict[str, list[Record]]] = defaultdict(dict)
    for queue, own in by_queue.items():
        by_model[model_key(queue)][queue] = own
    return by_model


class _Window:
    def __init__(self, snapshot: EngineSnapshot, start_ns: int, end_ns: int) -> None:
        self._moment = snapshot
        self._start_ns, self._end_ns = start_ns, end_ns

    def lanes(
        self,
        model: ModelEntry,
        waits: dict[str, list[Waited]],
        ran: dict[str, list[BatchRecord]],
    ) -> Iterator[Json]:
        for queue in sorted(waits):
            spans = list(map(self._wait, waits[queue]))
            yield {"kind": "queue", "name": _queue_name(queue, model), "spans": spans}
        devices = {instance.index: instance.device for instance in model.totals.instances}
        by_instance: dict[int, list[BatchRecord]] = {index: [] for index in devices}
        for batch in chain(*ran.values()):
            by_instance.setdefault(batch.instance, []).append(batch)
        for index, batches in sorted(by_instance.items()):
            # Streaming batches take turns on their instance, so they overlap.
            for row, spans in enumerate(_rows(list(map(self._batch, batches))) or [[]]):
                name = f"instance {index}" + (f", stream {row + 1}" if row else "")
                yield {"kind": "batch", "name": name, "device": devices.get(index), "spans": spans}
        if model.settings.scheduler == "generation":
            memory = self._moment.memories[model.key]
            requests = chain(
                islice(reversed(memory.sample), _LOOK_BACK), islice(memory.live, _LOOK_BACK)
            )
            ordered = sorted(set(requests), key=_number)
            for row, spans in enumerate(_rows(list(filter(None, map(self._stream, ordered))))):
                yield {"kind": "request", "name": f"stream {row + 1}", "spans": spans}

    def _wait(self, wait: Waited) -> Json:
        start_ns = self._start_ns
        return {
            "reason": wait.reason,
            "start": (wait.since_ns - start_ns) / 1e9,
            "end": (wait.until_ns - start_ns) / 1e9,
        }

    def _batch(self, batch: BatchRecord) -> Json:
        start_ns = self._start_ns
        return {
            "number": batch.number,
            "reason": batch.reason,
            "requests": batch.requests,
            "rows": batch.rows,
            "failure": batch.failure,
            "start": (batch.started_ns - start_ns) / 1e9,
            "end": (stopped_ns(batch, self._moment.now_ns) - start_ns) / 1e9,
        }

    def _stream(self, request: Request) -> Json | None:
        made, end_ns = request.progress, self._moment.end_ns(request)
        if made is None or (first := made.first_step) is None:
            return None
        if end_ns < self._start_ns or first.started_ns > self._end_ns:
            return None
        return {
            "key": key_of(self._moment, request),
            "id": str(request.id),
            "outcome": outcome_of(request),
            "tokens": made.new_tokens,
            "start": (first.started_ns - self._start_ns) / 1e9,
            "end": (end_ns - self._start_ns) / 1e9,
        }


def _queue_name(queue: str, model: ModelEntry) -> str:
    """A stateful model has a queue for each instance."""
    load = load_name(queue)
    instance = re.match(r"/instance (\d+)", queue[len(load) :])
    name = f"queue {instance[1]}" if instance else "queue"
    return name if load == model.settings.load else f"{name}, earlier load"


def _rows(spans: list[Json]) -> list[list[Json]]:
    """The fewest rows in which no two overlap, up to a limit."""
    rows: list[list[Json]] = []
    for span in sorted(spans, key=lambda span: span["start"]):
        for row in rows:
            if row[-1]["end"] <= span["start"]:
                row.append(span)
                break
        else:
            if len(rows) < MAX_STREAMS:
                rows.append([span])
    return rows
