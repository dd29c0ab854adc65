"""What schedulers share: admission and draining, and for most of them a pool of instances."""

import asyncio
import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import cycle
from typing import Any, ClassVar, TypeVar, assert_never

from msgspec.structs import replace

from greenroom_actors.collector.items import ANY_ITEM, ITEM, ItemValidator
from greenroom_actors.core.errors import (
    ConfigError,
    Error,
    InvalidRequest,
    Unavailable,
    WrongLoop,
    crash_error,
)
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import FastModel, is_async, is_generator
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import (
    InputSpec,
    InputValidator,
    Options,
    Request,
    SequenceId,
    SequenceStep,
)
from greenroom_actors.core.snapshots import SchedulerKind, SchedulerSnapshot
from greenroom_actors.instance.model_copy import CopySource
from greenroom_actors.instance.pool import InstancePool, PoolMember
from greenroom_actors.messages import (
    Drain,
    EndpointRef,
    GaveUp,
    InstanceDead,
    InstanceDown,
    InstanceNews,
    InstanceReady,
    InstanceReset,
    LimiterRef,
    Resize,
    Retired,
    SchedulerMessage,
    ToOwner,
    Uninstall,
)
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_runtime.actor import Actor
from greenroom_runtime.logs import log

Own = TypeVar("Own")  # The messages that only this kind of scheduler handles.

_SUBMITS_PER_TIMING = 251


class Unloaded:
    """In place of a stopped scheduler's validator, which may hold a tokenizer or weights."""

    pads = False

    def __init__(self, why: str) -> None:
        self._why = why

    def check(self, inputs: Any, options: Options | None) -> tuple[Any, InputSpec]:
        raise Unavailable(self._why)


class Scheduler(Actor[SchedulerMessage | Own]):
    """Implements `messages.SchedulerRef`."""

    scheduler_kind: ClassVar[SchedulerKind]

    def __init__(self, name: str, endpoint: EndpointRef, definition: ModelDefinition) -> None:
        self.definition: ModelDefinition | None = definition  # None once it has stopped.
        self.config = config = definition.config
        self.validator: InputValidator = definition.validator
        self.streams = config.decoupled or is_generator(definition.model.execute)
        self.broken: str | None = None
        self.drained: asyncio.Future[None] = endpoint.supervisor.loop.create_future()
        self.endpoint = endpoint
        self._requests = endpoint.requests
        self._recorder = endpoint.recorder
        self._admit = endpoint.requests.admit
        self._validate = None if self.validator is ANY_ITEM else self.validator.check
        # Where a request with no options goes, if nothing but the table's limits could refuse it.
        self._enqueue_plain: Callable[[Request], None] | None = None
        self._on_loop = is_async(definition.model.execute)
        self._fast_paths = (
            definition.model.fast_paths if isinstance(definition.model, FastModel) else {}
        )
        self._draining = self._replaced = False
        self._warned: set[str] = set()
        self._ticks = cycle(range(1 - _SUBMITS_PER_TIMING, 1))
        super().__init__(name, endpoint.supervisor)

    def submit(self, inputs: Any, options: Options | None) -> Request:
        """The one way in, for every request of every scheduler."""
        if not next(self._ticks) and self.endpoint.supervisor.on_loop():
            return self._timed_submit(inputs, options)
        validate, spec = self._validate, None
        try:
            payload, spec = (inputs, ITEM) if validate is None else validate(inputs, options)
            if options is not None or (enqueue := self._enqueue_plain) is None or self.broken:
                if self.broken or self.streams:
                    self._check_callable(options)
                return self._accept(payload, spec, options)
            admit = self._admit
            enqueue(request := admit(payload, spec, self.name, None, False))
            return request
        except WrongLoop:
            raise  # From another thread, even counting the refusal would be a race.
        except Error as error:
            self._recorder.refused(error, options, spec)
            raise
        except Exception as error:
            if spec is not None:  # Until then it has changed nothing, so needs no restart.
                self.crashed(error)
                raise crash_error(self.name, error) from None
            raise

    @abstractmethod
    def _accept(self, payload: Any, spec: InputSpec, options: Options | None) -> Request:
        """Refuse a valid request, or `_admit` it and put it where it is to wait."""

    @abstractmethod
    def withdraw(self, request: Request, step: SequenceStep | None, error: Error) -> None: ...

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @property
    @abstractmethod
    def _idle(self) -> bool: ...

    @property
    @abstractmethod
    def _running(self) -> int: ...

    @property
    def instance_count(self) -> int:
        return 0

    @property
    def unloading(self) -> Collection[asyncio.Future[None]]:
        return ()

    def on_timeout(self, request: Request) -> bool | None:
        return False

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool:
        return False

    def warn_once(self, what: str) -> None:
        """For what Triton lets pass in silence, but may be a mistake."""
        if what not in self._warned:
            self._warned.add(what)
            log.warning("Model %r %s. This is said only once.", self.endpoint.model_name, what)

    def snapshot(self) -> SchedulerSnapshot:
        return SchedulerSnapshot(
            name=self.name,
            kind=self.scheduler_kind,
            config=self.config,
            ready=self.ready,
            broken=self.broken,
            running=self._running,
            streams=self.streams,
            pads=self.validator.pads,
            function=isinstance(self.validator, ItemValidator),
            on_loop=self._on_loop,
            fast_paths=dict(self._fast_paths),
        )

    def after_messages(self) -> None:
        if self._draining and self._idle:
            if not self.drained.done():
                self.drained.set_result(None)
            if self._replaced:
                self.stop()

    def give_up(self, why: str) -> None:
        self.endpoint.deliver(GaveUp(why))

    def on_stop(self) -> None:
        # A handle or a reference cycle may keep this object, which must then keep no weights.
        self.definition = None
        self.validator = Unloaded(self._requests.closed or "The model was replaced.")
        self._validate = self.validator.check
        if not self.drained.done() and not self.drained.get_loop().is_closed():
            self.drained.set_result(None)
        self.endpoint.deliver(Uninstall(self))

    def _drain(self, message: Drain) -> None:
        self._draining = True
        self._replaced |= message.successor is not None

    def _fail_requests(self, error: BaseException) -> None:
        """After a crash: all that this scheduler and its batchers hold."""
        self._requests.abort(self._requests.held_by(self.name), crash_error(self.name, error))

    def _check_callable(self, options: Options | None) -> None:
        if self.broken:
            raise Unavailable(self.broken)
        if not (options and options.stream):
            raise InvalidRequest(
                f"Model {self.endpoint.model_name!r} answers many times. Call it with "
                "`async with model.stream(inputs) as responses`."
            )

    def _timed_submit(self, inputs: Any, options: Options | None) -> Request:
        """One call stands for many, since timing each would cost 3% of a request."""
        admit = self._admit
        self._admit = partial(self.endpoint.actor.timed, _SUBMITS_PER_TIMING, admit)
        try:
            return self.timed(_SUBMITS_PER_TIMING, self.submit, inputs, options)
        finally:
            self._admit = admit


