"""Traces as plain data: taken from an engine, saved, and opened again.

`snapshot` looks at a live engine, with its totals from `gauges`. `flatten` turns that into the data
of `format`, which `files` writes and reads. `revive` makes a snapshot of it again, and `perfetto`
exports it for other viewers.
"""

from greenroom.observe.tracefile.files import TraceFileError, load, save
from greenroom.observe.tracefile.flatten import flatten
from greenroom.observe.tracefile.format import SavedTrace
from greenroom.observe.tracefile.snapshot import TRACE_OFF, look
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.registry import Registry

__all__ = ["SavedTrace", "TraceFileError", "capture", "load", "save"]


def capture(registry: Registry) -> SavedTrace:
    """Call it on the engine's loop."""
    if not registry.supervisor.trace.capacity:
        raise ConfigError(TRACE_OFF)
    return flatten(look(registry))
