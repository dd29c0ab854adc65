"""Statistics, Prometheus metrics and OpenTelemetry spans."""
