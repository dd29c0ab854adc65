"""Named resources that the instances of all an engine's models take turns to hold."""

from collections import Counter
from collections.abc import Mapping
from typing import assert_never

from greenroom_actors.config import RateLimiter
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.core.placement import Permit, Resource
from greenroom_actors.messages import Acquire, Granted, Join, Leave, LimiterMessage, Release
from greenroom_runtime.actor import Actor, Address
from greenroom_runtime.supervisor import Supervisor


class ResourcePolicy:
    """Who holds what, and who is next."""

    def __init__(self, totals: Mapping[str, int]) -> None:
        self.holding: set[Permit] = set()
        self._given = dict(totals)
        # Each grows by its permit's priority with each grant, and the lowest goes next.
        self._turns: dict[Permit, int] = {}
        self._waiting: dict[Permit, None] = {}
        self._totals: dict[Resource, int] = {}
        self._turn = 0

    def check(self, permit: Permit) -> None:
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

    def join(self, permit: Permit) -> None:
        self._turns.setdefault(permit, 0)
        self._count_totals()

    def leave(self, permit: Permit) -> None:
        self.release(permit)
        self._turns.pop(permit, None)
        self._count_totals()

    def want(self, permit: Permit) -> None:
        if permit in self._turns:
            self._turns[permit] = max(self._turns[permit], self._turn)  # Idle time earns no turns.
            self._waiting[permit] = None

    def release(self, permit: Permit) -> None:
        self.holding.discard(permit)
        self._waiting.pop(permit, None)

    def grant(self) -> list[Permit]:
        free, turns = Counter(self._totals), self._turns
        for permit in self.holding:
            free.subtract(permit.needs)
        granted = []
        for permit in sorted(self._waiting, key=lambda permit: turns[permit] + permit.priority):
            if all(free[resource] >= count for resource, count in permit.needs.items()):
                self._turn = min(map(turns.__getitem__, self._waiting))
                del self._waiting[permit]
                self.holding.add(permit)
                turns[permit] += permit.priority
                granted.append(permit)
            # One that must wait keeps its share, or small needs would starve a large one.
            free.subtract(permit.needs)
        return granted

    def _count_totals(self) -> None:
        # As in Triton, a resource with no stated total has as much as its largest user needs.
        self._totals = {}
        for permit in self._turns:
            for resource, count in permit.needs.items():
                largest = max(count, self._totals.get(resource, 0))
                self._totals[resource] = self._given.get(resource[0], largest)


class Limiter(Actor[LimiterMessage]):
    kind = "Limiter"

    def __init__(self, supervisor: Supervisor, totals: Mapping[str, int]) -> None:
        self._policy = ResourcePolicy(totals)
        self._asking: dict[Permit, Address[Granted]] = {}
        self._stop_engine = supervisor.stop
        super().__init__("rate limiter", supervisor)

    def permit_for(self, config: RateLimiter, device: str) -> Permit | None:
        needs: dict[Resource, int] = {(name, device): n for name, n in config.resources.items()}
        needs |= {(name, None): count for name, count in config.global_resources.items()}
        if not (needs := {resource: count for resource, count in needs.items() if count}):
            return None
        self._policy.check(permit := Permit(needs, config.priority))
        return permit

    def receive(self, message: LimiterMessage) -> None:
        match message:
            case Join(permit):
                self._policy.join(permit)
            case Acquire(permit, sender):
                self._asking[permit] = sender
                self._policy.want(permit)
            case Release(permit):
                self._asking.pop(permit, None)
                self._policy.release(permit)
            case Leave(permit):
                self._asking.pop(permit, None)
                self._policy.leave(permit)
            case _:
                assert_never(message)

    def after_messages(self) -> None:
        for permit in self._policy.grant():
            self._asking.pop(permit).send(Granted(permit))

    def restart(self, error: BaseException) -> None:
        """A grant that was never sent is taken back, and asked for again."""
        for permit in self._asking:
            self._policy.release(permit)
            self._policy.want(permit)

    def give_up(self, why: str) -> None:
        self._stop_engine()  # Every limited model would wait for ever.
