"""`engine.explain`: joins a request's record with its batches and its batcher's waits."""

from copy import copy
from itertools import pairwise

from msgspec import Struct

from greenroom._registry import Registry
from greenroom_actors.errors import UnknownRequest
from greenroom_actors.generation.work import Generation
from greenroom_actors.records import (
    BatchRecord,
    DispatchReason,
    Held,
    Progress,
    Refused,
    Waited,
    WaitReason,
)
from greenroom_actors.request import Request, RequestId

_WAIT_WORDS: dict[WaitReason, str] = {
    "filling": "for the batch to fill",
    "instance_busy": "because every instance that could run it was busy",
    "instance_loading": "for an instance to load",
    "rate_limited": "for resources that the rate limiter had given to others",
    "slot_utilization": "for enough slots to be ready (minimum_slot_utilization)",
    "event_loop": "for the event loop to reach the scheduler",
    "handoff": "while the batch crossed to its instance",
    "isolation": "while a failed batch was split to find the guilty request",
    "ordering": "for earlier requests to finish (preserve_ordering)",
    "identical_request": "for the answer to an identical request",
    "slow_reader": "for its stream to be read",
    "no_free_slot": "in the backlog, because every slot was taken",
    "candidate_limit": "in the backlog, at the candidate limit (max_candidate_sequences)",
    "previous_step": "for the step before it in its sequence",
    "iterating": "through its earlier iterations",
    "tokenizing": "while its prompt was read and checked",
    "token_budget": "because others had used the step's tokens (max_num_tokens)",
    "kv_blocks": "for room in the KV cache",
    "preempted": "to resume, after giving up its place and its KV blocks",
}
_DISPATCH_WORDS: dict[DispatchReason, str] = {
    "full": "it was full",
    "preferred_size": "it had reached a preferred size",
    "delay_expired": "its delay expired",
    "no_delay": "an instance was free and no delay is set",
    "next_too_large": "the next request did not fit",
    "shape_change": "the next request had other shapes",
    "cost_budget": "the next request would have passed max_batch_cost",
    "padding_limit": "the next request would have passed max_padding",
    "hook": "the batching hook refused the next request",
    "latency_target": "waiting longer would not have paid (latency_target)",
    "slots_ready": "enough slots were ready",
    "unbatched": "this model runs requests singly",
    "draining": "the model was being stopped or replaced",
    "isolation": "it was part of a batch that failed",
    "warmup": "it was a warm-up",
    "next_step": "the instance was ready for its next step",
    "token_budget": "it had used the step's tokens (max_num_tokens)",
}

Span = tuple[WaitReason, int, int]


class Wait(Struct, frozen=True, kw_only=True):
    reason: str
    start: float  # Seconds after the request arrived.
    seconds: float


class Run(Struct, frozen=True, kw_only=True):
    reason: str
    start: float
    seconds: float
    requests: int
    rows: int
    instance: int
    left_waiting: int
    failure: str | None


class Explanation(Struct, frozen=True, kw_only=True):
    id: RequestId
    model: str
    outcome: str  # "waiting", "running", "succeeded", "failed", "cancelled" or "refused"
    failure: str | None
    seconds: float
    priority: int = 0  # The level it was queued at, or 0 where there are no levels.
    waits: tuple[Wait, ...] = ()
    batches: tuple[Run, ...] = ()  # Of a generation's steps, only the first.
    generation: Progress | None = None

    def __str__(self) -> str:
        outcome = self.outcome + (f" ({self.failure})" if self.failure else "")
        steps = [(wait.start, 0, _wait_line(wait)) for wait in self.waits]
        steps += [(run.start, 1, _run_line(run)) for run in self.batches]
        if (made := self.generation) is not None and made.steps:
            steps.append((self.seconds, 2, _generation_line(made)))
        lines = [f"Request {self.id!r} to {self.model!r}: {outcome} after {_time(self.seconds)}."]
        return "\n  ".join(lines + [line for *_, line in sorted(steps, key=lambda s: s[:2])])


def explain(registry: Registry, request_id: RequestId) -> Explanation:
    supervisor = registry.supervisor
    records = supervisor.trace.records()
    live = (request for shell in registry.all_shells() for request in shell.live)
    for record in *live, *reversed(records):
        if isinstance(record, Request) and record.id == request_id:
            return _explain(registry, record, records)
        if isinstance(record, Refused) and record.request_id == request_id is not None:
            return Explanation(
                id=request_id,
                model=record.model,
                outcome="refused",
                failure=record.failure,
                seconds=0,
            )
    raise UnknownRequest(
        f"The trace holds no request {request_id!r}. It keeps the latest "
        f"{supervisor.trace.capacity} records; Engine(trace_capacity=...) keeps more."
    )


