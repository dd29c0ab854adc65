"""The dynamic scheduler: one batcher for all of a model's instances, behind an optional cache.

A request for a text encoder passes through the tokenizer stage, between the cache and the batcher.
"""

from functools import partial
from typing import Any, cast

from msgspec import Struct

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.batcher.admission import Admission
from greenroom_actors.batcher.policy import DynamicPolicy
from greenroom_actors.collector.items import ANY_ITEM, ITEM
from greenroom_actors.config import DynamicBatching, ModelConfig, QueuePolicy
from greenroom_actors.core.errors import Error, InvalidRequest, Unavailable, WrongLoop, copies
from greenroom_actors.core.job import NOT_RUN, Job
from greenroom_actors.core.request import InputSpec, Options, Request, Step
from greenroom_actors.core.response import Response
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.rate_limiter import Limiter
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.definition import ModelDefinition, TokenizingValidator
from greenroom_actors.schedulers.dynamic.cache import (
    Cache,
    Flight,
    Outputs,
    cache_key,
    copy_outputs,
    respond_from,
)
from greenroom_actors.schedulers.dynamic.latency import LatencyPolicy
from greenroom_actors.schedulers.dynamic.shedding import SheddingBatcher
from greenroom_actors.schedulers.tokenizing import Tokenized, TokenizerStage

# With no scheduler named, Triton runs requests singly and ignores their timeouts.
_NO_BATCHING = DynamicBatching(default_queue_policy=QueuePolicy(allow_timeout_override=False))


def batching_of(config: ModelConfig) -> DynamicBatching:
    if config.dynamic_batching is False:
        return _NO_BATCHING
    return config.dynamic_batching or DynamicBatching()


def make_policy(config: ModelConfig, pads: bool) -> DynamicPolicy:
    max_size = 0 if config.dynamic_batching is False else config.max_batch_size
    batching = batching_of(config)
    return (LatencyPolicy if batching.latency_target else DynamicPolicy)(max_size, batching, pads)


def _asks_more(options: Options) -> bool:
    """Whether they ask more than a place at the end of the queue."""
    return bool(
        options.priority
        or options.timeout_ns
        or options.sequence_id
        or options.start
        or options.end
    )


class Hit(Struct, frozen=True):
    """Answered on the loop's next turn, so that a caller with only hits cannot starve the loop."""

    request: Request
    outputs: Outputs


