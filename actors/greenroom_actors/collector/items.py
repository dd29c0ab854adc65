"""Batches of plain objects, for `@batched` functions."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.config.checks import is_seconds
from greenroom_actors.core.errors import InvalidRequest, ModelError, WrongReturn, blame
from greenroom_actors.core.job import Job
from greenroom_actors.core.request import InputSpec, Options

_MAX_SPECS = 4096
MAX_RESULTS = 2**24  # An endless iterator must not take all memory.

ITEM = InputSpec()


class ItemValidator:
    def __init__(self, cost: Callable[[Any], float] | None) -> None:
        self.pads = cost is not None
        self._cost = cost
        self._specs: dict[float, InputSpec] = {}

    def check(self, inputs: Any, options: Options | None) -> tuple[Any, InputSpec]:
        if self._cost is None:
            return inputs, ITEM
        try:
            cost = self._cost(inputs)
        except BaseException as raised:
            raise blame("The cost function", raised)  # noqa: B904 - blame sets the cause
        if not (type(cost) is int and cost >= 0) and not is_seconds(cost):
            raise ModelError(f"The cost function must return a number, 0 or more, not {cost!r}.")
        if (spec := self._specs.get(cost)) is None:
            if len(self._specs) >= _MAX_SPECS:
                self._specs.clear()
            spec = self._specs[cost] = InputSpec(extent=(float(cost),), cost=float(cost))
        return inputs, spec


ANY_ITEM = ItemValidator(None)


class ItemCollector(Collector):
    def __init__(self, name: str) -> None:
        self._culprit = f"Model {name!r}, for one item,"

    def collect(self, job: Job) -> Collected:
        return Collected(job.payloads.copy())  # The function may change its list.

    def split(
        self, job: Job, collected: Collected, returned: Any, partial: bool
    ) -> tuple[list[Any], bool]:
        if type(returned) is not list and (
            isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable)
        ):
            raise WrongReturn(
                f"returned a {type(returned).__name__}. Return a list, with a result for each item."
            )
        results = returned.copy() if type(returned) is list else list(islice(returned, MAX_RESULTS))
        if len(results) != len(job.requests):
            raise WrongReturn(
                f"returned {len(results)} results for {len(job.requests)} items. Return one result "
                "for each item, in order."
            )
        for kind in set(map(type, results)):
            if issubclass(kind, BaseException):
                return [self._checked(result) for result in results], False
        return results, True

    def _checked(self, result: object) -> object:
        if isinstance(result, InvalidRequest) or not isinstance(result, BaseException):
            return result
        return blame(self._culprit, result)
