"""The dynamic scheduler: one batcher for all of a model's instances, behind an optional cache.

A request for a text encoder passes through the tokenizer stage, between the cache and the batcher.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.batcher.admission import Admission, batching_of
from greenroom_actors.batcher.policy import DynamicPolicy
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error, InvalidRequest, copies, crash_error
from greenroom_actors.core.job import NOT_RUN
from greenroom_actors.core.policy import Policy
from greenroom_actors.core.request import InputSpec, Options, Request, SequenceStep
from greenroom_actors.core.response import Response
from greenroom_actors.messages import (
    Attach,
    BatcherIdle,
    BatcherRef,
    BatchLost,
    ChangePolicy,
    Completed,
    Detach,
    Detached,
    Drain,
    Emitted,
    EndpointRef,
    FailWaiting,
    FromBatcher,
    LimiterRef,
    Message,
    ReplyDropped,
    Resize,
    Retire,
    SchedulerMessage,
    SequenceReleased,
    ToOwner,
)
from greenroom_actors.schedulers.base import PooledScheduler
from greenroom_actors.schedulers.definition import ModelDefinition, TokenizingValidator
from greenroom_actors.schedulers.dynamic.background import BackgroundPolicy
from greenroom_actors.schedulers.dynamic.cache import (
    Cache,
    CachedResponse,
    Flight,
    cache_key,
    copy_outputs,
    respond_from,
)
from greenroom_actors.schedulers.dynamic.latency import LatencyPolicy
from greenroom_actors.schedulers.ordering import ReleaseOrder
from greenroom_actors.schedulers.tokenizing import Tokenized, TokenizerStage
from greenroom_runtime.actor import direct_call


class CacheHit(Message, frozen=True):
    """Answered on the loop's next turn, so that a caller with only hits cannot starve the loop."""

    request: Request
    outputs: CachedResponse


def make_policy(config: ModelConfig, pads: bool) -> Policy:
    max_size = 0 if config.dynamic_batching is False else config.max_batch_size
    batching = batching_of(config)
    if isinstance(batching.latency_target, Mapping):
        return BackgroundPolicy(max_size, batching, pads)
    return (LatencyPolicy if batching.latency_target else DynamicPolicy)(max_size, batching, pads)


