"""Writes the reply of each OpenAI route. A generation's is whole, or a stream of chunks."""

import base64
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from greenroom.server.openai.requests import CompletionBody, EmbeddingBody, GenerationBody
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.spec import Tokenizer
from greenroom_runtime.tensors.host import Array

Json = dict[str, Any]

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

    tokenizer: Tokenizer  # Set when the request is admitted.

    def __init__(self, body: GenerationBody, id_prefix: str, kind: str) -> None:
        self.id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._body = body
        self._head = {"id": self.id, "object": kind, "created": int(time.time())}
        self._head["model"] = body.model
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def whole(self, results: Iterable[Completion]) -> bytes:
        choices = [Raw(encode(self._choice(*each))) for each in enumerate(results)]
        return encode(self._head | {"choices": choices, "usage": self._usage()})

    def chunks(self, index: int, delta: Completion) -> Iterator[Json]:
        """None while there is nothing to tell, as when a stop string may be under way."""
        if delta.text or delta.logprobs or delta.finish_reason:
            yield self._chunk([self._choice(index, delta)])

    def usage_chunk(self) -> Json:
        return self._chunk([], self._usage())

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        chunk: Json = self._head | {"choices": choices}
        return chunk | {"usage": usage} if self._body.streams_usage else chunk

    def _choice(self, index: int, delta: Completion) -> Json:
        if delta.usage is not None:
            self._completion_tokens += delta.usage.completion_tokens
            if index % self._body.n == 0:  # A prompt counts once, whatever n is.
                self._prompt_tokens += delta.usage.prompt_tokens
                self._cached_tokens += delta.usage.cached_tokens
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

    def _scored(self, delta: Completion) -> Iterator[tuple[Json, list[Json]]]:
        """Each token of the text, with its alternatives. An end token is no part of the text."""
        tops = delta.top_logprobs or [{}] * len(delta.token_ids)
        for token, logprob, top in zip(delta.token_ids, delta.logprobs or (), tops):
            if self.tokenizer.decode([token]) or not self.tokenizer.token_bytes(token).strip():
                yield self._token(token, logprob), [self._token(*other) for other in top.items()]

    def _token(self, token: int, logprob: float) -> Json:
        raw = self.tokenizer.token_bytes(token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(raw),
        }


class ChatWriter(ReplyWriter):
    def __init__(self, body: GenerationBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, "chatcmpl", kind)
        self._opened: set[int] = set()

    def chunks(self, index: int, delta: Completion) -> Iterator[Json]:
        # As OpenAI's do. Its clients count a log-probability twice if a first chunk holds one.
        if index not in self._opened:
            self._opened.add(index)
            role = {"role": "assistant", "content": ""}
            opening = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            yield self._chunk([opening])
        yield from super().chunks(index, delta)

    def _content(self, index: int, delta: Completion) -> Json:
        content: Json = {"message": {"role": "assistant", "content": delta.text}}
        if self._body.stream:
            content = {"delta": {"content": delta.text}}
        if delta.logprobs is not None:
            tokens = (token | {"top_logprobs": top} for token, top in self._scored(delta))
            content["logprobs"] = {"content": [Raw(encode(token)) for token in tokens]}
        return content


class CompletionWriter(ReplyWriter):
    def __init__(self, body: CompletionBody, prompts: list[Any]) -> None:
        """`prompts` has one for each choice."""
        super().__init__(body, "cmpl", "text_completion")
        self._to_echo = dict(enumerate(prompts)) if body.echo else {}
        self._offsets = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts]

    def _content(self, index: int, delta: Completion) -> Json:
        content: Json = {"text": self._to_echo.pop(index, "") + delta.text}
        if delta.logprobs is not None:
            rows = [
                (
                    token["token"],
                    token["logprob"],
                    Raw(encode({other["token"]: other["logprob"] for other in [*top, token]})),
                    self._advance(index, token["bytes"]),
                )
                for token, top in self._scored(delta)
            ]
            names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            content["logprobs"] = {name: [row[at] for row in rows] for at, name in enumerate(names)}
        return content

    def _advance(self, index: int, raw: list[int]) -> int:
        """Where a token starts in the prompt and text, in characters."""
        start = self._offsets[index]
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in raw)
        return start
