"""The calls that a model.py makes to other models (Triton's BLS)."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from greenroom.triton.errors import for_failed_request, for_unknown_model, to_code
from greenroom.triton.stub.triton_python_backend_utils.wire import (
    SEQUENCE_END,
    SEQUENCE_START,
    ErrorCode,
    WireRequest,
    WireResponse,
    pack_tensor,
    unpack_array,
)
from greenroom_actors.collector.validate import TensorValidator
from greenroom_actors.core.errors import Error, InvalidRequest, NotLoaded
from greenroom_actors.core.request import Options, Request, make_options
from greenroom_actors.core.response import Response
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.registry import Registry
from greenroom_actors.schedulers.ensemble.scheduler import EnsembleScheduler

_EMPTY: WireResponse = [], None, None
_CANCELLED: WireResponse = [], ("The call was cancelled.", int(ErrorCode.CANCELLED)), None


class ModelCalls:
    """Those of one process. A failure is a response that has an error.

    A call `blocks` if the caller's instance can do nothing else until it is answered.
    """

    def __init__(self, registry: Callable[[], Registry], caller: tuple[str, int]) -> None:
        self._registry = registry
        self._caller = caller
        self._numbers = count(1)
        self._streams: dict[int, tuple[Endpoint, Request, Stream]] = {}

    async def infer(self, name: str, version: int, sent: WireRequest, blocks: bool) -> WireResponse:
        try:
            endpoint, request = self._submit(name, version, sent, blocks, streams=False)
        except Error as error:
            return _failed(error)
        try:
            return _packed(await request.reply)  # type: ignore[misc]
        except Error as error:
            return _failed(for_failed_request(error, endpoint))
        except BaseException:
            endpoint.abandon(request)
            raise

    async def open_stream(
        self, name: str, version: int, sent: WireRequest, blocks: bool
    ) -> tuple[int, WireResponse, bool]:
        """Its number, and what `read_stream` gives first."""
        try:
            endpoint, request = self._submit(name, version, sent, blocks, streams=True)
        except Error as error:
            return 0, _failed(error), True
        assert isinstance(request.reply, Stream)
        self._streams[number := next(self._numbers)] = endpoint, request, request.reply
        return number, *await self.read_stream(number)

    async def read_stream(self, number: int) -> tuple[WireResponse, bool]:
        """The next response, and whether it is the last."""
        if number not in self._streams:
            return _CANCELLED, True
        endpoint, _, stream = self._streams[number]
        try:
            response = await anext(stream)
            packed, is_last = _packed(response), response.is_last or not endpoint.scheduler.streams
        except StopAsyncIteration:
            packed, is_last = _EMPTY, True
        except Error as error:
            packed, is_last = _failed(for_failed_request(error, endpoint)), True
        if number not in self._streams:
            return _CANCELLED, True
        if is_last:
            self.cancel_stream(number)
        return packed, is_last

    def cancel_stream(self, number: int) -> None:
        if (opened := self._streams.pop(number, None)) is not None:
            opened[0].cancel(opened[1])

    def close(self) -> None:
        for number in list(self._streams):
            self.cancel_stream(number)

    def _submit(
        self, name: str, version: int, sent: WireRequest, blocks: bool, *, streams: bool
    ) -> tuple[Endpoint, Request]:
        try:
            endpoint = self._registry().find(name, None if version == -1 else version)
        except NotLoaded as error:
            raise for_unknown_model(error, name, "Error when running inference: ") from None
        if not isinstance((scheduler := endpoint.scheduler).validator, TensorValidator):
            raise InvalidRequest(f"Model {name!r} does not take and give tensors.")
        if blocks and (name, endpoint.version) == self._caller and scheduler.instance_count == 1:
            raise InvalidRequest(
                f"Model {name!r} called itself, and its only instance would wait for ever. Give it "
                "more instances."
            )
        if scheduler.streams and not streams:
            raise InvalidRequest(f"Model {name!r} answers many times. Call it with decoupled=True.")
        options = _options(endpoint, sent, streams)
        inputs = {tensor[0]: unpack_array(*tensor[1:]) for tensor in sent[0]}
        scheduler = endpoint.scheduler_for(None if options.start else options.sequence_id)
        try:
            return endpoint, scheduler.submit(inputs, options)
        except Error as error:
            raise for_failed_request(error, endpoint, inputs) from None


def _options(endpoint: Endpoint, sent: WireRequest, streams: bool) -> Options:
    """The id is not the `request_id`: models reuse theirs, and a live one must be unique."""
    _, given_id, correlation_id, flags, timeout_us, parameters, outputs = sent
    scheduler = endpoint.scheduler
    stateful = scheduler.config.sequence_batching or (
        isinstance(scheduler, EnsembleScheduler) and scheduler.stateful
    )
    flags = flags if stateful else 0
    options = make_options(
        queue_timeout=timeout_us / 1e6 or None,
        outputs=outputs or None,
        cache_salt=parameters,
        sequence_id=correlation_id or None if stateful else None,
        start=bool(flags & SEQUENCE_START),
        end=bool(flags & SEQUENCE_END),
        stream=streams,
    )
    return replace(options, parent=0, parameters=parameters, caller_id=given_id)


def _packed(response: Response) -> WireResponse:
    tensors = [pack_tensor(name, array) for name, array in response.items()]
    return tensors, None, dict(response.parameters) or None


def _failed(error: Error) -> WireResponse:
    return [], (str(error), to_code(error)), None
