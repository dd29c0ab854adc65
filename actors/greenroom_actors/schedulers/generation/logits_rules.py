"""Which tokens a request may not or must take next, and which get a bias.

Each rule follows the logits processor of transformers that has the same setting.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.output.detokenizer import TokenPhrases
from greenroom_actors.schedulers.generation.sampling import Bias
from greenroom_actors.schedulers.generation.spec import Timestamps


@dataclass(frozen=True, slots=True)
class TimestampRules:
    """Whisper's segments each begin and end with a timestamp, and time only goes forward."""

    timestamps: Timestamps
    first_control: int  # Tokens below this are text.
    vocab_size: int

    def allowed(self, output: list[int]) -> NDArray[np.bool_]:
        first, allowed = self.timestamps.first, np.ones(self.vocab_size, bool)
        allowed[first - 1] = False
        if not output:
            allowed[:first] = False
            if (most := self.timestamps.max_initial) is not None:
                allowed[first + most + 1 :] = False
            return allowed
        latest = max(output)
        if output[-1] < first:
            allowed[first : latest + 1] = False
        elif len(output) == 1 or output[-2] >= first:  # A segment has just begun.
            allowed[first:] = False
        else:
            allowed[: self.first_control] = allowed[first:latest] = False
        return allowed


@dataclass(frozen=True, kw_only=True, slots=True)
class LogitsRules:
    """Steps count the output's tokens from 0."""

    forced: dict[int, int]  # By step.
    bad_words: Sequence[TokenPhrases]
    begin_step: int
    banned_at_begin: tuple[int, ...]
    min_new_tokens: int
    stop_ids: tuple[int, ...]  # Banned until there are `min_new_tokens`.
    no_repeat_ngram_size: int
    source_ngram_size: int  # No n-gram of this size may be copied from `source`.
    source: Sequence[int]
    logit_bias: Bias | None
    sequence_bias: Sequence[tuple[tuple[int, ...], float]]  # For each sequence's last token.
    timestamps: TimestampRules | None = None

    def banned(self, prompt: list[int], output: list[int]) -> list[int]:
        banned: list[int] = []
        for phrases in self.bad_words:
            banned += phrases.endings(_last(phrases.longest, prompt, output))
        if len(output) < self.min_new_tokens:
            banned += self.stop_ids
        if len(output) == self.begin_step:
            banned += self.banned_at_begin
        if size := self.no_repeat_ngram_size:
            banned += _ngram_endings(np.array(prompt + output), size, prompt, output)
        if size := self.source_ngram_size:
            banned += _ngram_endings(np.array(self.source), size, prompt, output)
        return banned

    def bias(self, prompt: list[int], output: list[int]) -> Bias | None:
        matched = [
            (tokens[-1], value)
            for tokens, value in self.sequence_bias
            if tuple(_last(len(tokens) - 1, prompt, output)) == tokens[:-1]
        ]
        if not matched:
            return self.logit_bias
        ids, values = zip(*matched)
        return Bias(np.array(ids, np.int64), np.array(values, np.float32))


def _last(count: int, prompt: list[int], output: list[int]) -> list[int]:
    return (prompt[-count:] + output[-count:])[-count:] if count else []


def _ngram_endings(
    seen: NDArray[np.int64], size: int, prompt: list[int], output: list[int]
) -> list[int]:
    """The tokens that would repeat an n-gram of `seen` if they came next."""
    if len(begun := _last(size - 1, prompt, output)) < size - 1:
        return []
    starts = np.arange(len(seen) - size + 1)
    for offset, token in enumerate(begun):
        starts = starts[seen[starts + offset] == token]
    return list(set(seen[starts + size - 1].tolist()))
