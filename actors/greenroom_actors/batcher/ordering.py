"""Releasing results in the order in which their requests were queued."""

from collections import OrderedDict
from typing import Any

from greenroom_actors.core.request import Request
from greenroom_actors.core.stream import Stream

_UNFINISHED = object()


class ReleaseOrder:
    """A result is held until every earlier request has ended, and so is a stream's reading."""

    def __init__(self) -> None:
        self._results: OrderedDict[Request, Any] = OrderedDict()

    def __len__(self) -> int:
        return len(self._results)

    def __contains__(self, request: Request) -> bool:
        return request in self._results

    def has_result(self, request: Request) -> bool:
        return self._results.get(request, _UNFINISHED) is not _UNFINISHED

    def enter(self, request: Request) -> None:
        if request not in self._results:
            if self._results and isinstance(request.reply, Stream):
                request.reply.held = True
            self._results[request] = _UNFINISHED

    def put(self, request: Request, result: Any) -> None:
        if self._results.get(request) is _UNFINISHED:
            self._results[request] = result
            request.deadline_ns = None

    def forget(self, request: Request) -> None:
        del self._results[request]
        if isinstance(request.reply, Stream):
            request.reply.release()

    def release(self) -> tuple[list[Request], list[Any]]:
        """Take the results at the front, and open the stream of the first unfinished request."""
        requests, results = [], []
        while self._results:
            request, result = next(iter(self._results.items()))
            if result is _UNFINISHED:
                if isinstance(request.reply, Stream) and request.reply.held:
                    request.reply.release()
                break
            del self._results[request]
            requests.append(request)
            results.append(result)
        return requests, results
