"""The deadlines of live requests, soonest first."""

from heapq import heapify, heappop, heappush

from greenroom_actors.core.request import Request

_LEAST_TO_COMPACT = 1024


class Deadlines:
    """A heap whose entries lapse when their request's `deadline_ns` changes."""

    def __init__(self) -> None:
        self.heap: list[tuple[int, int, Request]] = []
        self._pushes = 0
        self._compact_at = _LEAST_TO_COMPACT

    def add(self, request: Request, at_ns: int) -> None:
        request.deadline_ns = at_ns
        self._pushes += 1
        heappush(self.heap, (at_ns, self._pushes, request))
        if len(self.heap) >= self._compact_at:
            self.heap[:] = [entry for entry in self.heap if entry[2].deadline_ns == entry[0]]
            heapify(self.heap)
            self._compact_at = max(2 * len(self.heap), _LEAST_TO_COMPACT)

    def soonest(self) -> int | None:
        """Afterwards, that deadline's entry is first in the heap."""
        heap = self.heap
        while heap and heap[0][2].deadline_ns != heap[0][0]:
            heappop(heap)
        return heap[0][0] if heap else None