class DynamicScheduler(Scheduler):
    def __init__(self, endpoint: Endpoint, definition: ModelDefinition, limiter: Limiter) -> None:
        super().__init__(endpoint, definition, limiter)
        config, batching = self.config, batching_of(self.config)
        self.cache = Cache(config.response_cache.max_bytes) if config.response_cache else None
        self._admission = Admission(batching)
        self._check = None if definition.validator is ANY_ITEM else definition.validator.check
        self._batcher = (SheddingBatcher if batching.latency_target else Batcher)(
            f"{self.name}/batcher",
            self,
            partial(make_policy, config, definition.validator.pads),
            ordered=batching.preserve_ordering,
        )
        self.batchers.append(self._batcher)
        self._tokenizer: TokenizerStage[Any] | None = None
        if isinstance(definition.validator, TokenizingValidator):
            self._tokenizer = TokenizerStage(self.name, definition.validator.tokenize, self.send)
        tokenizes = self._tokenizer is not None
        self._unconditional = self._admission.unconditional and not (
            self.cache or self.streams or batching.preserve_ordering or tokenizes
        )

    def submit(self, inputs: Any, options: Options | None) -> Request:
        batcher, check, spec = self._batcher, self._check, None
        try:
            payload, spec = (inputs, ITEM) if check is None else check(inputs, options)
            if not self._unconditional or self.broken or (options and _asks_more(options)):
                return self._submit_checked(payload, spec, options)
            request = self.endpoint.admit(payload, spec, batcher.name, options)
        except WrongLoop:
            raise  # From another thread, even counting the refusal would be a race.
        except Error as error:
            self.endpoint.refused(error, options, spec.rows if spec else 0, spec)
            raise
        add = batcher.policy.add  # `enqueue`, without the call.
        add(request)
        if not batcher.awake:
            batcher.wake()
        return request

    def withdraw(self, request: Request, step: Step | None, error: Error) -> None:
        if request.queue != self._batcher.name:
            return
        queued = self._batcher.withdraw(request)
        if self._tokenizer and self._tokenizer.remove(request):
            queued = True
            self.endpoint.hold(request, None)
            self.wake()
        if self.cache and (flight := self.cache.members.get(request)):
            if request is not flight.leader:
                del self.cache.members[request], flight.followers[request]
            elif queued:
                self._pass_lead(self.cache, flight)

    def spare(self, request: Request) -> bool:
        if request.queue != self._batcher.name:
            return False
        flight = self.cache.members.get(request) if self.cache else None
        if flight and flight.leader.batch is not None:
            return True  # Its answer is already being computed.
        if self._admission.limits(request.level).timeout_action == "DELAY":
            if not self._tokenizing(request):
                self._policy.queue.delay(request)
            self._batcher.stop_ordering(request)
            self._batcher.wake()
            return True
        return False

    def complete(self, batcher: Batcher, job: Job, results: list[Any], clean: bool) -> None:
        if (cache := self.cache) is None:
            batcher.answer(job.requests, results, clean)
            return
        requests, results = list(job.requests), list(results)
        for request, result in zip(job.requests, results.copy()):
            if (flight := cache.members.get(request)) is None:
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
        batcher.answer(requests, results, clean)

    def end_early(self, batcher: Batcher, request: Request, result: Any) -> None:
        batcher.answer([request], [result], clean=False)

    def belongs_in(self, batcher: Batcher, request: Request) -> bool:
        flight = self.cache.members.get(request) if self.cache else None
        if (flight and flight.leader is not request) or request.queue != batcher.name:
            return False
        if self._tokenizing(request):
            return False
        if any(isinstance(hit, Hit) and hit.request is request for hit in self.mailbox):
            return False
        return not (batcher.order and batcher.order.has_result(request))

    def receive(self, message: Hit | Tokenized) -> None:
        if isinstance(message, Tokenized):
            self._queue_tokens(message)
            return
        request = message.request
        self._batcher.answer([request], [respond_from(message.outputs, request)], clean=True)

    def settle(self) -> None:
        batcher = self._batcher
        for instance in [i for i in batcher.instances if i.retiring and not batcher.uses(i)]:
            batcher.instances.remove(instance)
            self.dismiss(instance)
        self.winding_down = self.draining or any(i.retiring for i in batcher.instances)
        super().settle()

    def halt(self) -> None:
        if self.cache:
            self.cache.clear()
        if self._tokenizer is not None:
            self._tokenizer.clear(Unavailable(self.endpoint.closed))
        super().halt()

    @property
    def idle(self) -> bool:
        return super().idle and not self.mailbox and not self._tokenizer

    @property
    def _policy(self) -> DynamicPolicy:
        return cast(DynamicPolicy, self._batcher.policy)

    def _attach(self, instance: Instance) -> None:
        instance.batcher = self._batcher
        self._batcher.instances.append(instance)
        self._batcher.wake()

    def _detach(self, instance: Instance) -> None:
        instance.retiring, instance.stages = True, False

    def _submit_checked(self, payload: Any, spec: InputSpec, options: Options | None) -> Request:
        endpoint, admission, batcher, cache = (
            self.endpoint,
            self._admission,
            self._batcher,
            self.cache,
        )
        self.check_options(options)
        if options is not None and (options.sequence_id or options.start or options.end):
            raise InvalidRequest(
                f"Model {endpoint.model_name!r} has no sequence_batching, so it takes no "
                "sequence_id, start or end."
            )
        if self._tokenizer is None:  # The cost of text is only a guess.
            admission.check_cost(spec)
        level = admission.level(options)
        if options is not None and (ignored := admission.ignored(level, options)):
            self.warn_once(ignored)
        began_ns = self.supervisor.clock.now() if cache else 0
        key = cache_key(payload, spec, options.cache_salt if options else b"") if cache else None
        cached = cache.get(key) if cache and key else None
        flight = cache.flights.get((key, level)) if cache and key else None
        if cached is None and flight is None:
            tokenizing = self._tokenizer.count_at(level) if self._tokenizer else 0
            admission.check_room(level, self._policy.queue.count_at(level) + tokenizing)
        if key and cached is None and self._tokenizer is None:
            # The answer is stored under this key, so the caller must not be able to change them.
            payload = {name: array.copy() for name, array in payload.items()}
        request = endpoint.admit(payload, spec, batcher.name, options)
        request.level = level
        if batcher.order is not None:
            batcher.order.enter(request)
        if cached is not None:
            endpoint.counters.count_lookup(request.arrived_ns - began_ns, hit=True)
            self.send(Hit(request, cached))
            return request
        if timeout_ns := admission.timeout_ns(level, options):
            endpoint.set_deadline(request, request.arrived_ns + timeout_ns)
        if cache and flight:
            endpoint.counters.count_lookup(request.arrived_ns - began_ns, hit=True)
            flight.followers[request] = None
            cache.members[request] = flight
            endpoint.hold(request, "identical_request")
            return request
        if cache and key:
            endpoint.counters.count_lookup(request.arrived_ns - began_ns, hit=False)
            cache.members[request] = cache.flights[key, level] = Flight(key, level, request)
        self._enqueue(request)
        return request

    def _enqueue(self, request: Request) -> None:
        if self._tokenizer is None:
            self._batcher.enqueue(request)
        else:
            self.endpoint.hold(request, "tokenizing")
            self._tokenizer.add(request, request.payload, request.spec.nbytes)

    def _tokenizing(self, request: Request) -> bool:
        return self._tokenizer is not None and request in self._tokenizer

    def _queue_tokens(self, message: Tokenized) -> None:
        assert self._tokenizer is not None
        for request, inputs in zip(message.requests, message.results):
            if isinstance(inputs, Error):
                self.endpoint.abort([request], inputs)
            elif self._tokenizer.remove(request):
                request.payload, request.spec = inputs.payload, inputs.spec
                self.endpoint.counters.truncated += inputs.truncated
                self.endpoint.hold(request, None)
                self._batcher.enqueue(request)

    def _pass_lead(self, cache: Cache, flight: Flight) -> None:
        """The leader has ended without running, so the next identical request is queued."""
        del cache.members[flight.leader]
        if not flight.followers:
            del cache.flights[flight.key, flight.level]
            return
        flight.leader = leader = next(iter(flight.followers))
        del flight.followers[leader]
        leader.queued_ns = self.supervisor.clock.now()
        self.endpoint.hold(leader, None)
        self._enqueue(leader)
