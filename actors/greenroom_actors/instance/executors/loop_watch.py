"""Notices an `async def` model that holds the event loop."""

import types
from collections.abc import Awaitable, Generator
from time import perf_counter_ns
from typing import Any, TypeVar

from greenroom_actors.core.records import BatchRecord

T = TypeVar("T")

_WORTH_TIMING_NS = 2_000_000


class LoopWatch:
    """One for each instance. It times only a model whose last batch was slow enough to matter."""

    def __init__(self) -> None:
        self._last: BatchRecord | None = None

    def __call__(self, work: Awaitable[T], record: BatchRecord) -> Awaitable[T]:
        last, self._last = self._last, record
        if last is not None and 0 <= last.computed_ns - last.collected_ns < _WORTH_TIMING_NS:
            return work
        return _timed(work, record)


@types.coroutine
def _timed(work: Awaitable[T], record: BatchRecord) -> Generator[Any, Any, T]:
    """What `await work` does, with a clock around each stretch between suspensions."""
    steps: Any = work if isinstance(work, types.GeneratorType) else work.__await__()
    resume, value = steps.send, None
    while True:
        began_ns = perf_counter_ns()
        try:
            suspension = resume(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            value = None
            record.held_loop_ns = max(record.held_loop_ns, perf_counter_ns() - began_ns)
        try:
            resume, value = steps.send, (yield suspension)
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as raised:
            resume, value = steps.throw, raised
