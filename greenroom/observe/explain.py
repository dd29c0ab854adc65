"""`engine.explain`: joins a request's record with its batches and its batcher's waits."""

from collections.abc import Iterable
from copy import copy
from heapq import heappop, heappush
from itertools import chain, pairwise
from textwrap import indent

from msgspec import Struct

from greenroom.observe.tracefile.format import model_key
from greenroom.observe.tracefile.snapshot import TRACE_OFF, EngineSnapshot, look
from greenroom.observe.words import duration, left, waited
from greenroom_actors.core.errors import UnknownRequest
from greenroom_actors.core.records import BatchRecord, Held, Progress, WaitReason
from greenroom_actors.core.request import Refused, Request, RequestId
from greenroom_actors.endpoint.history import HOLDS_KEPT, RequestTimeline
from greenroom_actors.registry import Registry

Span = tuple[WaitReason, int, int]


class RecordedWait(Struct, frozen=True, kw_only=True):
    reason: str
    start: float  # Seconds after the request arrived.
    seconds: float

    def __str__(self) -> str:
        return f"Waited {duration(self.seconds)} {waited(self.reason)}."


class BatchRun(Struct, frozen=True, kw_only=True):
    reason: str
    start: float
    seconds: float
    requests: int
    rows: int
    instance: int
    left_waiting: int
    failure: str | None

    def __str__(self) -> str:
        queued = f"{self.left_waiting} more" if self.left_waiting else "nothing else"
        return (
            f"Ran {duration(self.seconds)} on instance {self.instance} in a batch of "
            f"{self.requests}"
            + (f" ({self.rows} rows)" if self.rows != self.requests else "")
            + f", which left because {left(self.reason)}"
            + ("" if self.reason in ("isolation", "worker_lost") else f", with {queued} queued")
            + (f", and failed ({self.failure})." if self.failure else ".")
        )


class Explanation(Struct, frozen=True, kw_only=True):
    id: RequestId
    model: str
    outcome: str  # "waiting", "running", "succeeded", "failed", "cancelled" or "refused"
    failure: str | None
    seconds: float
    priority: int = 0  # The level it was queued at, or 0 where there are no levels.
    waits: tuple[RecordedWait, ...] = ()
    batches: tuple[BatchRun, ...] = ()  # Of a generation's steps, only the first.
    generation: Progress | None = None
    steps: tuple["Explanation", ...] = ()  # An ensemble's calls to its models.

    def __str__(self) -> str:
        outcome = self.outcome + (f" ({self.failure})" if self.failure else "")
        title = f"Request {self.id!r} to {self.model!r}: {outcome} after {duration(self.seconds)}."
        lines = list(map(str, in_order(self)))
        if (made := self.generation) is not None and made.steps:
            lines.append(generation_line(made))
        return "\n".join([title, *(indent(str(line), "  ") for line in (*lines, *self.steps))])


def in_order(explanation: Explanation) -> list[RecordedWait | BatchRun]:
    parts: list[RecordedWait | BatchRun] = [*explanation.waits, *explanation.batches]
    return sorted(parts, key=lambda part: part.start)


def generation_line(made: Progress) -> str:
    return (
        f"Made {made.new_tokens} tokens in {made.steps} steps, from a prompt of "
        f"{made.prompt_tokens} ({made.cached_tokens} found in the cache). "
        f"Pre-emptions: {made.preemptions}."
    )


def explain(registry: Registry, request_id: RequestId) -> Explanation:
    moment = look(registry)
    return tell(moment, find(moment, request_id))


def find(moment: EngineSnapshot, request_id: RequestId) -> RequestTimeline | Refused:
    """The latest request with this id. Raises UnknownRequest."""
    memories = moment.memories.values()
    kept = [each for memory in memories for each in (*memory.slowest, *memory.failures)]
    stories = {each.request: each for each in kept if isinstance(each, RequestTimeline)}
    refusals = [each for each in chain(moment.all(Refused), kept) if isinstance(each, Refused)]
    refusal = max(
        (each for each in reversed(refusals) if each.request_id == request_id is not None),
        key=lambda each: each.at_ns,
        default=None,
    )
    request = max(
        _with_id(chain(moment.requests(), stories), request_id),
        key=lambda each: (each.ended_ns < 0, each.number),
        default=None,
    )
    if request and (not refusal or request.ended_ns < 0 or request.arrived_ns > refusal.at_ns):
        return stories.get(request) or moment.story(request)
    if refusal:
        return refusal
    raise UnknownRequest(
        f"The trace holds no request {request_id!r}. It keeps the latest {moment.capacity} "
        "records, and some of the slowest and the failed; Engine(trace_capacity=...) keeps more."
        if moment.capacity
        else f"{TRACE_OFF} Without it, only a live request can be explained."
    )


def tell(moment: EngineSnapshot, story: RequestTimeline | Refused) -> Explanation:
    if isinstance(story, Refused):
        return Explanation(
            id="" if story.request_id is None else story.request_id,
            model=story.model,
            outcome="refused",
            failure=story.failure,
            seconds=0,
        )
    request = story.request
    end_ns = moment.end_ns(request)

    def seconds(at_ns: int) -> float:
        return (at_ns - request.arrived_ns) / 1e9

    steps = tuple(tell(moment, moment.story(step)) for step in steps_of(moment, request))
    outcome = "running" if steps and request.ended_ns < 0 else outcome_of(request)
    return Explanation(
        id=request.id,
        model=model_key(request.queue).rpartition("/")[0],
        outcome=outcome,
        failure=request.failure if outcome == "failed" else None,
        seconds=seconds(end_ns),
        priority=request.level,
        waits=tuple(
            RecordedWait(reason=reason, start=seconds(since), seconds=(until - since) / 1e9)
            for reason, since, until in waits_of(moment, story)
        ),
        batches=tuple(
            BatchRun(
                reason=batch.reason,
                start=seconds(batch.started_ns),
                seconds=(stopped_ns(batch, end_ns) - batch.started_ns) / 1e9,
                requests=batch.requests,
                rows=batch.rows,
                instance=batch.instance,
                left_waiting=batch.left_waiting,
                failure=batch.failure,
            )
            for batch in runs_of(request)
        ),
        generation=copy(request.progress),
        steps=steps,
    )


