"""What every scheduler has: one load of a model, its instances, and their life cycle."""

from __future__ import annotations

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.config import InstanceGroup
from greenroom_actors.core.errors import ConfigError, Error, InvalidRequest, Unavailable
from greenroom_actors.core.job import Job
from greenroom_actors.core.model import is_generator
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Options, Request, SequenceId, Step
from greenroom_actors.core.response import Response
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.crewed import CrewedInstance, CrewedModel
from greenroom_actors.instance.executors.base import Executor
from greenroom_actors.instance.placement import Placement, placements
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.instance.worker import WorkerInstance
from greenroom_actors.schedulers.definition import ModelDefinition
from greenroom_runtime.actor import Actor

log = logging.getLogger("greenroom")


class Scheduler(Actor[Any]):
    """Decides where a request waits. The endpoint owns the request, and batchers run it."""

    skips_failed_instances = False

    def __init__(self, endpoint: Endpoint, definition: ModelDefinition, limiter: Limiter) -> None:
        endpoint.loads += 1
        super().__init__(f"{endpoint.name}/load {endpoint.loads}", endpoint.supervisor)
        self.endpoint = endpoint
        self.definition = definition
        self.config = definition.config
        self.limiter = limiter
        self.streams = self.config.decoupled or is_generator(definition.model.execute)
        self.instances: list[Instance] = []
        self.batchers: list[Batcher] = []
        self.draining = False
        self.winding_down = False  # It, or one of its instances, is waiting to be idle.
        self.broken: str | None = None
        self.has_workers = self.rate_limited = False  # Whether any instance has ever been.
        self._warned: set[str] = set()
        self._unloading: set[asyncio.Future[None]] = set()
        self._drained: asyncio.Future[None] = self.supervisor.loop.create_future()

    @abstractmethod
    def submit(self, inputs: Any, options: Options | None) -> Request:
        """Admit and queue a request, or raise."""

    @abstractmethod
    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        """The endpoint has ended a request, which may or may not be this scheduler's."""

    @abstractmethod
    def spare(self, request: Request) -> bool:
        """A request's deadline has come. Say True to keep it."""

    @abstractmethod
    def complete(self, batcher: Batcher, job: Job, results: list[Any], clean: bool) -> None:
        """A job has left its instance for good."""

    @abstractmethod
    def end_early(self, batcher: Batcher, request: Request, result: Any) -> None:
        """A streaming model has ended one request of a batch that goes on."""

    @abstractmethod
    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        """Whether a live request that is not running should be in this batcher's queue."""

    @abstractmethod
    def _attach(self, instance: Instance) -> None: ...

    @abstractmethod
    def _detach(self, instance: Instance) -> None:
        """Stop giving new work to an instance, and `dismiss` it once it has none."""

    @property
    def idle(self) -> bool:
        return all(batcher.idle for batcher in self.batchers)

    @property
    def ready(self) -> bool:
        return not self.broken and any(instance.ready for instance in self.instances)

    @property
    def running(self) -> int:
        """How many live requests have been dispatched."""
        return sum(len(batcher.running()) for batcher in self.batchers)

    def check_options(self, options: Options | None) -> None:
        if self.broken:
            raise Unavailable(self.broken)
        if self.streams and not (options and options.stream):
            raise InvalidRequest(
                f"Model {self.endpoint.model_name!r} answers many times. Call it with "
                "`async with model.stream(inputs) as responses`."
            )

    def warn_once(self, what: str) -> None:
        """For what Triton lets pass in silence, but may be a mistake."""
        if what not in self._warned:
            self._warned.add(what)
            log.warning("Model %r %s. This is said only once.", self.endpoint.model_name, what)

    def owns_sequence(self, sequence_id: SequenceId | None) -> bool:
        return False

    def step_unheard(self, sequence_id: SequenceId | None) -> None:
        """A step of this sequence has run, but its caller believes it was cancelled."""

    def emit(self, request: Request, step: Step | None, response: Response) -> None:
        """A streaming model has yielded a response."""
        self.endpoint.emit(request, response)

    def instance_reset(self, instance: Instance) -> None:
        """An instance is about to lose its copy of the model."""

    def requeue(self, job: Job) -> None:
        """Take back those steps of a lost worker's job that can run again, and clear them in it."""

    def warmup_jobs(self) -> Iterator[Job]:
        for warmup in self.config.model_warmup:
            for _ in range(warmup.count):
                try:
                    request = self._warmup_request(
                        *self.definition.validator.check(warmup.inputs, None)
                    )
                except InvalidRequest as error:
                    raise ConfigError(f"A warm-up request is wrong: {error}") from None
                record = BatchRecord(0, self.name, "warmup", 1, request.spec.rows, 0, 0)
                yield Job(
                    [request], [request.payload], record, [request.step] if request.step else None
                )

    def start_now(self) -> None:
        """Start instances of a model that has nothing to load."""
        for placement in placements(self.config.instance_group):
            instance = self._new_instance(placement)
            instance.start_now()
            self._attach(instance)

    async def place(self, groups: Sequence[InstanceGroup]) -> None:
        """Move to these instances, keeping those that match. On an error nothing changes."""
        config = replace(self.config, instance_group=groups)
        if all(group.device == "cpu" for group in config.instance_group):
            missing = placements(config.instance_group)
        else:  # Starting CUDA takes up to seconds.
            missing = await asyncio.to_thread(placements, config.instance_group)
        surplus = []
        serving = [instance for instance in self.instances if not instance.retiring]
        for instance in serving:
            if instance.placement in missing:
                missing.remove(instance.placement)
            else:
                surplus.append(instance)
        loaded = await self._load(missing, any_kept=len(surplus) < len(serving))
        self.config, self.broken = config, None
        for instance in loaded:
            self._attach(instance)
        for instance in surplus:
            self.winding_down = True
            self._detach(instance)
        self.wake()

    def drain(self) -> asyncio.Future[None]:
        """Finish the work in hand without waiting to fill batches. The future says when it is."""
        self.draining = self.winding_down = True
        for batcher in self.batchers:
            batcher.wake()
        self.wake()
        return self._drained

    def hand_over(self, successor: Scheduler) -> None:
        """A reload has put `successor` in this one's place."""
        self.drain()

    def dismiss(self, instance: Instance) -> None:
        """Unload an instance, in the background."""
        if instance in self.instances:
            self.instances.remove(instance)
            unloading = instance.unload()
            self._unloading.add(unloading)
            unloading.add_done_callback(self._unloading.discard)

    def instance_died(self, instance: Instance, why: str) -> None:
        self._detach(instance)
        self.winding_down = True
        self.wake()
        self.check_instances(why)

    def check_instances(self, why: str) -> None:
        """One has failed, for this reason. With none left, requests fail instead of waiting."""
        if all(instance.retiring or instance.failing for instance in self.instances):
            self.broken = f"Model {self.endpoint.model_name!r} has no instance left: {why}"
            for batcher in self.batchers:
                batcher.wake()

    def instance_back(self, instance: Instance) -> None:
        """An instance that was down has a new worker."""
        if not instance.retiring:
            self.broken = None
        instance.batcher.wake()

    async def revive_after(self, hung: Sequence[Executor]) -> None:
        """Replace an instance that left service, once the calls it hung in have returned."""
        for executor in hung:
            await executor.stopped()
        try:
            if not (self.stopped or self.draining):
                await self.place(self.config.instance_group)
        except Error as error:
            log.error("%s could not be revived", self.name, exc_info=error)

    def halt(self) -> None:
        """Unload every instance now, whatever it is doing."""
        for instance in list(self.instances):
            self.dismiss(instance)
        for batcher in self.batchers:
            batcher.stop()
        if self in self.endpoint.schedulers:
            self.endpoint.schedulers.remove(self)
        if not self._drained.done() and not self.supervisor.loop.is_closed():
            self._drained.set_result(None)
        self.stop()

    async def unloaded(self) -> None:
        if self._unloading:
            await asyncio.wait(self._unloading)

    def settle(self) -> None:
        if self.draining and self.idle and not self._drained.done():
            self._drained.set_result(None)

    def give_up(self, error: Exception) -> None:
        self.endpoint.give_up(error)

    def _warmup_request(self, payload: Any, spec: InputSpec) -> Request:
        return Request(0, payload, spec, None, self.name, 0, 0)

    async def _load(self, wanted: list[Placement], *, any_kept: bool) -> list[Instance]:
        new: list[Instance] = []
        loaded: list[Instance] = []
        try:
            for placement in wanted:
                new.append(self._new_instance(placement))
            errors = await asyncio.gather(*(i.start() for i in new), return_exceptions=True)
            if self.stopped or self.draining:
                raise Unavailable(self.endpoint.closed or "The model was replaced meanwhile.")
            working = [instance for instance, error in zip(new, errors) if error is None]
            may_skip = self.skips_failed_instances and self in self.endpoint.schedulers
            for instance, error in zip(new, errors):
                if error is not None and not (may_skip and (working or any_kept)):
                    raise error
                if error is not None:
                    log.warning("Skipped %s, which failed to load", instance.name, exc_info=error)
            loaded = working
        finally:
            for instance in new:
                if instance not in loaded:
                    self.dismiss(instance)
        return loaded

    def _new_instance(self, placement: Placement) -> Instance:
        used = {instance.index for instance in self.instances}
        local = CrewedInstance if isinstance(self.definition.model, CrewedModel) else Instance
        kind = local if placement.worker is None else WorkerInstance
        instance = kind(self, next(i for i in count() if i not in used), placement)
        self.instances.append(instance)
        self.has_workers |= instance.remote
        self.rate_limited |= instance.permit is not None
        return instance
