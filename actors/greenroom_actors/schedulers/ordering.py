"""`preserve_ordering`: requests end in the order in which they were queued."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from greenroom_actors.core.request import Request
from greenroom_actors.core.stream import Stream
from greenroom_actors.messages import EndpointRef

_UNFINISHED = object()


class ReleaseOrder:
    """A result is held until every earlier request has ended, and so is a stream's reading."""

    def __init__(self, endpoint: EndpointRef) -> None:
        self.results: OrderedDict[Request, Any] = OrderedDict()
        self._requests = endpoint.requests
        self._recorder = endpoint.recorder

    def enter(self, request: Request) -> None:
        if request not in self.results:
            if self.results and isinstance(request.reply, Stream):
                request.reply.held = True
            self.results[request] = _UNFINISHED

    def finish(self, requests: Sequence[Request], results: Sequence[Any], all_ok: bool) -> None:
        """As the table's `finish`, but each in its turn."""
        for request, result in zip(requests, results):
            if request not in self.results:
                self._requests.finish([request], [result], all_ok)
            elif self.results[request] is _UNFINISHED:
                self.results[request] = result
                request.deadline_ns = None
        self._release()
        for request in requests:
            if request in self.results:
                self._recorder.hold(request, "ordering")

    def forget(self, request: Request) -> None:
        """No result waits for this request any more, and it waits for none."""
        if request in self.results:
            del self.results[request]
            if isinstance(request.reply, Stream):
                request.reply.release()
            self._release()

    def _release(self) -> None:
        """End those at the front, and open the stream of the first that is unfinished."""
        requests, results = [], []
        while self.results:
            request, result = next(iter(self.results.items()))
            if result is _UNFINISHED:
                if isinstance(request.reply, Stream) and request.reply.held:
                    request.reply.release()
                break
            del self.results[request]
            requests.append(request)
            results.append(result)
        if requests:
            self._requests.finish(requests, results, False)
