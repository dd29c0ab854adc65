"""`engine.explain`: joins a request's record with its batches and its batcher's waits."""

from collections import deque
from collections.abc import Iterable
from copy import copy
from functools import partial
from heapq import heappop, heappush, nlargest
from itertools import chain, pairwise
from math import inf
from textwrap import indent
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from greenroom.observe.tracefile.flatten import shared_fields
from greenroom.observe.tracefile.format import model_key
from greenroom.observe.tracefile.snapshot import TRACE_OFF, EngineSnapshot, look
from greenroom.observe.words import duration, left, waited
from greenroom_actors.core.errors import UnknownRequest
from greenroom_actors.core.records import BatchRecord, Held, Progress, Waited, WaitReason
from greenroom_actors.core.request import Refused, Request, RequestId
from greenroom_actors.endpoint.history import HOLDS_KEPT, RequestTimeline
from greenroom_actors.registry import Registry

Span = tuple[WaitReason, int, int]
# What a request did: it waited, ran in a batch, or ran in a generation's later steps.
Doing = WaitReason | BatchRecord | Literal["later_steps"]
Stretch = tuple[Doing, int, int]


class RecordedWait(Struct, frozen=True, kw_only=True):
    reason: str
    start: float  # Seconds after the request arrived.
    seconds: float

    def __str__(self) -> str:
        return f"Waited {duration(self.seconds)} {waited(self.reason)}."


class BatchRun(Struct, frozen=True, kw_only=True):
    reason: str
    start: float
    seconds: float  # Only while the request was in it, and without its waits for a reader.
    number: int
    requests: int
    rows: int
    instance: int
    left_waiting: int
    failure: str | None
    resumed: bool = False  # The same batch goes on, after a wait.

    def __str__(self) -> str:
        if self.resumed:
            return f"Ran {duration(self.seconds)} more in that batch."
        queued = f"{self.left_waiting} more" if self.left_waiting else "nothing else"
        return (
            f"Ran {duration(self.seconds)} on instance {self.instance} in a batch of "
            f"{self.requests}"
            + (f" ({self.rows} rows)" if self.rows != self.requests else "")
            + f", which left because {left(self.reason)}"
            + ("" if self.reason in ("isolation", "worker_lost") else f", with {queued} queued")
            + (f", and failed ({self.failure})." if self.failure else ".")
        )


class LaterSteps(Struct, frozen=True, kw_only=True):
    """A generation runs in one step after another."""

    start: float
    seconds: float

    def __str__(self) -> str:
        return f"Ran {duration(self.seconds)} in the steps that followed."


class Explanation(Struct, frozen=True, kw_only=True):
    id: RequestId
    model: str
    outcome: str  # "waiting", "running", "succeeded", "failed", "cancelled" or "refused"
    failure: str | None
    arrived: float  # The Unix time.
    seconds: float
    priority: int = 0  # The level it was queued at, or 0 where there are no levels.
    cached: bool = False  # It never ran: its answer is that of an identical request.
    parts: tuple[RecordedWait | BatchRun | LaterSteps, ...] = ()  # With no gap and no overlap.
    waits: tuple[RecordedWait, ...] = ()
    batches: tuple[BatchRun, ...] = ()  # Of a generation's steps, only the first.
    generation: Progress | None = None
    steps: tuple["Explanation", ...] = ()  # An ensemble's calls to its models.

    @property
    def summary(self) -> str | None:
        if (made := self.generation) is not None and made.steps:
            return (
                f"Made {made.new_tokens} tokens in {made.steps} steps, from a prompt of "
                f"{made.prompt_tokens} ({made.cached_tokens} found in the cache). "
                f"Pre-emptions: {made.preemptions}."
            )
        return "The response cache answered it, so it did not run." if self.cached else None

    def __str__(self) -> str:
        outcome = self.outcome + (f" ({self.failure})" if self.failure else "")
        title = f"Request {self.id!r} to {self.model!r}: {outcome} after {duration(self.seconds)}."
        lines = filter(None, [*self.parts, self.summary, *self.steps])
        return "\n".join([title, *(indent(str(line), "  ") for line in lines)])


