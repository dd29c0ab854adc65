"""Statistics, explanations, saved traces, Prometheus metrics and OpenTelemetry spans.

The actors only count and record; these modules read that when asked. `stats` and `statistics` give
a model's totals, `families` turns them into metrics, and `prometheus` serves those, with quantiles
from `recent`.

`tracefile` takes a snapshot of the trace, and saves or opens it. `explain` finds one request's
waits in it, and tells them in `words`. Only spans are made as requests pass: `spans` turns the
`span_recorder` on and off.
"""
