"""Responses: JSON and server-sent events."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress

import msgspec
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from greenroom.server.errors import ClientGone, ErrorReply, error_reply
from greenroom.server.http.disconnect import CancelOnDisconnect

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


def json_response(
    document: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Bytes are taken to be JSON already."""
    return Response(_encoded(document), status, headers, "application/json")


class NamedEvent(msgspec.Struct, frozen=True):
    name: bytes
    data: object


class EventStream(Response):
    """Sends what a generator yields: bytes as they are, and anything else as JSON.

    The status is sent at the first yield, which may be None for no event. So an error before it
    is raised, and one after it becomes the last event. A disconnect cancels the generator.
    """

    def __init__(
        self, events: AsyncGenerator[object, None], error_body: Callable[[ErrorReply], object]
    ) -> None:
        super().__init__()
        self._events = events
        self._error_body = error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            with CancelOnDisconnect(receive):
                first = await anext(events, None)
            last = None
            try:
                with CancelOnDisconnect(receive):
                    start = {"type": "http.response.start", "status": 200}
                    await _send(send, start | {"headers": [*_EVENT_HEADERS]})
                    await _send_event(send, first)
                    async for event in events:
                        await _send_event(send, event)
            except ClientGone:
                return
            except Exception as error:
                last = self._error_body(error_reply(error))
        with suppress(ClientGone):
            await _send_event(send, last, more=False)


def _encoded(document: object) -> bytes:
    return document if isinstance(document, bytes) else msgspec.json.encode(document)


async def _send_event(send: Send, event: object, *, more: bool = True) -> None:
    body = b""
    if isinstance(event, NamedEvent):
        body = b"event: %b\ndata: %b\n\n" % (event.name, _encoded(event.data))
    elif event is not None:
        body = b"data: %b\n\n" % _encoded(event)
    await _send(send, {"type": "http.response.body", "body": body, "more_body": more})


async def _send(send: Send, message: Message) -> None:
    try:
        await send(message)
    except OSError:  # How a server with ASGI 2.4 says that the client has gone.
        raise ClientGone from None
