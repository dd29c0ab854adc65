"""`@batched`: a function of a list, called with one item at a time."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from greenroom.api.function_queue import FunctionQueue, FunctionSettings
from greenroom.api.handle import Handle, HandleOwner, Loadable
from greenroom.api.loops import LoopStopped, would_block
from greenroom.api.map import Submitted, TaskRequest, Window, map_through, ordered_map
from greenroom.api.sync import BlockingMap, Sync, blocking_map
from greenroom_actors.collector.items import ItemWarmup
from greenroom_actors.config import (
    BatchHooks,
    DynamicBatching,
    InstanceGroup,
    ModelConfig,
    QueuePolicy,
)
from greenroom_actors.core.errors import ConfigError, Error, WrongLoop
from greenroom_actors.core.model import is_async, is_generator
from greenroom_actors.core.request import Options, RequestId, make_options
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.definition import ModelDefinition

Item = TypeVar("Item")
Result = TypeVar("Result")
Items = Iterable[Item] | AsyncIterable[Item]


class _Function(ABC, Generic[Item, Result]):
    """What a `@batched` function and its handle have in common."""

    @abstractmethod
    async def __call__(self, item: Item, /) -> Result: ...

    @property
    @abstractmethod
    def sync(self) -> SyncFunction[Item, Result]:
        """The same calls, blocking, for any thread but the loop's own."""

    @overload
    def map(
        self, items: Items[Item], *, return_exceptions: Literal[False] = False
    ) -> AsyncGenerator[Result, None]: ...
    @overload
    def map(
        self, items: Items[Item], *, return_exceptions: bool
    ) -> AsyncGenerator[Result | Error, None]: ...
    def map(
        self, items: Items[Item], *, return_exceptions: bool = False
    ) -> AsyncGenerator[Result | Error, None]:
        """Results in order, with a few batches in flight.

        An item's error is raised in its place, or with `return_exceptions` given in its place.
        """
        return self._map(items, return_exceptions)

    @abstractmethod
    def with_options(
        self,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> _Function[Item, Result]: ...

    @abstractmethod
    def _map(self, items: Items[Item], return_exceptions: bool) -> AsyncGenerator[Any, None]: ...


class FunctionHandle(Handle, _Function[Item, Result]):
    """What `engine.load` returns for a `@batched` function. Await it with one item.

    It calls whichever function is loaded under its name.
    """

    def __init__(
        self, endpoint: Endpoint, engine: HandleOwner, options: Options | None = None
    ) -> None:
        super().__init__(endpoint, engine)
        self._options = options

    async def __call__(self, item: Item, /) -> Result:
        endpoint = self._endpoint
        request = endpoint.scheduler.submit(item, self._options)
        try:
            return await request.reply  # type: ignore[misc, no-any-return]
        except BaseException:
            endpoint.cancel(request)
            raise

    @property
    def sync(self) -> SyncFunctionHandle[Item, Result]:
        return SyncFunctionHandle(self, self.find_loop)

    def with_options(
        self,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> FunctionHandle[Item, Result]:
        """The same model, with these options for its calls."""
        options = make_options(request_id, priority, queue_timeout)
        return FunctionHandle(self._endpoint, self._engine, options)

    def _map(self, items: Items[Item], return_exceptions: bool) -> AsyncGenerator[Any, None]:
        return ordered_map(self._endpoint, items, self._options, return_exceptions)


class Batched(Loadable[FunctionHandle[Item, Result]], _Function[Item, Result]):
    """A decorated function, or a method of one object. Await it with one item, on any loop."""

    handle_type: type[FunctionHandle[Item, Result]] = cast(Any, FunctionHandle)

    def __init__(self, queue: FunctionQueue, options: Options | None, owner: object) -> None:
        self._queue = queue
        self._options = options
        self._owner = owner  # The queue holds a method's object weakly, so calls hold it here.

    async def __call__(self, item: Item, /) -> Result:
        # This is `FunctionQueue.call` for the usual case, a queue that is open on this loop.
        endpoint = self._queue.endpoint
        if endpoint is not None and not endpoint.stopped:
            try:
                request = endpoint.scheduler.submit(item, self._options)
            except WrongLoop:  # The endpoint checks the loop anyway, so no check is made here.
                pass
            else:
                try:
                    return await request.reply  # type: ignore[misc, no-any-return]
                except BaseException:
                    endpoint.cancel(request)
                    raise
        return await self._queue.call(item, self._options)  # type: ignore[no-any-return]

    @property
    def sync(self) -> SyncFunction[Item, Result]:
        return SyncFunction(self, self._find_loop, reruns=self._queue.config.isolate_failures)

    def with_options(
        self,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> Batched[Item, Result]:
        """The same function and queue, with these options for its calls."""
        return Batched(self._queue, make_options(request_id, priority, queue_timeout), self._owner)

    async def define(self, name: str, config: ModelConfig | None) -> ModelDefinition:
        if config is not None:
            raise ConfigError("A @batched function takes its options in the decorator, not here.")
        if self._options is not None:
            raise ConfigError("Load the function itself, then call with_options on its handle.")
        return self._queue.definition(self._owner)

    def on_load(self, endpoint: Endpoint) -> None:
        self._queue.adopt(endpoint)

    def before_unload(self, endpoint: Endpoint) -> None:
        self._queue.expect_removal(endpoint)

    def __repr__(self) -> str:
        return f"<batched {self._queue.name}>"

    def _find_loop(self) -> asyncio.AbstractEventLoop:
        # Whether this loop has the queue depends on who called first, so it is always refused.
        if asyncio._get_running_loop() is not None and not self._queue.is_loaded:
            raise would_block()
        return self._queue.find_loop(None)

    def _map(self, items: Items[Item], return_exceptions: bool) -> AsyncGenerator[Any, None]:
        config = self._queue.config
        sizes = config, config.instance_group[0].count
        return map_through(
            partial(Window, self._submit, *sizes, self._options, return_exceptions), items
        )

    def _submit(self, item: Item) -> Submitted:
        if (endpoint := self._queue.endpoint_here()) is None:
            return TaskRequest(self._queue.call(item, self._options)), TaskRequest.cancel
        return endpoint.scheduler.submit(item, self._options), endpoint.cancel


class SyncFunction(Sync[_Function[Item, Result]]):
    """A `@batched` function's `.sync`. Call it with one item."""

    map: BlockingMap[Result] = blocking_map(_Function.map)

    def __init__(
        self,
        function: _Function[Item, Result],
        find_loop: Callable[[], asyncio.AbstractEventLoop],
        *,
        reruns: bool = False,
    ) -> None:
        super().__init__(function, find_loop)
        self._reruns = reruns  # If the loop that has the queue ends, the next one takes the call.

    def __call__(self, item: Item, /) -> Result:
        while True:
            try:
                return self.run(lambda function: function(item))  # type: ignore[no-any-return]
            except LoopStopped:
                if not self._reruns:
                    raise

    def with_options(
        self,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
    ) -> SyncFunction[Item, Result]:
        """The same function and queue, with these options for its calls."""
        return self._target.with_options(
            priority=priority, queue_timeout=queue_timeout, request_id=request_id
        ).sync


class SyncFunctionHandle(SyncFunction[Item, Result]):
    _target: FunctionHandle[Item, Result]

    @property
    def name(self) -> str:
        return self._target.name

    @property
    def version(self) -> int:
        return self._target.version


class _Decorated(Batched[Item, Result]):
    """What the decorator returns. As a method, it has a queue for each object."""

    __qualname__: str

    def __init__(self, function: Any, settings: FunctionSettings) -> None:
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

    def reduce_by_value(self) -> tuple[Any, ...]:
        """For a worker that could not import it."""
        return _Decorated, (self._function, self._settings)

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
    latency_target: float | Mapping[int, float] | None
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
    warmup: Sequence[Any] = ...,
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
    warmup: Sequence[Any] = (),
    **batching: Unpack[_Batching],
) -> Any:
    """Turn a function of a list of items into a coroutine function of one item.

    A plain function runs on a thread, and an `async def` on the event loop; `instances` batches
    run at a time, and an `InstanceGroup` can place them in worker processes. It returns one result
    for each item, and an exception in an item's place fails only that item. `cost` gives an item's
    length, by which items are grouped. `engine.load` runs each `warmup` item on every instance, and
    fails if one does. The other options are those of `ModelConfig` and `DynamicBatching`.
    """
    if max_batch_size == 0:
        raise ConfigError("@batched: max_batch_size must be 1 or more.")
    if cost is not None and not callable(cost):
        raise ConfigError(f"@batched: cost must be a function of one item, not {cost!r}.")
    if not isinstance(warmup, list | tuple):
        raise ConfigError(f"@batched: warmup must be a list of items, not {warmup!r}.")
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
        model_warmup=[ItemWarmup(item) for item in warmup],
    )

    def decorate(function: Any) -> Any:
        return _Decorated(function, FunctionSettings(config, cost))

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
