"""A request's sampling settings, and what it asks of the sampler for each token."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NoReturn

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.config.checks import Fields, is_whole
from greenroom_actors.core.errors import InvalidRequest

MAX_WORDS = 1024
MAX_WORD_LENGTH = 256
MAX_TOTAL_LENGTH = 16_384
MAX_TOP_LOGPROBS = 20
MAX_NGRAM_SIZE = 64
MAX_TEXT_LENGTH = 16_384  # Of a regex or an initial prompt.

_WHOLE_NUMBERS = {  # The least value of each.
    "max_new_tokens": 1,
    "min_new_tokens": 0,
    "top_k": 0,
    "seed": 0,
    "no_repeat_ngram_size": 0,
    "end_id": 0,
}
_CONSTRAINTS = "json_schema", "regex", "choice"
_NUMBERS = {"temperature": (0, 1e3), "repetition_penalty": (1e-3, 1e3), "length_penalty": (-10, 10)}

Word = str | Sequence[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """The settings of one generation. Raises InvalidRequest.

    A field that is None comes from the checkpoint's generation config. With
    `use_generation_config=False` it is neutral: temperature 1, and no cuts, penalties or beams.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int | None = None
    beam_width: int | Sequence[int] | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    end_id: int | None = None
    ignore_eos: bool = False
    stop: str | Sequence[Word] | None = None
    stop_token_ids: Sequence[int] = ()
    skip_special_tokens: bool = True
    bad_words: str | Sequence[Word] | None = None
    logit_bias: Any = field(default=None, repr=False)
    logprobs: bool | int = False
    normalize_logprobs: bool = False
    prompt_logprobs: bool | int = False
    json_schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    language: str | None = None
    task: str | None = None
    timestamps: bool | None = None
    initial_prompt: str | None = None
    use_generation_config: bool = True

    def __post_init__(self) -> None:
        fields = RequestFields(self)
        for name, least in _WHOLE_NUMBERS.items():
            if getattr(self, name) is not None:
                fields.whole(name, least)
        for name, bounds in _NUMBERS.items():
            if getattr(self, name) is not None:
                fields.number(name, *bounds)
        for name in "presence_penalty", "frequency_penalty":
            fields.number(name, -1e3, 1e3)
        for name in "top_p", "min_p":
            if getattr(self, name) is not None:
                fields.share(name)
        for name in "language", "task", "regex", "initial_prompt":
            if (text := getattr(self, name)) is not None:
                fields.text(name)
                if len(text) > MAX_TEXT_LENGTH:
                    fields.refuse(f"{name} is {len(text)} long, and the limit is {MAX_TEXT_LENGTH}")
        for name in "stop", "bad_words", "choice":
            if getattr(self, name) is not None:
                fields.words(name)
        if self.choice is not None and {isinstance(w, str) for w in self.choice} != {True}:
            fields.refuse("choice needs one or more strings")
        fields.wholes("stop_token_ids", 0)
        if (count := len(self.stop_token_ids)) > MAX_WORDS:
            fields.refuse(f"stop_token_ids has {count} entries, and the limit is {MAX_WORDS}")
        fields.flag("ignore_eos", "normalize_logprobs", "use_generation_config")
        fields.flag("skip_special_tokens", *["timestamps"] * (self.timestamps is not None))
        if make_schema := getattr(self.json_schema, "model_json_schema", None):  # Pydantic's.
            fields.store("json_schema", make_schema())
        if not isinstance(self.early_stopping, bool | None) and self.early_stopping != "never":
            fields.refuse(
                f"early_stopping must be True, False or 'never', not {self.early_stopping!r}"
            )
        if isinstance(self.beam_width, Iterable):
            fields.wholes("beam_width", 1)
        elif self.beam_width is not None:
            fields.whole("beam_width", 1)
        for name in "logprobs", "prompt_logprobs":
            if not isinstance(top := getattr(self, name), bool):
                fields.whole(name)
            if top > MAX_TOP_LOGPROBS:
                fields.refuse(f"{name} is {top}, and the limit is {MAX_TOP_LOGPROBS}")
        self._check_together(fields)

    @property
    def constrained(self) -> bool:
        """Whether it has a `json_schema`, a `regex` or a `choice`."""
        return not (self.json_schema is None and self.regex is None and self.choice is None)

    def _check_together(self, fields: Fields) -> None:
        widths = _widths(1 if self.beam_width is None else self.beam_width)
        if not widths:
            fields.refuse("beam_width needs at least one width")
        if (size := self.no_repeat_ngram_size or 0) > MAX_NGRAM_SIZE:
            fields.refuse(f"no_repeat_ngram_size is {size}, and the limit is {MAX_NGRAM_SIZE}")
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            fields.refuse(
                f"min_new_tokens is {self.min_new_tokens}, which is above max_new_tokens "
                f"({self.max_new_tokens})"
            )
        if self.ignore_eos and self.end_id is not None:
            fields.refuse("give end_id or ignore_eos, not both")
        if self.normalize_logprobs and self.logprobs is False:
            fields.refuse("normalize_logprobs needs logprobs")
        if not isinstance(schema := self.json_schema, Mapping | str | None):
            fields.refuse(
                f"json_schema must be a dict, JSON text or a pydantic class, not {schema!r}"
            )
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) > 1:
            fields.refuse(f"give {given[0]} or {given[1]}, not both")
        if given and (self.ignore_eos or self.end_id is not None):
            fields.refuse(f"a {given[0]} ends its own output; leave out end_id and ignore_eos")
        random = self.temperature not in (None, 0, 1) or _has_cuts(self)
        if max(widths) > 1 and (random or self.seed is not None or self.normalize_logprobs):
            fields.refuse(
                "beam search draws nothing at random; leave out temperature, top_k, top_p, min_p, "
                "seed and normalize_logprobs, or set beam_width=1"
            )


