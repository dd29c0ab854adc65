"""What a caller gets back."""

from collections.abc import Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from greenroom_actors.core.request import Request, RequestId


class Timing(Struct, frozen=True):
    """Seconds that a request spent waiting, and in each stage of its batch."""

    queue: float
    collect: float
    compute: float
    split: float
    total: float


class Response(dict[str, Any]):
    """A request's outputs by name. The arrays are the caller's own."""

    __slots__ = ("request_record",)
    request_record: Request
    parameters: Mapping[str, bool | int | str] = MappingProxyType({})
    """Those that a model.py gave with it."""
    is_last = False
    """True if a model.py said so as it sent it. A stream may also end without such a response."""

    @property
    def id(self) -> RequestId:
        """The `request_id`, or the one that the engine chose. `engine.explain` takes it."""
        return self.request_record.id

    @property
    def timing(self) -> Timing:
        request = self.request_record
        marks = [request.arrived_ns]
        if batch := request.batch:
            stages = batch.started_ns, batch.collected_ns, batch.computed_ns, batch.split_ns
        else:
            stages = (request.ended_ns,) * 4
        for mark in *stages, request.ended_ns:
            marks.append(max(mark, marks[-1]))  # A stream's later marks are not set yet.
        queue, collect, compute, split = ((b - a) / 1e9 for a, b in pairwise(marks[:5]))
        return Timing(queue, collect, compute, split, (marks[-1] - marks[0]) / 1e9)


class _MarkedResponse(Response):
    """Apart, so that a plain response has no more to fill in."""

    __slots__ = ("is_last", "parameters")


def respond(request: Request, outputs: Any = ()) -> Response:
    response = Response(outputs)
    response.request_record = request
    return response


def respond_marked(
    request: Request, parameters: Mapping[str, bool | int | str], is_last: bool = False
) -> Response:
    response = _MarkedResponse()
    response.request_record, response.is_last = request, is_last
    response.parameters = dict(parameters)
    return response
