"""Writes the reply of each OpenAI route. A generation's is whole, or a stream of chunks."""

import base64
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from greenroom.server.openai.requests import CompletionBody, EmbeddingBody, GenerationBody
from greenroom_actors.schedulers.generation.output.results import Completion, ToolCall
from greenroom_actors.schedulers.generation.spec import Tokenizer
from greenroom_runtime.tensors.host import Array

Json = dict[str, Any]
ScoredToken = tuple[Json, list[Json]]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it.


def write_embeddings(
    body: EmbeddingBody, vectors: Iterable[Array], tokens: int, request_id: str | None
) -> bytes:
    def encoded(vector: Array) -> Raw:
        if body.encoding_format == "base64":
            return Raw(b'"%b"' % base64.b64encode(vector.astype("<f4", copy=False).tobytes()))
        return Raw(encode(vector.tolist()))

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"object": "list", "model": body.model, "data": data, "usage": usage}
    return encode(reply | {"id": request_id} if request_id else reply)


class ReplyWriter(ABC):
    """For one request. `id` is also its first choice's request id, for `engine.explain`."""

    def __init__(self, body: GenerationBody, id_prefix: str) -> None:
        self.id = f"{id_prefix}{secrets.token_hex(12)}"
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0
        self._body = body
        self._begun: set[int] = set()

    def admit(self, index: int, prompt: Any, tokenizer: Tokenizer) -> None:
        """A choice is about to be admitted, to the load that has this tokenizer."""
        self._tokenizer = tokenizer

    @abstractmethod
    def whole(self, results: Iterable[Completion]) -> bytes: ...

    @abstractmethod
    def chunks(self, index: int, delta: Completion) -> Iterator[object]:
        """None while there is nothing to tell, as when a stop string may be under way."""

    @abstractmethod
    def last_chunks(self) -> Iterator[object]: ...

    def failure(self, body: Json) -> object:
        """The last event of a stream that fails, from the error's usual body."""
        return body

    def details(self) -> Json:
        """For the request log."""
        tokens = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
        }
        return {"id": self.id, "model": self._body.model, **tokens}

    def _count(self, index: int, delta: Completion) -> bool:
        """Says whether this is the choice's first delta."""
        first = index not in self._begun
        self._begun.add(index)
        self._completion_tokens += len(delta.token_ids)
        if index % self._body.n == 0:  # A prompt counts once, whatever n is.
            self._prompt_tokens += delta.prompt_tokens if first else 0
            self._cached_tokens += delta.usage.cached_tokens if delta.usage else 0
        return first

    def _scored(self, delta: Completion, *, ends: bool = False) -> Iterator[ScoredToken]:
        """Each token with its alternatives. Without `ends`, only those that are in the text."""
        tops = delta.top_logprobs or [{}] * len(delta.token_ids)
        every, tokenizer = ends or self._body.skip_special_tokens is False, self._tokenizer
        for token, logprob, top in zip(delta.token_ids, delta.logprobs or (), tops):
            if every or tokenizer.decode([token]) or not tokenizer.token_bytes(token).strip():
                yield self._token(token, logprob), [self._token(*other) for other in top.items()]

    def _chat_logprobs(self, delta: Completion) -> list[Raw]:
        return [Raw(encode(token | {"top_logprobs": top})) for token, top in self._scored(delta)]

    def _token(self, token: int, logprob: float | None) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": logprob and max(logprob, _LEAST_LOGPROB),
            "bytes": list(raw),
        }