class RequestFields(Fields):
    """Checks an option of one request, so a wrong value is an InvalidRequest."""

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidRequest(f"{self._owner}: {problem}.")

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


class GenerationConfig(Struct, frozen=True, kw_only=True):
    """How a checkpoint asks to be decoded, in transformers' words. The defaults are neutral."""

    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None  # This and the next count the decoder's prompt too.
    min_length: int = 0
    forced_eos_token_id: int | None = None
    stop_strings: tuple[str, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    unsupported: tuple[str, ...] = ()  # Settings that would change the output, by name.
    unsupported_sampling: tuple[str, ...] = ()  # Those that would only if it is sampled.


NEUTRAL = GenerationConfig()


class SamplingParams(Struct, frozen=True, kw_only=True):
    """A `Sampling` with its gaps filled from `config`, but for those that depend on the prompt."""

    config: GenerationConfig
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    beam_widths: tuple[int, ...]  # One for each step. The last repeats.
    length_penalty: float
    early_stopping: bool | Literal["never"]
    logprobs: bool | int
    normalize_logprobs: bool
    prompt_logprobs: bool | int


def resolve(asked: Sampling, config: GenerationConfig) -> SamplingParams:
    """The caller's settings win. Raises InvalidRequest if the checkpoint's cannot be applied.

    A temperature above 0 or a cut asks for sampling, and so turns the checkpoint's beams off.
    """
    config = config if asked.use_generation_config else NEUTRAL
    samples = _has_cuts(asked) if asked.temperature is None else asked.temperature > 0
    widths = _widths(asked.beam_width or (1 if samples else config.num_beams))
    values = {name: getattr(asked, name, None) for name in SamplingParams.__struct_fields__}
    if max(widths) > 1 or (asked.temperature is None and not (samples or config.do_sample)):
        values["temperature"] = 0.0
    values |= {name: getattr(config, name, None) for name, v in values.items() if v is None}
    resolved: dict[str, Any] = values | {"config": config, "beam_widths": widths}
    params = SamplingParams(**resolved)
    unsupported = config.unsupported + config.unsupported_sampling * (params.temperature > 0)
    if max(widths) > 1 and asked.beam_width is None:
        if config.do_sample and asked.temperature is None:
            unsupported += ("do_sample together with num_beams",)
        if asked.normalize_logprobs:
            raise InvalidRequest(
                f"The checkpoint's generation config has num_beams={config.num_beams}, and beam "
                "search has no normalize_logprobs. Set beam_width=1."
            )
    if unsupported:
        raise InvalidRequest(
            f"The checkpoint's generation config sets {', '.join(unsupported)}, which greenroom "
            "cannot apply. Remove that from generation_config.json, or set "
            "use_generation_config=False to decode without the file's settings."
        )
    return params


def _widths(width: int | Sequence[int]) -> tuple[int, ...]:
    return (width,) if isinstance(width, int) else tuple(width)


def _has_cuts(sampling: Sampling) -> bool:
    return bool(sampling.top_k or sampling.min_p or sampling.top_p not in (None, 1))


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
    """What the sampler needs for one row of logits."""

    sampling: SamplingParams
    prompt: list[int]
    output: list[int]
    bias: Bias | None
    banned: list[int]
    allowed: NDArray[np.bool_] | None
    uniform: float | None  # From the request's own generator. None takes the likeliest token.
    candidates: int  # For a beam, how many of the best tokens to return. Otherwise 0.
    forced: int | None = None  # The only token that may come, whatever the other rules say.
    first_timestamp: int | None = None  # One must come if they, together, beat every other token.
    draft_token: DraftToken | None = None


class SampleResult(Struct, frozen=True, gc=False):
    """No tokens means that none is possible. `broken` logits were not numbers."""

    tokens: list[int]
    logprobs: list[float] | None = None
    top: dict[int, float] | None = None
    broken: bool = False
