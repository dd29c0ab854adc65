"""The `async with` block of a streamed request."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Self, cast

from greenroom_actors.core.request import Request
from greenroom_actors.core.stream import Stream
from greenroom_actors.endpoint.actor import Endpoint


@asynccontextmanager
async def streaming(endpoint: Endpoint, submit: Callable[[], Request]) -> AsyncIterator[Any]:
    request = submit()
    try:
        yield StreamReader(request)
    finally:
        endpoint.cancel(request)


class StreamReader:
    """A request's stream, without the producer's methods."""

    def __init__(self, request: Request) -> None:
        self._stream = cast(Stream, request.reply)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._stream)
