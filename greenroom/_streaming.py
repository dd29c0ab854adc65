"""The `async with` block of a streamed request."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from greenroom_actors.request import Request
from greenroom_actors.shell import Shell


@asynccontextmanager
async def streaming(shell: Shell, submit: Callable[[], Request]) -> AsyncIterator[Any]:
    request = submit()
    try:
        yield request.reply
    finally:
        shell.cancel(request)