class DynamicScheduler(PooledScheduler[FromBatcher | CacheHit | Tokenized]):
    kind = "DynamicScheduler"
    scheduler_kind = "dynamic"

    def __init__(
        self, name: str, endpoint: EndpointRef, definition: ModelDefinition, limiter: LimiterRef
    ) -> None:
        super().__init__(name, endpoint, definition, limiter)
        config, batching, validator = self.config, batching_of(self.config), self.validator
        self._admission = Admission(batching)
        self._cache = Cache(config.response_cache.max_bytes) if config.response_cache else None
        self._hits: set[Request] = set()
        self._order = ReleaseOrder(endpoint) if batching.preserve_ordering else None
        self._finish = (self._order or self._requests).finish
        self._tokenizer: TokenizerStage[Any] | None = None
        if isinstance(validator, TokenizingValidator):
            self._tokenizer = TokenizerStage(name, validator.tokenize, self.send)
        reports = self._cache is not None or self._order is not None
        policy = partial(make_policy, config, validator.pads)
        self._batcher: BatcherRef = Batcher(
            f"{name}/batcher", endpoint, self, limiter, config, policy, reports=reports
        )
        self._direct = self._admission.unconditional and not reports and self._tokenizer is None
        if self._direct and not self.streams:
            self._enqueue_plain = self._batcher.enqueue

    @property
    def _idle(self) -> bool:
        holds = self._hits or self._tokenizer or (self._order and self._order.results)
        return self._batcher.idle and not holds

    @property
    def _running(self) -> int:
        return self._batcher.running

    def _accept(self, payload: Any, spec: InputSpec, options: Options | None) -> Request:
        if options is not None and (options.sequence_id or options.start or options.end):
            raise InvalidRequest(
                f"Model {self.endpoint.model_name!r} has no sequence_batching, so it takes no "
                "sequence_id, start or end."
            )
        if self._direct and not (options and (options.priority or options.timeout_ns)):
            self._batcher.enqueue(request := self._admit(payload, spec, self.name, options, False))
            return request
        if options is not None and options.priority and not self._admission.level(None):
            self._add_priority_levels()
        admission, cache, tokenizer = self._admission, self._cache, self._tokenizer
        if tokenizer is None:  # The cost of text is only a guess.
            admission.check_cost(spec)
        level = admission.level(options)
        if admission.is_background(level):
            self._requests.check_reserve(spec)
        if options is not None and (ignored := admission.ignored(level, options)):
            self.warn_once(ignored)
        began_ns = self.endpoint.supervisor.clock.now() if cache else 0
        key = cache_key(payload, spec, options.cache_salt if options else b"") if cache else None
        cached = cache.get(key) if cache and key else None
        flight = cache.flights.get((key, level)) if cache and key else None
        if cached is None and flight is None:
            tokenizing = tokenizer.count_at(level) if tokenizer else 0
            admission.check_room(level, self._batcher.waiting_at(level) + tokenizing)
        if key and cached is None and tokenizer is None:
            # The answer is stored under this key, so the caller must not be able to change them.
            payload = {name: array.copy() for name, array in payload.items()}
        request = self._admit(payload, spec, self.name, options, False)
        request.level = level
        if self._order is not None:
            self._order.enter(request)
        if key and cached is None and flight is None:
            self._recorder.count(cache_misses=1, cache_miss_ns=request.arrived_ns - began_ns)
        elif key:
            self._recorder.count(cache_hits=1, cache_hit_ns=request.arrived_ns - began_ns)
        if cached is not None:
            self._hits.add(request)
            self.send(CacheHit(request, cached))
            return request
        if timeout_ns := admission.timeout_ns(level, options):
            self._requests.set_deadline(request, request.arrived_ns + timeout_ns)
        if cache and flight:
            flight.followers[request] = None
            cache.members[request] = flight
            self._recorder.hold(request, "identical_request")
            return request
        if cache and key:
            cache.members[request] = cache.flights[key, level] = Flight(key, level, request)
        self._enqueue(request)
        return request

    def _add_priority_levels(self) -> None:
        """A queue with no levels is quicker, so a model gets them only once it sees a priority."""
        batching = batching_of(self.config).with_priority_levels()
        if not batching.priority_levels:
            return
        config = replace(self.config, dynamic_batching=batching)
        admission, policy = Admission(batching), partial(make_policy, config, self.validator.pads)
        self._batcher.deliver(ChangePolicy(policy, admission.level(None)))
        self.config, self._admission = config, admission
        self._direct, self._enqueue_plain = False, None

    @direct_call
    def withdraw(self, request: Request, step: SequenceStep | None, error: Error) -> None:
        if request.queue == self._batcher.name:
            self._batcher.withdraw(request)
        elif request.queue != self.name:
            return
        elif self._tokenizer and self._tokenizer.remove(request):
            self._recorder.hold(request, None)
        if self._order is not None:
            self._order.forget(request)
        if self._cache and (flight := self._cache.members.get(request)):
            if request is not flight.leader:
                del self._cache.members[request], flight.followers[request]
            elif request.batch is None:
                self._pass_lead(self._cache, flight)
        if self._draining:
            self.wake()

    @direct_call
    def on_timeout(self, request: Request) -> bool:
        if request.queue not in (self.name, self._batcher.name):
            return False
        flight = self._cache.members.get(request) if self._cache else None
        if flight and flight.leader.batch is not None:
            return True  # Its answer is already being computed.
        if self._admission.limits(request.level).timeout_action != "DELAY":
            return False
        self._batcher.delay(request)
        if self._order is not None:
            self._order.forget(request)
        return True

    def receive(
        self, message: SchedulerMessage | ToOwner | FromBatcher | CacheHit | Tokenized
    ) -> None:
        match message:
            case Completed():
                self._on_completed(message)
            case Tokenized():
                self._on_tokenized(message)
            case CacheHit(request, outputs):
                self._hits.discard(request)
                self._finish([request], [respond_from(outputs, request)], True)
            case BatchLost():
                self._on_batch_lost()
            case Detached(instance):
                instance.deliver(Retire())
            case Resize():
                self._resize(message)
            case Drain():
                self._drain(message)
                self._sync_instances()
            case BatcherIdle() | Emitted() | ReplyDropped() | SequenceReleased():
                pass  # The first only prompts `after_messages`, and the rest are for sequences.
            case _:
                self._on_instance(message)

    def restart(self, error: BaseException) -> None:
        self._hits.clear()
        if self._cache is not None:
            self._cache.clear()
        if self._order is not None:
            self._order.results.clear()
        if self._tokenizer is not None:
            self._tokenizer.clear(crash_error(self.name, error))
        super().restart(error)

    def on_stop(self) -> None:
        self._batcher.stop()
        if self._cache is not None:
            self._cache.clear()
        if self._tokenizer is not None:
            self._tokenizer.clear(self._stopped_error())
        self._tokenizer = None
        super().on_stop()

    def _sync_instances(self) -> None:
        for instance, member in list(self._pool.members.items()):
            if member.role != "new":
                self._batcher.deliver((Attach if member.role == "serving" else Detach)(instance))
        self._batcher.deliver(FailWaiting(self.broken))
        if self._draining:
            self._batcher.deliver(Drain())

    def _enqueue(self, request: Request) -> None:
        request.level = request.level or self._admission.level(None)  # It may predate the levels.
        if self._tokenizer is None:
            self._batcher.enqueue(request)
        else:
            self._recorder.hold(request, "tokenizing")
            self._tokenizer.add(request, request.payload, request.spec.nbytes)

    def _on_tokenized(self, message: Tokenized) -> None:
        assert self._tokenizer is not None
        truncated = 0
        for request, inputs in self._tokenizer.results_of(message):
            if isinstance(inputs, Error):
                self._requests.abort([request], inputs)
            elif self._tokenizer.remove(request):
                request.payload, request.spec = inputs.payload, inputs.spec
                truncated += inputs.truncated
                self._recorder.hold(request, None)
                self._batcher.enqueue(request)
        if truncated:
            self._recorder.count(truncated=truncated)

    def _on_completed(self, completed: Completed) -> None:
        requests, results = list(completed.requests), list(completed.results)
        for request, result in zip(completed.requests, completed.results):
            if (cache := self._cache) is None or (flight := cache.members.get(request)) is None:
                continue
            if result is NOT_RUN:
                self._pass_lead(cache, flight)
                continue
            followers = list(flight.followers)
            del cache.flights[flight.key, flight.level]
            for member in request, *followers:
                del cache.members[member]
            requests += followers
            if isinstance(result, Response):
                cache.put(flight.key, outputs := copy_outputs(result))
                results += [respond_from(outputs, follower) for follower in followers]
            else:
                results += copies(result, len(followers))
        self._finish(requests, results, completed.all_ok)

    def _on_batch_lost(self) -> None:
        for flight in list(self._cache.flights.values()) if self._cache else ():
            if self._cache and flight.leader.batch is not None:
                self._pass_lead(self._cache, flight)
        self._sync_instances()

    def _pass_lead(self, cache: Cache, flight: Flight) -> None:
        """The leader will give no answer, so the next identical request is queued."""
        del cache.members[flight.leader]
        if not flight.followers:
            del cache.flights[flight.key, flight.level]
            return
        flight.leader = leader = next(iter(flight.followers))
        del flight.followers[leader]
        leader.queued_ns = self.endpoint.supervisor.clock.now()
        self._recorder.hold(leader, None)
        self._enqueue(leader)
