"""Traces as plain data: taken from an engine, saved, and opened again."""

from greenroom._registry import Registry
from greenroom.tracefile.files import TraceFileError, load, save
from greenroom.tracefile.flatten import flatten
from greenroom.tracefile.format import SavedTrace
from greenroom.tracefile.moment import TRACE_OFF, look
from greenroom_actors.errors import ConfigError

__all__ = ["SavedTrace", "TraceFileError", "capture", "load", "save"]


def capture(registry: Registry) -> SavedTrace:
    """Call it on the engine's loop."""
    if not registry.supervisor.trace.capacity:
        raise ConfigError(TRACE_OFF)
    return flatten(look(registry))
