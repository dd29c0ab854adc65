"""An encoder's requests: admitted as texts, and queued as ragged tensors of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from greenroom.backends.encoder.head import Layer
from greenroom.backends.encoder.tokenizer import MAX_READ_CHARACTERS, EncoderTokenizer, Text
from greenroom_actors.config import Input, Output
from greenroom_actors.core.errors import Error, InvalidRequest, too_long
from greenroom_actors.core.request import InputSpec, Options
from greenroom_actors.schedulers.definition import TokenInputs, TokenizingValidator

Truncate = bool | Literal["left", "right"]

INPUTS = (
    Input("input_ids", "INT32", [-1], allow_ragged_batch=True),
    Input("token_type_ids", "INT32", [-1], allow_ragged_batch=True),
    # For each text: its tokens, how many of them pooling leaves out, and whether it was cut.
    Input("counts", "INT32", [3]),
)
OUTPUTS = Output("rows", "FP32", [-1]), Output("counts", "INT32", [3])


@dataclass(frozen=True, kw_only=True)
class EncoderInfo:
    """What a loaded encoder is, and how it runs."""

    kind: str  # "embedder", "reranker" or "classifier"
    source: str
    revision: str | None  # The commit on the Hub.
    architecture: str
    backend: str  # "native" or "torch"
    dtype: str  # Of the matrix products: "int16", "float32", "bfloat16" or "float16".
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    dimensions: int  # Of an embedding by default, or else the number of labels.
    max_dimensions: int
    pooling: tuple[str, ...]
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    labels: tuple[str, ...] = ()


class Texts(Struct, frozen=True, gc=False):
    """One request: a call's only text, or a run of its list that begins at index `start`."""

    items: tuple[Text, ...]
    prompt: str | None = None
    truncate: Truncate = True
    start: int | None = None

    def __repr__(self) -> str:
        """The response cache hashes this, so it has all that shapes a result, and no more."""
        return repr((self.items, self.prompt, self.truncate))

    def name(self, position: int) -> str:
        return "The text" if self.start is None else f"Text {self.start + position} of the list"


class TextValidator(TokenizingValidator):
    """One for each load. It also holds what that load's handle needs to know."""

    pads = False

    def __init__(self, info: EncoderInfo, tokenizer: EncoderTokenizer, activation: Layer) -> None:
        self.info = info
        self.activation = activation
        self._tokenizer = tokenizer
        default = "" if info.default_prompt is None else info.prompts[info.default_prompt]
        self._prompts = dict([(None, default), *info.prompts.items()])
        self._unpooled = {name: tokenizer.unpooled_tokens(t) for name, t in self._prompts.items()}

    def check(self, inputs: Texts, options: Options | None) -> tuple[Texts, InputSpec]:
        if not isinstance(inputs.prompt, str | None) or inputs.prompt not in self._prompts:
            raise InvalidRequest(
                f"prompt must name one of the model's prompts, {list(self.info.prompts)}, not "
                f"{inputs.prompt!r:.80}. For any other prompt, put it in front of the text."
            )
        if inputs.truncate not in (True, False, "left", "right"):
            raise InvalidRequest(
                f"truncate must be True, False, 'left' or 'right', not {inputs.truncate!r:.80}."
            )
        nbytes = tokens = 0
        for position, item in enumerate(inputs.items):
            self._check_item(inputs, position, item)
            nbytes += len(item) if isinstance(item, str) else len(item[0]) + len(item[1])
            tokens += self._guess_tokens(item)
        return inputs, _spec(len(inputs.items), nbytes, tokens)

    def runs(self, items: Sequence[Any], most_texts: int) -> Iterator[slice]:
        """Split a list into requests. Several fill a batch, which keeps the instances level."""
        start = tokens = 0
        room = self.info.max_num_tokens // 4
        for at, item in enumerate(items):
            guess = self._guess_tokens(item)
            if at > start and (tokens + guess > room or at - start == most_texts):
                yield slice(start, at)
                start, tokens = at, 0
            tokens += guess
        if items:
            yield slice(start, len(items))

    def tokenize(self, payloads: list[Texts]) -> list[TokenInputs | Error]:
        tokenizer = self._tokenizer
        parts = [
            [tokenizer.parts(item, self._prompts[texts.prompt]) for item in texts.items]
            for texts in payloads
        ]
        sides = [
            t.truncate == "left" or (t.truncate is True and tokenizer.cuts_left) for t in payloads
        ]
        readings = {
            left: tokenizer.read(
                (s for own, side in zip(parts, sides) if side == left for p in own for s in p), left
            )
            for left in set(sides)
        }
        results: list[TokenInputs | Error] = []
        for texts, own, left in zip(payloads, parts, sides):
            try:
                results.append(self._inputs(texts, own, readings[left], left))
            except InvalidRequest as error:
                results.append(error)
        return results

    def _check_item(self, texts: Texts, position: int, item: object) -> None:
        kind = self.info.kind
        if isinstance(item, str):
            return
        if kind != "embedder" and type(item) is tuple and len(item) == 2:
            if isinstance(item[0], str) and isinstance(item[1], str):
                return
            item = item[1] if isinstance(item[0], str) else item[0]
        raise InvalidRequest(
            f"{texts.name(position)} must be a string"
            f"{', or a tuple of two' if kind == 'classifier' else ''}, not {type(item).__name__}."
        )

    def _guess_tokens(self, item: object) -> int:
        if type(item) is tuple:
            return min(sum(map(self._guess_tokens, item[:2])), self.info.max_seq_len)
        if not isinstance(item, str):
            return 0
        return min(2 + len(item) // (4 if item.isascii() else 2), self.info.max_seq_len)

    def _inputs(
        self, texts: Texts, parts: list[tuple[str, ...]], readings: dict[str, Any], left: bool
    ) -> TokenInputs:
        tokenizer, prompt = self._tokenizer, self._prompts[texts.prompt]
        ids: list[int] = []
        types: list[int] = []
        counts, nbytes, truncated = [], 0, 0
        for position, (item, own) in enumerate(zip(texts.items, parts)):
            try:
                tokens = tokenizer.join(item, prompt, own, [readings[s] for s in own], left)
            except KeyError:
                raise InvalidRequest(
                    f"{texts.name(position)} has next to no tokens in {MAX_READ_CHARACTERS:,} "
                    "characters, which is as many as are read. Send less of it."
                ) from None
            if tokens.truncated and not texts.truncate:
                raise too_long(
                    f"{texts.name(position)} has more than the {tokenizer.max_tokens} tokens that "
                    "the model reads. Split it, or allow truncation.",
                    token_limit=tokenizer.max_tokens,
                )
            if not tokens.ids or max(tokens.ids) >= tokenizer.vocab_size:
                problem = (
                    "a token that the model has no embedding for" if tokens.ids else "no tokens"
                )
                raise InvalidRequest(f"{texts.name(position)} has {problem}.")
            ids += tokens.ids
            types += tokens.types
            counts.append((len(tokens.ids), self._unpooled[texts.prompt], tokens.truncated))
            nbytes += len(item) if isinstance(item, str) else len(item[0]) + len(item[1])
            truncated += tokens.truncated
        payload = {
            "input_ids": np.array(ids, np.int32),
            "token_type_ids": np.array(types, np.int32),
            "counts": np.array(counts, np.int32),
        }
        return TokenInputs(payload, _spec(len(counts), nbytes, len(ids)), truncated)


def _spec(rows: int, nbytes: int, tokens: int) -> InputSpec:
    return InputSpec(rows, rows, None, nbytes, (tokens // (rows or 1),), tokens)