def explain(registry: Registry, request_id: RequestId) -> Explanation:
    moment = look(registry)
    return tell(moment, find(moment, request_id)[0])


def find(
    moment: EngineSnapshot, request_id: RequestId, most: int = 1
) -> list[RequestTimeline | Refused]:
    """The requests with this id: the live, and then the latest first. Raises UnknownRequest."""
    memories = moment.memories.values()
    stories = {each.request: each for memory in memories for each in memory.stories()}
    kept = [each for memory in memories for each in memory.failures if isinstance(each, Refused)]
    known = chain(moment.requests(), *(memory.requests() for memory in memories))
    refusals = [r for r in (*moment.all(Refused), *kept) if r.request_id == request_id is not None]
    found: list[Request | Refused] = [
        *{*_with_id(known, request_id)},
        *dict.fromkeys(refusals[::-1]),
    ]
    if not found:
        raise UnknownRequest(
            f"The trace holds no request {request_id!r}. It keeps the latest {moment.capacity} "
            "records, and some of the slowest and the failed; Engine(trace_capacity=...) keeps "
            "more."
            if moment.capacity
            else f"{TRACE_OFF} Without it, only a live request can be explained."
        )
    return [
        each if isinstance(each, Refused) else stories.get(each) or moment.story(each)
        for each in nlargest(most, found, key=partial(_rank, request_id))
    ]


def tell(moment: EngineSnapshot, story: RequestTimeline | Refused) -> Explanation:
    if isinstance(story, Refused):
        return Explanation(
            id="" if story.request_id is None else story.request_id,
            model=story.model,
            outcome="refused",
            failure=story.failure,
            arrived=moment.unix_time_at(story.at_ns),
            seconds=0,
        )
    request = story.request
    parts, batches = _parts(stretches_of(moment, story), request.arrived_ns)
    steps = tuple(tell(moment, moment.story(step)) for step in steps_of(moment, request))
    outcome = "running" if steps and request.ended_ns < 0 else outcome_of(request)
    return Explanation(
        id=request.id,
        model=model_key(request.queue).rpartition("/")[0],
        outcome=outcome,
        failure=request.failure if outcome == "failed" else None,
        arrived=moment.unix_time_at(request.arrived_ns),
        seconds=(moment.end_ns(request) - request.arrived_ns) / 1e9,
        priority=request.level,
        cached=_was_cached(request),
        parts=tuple(parts),
        waits=tuple(part for part in parts if isinstance(part, RecordedWait)),
        batches=tuple(batches),
        generation=copy(request.progress),
        steps=steps,
    )


def stretches_of(moment: EngineSnapshot, story: RequestTimeline) -> list[Stretch]:
    """Each begins where the last one ended, from the request's arrival to its end."""
    request = story.request
    arrived_ns, end_ns = request.arrived_ns, moment.end_ns(request)
    batches, runs = attempts(request), runs_of(request)
    left_ns = batches[0].formed_ns if batches else end_ns
    # Where these overlap, the earlier in the list is the more exact.
    stretches: list[Stretch] = [*own_waits(moment, request)]
    stretches += [(batch, batch.started_ns, stopped_ns(batch, end_ns)) for batch in runs]
    stretches += _batch_waits(batches, end_ns)
    stretches += [
        (_reason(wait, request), max(wait.since_ns, request.queued_ns), min(wait.until_ns, left_ns))
        for wait in story.waits
    ]
    if request.progress and request.progress.steps and (last := request.batch) is not None:
        done = outcome_of(request) == "succeeded"
        stretches.append(("later_steps", left_ns, stopped_ns(last, end_ns) if done else end_ns))
    if _was_cached(request):
        stretches.append(("cache_hit", arrived_ns, end_ns))
    stretches.append(("forgotten", arrived_ns, min(story.known_from_ns, left_ns)))
    stretches += [("event_loop", arrived_ns, left_ns), ("delivery", arrived_ns, end_ns)]
    return _flatten(stretches, runs, arrived_ns, end_ns)