def waits_of(moment: EngineSnapshot, story: RequestTimeline) -> list[Span]:
    request = story.request
    end_ns = moment.end_ns(request)
    batches = attempts(request)
    # Where spans overlap, the earlier in this list is the more exact reason.
    spans = [*own_waits(moment, request), *_batch_waits(batches, end_ns)]
    left_ns = batches[0].formed_ns if batches else end_ns
    for wait in story.waits:
        spans.append(
            (wait.reason, max(wait.since_ns, request.queued_ns), min(wait.until_ns, left_ns))
        )
    spans.append(("event_loop", max(request.arrived_ns, story.known_from_ns), left_ns))
    if request.batch is not None and outcome_of(request) == "succeeded":
        spans.append(("delivery", stopped_ns(request.batch, end_ns), end_ns))
    return _flatten(spans, request.arrived_ns, end_ns)


def outcome_of(request: Request) -> str:
    if request.ended_ns < 0:
        return "running" if runs_of(request) else "waiting"
    return {None: "succeeded", "Cancelled": "cancelled"}.get(request.failure, "failed")


def runs_of(request: Request) -> list[BatchRecord]:
    """The batches that began with the request in them. Of a generation's, only the first."""
    return [
        batch
        for batch in attempts(request)
        if batch.started_ns >= 0 and not 0 <= request.ended_ns < batch.started_ns
    ]


def steps_of(moment: EngineSnapshot, request: Request) -> list[Request]:
    """An ensemble's calls to its models."""
    if not any(hold.reason == "ensemble_steps" for hold in request.holds or ()):
        return []
    number = request.number
    steps = {each for each in moment.requests() if each.options and each.options.parent == number}
    return sorted(steps, key=lambda step: step.number)


def stopped_ns(batch: BatchRecord, otherwise_ns: int) -> int:
    over_ns = batch.split_ns if batch.failure is None else batch.computed_ns
    if batch.given_up_ns >= 0 and not 0 <= over_ns <= batch.given_up_ns:
        over_ns = batch.given_up_ns
    return max(over_ns if over_ns >= 0 else otherwise_ns, batch.started_ns)


def own_waits(moment: EngineSnapshot, request: Request) -> list[Span]:
    end_ns = moment.end_ns(request)
    if len(holds := request.holds or []) > HOLDS_KEPT:
        since_ns = holds[-1].at_ns
        holds = holds + [
            hold
            for hold in moment.all(Held)
            if hold.request == request.number and hold.at_ns >= since_ns
        ]
    if holds and holds[-1].reason == "iterating" and request.batch is not None:
        end_ns = request.batch.formed_ns
    ends = [hold.at_ns for hold in holds[1:]] + [end_ns]
    return [(hold.reason, hold.at_ns, until) for hold, until in zip(holds, ends) if hold.reason]


def _with_id(requests: Iterable[Request], request_id: RequestId) -> list[Request]:
    # `Request.id` makes a string, which is too slow to do for every record.
    digits = request_id[1:] if isinstance(request_id, str) and request_id[:1] == "#" else ""
    if digits.isdecimal() and len(digits) < 20:
        number = int(digits)
        return [each for each in requests if each.number == number and each.id == request_id]
    named = [each for each in requests if each.options and each.options.request_id == request_id]
    return [each for each in named if each.id == request_id]


def attempts(request: Request) -> list[BatchRecord]:
    batches: list[BatchRecord] = []
    batch = (request.progress and request.progress.first_step) or request.batch
    while batch is not None:
        batches.insert(0, batch)
        batch = batch.retry_of
    return batches


def _batch_waits(batches: list[BatchRecord], end_ns: int) -> list[Span]:
    spans: list[Span] = []
    for batch in batches:
        started_ns = batch.started_ns if batch.started_ns >= 0 else end_ns
        if batch.retry_of is None:
            why: WaitReason = "instance_busy" if batch.staged else "handoff"
            spans.append((why, batch.formed_ns, started_ns))
        else:
            why = "worker_lost" if batch.reason == "worker_lost" else "isolation"
            spans.append((why, batch.retry_of.computed_ns, started_ns))
    return spans


def _flatten(spans: list[Span], start_ns: int, end_ns: int) -> list[Span]:
    """One reason for each moment, with neighbours of the same reason joined."""
    spans = [(why, max(a, start_ns), min(b, end_ns)) for why, a, b in spans]
    spans = [span for span in spans if span[1] < span[2]]
    ahead = sorted(range(len(spans)), key=lambda index: -spans[index][1])
    begun: list[int] = []
    flat: list[Span] = []
    for since, until in pairwise(sorted({edge for span in spans for edge in span[1:]})):
        while ahead and spans[ahead[-1]][1] <= since:
            heappush(begun, ahead.pop())
        while begun and spans[begun[0]][2] <= since:
            heappop(begun)
        reason = spans[begun[0]][0] if begun else None
        if reason and flat and flat[-1][0] == reason and flat[-1][2] == since:
            flat[-1] = reason, flat[-1][1], until
        elif reason:
            flat.append((reason, since, until))
    return flat
