"""The queue of a dynamic batcher: by priority level, then by arrival."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Collection, Iterator
from heapq import merge
from itertools import chain

from greenroom_actors.core.request import Request

Fifo = OrderedDict[Request, None]


class Level:
    def __init__(self) -> None:
        self.fresh: Fifo = OrderedDict()
        self.delayed: Fifo = OrderedDict()  # Past a timeout whose action is DELAY.

    def __len__(self) -> int:
        return len(self.fresh) + len(self.delayed)

    def __iter__(self) -> Iterator[Request]:
        return chain(self.fresh, self.delayed) if self.delayed else iter(self.fresh)


class RequestQueue:
    """No operation depends on how many requests wait, only on how many levels are in use.

    With `aging_ns`, a request counts as one level higher for each such interval it has waited.
    """

    def __init__(self, aging_ns: int = 0) -> None:
        self.count = 0
        self._aging_ns = aging_ns
        self._levels: dict[int, Level] = {}
        self._numbers: list[int] = []

    @property
    def in_arrival_order(self) -> bool:
        return len(self._numbers) == 1 and not self._levels[self._numbers[0]].delayed

    @property
    def view(self) -> Collection[Request]:
        """The queue itself, or something that counts and iterates like it, only faster."""
        return self

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Request]:
        if len(self._numbers) == 1:
            return iter(self._levels[self._numbers[0]])
        levels = map(self._levels.__getitem__, self._numbers)
        if self._aging_ns:
            return merge(*levels, key=lambda r: r.queued_ns + r.level * self._aging_ns)
        return chain.from_iterable(levels)

    def __contains__(self, request: object) -> bool:
        return any(request in lv.fresh or request in lv.delayed for lv in self._levels.values())

    def count_at(self, level: int) -> int:
        return len(self._levels.get(level, ()))

    def fresh_lines(self) -> dict[int, Fifo]:
        """For each level that has any, the requests that have not been delayed, oldest first."""
        return {number: level.fresh for number, level in self._levels.items() if level.fresh}

    def is_fresh(self, request: Request) -> bool:
        """It must be queued."""
        return request in self._levels[request.level].fresh

    def add(self, request: Request) -> None:
        try:
            self._levels[request.level].fresh[request] = None
        except KeyError:
            self._prune()
            self._levels[request.level] = level = Level()
            insort(self._numbers, request.level)
            level.fresh[request] = None
        self.count += 1

    def remove(self, request: Request) -> bool:
        if (level := self._levels.get(request.level)) is None:
            return False
        for line in level.fresh, level.delayed:
            if request in line:
                del line[request]
                self.count -= 1
                return True
        return False

    def remove_all(self, requests: list[Request]) -> None:
        """They must all be queued."""
        if not self.in_arrival_order:
            for request in requests:
                self.remove(request)
            self._prune()
            return
        fresh = self._levels[self._numbers[0]].fresh
        self.count -= len(requests)
        if not self.count:
            fresh.clear()
            return
        for request in requests:
            del fresh[request]

    def delay(self, request: Request) -> bool:
        """Move a request behind the others of its level. Says whether it was there."""
        if (level := self._levels.get(request.level)) is None or request not in level.fresh:
            return False
        del level.fresh[request]
        level.delayed[request] = None
        return True

    def _prune(self) -> None:
        self._levels = {number: level for number, level in self._levels.items() if level}
        self._numbers = [number for number in self._numbers if number in self._levels]


class PlainQueue(RequestQueue):
    """For requests that all have level 0, and are never delayed. Adding one runs no Python."""

    in_arrival_order = True

    def __init__(self) -> None:
        self._levels, self._numbers = {0: Level()}, [0]
        self._line = line = self._levels[0].fresh
        self.add = line.setdefault  # type: ignore[method-assign, assignment]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self._line)

    @property
    def view(self) -> Collection[Request]:
        return self._line

    def __iter__(self) -> Iterator[Request]:
        return iter(self._line)

    def remove(self, request: Request) -> bool:
        return self._line.pop(request, False) is None

    def remove_all(self, requests: list[Request]) -> None:
        line = self._line
        if len(requests) == len(line):
            line.clear()
        else:
            for request in requests:
                del line[request]