def waits_of(moment: EngineSnapshot, story: RequestTimeline) -> list[Span]:
    return [
        (doing, since_ns, until_ns)
        for doing, since_ns, until_ns in stretches_of(moment, story)
        if isinstance(doing, str) and doing != "later_steps"
    ]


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
    return [
        each
        for each in requests
        if (options := each.options)
        and (
            options.request_id == request_id
            or (options.caller_id == request_id and not options.parent)
        )
        and request_id is not None
    ]


def _rank(request_id: RequestId, found: Request | Refused) -> tuple[bool, bool, int, float]:
    """One that came while another had the id goes by its number, so it is not the first choice."""
    if isinstance(found, Refused):
        return True, False, found.at_ns, inf
    return found.id == request_id, found.ended_ns < 0, found.arrived_ns, found.number


def _was_cached(request: Request) -> bool:
    stateful = request.progress or (request.options and request.options.sequence_id is not None)
    return outcome_of(request) == "succeeded" and not (request.ran or stateful)


def _reason(wait: Waited, request: Request) -> WaitReason:
    if 0 < wait.level < request.level:
        return "higher_priority"
    if 0 < request.level < wait.level and wait.reason == "instance_busy":
        return "lower_priority"
    return wait.reason


def _parts(
    stretches: list[Stretch], arrived_ns: int
) -> tuple[list[RecordedWait | BatchRun | LaterSteps], list[BatchRun]]:
    """And each batch's parts as one."""
    parts: list[RecordedWait | BatchRun | LaterSteps] = []
    runs: dict[BatchRecord, BatchRun] = {}
    for doing, since_ns, until_ns in stretches:
        start, seconds = (since_ns - arrived_ns) / 1e9, (until_ns - since_ns) / 1e9
        if not isinstance(doing, BatchRecord):
            if doing == "later_steps":
                parts.append(LaterSteps(start=start, seconds=seconds))
            else:
                parts.append(RecordedWait(reason=doing, start=start, seconds=seconds))
        elif (run := runs.get(doing)) is None:
            runs[doing] = BatchRun(start=start, seconds=seconds, **shared_fields(doing, BatchRun))
            parts.append(runs[doing])
        else:
            runs[doing] = replace(run, seconds=run.seconds + seconds)
            parts.append(replace(run, start=start, seconds=seconds, resumed=True))
    return parts, list(runs.values())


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


def _flatten(
    stretches: list[Stretch], runs: list[BatchRecord], start_ns: int, end_ns: int
) -> list[Stretch]:
    """One stretch for each moment, with like neighbours joined. A run is kept, however short."""
    stretches = [(doing, max(a, start_ns), min(b, end_ns)) for doing, a, b in stretches]
    stretches = [each for each in stretches if each[1] < each[2]]
    starts = deque((min(max(run.started_ns, start_ns), end_ns), run) for run in runs)
    edges = {start_ns, *(at_ns for at_ns, _ in starts), *(at for s in stretches for at in s[1:])}
    ahead = sorted(range(len(stretches)), key=lambda index: -stretches[index][1])
    begun: list[int] = []
    flat: list[Stretch] = []
    for since, until in pairwise([*sorted(edges), end_ns]):
        while ahead and stretches[ahead[-1]][1] <= since:
            heappush(begun, ahead.pop())
        while begun and stretches[begun[0]][2] <= since:
            heappop(begun)
        while starts and starts[0][0] <= since:
            flat.append((starts.popleft()[1], since, since))
        if not begun:
            break
        doing = stretches[begun[0]][0]
        joins = flat and flat[-1][0] == doing
        flat.append((doing, flat.pop()[1] if joins else since, until))
    return flat
