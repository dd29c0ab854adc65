"""Batches for `@batched` functions: plain objects in, and results that own their memory."""

import array
import sys
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from itertools import islice
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.config import Warmup
from greenroom_actors.config.checks import is_seconds
from greenroom_actors.core.errors import InvalidRequest, ModelError, WrongReturn, blame
from greenroom_actors.core.job import Job
from greenroom_actors.core.request import InputSpec, Options

_MAX_SPECS = 4096
MAX_RESULTS = 2**24  # An endless iterator must not take all memory.

ITEM = InputSpec()

_MAX_DEPTH = 32  # Of the containers in one result.
_SCALARS = frozenset(
    {NoneType, bool, int, float, complex, str, bytes, *np.sctypeDict.values()}
    - {np.void, np.object_}  # A structured scalar is a view of its array.
)
_RECORD_MARKS = "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__"


class ItemWarmup(Warmup):
    """Its `inputs` is one item, of any type."""

    def __post_init__(self) -> None:
        return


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
        if type(returned) is list:
            if len(returned) == len(job.requests) and _SCALARS.issuperset(map(type, returned)):
                return returned.copy(), True
        elif isinstance(returned, str | bytes | Mapping | set) or not isinstance(
            returned, Iterable
        ):
            raise WrongReturn(
                f"returned a {type(returned).__name__}. Return a list, with a result for each item."
            )
        results = _owned_results(returned)
        if len(results) != len(job.requests):
            raise WrongReturn(
                f"returned {len(results)} results for {len(job.requests)} items. Return one result "
                "for each item, in order."
            )
        if any(issubclass(kind, BaseException) for kind in set(map(type, results))):
            return [self._checked(result) for result in results], False
        return results, True

    def _checked(self, result: object) -> object:
        if isinstance(result, InvalidRequest) or not isinstance(result, BaseException):
            return result
        return blame(self._culprit, result)


def _owned_results(returned: Iterable[Any]) -> list[Any]:
    """Copies, since the function may write its next batch into the same buffers."""
    if type(returned) is np.ndarray and returned.ndim > 1 and not returned.dtype.hasobject:
        return list(map(np.ndarray.copy, returned))
    if _is_tensor(returned):
        return list(sys.modules["torch"].unbind_copy(returned))
    # Each is copied as it comes, since a generator may refill one buffer for every item.
    results: list[Any] = []
    for result in islice(returned, MAX_RESULTS):
        # The usual kinds are spelled out, since the copier would cost a quarter of a request.
        if (kind := type(result)) is dict:
            made = result.copy()
            for key, member in result.items():
                if type(member) is np.ndarray and not member.dtype.hasobject:
                    made[key] = member.copy()
                elif type(member) not in _SCALARS:
                    made = _ResultCopier().copy(result, _MAX_DEPTH)
                    break
        elif (kind is np.ndarray and not result.dtype.hasobject) or (
            kind is list and _SCALARS.issuperset(map(type, result))
        ):
            made = result.copy()
        else:
            made = _ResultCopier().copy(result, _MAX_DEPTH)
        results.append(made)
    return results


def _is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


class _ResultCopier:
    """Copies one result's arrays, and the lists, tuples and dicts around them.

    A record, such as a dataclass, is copied only if it holds an array. Any other object stays
    itself: it may be a database row, or the model.
    """

    def __init__(self) -> None:
        self._arrays = 0
        self._seen: dict[int, tuple[Any, int]] = {}  # Each copy, and how many arrays it holds.

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in _SCALARS or not depth:
            return value
        if (seen := self._seen.get(id(value))) is not None:
            self._arrays += bool(seen[1])
            return seen[0]
        before = self._arrays
        self._seen[id(value)] = value, 0  # A cycle leads back to the original.
        made = self._copy_container(value, depth - 1)
        self._seen[id(value)] = made, self._arrays - before
        return made

    def _copy_container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is list or kind is tuple:
            plain = _SCALARS.issuperset(map(type, value))
            return kind(value if plain else [self.copy(member, depth) for member in value])
        if kind is dict:
            return {key: self.copy(member, depth) for key, member in value.items()}
        if (made := self._copy_array(value, depth)) is not None:
            self._arrays += 1
            return made
        return self._copy_record(value, depth)

    def _copy_array(self, value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray | np.void):
            made: Any = value.copy()
            if value.dtype == object:
                for index, member in np.ndenumerate(value):
                    made[index] = self.copy(member, depth)
            return made
        if isinstance(value, bytearray | array.array):
            return copy(value)
        if isinstance(value, memoryview):
            return np.array(value).data
        return value.clone() if _is_tensor(value) else None

    def _copy_record(self, value: Any, depth: int) -> Any:
        before = self._arrays
        members = {key: self.copy(member, depth) for key, member in _members(value)}
        fields = {name: self.copy(field, depth) for name, field in _fields(value)}
        if self._arrays == before:
            return value
        if isinstance(value, tuple):
            make = getattr(value, "_make", type(value))
            return make(members.values())
        if isinstance(value, Struct):
            return replace(value, **fields)
        made = copy(value)
        for key, member in members.items():
            made[key] = member
        for name, field in fields.items():
            object.__setattr__(made, name, field)  # It may be frozen.
        return made


def _members(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return dict.items(value)
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _fields(value: object) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Struct):
        return [(name, getattr(value, name)) for name in value.__struct_fields__]
    kind = type(value)
    if not isinstance(value, SimpleNamespace | UserDict | UserList) and not any(
        hasattr(kind, mark) for mark in _RECORD_MARKS
    ):
        return ()
    # What is stored, and no property: reading one could run a query.
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)  # Its __dict__, then its slots.
    return [field for part in parts if part for field in part.items()]
