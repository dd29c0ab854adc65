"""Which sequence holds which slot, and which wait for one. Pure bookkeeping."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from itertools import takewhile
from typing import Generic, TypeVar

Place = TypeVar("Place", bound=Hashable)
Holder = TypeVar("Holder", bound=Hashable)


class _Row(Generic[Holder]):
    """One instance's slots. Those past `len(owners) + len(freed)` have never been used."""

    def __init__(self, *, takes_more: bool = True) -> None:
        self.owners: dict[int, Holder] = {}
        self.freed: list[int] = []
        self.open = takes_more

    @property
    def lowest_free(self) -> int:
        return self.freed[0] if self.freed else len(self.owners)


class Slots(Generic[Place, Holder]):
    def __init__(self, per_place: int) -> None:
        self.per_place = per_place
        self.backlog: OrderedDict[Holder, None] = OrderedDict()
        self._rows: dict[Place, _Row[Holder]] = {}

    def set_place(self, place: Place, *, takes_more: bool) -> None:
        self._rows.setdefault(place, _Row()).open = takes_more

    def remove_place(self, place: Place) -> None:
        row = self._rows.pop(place, _Row())
        assert not row.owners, "a place was removed with slots in use"

    def clear(self) -> None:
        self.backlog.clear()
        self._rows = {place: _Row(takes_more=False) for place in self._rows}

    def holders(self, place: Place) -> list[Holder]:
        return list(self._rows[place].owners.values())

    def in_use(self, place: Place) -> int:
        return len(self._rows[place].owners)

    def join_backlog(self, holder: Holder, arrival: Callable[[Holder], int]) -> None:
        """In order of arrival, which is last unless it has waited for something else first."""
        own = arrival(holder)
        later = list(takewhile(lambda other: arrival(other) > own, reversed(self.backlog)))
        self.backlog[holder] = None
        for other in reversed(later):
            self.backlog.move_to_end(other)

    def best_place(self) -> Place | None:
        """The place with the lowest-numbered free slot, which spreads holders over places."""
        best, lowest = None, self.per_place
        for place, row in self._rows.items():
            if row.open and row.lowest_free < lowest:
                best, lowest = place, row.lowest_free
        return best

    def take(self, place: Place, holder: Holder) -> int:
        row = self._rows[place]
        slot = heappop(row.freed) if row.freed else len(row.owners)
        assert slot < self.per_place and slot not in row.owners, f"slot {slot} is not free"
        row.owners[slot] = holder
        return slot

    def free(self, place: Place, slot: int, holder: Holder) -> None:
        row = self._rows[place]
        owner = row.owners.pop(slot)
        assert owner is holder, f"slot {slot} had another owner"
        heappush(row.freed, slot)
