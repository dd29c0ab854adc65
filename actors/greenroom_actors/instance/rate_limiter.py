"""Named resources that the instances of all an engine's models take turns to hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import assert_never

from msgspec import Struct

from greenroom_actors.config import RateLimiter
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.actor import Actor
from greenroom_runtime.supervisor import Supervisor

Resource = tuple[str, str | None]  # A name and its device, or None for a global one.


class Permit(Struct, eq=False):
    """One instance's need, and whether it is met now."""

    needs: dict[Resource, int]
    priority: int
    wanted: bool = False
    held: bool = False
    turns: int = 0  # Grows by `priority` with each grant, and the lowest goes next.
    on_grant: Callable[[], None] | None = None


class Shares:
    """The policy: who holds what, and who is next."""

    def __init__(self, totals: Mapping[str, int]) -> None:
        self._given = dict(totals)
        self._permits: list[Permit] = []
        self._waiting: list[Permit] = []
        self._holding: set[Permit] = set()
        self._totals: dict[Resource, int] = {}
        self._turn = 0

    def join(self, permit: Permit) -> None:
        for (name, device), count in permit.needs.items():
            if count > self._given.get(name, count):
                raise ConfigError(
                    f"An instance needs {count} of resource {name!r}, but the engine has "
                    f"{self._given[name]}. Lower the need, or raise Engine(resources=...)."
                )
            if any(
                name == other and (device is None) != (at is None) for other, at in self._totals
            ):
                raise ConfigError(
                    f"Resource {name!r} is global for one instance and per device for another. "
                    "Make it the same for all."
                )
        self._permits.append(permit)
        self._count_totals()

    def leave(self, permit: Permit) -> None:
        self.release(permit)
        self._permits.remove(permit)
        if permit in self._waiting:
            self._waiting.remove(permit)
        self._count_totals()

    def want(self, permit: Permit) -> None:
        permit.turns = max(permit.turns, self._turn)  # Idle time earns no run of turns.
        self._waiting.append(permit)

    def release(self, permit: Permit) -> None:
        self._holding.discard(permit)

    def grant(self) -> list[Permit]:
        free = Counter(self._totals)
        for permit in self._holding:
            free.subtract(permit.needs)
        granted = []
        for permit in sorted(self._waiting, key=lambda permit: permit.turns + permit.priority):
            if all(free[resource] >= count for resource, count in permit.needs.items()):
                self._waiting.remove(permit)
                self._holding.add(permit)
                self._turn = min([permit.turns, *(other.turns for other in self._waiting)])
                permit.turns += permit.priority
                granted.append(permit)
            # One that must wait keeps its share, or small needs would starve a large one.
            free.subtract(permit.needs)
        return granted

    def _count_totals(self) -> None:
        # As in Triton, a resource with no stated total has as much as its largest user needs.
        self._totals = {}
        for permit in self._permits:
            for resource, count in permit.needs.items():
                largest = max(count, self._totals.get(resource, 0))
                self._totals[resource] = self._given.get(resource[0], largest)


class Want(Struct, frozen=True):
    permit: Permit


class Release(Struct, frozen=True):
    permit: Permit


class Leave(Struct, frozen=True):
    permit: Permit


class Limiter(Actor[Want | Release | Leave]):
    def __init__(self, supervisor: Supervisor, totals: Mapping[str, int]) -> None:
        super().__init__("rate limiter", supervisor)
        self._shares = Shares(totals)

    def join(self, config: RateLimiter, device: str) -> Permit | None:
        """A permit for an instance, or None if it needs nothing. Raises ConfigError."""
        needs: dict[Resource, int] = {(name, device): n for name, n in config.resources.items()}
        needs |= {(name, None): count for name, count in config.global_resources.items()}
        if not (needs := {resource: count for resource, count in needs.items() if count}):
            return None
        permit = Permit(needs, config.priority)
        self._shares.join(permit)
        self.wake()
        return permit

    def want(self, permit: Permit, on_grant: Callable[[], None]) -> None:
        if not permit.wanted:
            permit.wanted, permit.on_grant = True, on_grant
            self.send(Want(permit))

    def release(self, permit: Permit) -> None:
        if permit.held:
            permit.held = False
            self.send(Release(permit))

    def leave(self, permit: Permit) -> None:
        self.send(Leave(permit))

    def receive(self, message: Want | Release | Leave) -> None:
        match message:
            case Want(permit):
                self._shares.want(permit)
            case Release(permit):
                self._shares.release(permit)
            case Leave(permit):
                self._shares.leave(permit)
            case _:
                assert_never(message)

    def settle(self) -> None:
        for permit in self._shares.grant():
            permit.wanted, permit.held = False, True
            if permit.on_grant is not None:
                permit.on_grant()

    def give_up(self, error: Exception) -> None:
        self.supervisor.stop()  # Every limited model would wait for ever.
