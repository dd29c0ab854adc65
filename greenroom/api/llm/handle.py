"""The handle through which callers use a loaded language model."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from greenroom.api.handle import Handle, SyncHandle
from greenroom.api.streaming import StreamReader
from greenroom.api.sync import blocking, blocking_stream
from greenroom_actors.core.request import Options, RequestId, make_options
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.processor import GenerationInput
from greenroom_actors.schedulers.generation.sampling import DEFAULT_SAMPLING, Sampling
from greenroom_actors.schedulers.generation.scheduler import (
    GenerationScheduler,
)
from greenroom_actors.schedulers.generation.spec import Tokenizer
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | ArrayLike


class LLMHandle(Handle):
    """What `engine.load` returns for a `gr.LLM`. It stays valid when the model is reloaded."""

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the current load, for `encode`, `decode` and `token_bytes`."""
        return cast(GenerationScheduler, self._endpoint.scheduler).tokenizer

    async def generate(
        self,
        prompt: Prompt | Handover,
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
        cache_salt: str | bytes = b"",
        decoder_prompt: str | Sequence[int] | None = None,
        cross_attention_mask: Any = None,
        speculative: Speculation | Literal[False] | None = None,
    ) -> Completion:
        """Continue text, token ids or chat messages. With an encoder, the prompt is its input.

        A `Handover` brings its own sampling. Cancelling frees the request's place and blocks by the
        next step. Raises InvalidRequest, QueueFull, QueueTimeout, ModelError or Unavailable.
        """
        call = GenerationInput(
            prompt, _or_default(sampling), decoder_prompt, cross_attention_mask, speculative
        )
        options = make_options(request_id, priority, queue_timeout, None, cache_salt)
        return cast(Completion, await self._ask(call, options))

    async def prefill(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
        cache_salt: str | bytes = b"",
        decoder_prompt: str | Sequence[int] | None = None,
        cross_attention_mask: Any = None,
    ) -> Handover:
        """Read the prompt and draw the first token, for another engine's `generate` or `stream`.

        Once it returns, this engine holds nothing for the request. Raises as `generate` does.
        """
        extras = decoder_prompt, cross_attention_mask
        call = GenerationInput(
            prompt, _or_default(sampling), *extras, speculative=False, prefills=True
        )
        options = make_options(request_id, priority, queue_timeout, None, cache_salt)
        return cast(Handover, await self._ask(call, options))

    @asynccontextmanager
    async def stream(
        self,
        prompt: Prompt | Handover,
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
        cache_salt: str | bytes = b"",
        decoder_prompt: str | Sequence[int] | None = None,
        cross_attention_mask: Any = None,
        speculative: Speculation | Literal[False] | None = None,
    ) -> AsyncIterator[AsyncIterator[Completion]]:
        """As `generate`, a step at a time. Entering admits the request; leaving cancels it."""
        call = GenerationInput(
            prompt, _or_default(sampling), decoder_prompt, cross_attention_mask, speculative
        )
        options = make_options(request_id, priority, queue_timeout, None, cache_salt, stream=True)
        scheduler = cast(GenerationScheduler, self._endpoint.scheduler)
        request = scheduler.submit(call, options)
        chunks = StreamReader(request)
        try:
            await scheduler.accepted(request)
            yield chunks
        finally:
            self._endpoint.cancel(request)

    async def _ask(self, call: GenerationInput, options: Options | None) -> object:
        request = self._endpoint.scheduler.submit(call, options)
        try:
            return await request.reply  # type: ignore[misc]
        except BaseException:
            self._endpoint.cancel(request)
            raise

    @property
    def sync(self) -> "SyncLLMHandle":
        """The same calls, blocking, for any thread but the loop's own."""
        return SyncLLMHandle(self)


class SyncLLMHandle(SyncHandle[LLMHandle]):
    generate = blocking(LLMHandle.generate)
    prefill = blocking(LLMHandle.prefill)
    stream = blocking_stream(LLMHandle.stream)


def _or_default(sampling: Sampling | None) -> Sampling:
    return DEFAULT_SAMPLING if sampling is None else sampling
