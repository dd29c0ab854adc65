"""The ring buffer that every actor records into."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct


class Trace:
    """The latest `capacity` records, oldest first. A record never holds a payload."""

    def __init__(self, capacity: int) -> None:
        self._ring: deque[Struct] = deque(maxlen=capacity)
        self.capacity = capacity
        self.record: Callable[[Struct], None] = self._ring.append

    def records(self) -> list[Struct]:
        return list(self._ring)


class ActorCrashed(Struct, frozen=True):
    actor: str
    at_ns: int
    error: str
    restarted: bool