def _explain(registry: Registry, request: Request, records: list[Struct]) -> Explanation:
    ended = request.ended_ns >= 0
    end_ns = request.ended_ns if ended else registry.supervisor.clock.now()
    batches: list[BatchRecord] = []
    progress = _progress(request, records)
    batch = (progress and progress.first_step) or request.batch
    while batch is not None:
        batches.insert(0, batch)
        batch = batch.retry_of
    ran = [batch for batch in batches if 0 <= batch.started_ns <= end_ns]
    # Where spans overlap, the earlier in this list is the more exact reason.
    spans = [*_own_waits(request, records, end_ns), *_batch_waits(batches, end_ns)]
    left_ns = batches[0].formed_ns if batches else end_ns
    for reason, since, until in _queue_waits(registry, request.queue, records, end_ns):
        spans.append((reason, max(since, request.queued_ns), min(until, left_ns)))
    spans.append(("event_loop", request.arrived_ns, left_ns))

    def seconds(at_ns: int) -> float:
        return (at_ns - request.arrived_ns) / 1e9

    outcome = "running" if ran else "waiting"
    if ended:
        outcome = {None: "succeeded", "Cancelled": "cancelled"}.get(request.failure, "failed")
    return Explanation(
        id=request.id,
        model=request.queue.rpartition("/load ")[0].rpartition("/")[0],
        outcome=outcome,
        failure=request.failure if outcome == "failed" else None,
        seconds=seconds(end_ns),
        priority=request.level,
        waits=tuple(
            Wait(reason=reason, start=seconds(since), seconds=(until - since) / 1e9)
            for reason, since, until in _flatten(spans, request.arrived_ns, end_ns)
        ),
        batches=tuple(
            Run(
                reason=batch.reason,
                start=seconds(batch.started_ns),
                seconds=(_stopped_ns(batch, end_ns) - batch.started_ns) / 1e9,
                requests=batch.requests,
                rows=batch.rows,
                instance=batch.instance,
                left_waiting=batch.left_waiting,
                failure=batch.failure,
            )
            for batch in ran
        ),
        generation=copy(progress),
    )


def _progress(request: Request, records: list[Struct]) -> Progress | None:
    if isinstance(request.payload, Generation):
        return request.payload.progress
    found = (r for r in records if isinstance(r, Progress) and r.request == request.number)
    return next(found, None)


def _own_waits(request: Request, records: list[Struct], end_ns: int) -> list[Span]:
    holds = [r for r in records if isinstance(r, Held) and r.request == request.number]
    if holds and holds[-1].reason == "iterating" and request.batch is not None:
        end_ns = request.batch.formed_ns
    ends = [hold.at_ns for hold in holds[1:]] + [end_ns]
    return [(hold.reason, hold.at_ns, until) for hold, until in zip(holds, ends) if hold.reason]


def _batch_waits(batches: list[BatchRecord], end_ns: int) -> list[Span]:
    spans: list[Span] = []
    for batch in batches:
        started_ns = batch.started_ns if batch.started_ns >= 0 else end_ns
        if batch.retry_of is not None:
            spans.append(("isolation", batch.retry_of.computed_ns, started_ns))
        else:
            spans.append(
                ("instance_busy" if batch.staged else "handoff", batch.formed_ns, started_ns)
            )
    return spans


def _queue_waits(registry: Registry, queue: str, records: list[Struct], end_ns: int) -> list[Span]:
    spans = [
        (r.reason, r.since_ns, r.until_ns)
        for r in records
        if isinstance(r, Waited) and r.queue == queue
    ]
    for shell in registry.all_shells():
        for batcher in (b for scheduler in shell.schedulers for b in scheduler.batchers):
            if batcher.name == queue and batcher.waiting is not None:
                spans.append((*batcher.waiting, end_ns))
    return spans


def _flatten(spans: list[Span], start_ns: int, end_ns: int) -> list[Span]:
    """One reason for each moment, with neighbours of the same reason joined."""
    spans = [(why, max(a, start_ns), min(b, end_ns)) for why, a, b in spans]
    spans = [span for span in spans if span[1] < span[2]]
    flat: list[Span] = []
    for since, until in pairwise(sorted({edge for span in spans for edge in span[1:]})):
        reason = next((why for why, a, b in spans if a <= since and until <= b), None)
        if reason and flat and flat[-1][0] == reason and flat[-1][2] == since:
            flat[-1] = reason, flat[-1][1], until
        elif reason:
            flat.append((reason, since, until))
    return flat


def _stopped_ns(batch: BatchRecord, end_ns: int) -> int:
    over = batch.split_ns if batch.failure is None else batch.computed_ns
    return over if over >= 0 else end_ns


def _wait_line(wait: Wait) -> str:
    return f"Waited {_time(wait.seconds)} {_WAIT_WORDS[wait.reason]}."  # type: ignore[index]


def _run_line(run: Run) -> str:
    queued = f"{run.left_waiting} more" if run.left_waiting else "nothing else"
    return (
        f"Ran {_time(run.seconds)} on instance {run.instance} in a batch of {run.requests}"
        + (f" ({run.rows} rows)" if run.rows != run.requests else "")
        + f", which left because {_DISPATCH_WORDS[run.reason]}"  # type: ignore[index]
        + ("" if run.reason == "isolation" else f", with {queued} queued")
        + (f", and failed ({run.failure})." if run.failure else ".")
    )


def _generation_line(made: Progress) -> str:
    return (
        f"Made {made.new_tokens} tokens in {made.steps} steps, from a prompt of "
        f"{made.prompt_tokens} ({made.cached_tokens} found in the cache). "
        f"Pre-emptions: {made.preemptions}."
    )


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
