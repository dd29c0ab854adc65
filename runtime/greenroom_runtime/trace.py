"""The ring buffer that every actor records into."""

from collections import deque
from collections.abc import Callable
from itertools import islice

from msgspec import Struct


class Trace:
    """The latest `capacity` records, oldest first. A record never holds a payload."""

    def __init__(self, capacity: int) -> None:
        self._ring: deque[Struct] = deque(maxlen=capacity)
        self.capacity = capacity
        self.record: Callable[[Struct], None] = self._ring.append

    def records(self, at_most: int | None = None) -> list[Struct]:
        if at_most is None or at_most >= len(self._ring):
            return list(self._ring)
        return list(islice(reversed(self._ring), at_most))[::-1]


class ActorCrashed(Struct, frozen=True):
    actor: str
    at_ns: int
    error: str
    restarted: bool
