"""The handle through which callers use a loaded language model."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from greenroom.api.handle import Handle, SyncHandle
from greenroom.api.streaming import StreamReader
from greenroom.api.sync import blocking, blocking_stream
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import Options, RequestId, make_options
from greenroom_actors.schedulers.generation.chat import read_chat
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
Tool = Mapping[str, Any] | Callable[..., Any]


class LLMHandle(Handle):
    """What `engine.load` returns for a `gr.LLM`. It stays valid when the model is reloaded."""

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the current load, for `encode`, `decode` and `token_bytes`."""
        return cast(GenerationScheduler, self._endpoint.scheduler).tokenizer

    @property
    def max_seq_len(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return cast(GenerationScheduler, self._endpoint.scheduler).limits.max_seq_len

    async def generate(
        self,
        prompt: Prompt | Handover,
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
        cache_salt: str | bytes = b"",
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        decoder_prompt: str | Sequence[int] | None = None,
        cross_attention_mask: Any = None,
        speculative: Speculation | Literal[False] | None = None,
    ) -> Completion:
        """Continue text, token ids or chat messages. With an encoder, the prompt is its input.

        A `Handover` brings its own sampling. Cancelling frees the request's place and blocks by the
        next step. Raises InvalidRequest, QueueFull, QueueTimeout, ModelError or Unavailable.
        """
        prompt = _chat(prompt, tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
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
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        decoder_prompt: str | Sequence[int] | None = None,
        cross_attention_mask: Any = None,
    ) -> Handover:
        """Read the prompt and draw the first token, for another engine's `generate` or `stream`.

        Once it returns, this engine holds nothing for the request. Raises as `generate` does.
        """
        prompt = _chat(prompt, tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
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
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        decoder_prompt: str | Sequence[int] | None = None,
        cross_attention_mask: Any = None,
        speculative: Speculation | Literal[False] | None = None,
    ) -> AsyncIterator[AsyncIterator[Completion]]:
        """As `generate`, a step at a time. Entering admits the request; leaving cancels it."""
        prompt = _chat(prompt, tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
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


def _chat(prompt: Any, tools: Sequence[Tool] | None, *options: Any) -> Any:
    if isinstance(tools, list | tuple):
        tools = [_described(tool) if inspect.isroutine(tool) else tool for tool in tools]
    return read_chat(prompt, tools, *options)


def _described(function: Any) -> Mapping[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InvalidRequest(
            f"{function.__name__} cannot be a tool: {error}. It needs type hints, and a docstring "
            'that describes each argument under "Args:".'
        ) from None


def _or_default(sampling: Sampling | None) -> Sampling:
    return DEFAULT_SAMPLING if sampling is None else sampling
