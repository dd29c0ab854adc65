"""`@batched`: a function of a list, called with one item at a time."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from functools import update_wrapper
from types import MethodType
from typing import Any, Generic, Protocol, TypedDict, TypeVar, Unpack, overload

from greenroom.api.function_queue import FunctionQueue, Settings
from greenroom.api.handle import Handle, Loadable
from greenroom.api.map import ordered_map
from greenroom_actors.config import (
    BatchHooks,
    DynamicBatching,
    InstanceGroup,
    ModelConfig,
    QueuePolicy,
)
from greenroom_actors.core.errors import ConfigError, Unavailable
from greenroom_actors.core.model import is_async, is_generator
from greenroom_actors.core.request import Options, RequestId, make_options
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.definition import ModelDefinition

Item = TypeVar("Item")
Result = TypeVar("Result")


class FunctionHandle(Handle, Generic[Item, Result]):
    """What `engine.load` returns for a `@batched` function. Await it with one item."""

    _options: Options | None = None

    async def __call__(self, item: Item, /) -> Result:
        endpoint = self._endpoint
        request = endpoint.scheduler.submit(item, self._options)
        try:
            return await request.reply  # type: ignore[misc, no-any-return]
        except BaseException:
            endpoint.cancel(request)
            raise

    def map(self, items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Result]:
        """Results in order, with a few batches in flight. An error is raised in its place."""
        return ordered_map(lambda: self._endpoint, items, self._options)

    def with_options(
        self,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> FunctionHandle[Item, Result]:
        """The same model, with these options for its calls."""
        handle = FunctionHandle[Item, Result](self._endpoint, self._registry)
        handle._options = make_options(request_id, priority, queue_timeout)
        return handle


class Batched(Loadable[FunctionHandle[Item, Result]], Generic[Item, Result]):
    """A decorated function, or a method of one object. Await it with one item."""

    handle_type: type[FunctionHandle[Any, Any]] = FunctionHandle

    def __init__(self, queue: FunctionQueue, options: Options | None, owner: object) -> None:
        self._queue = queue
        self._options = options
        self._owner = owner  # The queue holds a method's object weakly, so calls hold it here.

    async def __call__(self, item: Item, /) -> Result:
        endpoint = self._queue.endpoint
        try:
            request = endpoint.scheduler.submit(item, self._options)
        except Unavailable:
            endpoint = self._queue.endpoint_for_this_loop()
            request = endpoint.scheduler.submit(item, self._options)
        try:
            return await request.reply  # type: ignore[misc, no-any-return]
        except BaseException:
            endpoint.cancel(request)
            raise

    def map(self, items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Result]:
        """Results in order, with a few batches in flight. An error is raised in its place."""
        return ordered_map(self._endpoint, items, self._options)

    def with_options(
        self,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> Batched[Item, Result]:
        """The same function and queue, with these options for its calls."""
        return Batched(self._queue, make_options(request_id, priority, queue_timeout), self._owner)

    def __repr__(self) -> str:
        return f"<batched {self._queue.name}>"

    def _endpoint(self) -> Endpoint:
        return self._queue.endpoint_for_this_loop()

    async def define(self, name: str, config: ModelConfig | None) -> ModelDefinition:
        if config is not None:
            raise ConfigError("A @batched function takes its options in the decorator, not here.")
        return self._queue.definition()

    def on_load(self, endpoint: Endpoint, definition: ModelDefinition) -> None:
        self._queue.adopt(endpoint)


class _Decorated(Batched[Item, Result]):
    """What the decorator returns. As a method, it has a queue for each object."""

    __qualname__: str

    def __init__(self, function: Any, settings: Settings) -> None:
        plain = getattr(function, "__func__", function) if _is_descriptor(function) else function
        if not callable(plain) or is_generator(plain):
            raise ConfigError(
                f"@batched needs a function that takes a list and returns one, not {function!r}."
            )
        name = getattr(plain, "__qualname__", type(plain).__name__)
        super().__init__(FunctionQueue(name, plain, settings), None, None)
        update_wrapper(self, plain, updated=())
        self._function = plain
        self._settings = settings
        self._of_class = isinstance(function, classmethod)
        self._is_method = self._of_class or _takes_self(plain)
        self._queues: dict[int, FunctionQueue] = {}

    def __get__(self, instance: object, cls: type | None = None) -> Batched[Item, Result]:
        owner = cls if self._of_class else instance
        if owner is None or not self._is_method:
            return self
        return Batched(self._queues.get(id(owner)) or self._queue_for(owner), None, owner)

    def __reduce__(self) -> str:
        return self.__qualname__  # Pickled by name, like the function that it replaces.

    def _queue_for(self, owner: object) -> FunctionQueue:
        try:
            reference = weakref.ref(owner)
        except TypeError:
            raise ConfigError(
                f"A @batched method needs weak references to its object. Add '__weakref__' to "
                f"{type(owner).__name__}.__slots__."
            ) from None
        function = self._function

        def call(items: list[Item]) -> Any:
            return MethodType(function, reference())(items)

        async def call_async(items: list[Item]) -> Any:
            return await call(items)

        bound = call_async if is_async(function) else call
        queue = FunctionQueue(self._queue.name, bound, self._settings)
        if self._queues.setdefault(id(owner), queue) is queue:
            weakref.finalize(owner, self._forget, id(owner)).atexit = False
        return self._queues[id(owner)]

    def _forget(self, owner_id: int) -> None:
        del self._queues[owner_id]


class _Batching(TypedDict, total=False):
    preferred_batch_size: Sequence[int]
    max_queue_delay: float
    latency_target: float | None
    preserve_ordering: bool
    priority_levels: int
    default_priority_level: int
    priority_aging: float | None
    default_queue_policy: QueuePolicy
    priority_queue_policy: Mapping[int, QueuePolicy]
    max_batch_cost: float | None
    max_padding: float
    group_by_length: bool | None
    hooks: BatchHooks | None


Results = Iterable[Result | Exception]


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Awaitable[Results[Result]]], /
    ) -> _Decorated[Item, Result]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Results[Result]], /
    ) -> _Decorated[Item, Result]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[Item]], Awaitable[Results[Result]]], /
    ) -> _Decorated[Item, Result]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[Item]], Results[Result]], /
    ) -> _Decorated[Item, Result]: ...


@overload
def batched(
    function: Callable[[list[Item]], Awaitable[Results[Result]]], /
) -> _Decorated[Item, Result]: ...
@overload
def batched(function: Callable[[list[Item]], Results[Result]], /) -> _Decorated[Item, Result]: ...
@overload
def batched(
    function: Callable[[Any, list[Item]], Awaitable[Results[Result]]], /
) -> _Decorated[Item, Result]: ...
@overload
def batched(
    function: Callable[[Any, list[Item]], Results[Result]], /
) -> _Decorated[Item, Result]: ...
@overload
def batched(
    *,
    max_batch_size: int = ...,
    cost: Callable[[Any], float] | None = ...,
    instances: int | InstanceGroup = ...,
    isolate_failures: bool = ...,
    execution_timeout: float | None = ...,
    max_pending_requests: int = ...,
    **batching: Unpack[_Batching],
) -> _Decorator: ...


def batched(
    function: Any = None,
    /,
    *,
    max_batch_size: int = 32,
    cost: Callable[[Any], float] | None = None,
    instances: int | InstanceGroup = 1,
    isolate_failures: bool = True,
    execution_timeout: float | None = None,
    max_pending_requests: int = ModelConfig.max_pending_requests,
    **batching: Unpack[_Batching],
) -> Any:
    """Turn a function of a list of items into a coroutine function of one item.

    A plain function runs on a thread, and an `async def` on the event loop; `instances` batches
    run at a time, and an `InstanceGroup` can place them in worker processes. It returns one result
    for each item, and an exception in an item's place fails only that item. `cost` gives an item's
    length, by which items are grouped. The other options are those of `ModelConfig` and
    `DynamicBatching`.
    """
    if max_batch_size == 0:
        raise ConfigError("@batched: max_batch_size must be 1 or more.")
    if cost is not None and not callable(cost):
        raise ConfigError(f"@batched: cost must be a function of one item, not {cost!r}.")
    group = instances if isinstance(instances, InstanceGroup) else InstanceGroup(instances)
    if group.device != "cpu":
        raise ConfigError(
            f"@batched: instances must be on the CPU, not {group.device!r}. The function may use "
            "a GPU itself."
        )
    config = ModelConfig(
        max_batch_size=max_batch_size,
        dynamic_batching=DynamicBatching(**batching),
        instance_group=[group],
        isolate_failures=isolate_failures,
        execution_timeout=execution_timeout,
        max_pending_requests=max_pending_requests,
    )

    def decorate(function: Any) -> Any:
        return _Decorated(function, Settings(config, cost))

    return decorate if function is None else decorate(function)


def _is_descriptor(function: object) -> bool:
    return isinstance(function, staticmethod | classmethod)


def _takes_self(function: Callable[..., Any]) -> bool:
    if not inspect.isfunction(function):
        return False
    required = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
    ]
    return len(required) > 1
