"""The `async with` block of a streamed request."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Self, cast

from greenroom_actors.request import Request
from greenroom_actors.response import Response
from greenroom_actors.shell import Shell
from greenroom_actors.stream import Stream


@asynccontextmanager
async def streaming(shell: Shell, submit: Callable[[], Request]) -> AsyncIterator[Any]:
    request = submit()
    try:
        yield _Responses(cast(Stream, request.reply))
    finally:
        shell.cancel(request)


class _Responses:
    """The reader's end of a stream, without the producer's methods."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Response]:
        return anext(self._stream)
