"""Runs a request's choices side by side. If one fails or the client leaves, all are cancelled.

Each choice has a task, and all are admitted in one turn of the loop. So no reload can come between
them, and one load of the model answers the whole request.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from greenroom.api.llm.handle import LLMHandle
from greenroom.server.frontend import Frontend
from greenroom.server.openai.replies import ReplyWriter
from greenroom.server.openai.requests import GenerationBody
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.sampling import Sampling

_MANY_LOGPROBS = 32  # Tokens, each with its alternatives: too many to write on the loop.


class Choices:
    def __init__(
        self,
        frontend: Frontend,
        llm: LLMHandle,
        adapter: str | None,
        body: GenerationBody,
        choices: Sequence[tuple[Any, Sampling]],
        writer: ReplyWriter,
    ) -> None:
        self._frontend = frontend
        self._llm = llm
        self._adapter = adapter
        self._body = body
        self._choices = choices
        self._writer = writer

    async def reply(self) -> bytes:
        async def generate(index: int) -> Completion:
            return await self._llm.generate(*self._choices[index], **self._admit(index))

        tasks = [asyncio.create_task(generate(index)) for index in range(len(self._choices))]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return await self._frontend.run(_is_large(*results), self._writer.whole, results)

    async def events(self) -> AsyncGenerator[object, None]:
        """Nothing comes before the first token, so a refusal or a timeout still gets its status."""
        async with aclosing(self._only() if len(self._choices) == 1 else self._merged()) as deltas:
            async for index, delta in deltas:
                chunks = self._writer.chunks(index, delta)
                for chunk in await self._frontend.run(_is_large(delta), tuple, chunks):
                    yield chunk
        for chunk in self._writer.last_chunks():
            yield chunk

    async def _only(self) -> AsyncGenerator[tuple[int, Completion], None]:
        async with self._stream(0) as deltas:
            async for delta in deltas:
                yield 0, delta

    async def _merged(self) -> AsyncGenerator[tuple[int, Completion], None]:
        left = len(self._choices)
        queue = asyncio.Queue[tuple[int, Completion] | Exception | None](left)
        all_accepted = asyncio.Barrier(left)

        async def relay(index: int) -> None:
            try:
                async with self._stream(index) as deltas:
                    await all_accepted.wait()
                    async for delta in deltas:
                        await queue.put((index, delta))
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(relay(index)) for index in range(left)]
        try:
            while left:
                if isinstance(item := await queue.get(), Exception):
                    raise item
                if item is None:
                    left -= 1
                else:
                    yield item
        finally:
            for task in tasks:
                task.cancel()

    def _stream(self, index: int) -> AbstractAsyncContextManager[AsyncIterator[Completion]]:
        return self._llm.stream(*self._choices[index], **self._admit(index))

    def _admit(self, index: int) -> dict[str, Any]:
        """The options of a choice that is about to be admitted."""
        self._writer.admit(index, self._choices[index][0], self._llm.tokenizer)
        return {
            "adapter": self._adapter,
            "priority": self._body.priority,
            "cache_salt": self._body.cache_salt,
            "request_id": f"{self._writer.id}-{index}" if index else self._writer.id,
        }


def _is_large(*results: Completion) -> bool:
    scored = (len(each.logprobs or ()) + len(each.prompt_logprobs or ()) for each in results)
    return sum(scored) > _MANY_LOGPROBS