class ChoicesWriter(ReplyWriter):
    """The shape that chats and completions share."""

    def __init__(self, body: GenerationBody, id_prefix: str, kind: str) -> None:
        super().__init__(body, id_prefix)
        self._head = {"id": self.id, "object": kind, "created": int(time.time())}
        self._head["model"] = body.model

    def whole(self, results: Iterable[Completion]) -> bytes:
        choices = []
        for index, result in enumerate(results):
            self._count(index, result)
            choices.append(Raw(encode(self._choice(index, result))))
        return encode(self._head | {"choices": choices, "usage": self._usage()})

    def chunks(self, index: int, delta: Completion) -> Iterator[object]:
        if self._count(index, delta):
            yield from self._opening(index)
        told = delta.text or delta.reasoning or delta.tool_calls or delta.logprobs
        if told or delta.finish_reason:
            yield self._chunk([self._choice(index, delta)])

    def last_chunks(self) -> Iterator[object]:
        if self._body.streams_usage:
            yield self._chunk([])
        yield b"[DONE]"

    def _opening(self, index: int) -> Iterable[bytes]:
        return ()

    def _chunk(self, choices: list[Json]) -> bytes:
        chunk: Json = self._head | {"choices": choices}
        if (options := self._body.stream_options) and options.include_usage:
            counts = options.continuous_usage_stats or not choices
            chunk["usage"] = self._usage() if counts else None
        return encode(chunk)

    def _choice(self, index: int, delta: Completion) -> Json:
        choice = {"index": index, "finish_reason": delta.finish_reason, "logprobs": None}
        return choice | self._content(index, delta)

    @abstractmethod
    def _content(self, index: int, delta: Completion) -> Json:
        """The fields of a choice that differ by route."""

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class ChatWriter(ChoicesWriter):
    def __init__(self, body: GenerationBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, "chatcmpl-", kind)
        self._calls: set[str] = set()  # The ids of those that have begun.

    def _opening(self, index: int) -> Iterable[bytes]:
        # As OpenAI's do. Its clients count a log-probability twice if a first chunk holds one.
        role = {"role": "assistant", "content": ""}
        opening = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
        return [self._chunk([opening])]

    def _content(self, index: int, delta: Completion) -> Json:
        message = delta.message
        if delta.tool_calls and not delta.text:
            message["content"] = None
        if delta.reasoning:  # Clients look under one name or the other.
            message["reasoning_content"] = delta.reasoning
        if self._body.stream:
            del message["role"]
            if delta.tool_calls:
                message["tool_calls"] = list(map(self._call_piece, delta.tool_calls))
        content: Json = {"delta" if self._body.stream else "message": message}
        if delta.logprobs is not None:
            content["logprobs"] = {"content": self._chat_logprobs(delta)}
        return content

    def _call_piece(self, call: ToolCall) -> Json:
        """Clients join every string of a call's pieces, so only the first has its id and name."""
        if call.id in self._calls:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls.add(call.id)
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": call.id, "type": "function", "function": function}


class CompletionWriter(ChoicesWriter):
    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body, "cmpl-", "text_completion")
        self._echoes, self._only_echoes = body.echo, body.only_echoes
        self._to_echo: dict[int, Any] = {}
        self._offsets: dict[int, int] = {}

    def admit(self, index: int, prompt: Any, tokenizer: Tokenizer) -> None:
        super().admit(index, prompt, tokenizer)
        self._offsets[index] = len(prompt) if isinstance(prompt, str) and not self._echoes else 0
        if self._echoes:
            self._to_echo[index] = prompt

    def _count(self, index: int, delta: Completion) -> bool:
        return super()._count(index, self._asked_for(delta))

    def _content(self, index: int, delta: Completion) -> Json:
        delta, tokenizer = self._asked_for(delta), self._tokenizer
        prompt = self._to_echo.pop(index, "")
        as_text = isinstance(prompt, str)
        echoed = prompt if as_text else tokenizer.decode(prompt, tokenizer.special_tokens)
        content: Json = {"text": echoed + delta.text, "finish_reason": delta.finish_reason}
        if delta.logprobs is not None:
            rows = [self._row(index, *scored) for scored in self._scored_prompt(delta)]
            if rows:  # The tokenizer may have added to the text, or changed it.
                self._offsets[index] = len(echoed)
            # Scorers count back from the last token, so with an echo an end token is listed too.
            rows += [self._row(index, *each) for each in self._scored(delta, ends=self._echoes)]
            names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            content["logprobs"] = {name: [row[at] for row in rows] for at, name in enumerate(names)}
        return content

    def _asked_for(self, delta: Completion) -> Completion:
        """A generation has at least one token, which a request for none is not given."""
        if not self._only_echoes:
            return delta
        return replace(delta, text="", token_ids=[], finish_reason="length")

    def _scored_prompt(self, delta: Completion) -> Iterator[ScoredToken]:
        tokens = delta.prompt_token_ids or ()
        tops = delta.prompt_top_logprobs or [None] * len(tokens)
        for token, logprob, top in zip(tokens, delta.prompt_logprobs or (), tops):
            others = [self._token(*other) for other in (top or {}).items()]
            yield self._token(token, logprob), others

    def _row(self, index: int, token: Json, top: list[Json]) -> tuple[Any, ...]:
        others = {other["token"]: other["logprob"] for other in [*top, token]}
        encoded = None if token["logprob"] is None else Raw(encode(others))
        return token["token"], token["logprob"], encoded, self._advance(index, token["bytes"])

    def _advance(self, index: int, raw: list[int]) -> int:
        """Where a token starts in the prompt and text, in characters."""
        start = self._offsets[index]
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in raw)
        return start
