"""Statistics, explanations, saved traces, Prometheus metrics and OpenTelemetry spans."""