class PooledScheduler(Scheduler[ToOwner | Own]):
    """One that runs its model on instances of its own."""

    skips_failed_instances = False  # Whether an update may go ahead with those that do load.

    def __init__(
        self, name: str, endpoint: EndpointRef, definition: ModelDefinition, limiter: LimiterRef
    ) -> None:
        super().__init__(name, endpoint, definition)
        self._limiter = limiter
        self._pool = InstancePool(endpoint, self, limiter)

    @abstractmethod
    def _sync_instances(self) -> None:
        """Bring its queues into line with the pool's members, and with `broken`.

        It is called after any change, and after a restart, so it may find nothing to do.
        """

    @property
    def ready(self) -> bool:
        return not self.broken and any(m.health == "ready" for m in self._pool.members.values())

    @property
    def instance_count(self) -> int:
        return len(self._pool.members)

    @property
    def unloading(self) -> Collection[asyncio.Future[None]]:
        return self._pool.unloading

    def snapshot(self) -> SchedulerSnapshot:
        return replace(super().snapshot(), instances=self._pool.snapshots())

    def after_messages(self) -> None:
        pool = self._pool
        if pool.resizing and (config := pool.finish_resize(self.skips_failed_instances)):
            self.config = dataclasses.replace(self.config, instance_group=config.instance_group)
            self._pool_changed()
        if self._draining:
            super().after_messages()

    def restart(self, error: BaseException) -> None:
        self._pool.call_off_resize(crash_error(self.name, error))
        self._fail_requests(error)
        self._pool_changed()

    def on_stop(self) -> None:
        self._pool.stop(self._stopped_error())
        super().on_stop()

    def _drain(self, message: Drain) -> None:
        super()._drain(message)
        self._pool.call_off_resize(self._stopped_error())

    def _resize(self, message: Resize) -> None:
        pool, done = self._pool, message.done
        if done.done():  # Its caller has been cancelled, or it is over.
            if pool.resizing is not None and pool.resizing.message is message:
                pool.call_off_resize(None)
        elif self._draining or (definition := self.definition) is None:
            done.set_exception(self._stopped_error())
        else:
            name, model = self.endpoint.model_name, definition.model
            source = CopySource(
                name, model, definition.make_collector, self.streams, self._warmup_jobs
            )
            pool.begin_resize(message, source)
            self.deliver_when_done(done, message)

    def _on_instance(self, news: InstanceNews) -> None:
        if (member := self._pool.note(news)) is None or member.role == "new":
            return
        match news:
            case InstanceReset():
                self._copy_lost(member, device_lost=False)
            case InstanceDead(_, _, device_lost):
                member.role = "retiring"
                self._copy_lost(member, device_lost=device_lost)
            case InstanceReady() | InstanceDown() | Retired():
                pass
            case _:
                assert_never(news)
        self._pool_changed(member.error)

    def _copy_lost(self, member: PoolMember, *, device_lost: bool) -> None:
        """Whatever the model kept for itself on this instance has gone."""
        return

    def _pool_changed(self, error: Exception | None = None) -> None:
        """With no instance left, requests fail instead of waiting."""
        serving = self._pool.serving()
        if any(member.error is None for member in serving):
            self.broken = None
        elif error := error or next((member.error for member in serving), None):
            why = error if type(error) is Unavailable else f"a new copy could not start: {error}"
            self.broken = f"Model {self.endpoint.model_name!r} has no instance left: {why}"
        self._sync_instances()

    def _stopped_error(self) -> Error:
        return Unavailable(self._requests.closed or "The model was replaced or stopped meanwhile.")

    def _warmup_jobs(self) -> Iterator[Job]:
        for warmup in self.config.model_warmup:
            for _ in range(warmup.count):
                try:
                    request = self._warmup_request(*self.validator.check(warmup.inputs, None))
                except InvalidRequest as error:
                    raise ConfigError(f"A warm-up request is wrong: {error}") from None
                record = BatchRecord(0, self.name, "warmup", 1, request.spec.rows, 0, 0)
                steps: list[SequenceStep | None] | None = [request.step] if request.step else None
                yield Job([request], [request.payload], record, steps)

    def _warmup_request(self, payload: Any, spec: InputSpec) -> Request:
        return Request(0, payload, spec, None, self.name, 0, 0)
