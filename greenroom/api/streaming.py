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
        yield Reader(request)
    finally:
        endpoint.cancel(request)


class Reader:
    """A request's stream, without the producer's methods. It gives responses, or one `output`."""

    def __init__(self, request: Request, output: str | None = None) -> None:
        self._stream = cast(Stream, request.reply)
        self._output = output

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        response = await anext(self._stream)
        return response if self._output is None else response[self._output]
