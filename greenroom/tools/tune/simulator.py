"""Runs a workload through the engine's own endpoint, scheduler, batcher and policy."""

import asyncio
from collections.abc import Sequence
from math import ceil, inf
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from greenroom.tools.tune.simulated_model import (
    RecordedValidator,
    SimulatedModel,
    SimulationState,
    VirtualLoop,
)
from greenroom.tools.tune.timing import ServiceTimes
from greenroom_actors.collector.items import ItemCollector
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.errors import Error
from greenroom_actors.core.request import InputSpec, Options, Request
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry
from greenroom_actors.schedulers.definition import ModelDefinition


class RecordedRequest(Struct, frozen=True, gc=False):
    at_ns: int
    spec: InputSpec = InputSpec()
    options: Options | None = None
    same_turn: bool = False  # The loop had not been free since the one before.


class Workload(Struct, frozen=True):
    """With `callers`, only that many arrive on time. Each other follows an answer."""

    arrivals: Sequence[RecordedRequest]
    callers: int = 0
    think_ns: int = 0  # From an answer to its caller's next request.

    @property
    def rate(self) -> float:
        """Requests a second, if they all arrive on time."""
        span_ns = self.arrivals[-1].at_ns - self.arrivals[0].at_ns
        return (len(self.arrivals) - 1) * 1e9 / max(span_ns, 1)

    def scaled(self, load: float) -> "Workload":
        """With that many times the callers, or else the same bursts that much closer together."""
        if self.callers:
            return replace(self, callers=max(round(self.callers * load), 1))
        arrivals: list[RecordedRequest] = []
        moved_ns = 0
        for arrival in self.arrivals:
            if not arrival.same_turn:
                moved_ns = round(arrival.at_ns / load) - arrival.at_ns
            arrivals.append(replace(arrival, at_ns=arrival.at_ns + moved_ns))
        return replace(self, arrivals=arrivals)


class Result(Struct, frozen=True, kw_only=True):
    """Times are seconds, and are those of the requests that were answered."""

    throughput: float  # Answers a second.
    p50: float
    p90: float
    p99: float
    lost: float  # The share of requests that were refused, shed or timed out.
    mean_rows: float
    guessed: float = 0  # The share of the answers whose batch was unlike any that was measured.


def simulate(
    config: ModelConfig, workload: Workload, service: ServiceTimes, *, pads: bool = False
) -> Result:
    """What a stateless model would do. It runs a loop of its own, so call it outside any other."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        run = SimulationState(service, cast(VirtualLoop, runner.get_loop()))
        requests = runner.run(_serve(config, workload, run, pads))
    served = [(r.arrived_ns, r.ended_ns) for r in requests if r.failure is None]
    return summarize(served, len(workload.arrivals), run.rows / (run.batches or 1), run.guessed)


def summarize(
    served: Sequence[tuple[int, int]], sent: int, mean_rows: float, guessed: int = 0
) -> Result:
    """`served` has each answered request's arrival and end, in order of arrival."""
    if not served:
        return Result(throughput=0, p50=inf, p90=inf, p99=inf, lost=1, mean_rows=mean_rows)
    took_ns = sorted([ended - arrived for arrived, ended in served])
    span_ns = max([ended for _, ended in served]) - served[0][0]
    return Result(
        throughput=len(served) * 1e9 / max(span_ns, 1),
        p50=took_ns[ceil(0.5 * len(served)) - 1] / 1e9,
        p90=took_ns[ceil(0.9 * len(served)) - 1] / 1e9,
        p99=took_ns[ceil(0.99 * len(served)) - 1] / 1e9,
        lost=1 - len(served) / sent,
        mean_rows=mean_rows,
        guessed=guessed / len(served),
    )


async def _serve(
    config: ModelConfig, workload: Workload, run: SimulationState, pads: bool
) -> list[Request]:
    registry = Registry({}, trace_capacity=0)
    definition = ModelDefinition(
        SimulatedModel(run), config, RecordedValidator(pads), lambda *_: ItemCollector("")
    )
    callers = _Callers(registry.load_now("replay", definition), workload, run.loop)
    await callers.all_sent
    await asyncio.gather(*(r for r in callers.replies if not r.done()), return_exceptions=True)
    for reply in callers.replies:
        reply.exception()  # Or asyncio would log it.
    await registry.close(0)
    return callers.requests


class _Callers:
    """Callbacks, since a task for each request would cost more than scheduling it."""

    def __init__(self, endpoint: Endpoint, workload: Workload, loop: VirtualLoop) -> None:
        self.requests: list[Request] = []
        self.replies: list[asyncio.Future[Any]] = []
        self.all_sent: asyncio.Future[None] = loop.create_future()
        self._submit = endpoint.scheduler.submit
        self._workload = workload
        self._arrivals = workload.arrivals
        self._loop = loop
        self._sent = 0
        self._on_time = min(workload.callers or len(self._arrivals), len(self._arrivals))
        self._answered: dict[int, int] = {}  # How many callers will send again, by when.
        self._arrive(0)

    def _arrive(self, at: int) -> None:
        arrivals = self._arrivals
        self._send(held=False)
        while (at := at + 1) < self._on_time and arrivals[at].same_turn:
            self._send(held=True)
        if at < self._on_time:
            self._loop.call_at_ns(arrivals[at].at_ns - arrivals[0].at_ns, self._arrive, at)

    def _think(self, _: object = None) -> None:
        at_ns = self._loop.now_ns() + self._workload.think_ns
        if at_ns not in self._answered:
            self._loop.call_at_ns(at_ns, self._send_again, at_ns)
        self._answered[at_ns] = self._answered.get(at_ns, 0) + 1

    def _send_again(self, at_ns: int) -> None:
        for position in range(self._answered.pop(at_ns)):
            self._send(held=position > 0)

    def _send(self, *, held: bool) -> None:
        """If the loop is `held` since the last request, the time between them passes here."""
        if self._sent == len(self._arrivals):
            return
        arrival = self._arrivals[self._sent]
        if held and arrival.same_turn:
            self._loop.busy_for(arrival.at_ns - self._arrivals[self._sent - 1].at_ns)
        self._sent += 1
        if self._sent == len(self._arrivals):
            self.all_sent.set_result(None)
        try:
            request = self._submit(arrival.spec, arrival.options)
        except Error:
            if self._workload.callers:
                self._think()
            return
        self.requests.append(request)
        self.replies.append(reply := cast("asyncio.Future[Any]", request.reply))
        if self._workload.callers:
            reply.add_done_callback(self._think)
