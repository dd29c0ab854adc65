"""Turning OpenTelemetry spans on and off, and joining the trace of a remote caller."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from greenroom_actors.core.errors import ConfigError
from greenroom_actors.endpoint.recorder import observers
from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from greenroom.observe.span_recorder import SpanRecorder

Headers = Callable[[], Iterable[Any] | None]

_NOTHING_TO_JOIN = nullcontext()


def record_spans(tracer_provider: TracerProvider | None = None) -> SpanRecorder:
    """Give every request in this process a span, under the span that is current when it is made.

    It goes on until the result's `close()`, or the end of a `with` block on it, or another call.
    The provider is by default the global one. Needs the `otel` extra.
    """
    require("opentelemetry.trace", extra="otel", needed_for="Recording spans")
    from greenroom.observe.span_recorder import SpanRecorder

    if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
        raise ConfigError(
            f"record_spans takes a TracerProvider, or nothing for the global one, not a "
            f"{type(tracer_provider).__name__}."
        )
    recorder = SpanRecorder(tracer_provider)
    for earlier in [each for each in observers if isinstance(each, SpanRecorder)]:
        earlier.close()
    observers.append(recorder)
    return recorder


class Instrumentor:
    """What `opentelemetry-instrument` finds among the entry points."""

    def instrument(self, tracer_provider: TracerProvider | None = None, **_: object) -> None:
        record_spans(tracer_provider)


def joining(headers: Headers) -> AbstractContextManager[None]:
    """Make the trace in a call's (name, value) pairs current, if spans are being recorded."""
    return _joining(headers) if observers else _NOTHING_TO_JOIN


@contextmanager
def _joining(headers: Headers) -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    if trace.get_current_span().get_span_context().is_valid:  # The server is instrumented.
        yield
        return
    carrier: dict[str, list[str]] = {}
    for name, value in headers() or ():
        carrier.setdefault(_text(name).lower(), []).append(_text(value))
    token = context.attach(propagate.extract(carrier))
    try:
        yield
    finally:
        context.detach(token)


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")
