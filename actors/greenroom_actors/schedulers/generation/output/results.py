"""What a caller of `generate` or `stream` gets back."""

from typing import Literal, Protocol

from msgspec import Struct

from greenroom_actors.core.request import RequestId

FinishReason = Literal["stop", "length"]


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


class Completion(Beam, frozen=True, kw_only=True):
    """The best output, or in a stream what is new of it. The last has `usage` and `beams`."""

    id: RequestId
    usage: Usage | None = None
    beams: tuple[Beam, ...] = ()

    @property
    def nbytes(self) -> int:
        """About how much it holds, for the limit on a stream's unread bytes."""
        alternatives = sum(map(len, self.top_logprobs or ()))
        return len(self.text) + 64 * (len(self.token_ids) + alternatives)


class OutputParser(Protocol):
    """Finds structure in one request's text, after the detokenizer, on the model's thread."""

    def parse(self, delta: Completion) -> Completion:
        """Called with each delta in turn. It may hold text back until the last."""
