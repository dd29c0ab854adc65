"""A trace in the Trace Event Format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

from greenroom.observe.explain import outcome_of, runs_of, stopped_ns, waits_of
from greenroom.observe.tracefile.format import SavedTrace, model_key
from greenroom.observe.tracefile.revive import revive
from greenroom.observe.tracefile.snapshot import EngineSnapshot
from greenroom.observe.words import left, waited
from greenroom_actors.core.records import BatchRecord, Waited
from greenroom_actors.core.request import Refused
from greenroom_actors.endpoint.history import RequestTimeline
from greenroom_runtime.trace import ActorCrashed

Event = dict[str, Any]


def to_perfetto(trace: SavedTrace) -> dict[str, Any]:
    """A process for each model, a thread for each instance and queue, and a track of requests."""
    moment = revive(trace)
    writer = _Writer(moment, trace)
    events = [
        *(event for batch in moment.batches for event in writer.batch(batch)),
        *(event for story in _stories(moment) for event in writer.request(story)),
        *map(writer.wait, moment.all(Waited)),
        *map(writer.refusal, moment.all(Refused)),
        *map(writer.crash, moment.all(ActorCrashed)),
    ]
    return {"displayTimeUnit": "ms", "traceEvents": [*writer.names(), *events]}


def _stories(moment: EngineSnapshot) -> Iterator[RequestTimeline]:
    stories = {each.request: each for kept in moment.memories.values() for each in kept.stories()}
    yield from stories.values()
    yield from map(moment.story, dict.fromkeys(r for r in moment.requests() if r not in stories))


class _Writer:
    def __init__(self, moment: EngineSnapshot, trace: SavedTrace) -> None:
        self._moment = moment
        self._origin_ns = min(
            trace.start_ns,
            trace.now_ns,
            *(request.arrived_ns for request in trace.earlier_requests),
            *(wait.since_ns for wait in trace.waits),
        )
        self._processes: dict[str, int] = {}
        self._threads: dict[tuple[str, str], int] = {}
        self._busy_until_ns: dict[tuple[str, str], int] = {}

    def names(self) -> Iterator[Event]:
        for key, pid in self._processes.items():
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": key}}
        for key, name in self._threads:
            yield self._lane(key, name) | {"ph": "M", "name": "thread_name", "args": {"name": name}}

    def batch(self, batch: BatchRecord) -> Iterator[Event]:
        if (started_ns := batch.started_ns) < 0:
            return
        end_ns = stopped_ns(batch, self._moment.now_ns)
        key, name, row = model_key(batch.queue), f"instance {batch.instance}", 1
        # Slices of one thread must nest, and streaming batches overlap.
        while self._busy_until_ns.get((key, name), 0) > started_ns:
            name = f"instance {batch.instance}, stream {(row := row + 1)}"
        self._busy_until_ns[key, name] = end_ns
        lane = self._lane(key, name)
        about = {
            "batch": batch.number,
            "rows": batch.rows,
            "reason": batch.reason,
            "left because": left(batch.reason),
            "left waiting": batch.left_waiting,
            "failure": batch.failure,
        }
        yield lane | self._slice(f"batch of {batch.requests}", started_ns, end_ns) | {"args": about}
        marks = started_ns, batch.collected_ns, batch.computed_ns, batch.split_ns
        for stage, since_ns, until_ns in zip(("collect", "compute", "split"), marks, marks[1:]):
            if 0 <= since_ns < until_ns <= end_ns:
                yield lane | self._slice(stage, since_ns, until_ns)

    def request(self, story: RequestTimeline) -> Iterator[Event]:
        request = story.request
        end_ns, runs = self._moment.end_ns(request), runs_of(request)
        track = self._lane(model_key(request.queue), "requests")
        track |= {"cat": "request", "id2": {"local": hex(request.number)}}
        about = {
            "id": str(request.id),
            "outcome": outcome_of(request),
            "failure": request.failure,
            "batches": [batch.number for batch in runs],
        }
        yield track | self._mark("b", "request", request.arrived_ns) | {"args": about}
        for reason, since_ns, until_ns in waits_of(self._moment, story):
            yield track | self._mark("b", reason, since_ns) | {"args": {"waited": waited(reason)}}
            yield track | self._mark("e", reason, until_ns)
        yield track | self._mark("e", "request", end_ns)

    def wait(self, wait: Waited) -> Event:
        lane = self._lane(key := model_key(wait.queue), f"queue: {wait.queue[len(key) + 1 :]}")
        about = {"args": {"waited": waited(wait.reason)}}
        return lane | self._slice(wait.reason, wait.since_ns, wait.until_ns) | about

    def refusal(self, refusal: Refused) -> Event:
        lane = self._lane(f"{refusal.model}/{refusal.version}", "refusals")
        return lane | self._mark("i", refusal.failure, refusal.at_ns)

    def crash(self, crash: ActorCrashed) -> Event:
        about = {"args": {"actor": crash.actor, "error": crash.error}}
        lane = self._lane(model_key(crash.actor), "crashes")
        return lane | self._mark("i", "crash", crash.at_ns) | about

    def _lane(self, key: str, name: str) -> Event:
        # Odd and even, or Perfetto would take a thread for the main one of some process.
        return {
            "pid": self._processes.setdefault(key, 2 * len(self._processes) + 1),
            "tid": self._threads.setdefault((key, name), 2 * len(self._threads) + 2),
        }

    def _mark(self, phase: str, name: str, at_ns: int) -> Event:
        return {"ph": phase, "name": name, "ts": (at_ns - self._origin_ns) / 1e3}

    def _slice(self, name: str, since_ns: int, until_ns: int) -> Event:
        return self._mark("X", name, since_ns) | {"dur": (until_ns - since_ns) / 1e3}
