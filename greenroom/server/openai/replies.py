"""Writes a generation in the shape of each OpenAI route, whole or as a stream of chunks."""

import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from greenroom.server.openai.bodies import CompletionBody, GenerationBody
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.spec import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it.


class Reply:
    """One call's answer. `id` is also the id of its request, for `engine.explain`."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: GenerationBody, prompts: list[Any], tokenizer: Tokenizer) -> None:
        """`prompts` has one for each choice."""
        self.id = f"{self.prefix}-{secrets.token_hex(12)}"
        self._body = body
        self._tokenizer = tokenizer
        self._head = {"id": self.id, "created": int(time.time()), "model": body.model}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def request_id(self, index: int) -> str:
        return f"{self.id}-{index}" if index else self.id

    def whole(self, results: Iterable[Completion]) -> Json:
        choices = [self._choice(index, result, False) for index, result in enumerate(results)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: Completion) -> Json | None:
        """None while there is nothing to tell, as when a stop string may be under way."""
        if not (delta.text or delta.logprobs or delta.finish_reason):
            return None
        return self._chunk([self._choice(index, delta, True)], None)

    def usage_chunk(self) -> Json:
        return self._chunk([], self._usage())

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": self.chunk_kind, "choices": choices}
        return chunk | {"usage": usage} if self._body.streams_usage else chunk

    def _choice(self, index: int, delta: Completion, streamed: bool) -> Json:
        if delta.usage is not None:
            self._completion_tokens += delta.usage.completion_tokens
            if index % (self._body.n or 1) == 0:  # A prompt counts once, whatever n is.
                self._prompt_tokens += delta.usage.prompt_tokens
                self._cached_tokens += delta.usage.cached_tokens
        choice = {"index": index, "finish_reason": delta.finish_reason, "logprobs": None}
        return choice | self._content(index, delta, streamed)

    def _content(self, index: int, delta: Completion, streamed: bool) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _scored(self, delta: Completion) -> Iterator[tuple[Json, list[Json]]]:
        """Each token of the text, with its alternatives. An end token is no part of the text."""
        tops = delta.top_logprobs or [{}] * len(delta.token_ids)
        for token, logprob, top in zip(delta.token_ids, delta.logprobs or (), tops):
            if self._tokenizer.decode([token]) or not self._tokenizer.token_bytes(token).strip():
                yield self._token(token, logprob), [self._token(*other) for other in top.items()]

    def _token(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(raw),
        }


class ChatReply(Reply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: GenerationBody, prompts: list[Any], tokenizer: Tokenizer) -> None:
        super().__init__(body, prompts, tokenizer)
        self._begun: set[int] = set()

    def _content(self, index: int, delta: Completion, streamed: bool) -> Json:
        message = {"content": delta.text}
        if index not in self._begun:
            self._begun.add(index)
            message["role"] = "assistant"
        content: Json = {"delta" if streamed else "message": message}
        if delta.logprobs is not None:
            tokens = [token | {"top_logprobs": top} for token, top in self._scored(delta)]
            content["logprobs"] = {"content": tokens}
        return content


class CompletionReply(Reply):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: GenerationBody, prompts: list[Any], tokenizer: Tokenizer) -> None:
        super().__init__(body, prompts, tokenizer)
        assert isinstance(body, CompletionBody)
        self._to_echo = dict(enumerate(prompts)) if body.echo else {}
        self._offsets = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts]

    def _content(self, index: int, delta: Completion, streamed: bool) -> Json:
        content: Json = {"text": self._to_echo.pop(index, "") + delta.text}
        if delta.logprobs is not None:
            scored = list(self._scored(delta))
            content["logprobs"] = {
                "tokens": [token["token"] for token, _ in scored],
                "token_logprobs": [token["logprob"] for token, _ in scored],
                "top_logprobs": [
                    {other["token"]: other["logprob"] for other in [*top, token]}
                    for token, top in scored
                ],
                "text_offset": [self._advance(index, token["bytes"]) for token, _ in scored],
            }
        return content

    def _advance(self, index: int, raw: list[int]) -> int:
        """Where a token starts in the prompt and text, in characters."""
        start = self._offsets[index]
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in raw)
        return start
