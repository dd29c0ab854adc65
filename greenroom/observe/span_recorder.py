"""A span for each request, and one for each batch, linked both ways. Spans hold no payloads."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, Self

from msgspec import Struct
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, StatusCode, TracerProvider

from greenroom_actors.core.job import Job
from greenroom_actors.core.records import BatchRecord, Progress
from greenroom_actors.core.request import Options, Request
from greenroom_actors.endpoint.recorder import Recorder, observers
from greenroom_runtime.supervisor import Supervisor

Arguments = ParamSpec("Arguments")

_MAX_LEFT_EARLY = 4096
_STAGES = "queue", "collect", "compute", "split"

log = logging.getLogger("greenroom")


class _Followed(Struct):
    span: Span
    epoch_ns: int  # The wall clock, less the engine's.
    linked: bool = False
    progress: Progress | None = None


def _harmless(method: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """A sampler or a span processor is user code, and must not fail a request."""

    @wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception:
            log.exception("Recording a span failed")

    return call


class SpanRecorder:
    """What `record_spans` returns. Only `close` and its `with` block are public."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("greenroom", tracer_provider=provider)
        self._open: dict[tuple[Supervisor, int], _Followed] = {}  # By the request's number.
        # Those that ended before their batch did, which will link to them.
        self._left_early: OrderedDict[Request, _Followed] = OrderedDict()

    def close(self) -> None:
        """Stop recording. The spans of requests that are still live end now."""
        if self in observers:
            observers.remove(self)
        while self._open:
            span = self._open.popitem()[1].span
            span.set_attribute("greenroom.outcome", "unfinished")
            span.end()
        self._left_early.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_harmless
    def admitted(self, recorder: Recorder, request: Request) -> None:
        epoch_ns = time.time_ns() - request.arrived_ns
        span = self._start(recorder, request.options, request.arrived_ns + epoch_ns)
        if span.is_recording():
            span.set_attributes(
                {"greenroom.request.id": str(request.id), "greenroom.rows": request.spec.rows}
            )
            self._open[recorder.supervisor, request.number] = _Followed(span, epoch_ns)

    @_harmless
    def refused(self, recorder: Recorder, options: Options | None, failure: str) -> None:
        span = self._start(recorder, options, None)
        span.set_attribute("greenroom.outcome", "refused")
        if options is not None and options.request_id is not None:
            span.set_attribute("greenroom.request.id", str(options.request_id))
        _mark_failed(span, failure)
        span.end()

    @_harmless
    def ran(self, recorder: Recorder, job: Job) -> None:
        batch, members = job.record, []
        for request in job.requests:
            followed = self._open.get((recorder.supervisor, request.number))
            followed = followed or self._left_early.pop(request, None)
            # A generation would otherwise have a span for every token.
            if followed and (not followed.linked or batch.retry_of or batch.failure):
                followed.linked = True
                followed.progress = request.progress
                members.append(followed)
        if members:
            self._record_batch(recorder, batch, members)

    def ended(self, recorder: Recorder, requests: Sequence[Request]) -> None:
        for request in requests:
            if followed := self._open.pop((recorder.supervisor, request.number), None):
                self._end(request, followed)

    def _start(self, recorder: Recorder, options: Options | None, at_ns: int | None) -> Span:
        attributes = _model(recorder)
        if options is not None and options.priority:
            attributes["greenroom.priority"] = options.priority
        if options is not None and options.sequence_id is not None:
            attributes["greenroom.sequence.id"] = str(options.sequence_id)
        context = None
        if options is not None and options.parent:  # An ensemble's step, made by the engine.
            if (outer := self._open.get((recorder.supervisor, options.parent))) is None:
                return trace.INVALID_SPAN
            context = trace.set_span_in_context(outer.span, Context())
        name = f"infer {recorder.model_name}"
        return self._tracer.start_span(name, context, attributes=attributes, start_time=at_ns)

    def _record_batch(
        self, recorder: Recorder, batch: BatchRecord, members: list[_Followed]
    ) -> None:
        # As the child of a sampled request it is sampled too, which a root would seldom be.
        parent, epoch_ns = members[0].span, members[0].epoch_ns
        span = self._tracer.start_span(
            f"batch {recorder.model_name}",
            context=trace.set_span_in_context(parent, Context()),
            links=[Link(member.span.get_span_context()) for member in members],
            attributes=_model(recorder) | _batch(batch),
            start_time=max(batch.started_ns, batch.formed_ns) + epoch_ns,
        )
        if batch.failure:
            _mark_failed(span, batch.failure)
        ended_ns = batch.split_ns if batch.split_ns >= 0 else recorder.supervisor.clock.now()
        span.end(ended_ns + epoch_ns)
        for member in members:
            if member.span.is_recording():
                member.span.add_link(span.get_span_context())

    @_harmless
    def _end(self, request: Request, followed: _Followed) -> None:
        span, failure = followed.span, request.failure
        outcome = {None: "succeeded", "Cancelled": "cancelled"}.get(failure, "failed")
        attributes: dict[str, Any] = {"greenroom.outcome": outcome}
        if failure and outcome == "failed":
            _mark_failed(span, failure)
        marks = [request.arrived_ns, *request.marks_ns()]
        if failure:  # Its batch may not have begun, or not have ended.
            began = request.batch is None or request.batch.started_ns >= 0 or request.first_batch
            marks = [request.arrived_ns, marks[1] if began else request.ended_ns]
        if request.batch is not None:
            attributes |= _batch(request.first_batch or request.batch)
            if not followed.linked:
                self._left_early[request] = followed
                if len(self._left_early) > _MAX_LEFT_EARLY:
                    self._left_early.popitem(last=False)
        for stage, began_ns, ended_ns in zip(_STAGES, marks, marks[1:]):
            attributes[f"greenroom.{stage}_seconds"] = (ended_ns - began_ns) / 1e9
        if progress := followed.progress:
            attributes["gen_ai.usage.input_tokens"] = progress.prompt_tokens
            attributes["gen_ai.usage.output_tokens"] = progress.new_tokens
        span.set_attributes(attributes)
        span.end(request.ended_ns + followed.epoch_ns)


def _model(recorder: Recorder) -> dict[str, Any]:
    return {
        "greenroom.model.name": recorder.model_name,
        "greenroom.model.version": recorder.version,
    }


def _batch(batch: BatchRecord) -> dict[str, Any]:
    return {
        "greenroom.batch.requests": batch.requests,
        "greenroom.batch.rows": batch.rows,
        "greenroom.batch.reason": batch.reason,
        "greenroom.batch.instance": batch.instance,
    }


def _mark_failed(span: Span, failure: str) -> None:
    span.set_attribute("error.type", failure.partition(" ")[0])
    span.set_status(StatusCode.ERROR, failure)
