"""Actors, clocks, the trace, tensors and memory pools. Knows nothing of models. Private.

An `actor` handles its mailbox on the event loop. The engine's `supervisor` restarts one that
crashes, and holds the `clock` and the `trace` that all of them share. The clock's alarms are made
of `timers`. Work that must not hold the loop goes to `threads` or `processes`, and `tensors` has
the data that goes with it.
"""
