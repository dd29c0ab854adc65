"""Runs a call's choices side by side. If one fails or the caller leaves, all are cancelled."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any

from greenroom.api.llm.handle import LLMHandle
from greenroom.server.openai.bodies import GenerationBody
from greenroom.server.openai.replies import Json, Reply
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.sampling import Sampling

Choices = Sequence[tuple[Any, Sampling]]


async def whole(llm: LLMHandle, body: GenerationBody, choices: Choices, reply: Reply) -> Json:
    calls = [
        asyncio.create_task(llm.generate(*choice, **_options(body, reply, index)))
        for index, choice in enumerate(choices)
    ]
    try:
        return reply.whole(await asyncio.gather(*calls))
    finally:
        for call in calls:
            call.cancel()


async def streamed(
    llm: LLMHandle, body: GenerationBody, choices: Choices, reply: Reply
) -> AsyncGenerator[object, None]:
    """Nothing comes before the first token, so a refusal or a time-out still gets its status."""
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(llm.stream(*choice, **_options(body, reply, index)))
            for index, choice in enumerate(choices)
        ]
        async for index, delta in await stack.enter_async_context(aclosing(_merged(streams))):
            if chunk := reply.chunk(index, delta):
                yield chunk
    if body.streams_usage:
        yield reply.usage_chunk()
    yield b"[DONE]"


def _options(body: GenerationBody, reply: Reply, index: int) -> dict[str, Any]:
    return {
        "priority": body.priority,
        "cache_salt": body.cache_salt,
        "request_id": reply.request_id(index),
    }


async def _merged(
    streams: list[AsyncIterator[Completion]],
) -> AsyncGenerator[tuple[int, Completion], None]:
    if len(streams) == 1:  # The usual case needs no task for each token.
        async for only in streams[0]:
            yield 0, only
        return

    def read(index: int) -> asyncio.Future[Completion | None]:
        return asyncio.ensure_future(anext(streams[index], None))

    reading = {read(index): index for index in range(len(streams))}
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            for future in sorted(done, key=reading.__getitem__):
                index = reading.pop(future)
                if (delta := future.result()) is not None:
                    reading[read(index)] = index
                    yield index, delta
    finally:
        for future in reading:
            future.cancel()
            future.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
