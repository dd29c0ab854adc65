"""Actors, clocks, the trace, tensors and memory pools. Knows nothing of models. Private."""
