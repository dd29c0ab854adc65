"""What a caller of `generate` or `stream` gets back."""

from collections.abc import Collection
from typing import Any, Literal, Protocol

from msgspec import Struct

from greenroom_actors.core.request import RequestId

FinishReason = Literal["stop", "length", "tool_calls"]


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int  # With an encoder, its positions too.
    completion_tokens: int
    cached_tokens: int  # Those of the prompt that were found in the cache.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Beam(Struct, frozen=True, kw_only=True):
    """One output. `token_ids` includes an end id or stop word, and `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    cumulative_logprob: float | None = None
    score: float | None = None  # cumulative_logprob / len(token_ids) ** length_penalty


class PromptScores(Struct):
    """The log-probabilities of a prompt's tokens, from its second on."""

    logprobs: list[float] = []
    top_logprobs: list[dict[int, float]] | None = None
    broken: bool = False  # Some logits were not numbers.

    def fields(self, prompt: list[int]) -> dict[str, Any]:
        """Those of a `Completion`."""
        tops = self.top_logprobs
        return {
            "prompt_token_ids": prompt.copy(),
            "prompt_logprobs": [None, *self.logprobs],
            "prompt_top_logprobs": None if tops is None else [None, *tops],
        }


class ToolCall(Struct, frozen=True, kw_only=True):
    """In a stream, the `arguments` of all pieces with one `index` join to the whole."""

    index: int
    id: str
    name: str
    arguments: str = ""  # A JSON object, as the model wrote it.


class Segment(Struct, frozen=True, kw_only=True):
    """A stretch of speech. Its times are seconds from the start of the sound."""

    start: float
    end: float
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


class Completion(Beam, frozen=True, kw_only=True):
    """The best output, or in a stream what is new of it. The last has `usage` and `beams`."""

    id: RequestId
    prompt_tokens: int = 0
    usage: Usage | None = None
    beams: tuple[Beam, ...] = ()
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    segments: tuple[Segment, ...] = ()
    language: str | None = None
    # With `prompt_logprobs`, a stream's first has these. The prompt's first token has no score.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat message, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message

    @property
    def nbytes(self) -> int:
        """About how much it holds, for the limit on a stream's unread bytes."""
        text = len(self.text) + len(self.reasoning or "")
        entries = len(self.token_ids) + sum(map(len, self.top_logprobs or ()))
        for call in self.tool_calls:
            text += len(call.arguments)
        if self.prompt_logprobs is not None:
            entries += len(self.prompt_logprobs)
            entries += sum(len(top or ()) for top in self.prompt_top_logprobs or ())
        return text + 64 * entries


class OutputParser(Protocol):
    """Finds structure in one request's text, after the detokenizer, on the model's thread."""

    markers: Collection[int]  # The special tokens that it needs left in the text.

    def parse(self, delta: Completion) -> Completion:
        """Called with each delta in turn. It may hold text back until the last."""
