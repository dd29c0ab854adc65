"""A request's sampling settings, and what it asks of the sampler for each token."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.config.checks import Fields, is_whole
from greenroom_actors.core.errors import InvalidRequest

MAX_WORDS = 1024
MAX_WORD_LENGTH = 256
MAX_TOTAL_LENGTH = 16_384
MAX_TOP_LOGPROBS = 20

Word = str | Sequence[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """The settings of one generation; see docs/reference/llm.md. Raises InvalidRequest."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    beam_width: int | Sequence[int] = 1
    length_penalty: float = 1.0
    end_id: int | None = None
    ignore_eos: bool = False
    stop: str | Sequence[Word] = ()
    bad_words: str | Sequence[Word] = ()
    logit_bias: Any = field(default=None, repr=False)
    logprobs: bool | int = False
    normalize_logprobs: bool = False
    json_schema: Mapping[str, Any] | str | None = None

    def __post_init__(self) -> None:
        fields = _RequestFields(self)
        for name, least in ("max_new_tokens", 1), ("seed", 0), ("end_id", 0):
            if getattr(self, name) is not None:
                fields.whole(name, least)
        fields.whole("min_new_tokens")
        fields.whole("top_k")
        fields.number("temperature", 0, 1e3)
        fields.number("repetition_penalty", 1e-3, 1e3)
        fields.number("presence_penalty", -1e3, 1e3)
        fields.number("frequency_penalty", -1e3, 1e3)
        fields.number("length_penalty", -10, 10)
        fields.share("top_p")
        fields.share("min_p")
        fields.flag("ignore_eos", "normalize_logprobs")
        fields.words("stop")
        fields.words("bad_words")
        if isinstance(self.beam_width, Iterable):
            fields.wholes("beam_width", 1)
        else:
            fields.whole("beam_width", 1)
        if not isinstance(self.logprobs, bool):
            fields.whole("logprobs")
        self._check_together(fields)

    @property
    def _widths(self) -> tuple[int, ...]:
        """The beam width of each step. The last one repeats."""
        width = self.beam_width
        return (width,) if isinstance(width, int) else tuple(width)

    def _check_together(self, fields: Fields) -> None:
        if not self._widths:
            fields.refuse("beam_width needs at least one width")
        if self.logprobs > MAX_TOP_LOGPROBS:
            fields.refuse(f"logprobs is {self.logprobs}, and the limit is {MAX_TOP_LOGPROBS}")
        if self.min_new_tokens > (self.max_new_tokens or math.inf):
            fields.refuse(
                f"min_new_tokens is {self.min_new_tokens}, which is above max_new_tokens "
                f"({self.max_new_tokens})"
            )
        if self.ignore_eos and self.end_id is not None:
            fields.refuse("give end_id or ignore_eos, not both")
        if self.normalize_logprobs and self.logprobs is False:
            fields.refuse("normalize_logprobs needs logprobs")
        if self.json_schema is not None:
            if not isinstance(self.json_schema, Mapping | str):
                fields.refuse(f"json_schema must be a dict or JSON text, not {self.json_schema!r}")
            if self.ignore_eos or self.end_id is not None:
                fields.refuse("a json_schema ends its own output; leave out end_id and ignore_eos")
        random = self.temperature not in (0, 1) or self.top_k or self.top_p < 1 or self.min_p
        if max(self._widths) > 1 and (random or self.seed is not None or self.normalize_logprobs):
            fields.refuse(
                "beam search draws nothing at random; leave out temperature, top_k, top_p, min_p, "
                "seed and normalize_logprobs, or set beam_width=1"
            )


class _RequestFields(Fields):
    def refuse(self, problem: str) -> NoReturn:
        raise InvalidRequest(f"Sampling: {problem}.")

    def number(self, field: str, least: float, most: float) -> None:
        value = getattr(self._config, field)
        if not isinstance(value, Real) or value < least or not value <= most:
            self._expected(field, f"a number from {least:g} to {most:g}")
        self.store(field, float(value))

    def words(self, field: str) -> None:
        value = getattr(self._config, field)
        words = (value,) if isinstance(value, str) else self._listed(field, "strings")
        if len(words) > MAX_WORDS:
            self.refuse(f"{field} has {len(words)} entries, and the limit is {MAX_WORDS}")
        total = sum(len(word) for word in words if isinstance(word, str | list | tuple))
        if total > MAX_TOTAL_LENGTH:
            self.refuse(f"{field} is {total} long in all, and the limit is {MAX_TOTAL_LENGTH}")
        self.store(field, tuple(self._word(field, word) for word in words))

    def _word(self, field: str, word: object) -> Word:
        if not isinstance(word, str):
            ids = tuple(word) if isinstance(word, Iterable) else (word,)
            if not all(is_whole(token, 0) for token in ids):
                self.refuse(f"each of {field} must be a string or token ids, not {word!r}")
            word = tuple(map(int, ids))
        if not 0 < len(word) <= MAX_WORD_LENGTH:
            self.refuse(
                f"each of {field} needs a length of 1 to {MAX_WORD_LENGTH}, not {len(word)}"
            )
        return word


DEFAULT_SAMPLING = Sampling()


class Bias(Struct, frozen=True):
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]


class DraftToken(Struct, frozen=True, gc=False):
    """A draft token, which is taken if its chance is at least `bar` times that by its own logits.

    A bar drawn at random keeps the target's distribution. A fixed one is `lossy`.
    """

    token: int
    logits: Any  # None if the token was certain.
    bar: float
    lossy: bool = False


class SampleRequest(Struct, frozen=True, gc=False):
    sampling: Sampling
    prompt: list[int]
    output: list[int]
    bias: Bias | None
    banned: list[int]
    allowed: NDArray[np.bool_] | None
    uniform: float | None  # From the request's own generator. None takes the likeliest token.
    candidates: int  # For a beam, how many of the best tokens to return. Otherwise 0.
    draft_token: DraftToken | None = None


class SampleResult(Struct, frozen=True, gc=False):
    """No tokens means that none is possible. `broken` logits were not numbers."""

    tokens: list[int]
    logprobs: list[float] | None = None
    top: dict[int, float] | None = None
    broken: bool = False
