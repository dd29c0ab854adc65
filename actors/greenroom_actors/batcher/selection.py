"""Which queued requests may share the next batch. When it leaves is decided elsewhere."""

import logging
from collections.abc import Iterable
from itertools import accumulate, islice
from math import inf, log, prod
from typing import Any

from msgspec import Struct

from greenroom_actors.config import BatchHooks, DynamicBatching
from greenroom_actors.core.errors import blame
from greenroom_actors.core.policy import Reject
from greenroom_actors.core.records import DispatchReason
from greenroom_actors.core.request import InputSpec, Request

_LEAST_LOOK_AHEAD = 128


class Candidate(Struct, frozen=True, gc=False):
    """The largest batch that could leave now. Any front part of it is a valid batch too."""

    requests: list[Request]
    size: int
    closed: DispatchReason | None  # Why it cannot grow, if it cannot.
    spec: InputSpec | None = None  # Set if it is known that they all share one.


class Selector:
    """Takes the front of the queue, or with grouping, the first request and those most like it."""

    def __init__(self, max_size: int, config: DynamicBatching, pads: bool) -> None:
        self.max_size = max_size
        self.pads = pads
        self.groups = pads if config.group_by_length is None else config.group_by_length
        self.max_cost = config.max_batch_cost or inf
        self.weighs = pads or bool(config.max_batch_cost)  # A batch's work is its cost, not rows.
        self.max_padding = config.max_padding
        self._hooks = config.hooks
        self._only_sizes_matter = config.hooks is None and config.max_batch_cost is None

    def select(self, queue: Iterable[Request]) -> Candidate | Reject:
        front = list(islice(queue, self.max_size + 1))
        spec = front[0].spec
        if self._only_sizes_matter and [r.spec for r in front].count(spec) == len(front):
            count = self.max_size // spec.size
            if len(front) > count:
                return Candidate(front[:count], count * spec.size, "next_too_large", spec)
            return Candidate(front, len(front) * spec.size, None, spec)
        if self.groups:
            front = list(islice(queue, max(4 * self.max_size, _LEAST_LOOK_AHEAD)))
        if (hooks := self._hooks) is None:
            return self._fill(front, None, None)
        try:
            state = hooks.initialize()
        except BaseException as raised:
            return Reject(front[:1], blame("The batching hook initialize", raised))
        try:
            return self._fill(front, hooks, state)
        finally:
            try:
                hooks.finalize(state)
            except BaseException:
                logging.getLogger("greenroom").exception("The batching hook finalize raised")

    def works(self, requests: list[Request]) -> list[float]:
        """The work in each front part of a batch: its padded cost, or else its rows."""
        if self.weighs and not self.pads:
            return list(accumulate([request.spec.cost for request in requests]))
        works: list[float] = list(accumulate([request.spec.rows for request in requests]))
        if self.pads:
            extent = requests[0].spec.extent
            for at, request in enumerate(requests):
                extent = tuple(map(max, extent, request.spec.extent))
                works[at] *= prod(extent)
        return works

    def _fill(
        self, front: list[Request], hooks: BatchHooks | None, state: Any
    ) -> Candidate | Reject:
        batch = _Bin(self, front[0])
        closed: DispatchReason | None = None
        for request in _by_likeness(front) if self.groups else front:
            obstacle = batch.obstacle(request) if batch.requests else None
            if obstacle is None and hooks is not None:
                try:
                    obstacle = None if hooks.include(state, request.payload) else "hook"
                except BaseException as raised:
                    return Reject([request], blame("The batching hook include", raised))
                if obstacle and not batch.requests:
                    return Candidate([request], request.spec.size, obstacle)
            if obstacle is None:
                batch.add(request)
                if batch.size == self.max_size:
                    break
                continue
            closed = closed or obstacle
            if not self.groups or obstacle == "hook":
                break
        unlike = closed in ("padding_limit", "shape_change")
        if self.groups and unlike and sum(r.spec.size for r in front) < self.max_size:
            closed = None  # Others like it may still come, and little is kept waiting.
        return Candidate(batch.requests, batch.size, closed)


class _Bin:
    def __init__(self, selector: Selector, first: Request) -> None:
        self.requests: list[Request] = []
        self.size = 0
        self._selector = selector
        self._key = first.spec.key
        self._extent = first.spec.extent
        self._rows = 0
        self._cost: float = 0

    def obstacle(self, request: Request) -> DispatchReason | None:
        selector, spec = self._selector, request.spec
        if spec.key != self._key:
            return "shape_change"
        if self.size + spec.size > selector.max_size:
            return "next_too_large"
        charged = cost = self._cost + spec.cost
        if selector.pads:
            charged = (self._rows + spec.rows) * prod(map(max, self._extent, spec.extent))
            if charged - cost > selector.max_padding * charged + 1e-9:
                return "padding_limit"
        return "cost_budget" if charged > selector.max_cost else None

    def add(self, request: Request) -> None:
        spec = request.spec
        self.requests.append(request)
        self.size += spec.size
        self._rows += spec.rows
        self._cost += spec.cost
        self._extent = tuple(map(max, self._extent, spec.extent))


def padding_costs(requests: list[Request]) -> tuple[float, float]:
    """A batch's cost without its padding, and with it."""
    specs = [request.spec for request in requests]
    widest = prod(map(max, zip(*(spec.extent for spec in specs))))
    return sum(spec.cost for spec in specs), sum(spec.rows for spec in specs) * widest


def _by_likeness(front: list[Request]) -> list[Request]:
    """The first request, so that none starves, then the others from the nearest in length."""
    length = log(prod(front[0].spec.extent) or 1e-9)
    others = sorted(
        front[1:], key=lambda r: (r.level, abs(log(prod(r.spec.extent) or 1e-9) - length))
    )
    return [front[0], *others]
