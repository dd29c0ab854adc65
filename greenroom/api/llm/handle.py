"""The handle through which callers use a loaded language model."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from greenroom.api.handle import Handle, SyncHandle
from greenroom.api.streaming import StreamReader
from greenroom.api.sync import blocking, blocking_stream
from greenroom_actors.core.errors import ConfigError, InvalidRequest, Unavailable
from greenroom_actors.core.request import Options, RequestId, make_options
from greenroom_actors.registry import read_off_loop
from greenroom_actors.schedulers.generation.adapters import check_adapter, check_count, find
from greenroom_actors.schedulers.generation.chat import read_chat
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.processor import GenerationInput
from greenroom_actors.schedulers.generation.sampling import DEFAULT_SAMPLING, Sampling
from greenroom_actors.schedulers.generation.scheduler import (
    GenerationScheduler,
    SetAdapter,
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

    @property
    def adapters(self) -> list[str]:
        """The names that a request's `adapter` may have."""
        return sorted(cast(GenerationScheduler, self._endpoint.scheduler).adapters)

    def tokenizer_for(self, adapter: str | None) -> Tokenizer:
        """An adapter's may have a chat template of its own. Raises InvalidRequest."""
        adapters = cast(GenerationScheduler, self._endpoint.scheduler).adapters
        text = None if adapter is None else find(adapters, adapter).text
        return self.tokenizer if text is None else text[1]

    async def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Add a LoRA adapter from peft, or replace the one of this name, until the next reload.

        Requests that have come already finish as they began. Raises ConfigError or Unavailable,
        and has then changed nothing.
        """
        folder, scheduler = check_adapter(name, source), self._live_scheduler()
        read = scheduler.read_adapter
        assert read is not None
        adapter = await read_off_loop(self.name, lambda: read(folder), f"reading adapter {name!r}")
        if scheduler is not self._live_scheduler():
            raise Unavailable(f"Model {self.name!r} was reloaded meanwhile. Load {name!r} again.")
        check_count(len({*scheduler.adapters, name}))
        scheduler.deliver(SetAdapter(name, adapter))

    async def unload_adapter(self, name: str) -> None:
        """Requests that have it finish, and later ones are refused. Raises ConfigError."""
        scheduler = self._live_scheduler()
        if name not in (names := self.adapters):
            raise ConfigError(f"Model {self.name!r} has no adapter {name!r}. It has {names}.")
        scheduler.deliver(SetAdapter(name, None))

    @property
    def vocab_size(self) -> int:
        return cast(GenerationScheduler, self._endpoint.scheduler).vocab_size

    async def generate(
        self,
        prompt: Prompt | Handover,
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: RequestId | None = None,
        cache_salt: str | bytes = b"",
        adapter: str | None = None,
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
        extras = decoder_prompt, cross_attention_mask
        call = GenerationInput(
            prompt, _or_default(sampling), *extras, speculative, adapter_name=adapter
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
        adapter: str | None = None,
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
            prompt, _or_default(sampling), *extras, False, prefills=True, adapter_name=adapter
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
        adapter: str | None = None,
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
        extras = decoder_prompt, cross_attention_mask
        call = GenerationInput(
            prompt, _or_default(sampling), *extras, speculative, adapter_name=adapter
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

    def _live_scheduler(self) -> GenerationScheduler:
        scheduler = cast(GenerationScheduler, self._endpoint.scheduler)
        if scheduler.stopped:
            raise Unavailable(f"Model {self.name!r} is not loaded.")
        return scheduler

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
    load_adapter = blocking(LLMHandle.load_adapter)
    unload_adapter = blocking(LLMHandle.unload_adapter)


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
