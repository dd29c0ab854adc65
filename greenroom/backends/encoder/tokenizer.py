"""Turns texts, and pairs of texts, into the tokens that sentence-transformers would give a model.

A tokenizer reads all of a text before it cuts it, at hundreds of bytes for each token. So only as
much of a text as the model can use is tokenised here, and the special tokens are added afterwards.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from greenroom_actors.core.errors import ConfigError, InvalidRequest

Text = str | tuple[str, str]

MAX_READ_CHARACTERS = 2**20
"""A text must end, or fill the model's length, within this many."""

# Clipping a text changes the tokens of its last word. WordPiece splits none of over 100 characters.
_UNSURE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 6
_LONGEST_COMPARED = 16  # In model lengths.


class TokenizedText(NamedTuple):
    ids: list[int]
    types: list[int]
    truncated: bool


class Reading(NamedTuple):
    """The tokens of a text, or of as much of it as was needed."""

    ids: list[int]
    whole: bool


@dataclass(frozen=True)
class ChatFormat:
    structured: bool  # A message's content is a list of parts.
    keeps_suffix: bool  # The template's closing tokens survive a cut.
    options: Mapping[str, Any]


class _SpecialTokens:
    """Those around one text or two, learnt from an example."""

    def __init__(self, tokenizer: Any, texts: int, added: bool) -> None:
        example = tokenizer(
            *"aa"[:texts], add_special_tokens=added, return_special_tokens_mask=True
        )
        ids = example["input_ids"]
        types = example.get("token_type_ids") or [0] * len(ids)
        own = [at for at, special in enumerate(example["special_tokens_mask"]) if not special]
        first = len(tokenizer("a", add_special_tokens=False)["input_ids"])
        spans = [(run[0], run[-1] + 1) for run in (own[:first], own[first:])[:texts]]
        self.count = len(ids) - len(own)
        self._opening = ids[: own[0]], types[: own[0]]
        ends = [*(start for start, _ in spans[1:]), len(ids)]
        self._after = [(types[a], ids[b:c], types[b:c]) for (a, b), c in zip(spans, ends)]

    def around(self, parts: list[list[int]], truncated: bool) -> TokenizedText:
        ids, types = map(list, self._opening)
        for part, (own_type, closing, closing_types) in zip(parts, self._after):
            ids += part + closing
            types += [own_type] * len(part) + closing_types
        return TokenizedText(ids, types, truncated)


class EncoderTokenizer:
    """Safe on several threads at once."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_tokens: int,
        vocab_size: int,
        lower: bool,
        special_tokens: bool,
        pools_prompt: bool,
        chat: ChatFormat | None,
    ) -> None:
        self.max_tokens = max_tokens
        self.vocab_size = vocab_size
        self.cuts_left: bool = tokenizer.truncation_side == "left"
        self._tokenizer = tokenizer
        self._pools_prompt = pools_prompt or chat is not None
        self._chat = chat
        self._suffixes: dict[tuple[str, bool], list[int]] = {}
        self._single, self._pair = (_SpecialTokens(tokenizer, n, special_tokens) for n in (1, 2))
        if max_tokens <= self._pair.count:
            raise ConfigError(f"A length of {max_tokens} tokens leaves no room for any text.")
        # Transformers' wrapper changes settings on every call, which threads would trip over.
        self._fast = fast = getattr(tokenizer, "backend_tokenizer", None)
        if fast is not None:
            fast.no_truncation()
            fast.no_padding()
        if lower and fast is not None:
            from tokenizers import normalizers

            steps = [normalizers.Lowercase(), fast.normalizer]
            fast.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        elif lower:
            tokenizer.do_lower_case = True

    def parts(self, text: Text, prompt: str) -> tuple[str, ...]:
        """The one or two strings to `read` for a text."""
        if self._chat is not None:
            return (self._render(self._chat, text, prompt),)
        return (prompt + text,) if isinstance(text, str) else (prompt + text[0], text[1])

    def read(self, strings: Iterable[str], left: bool, tokens: int = 0) -> dict[str, Reading]:
        """More than `tokens` of each, or else all. One that reaches the limit first is left out."""
        needed = (tokens or self.max_tokens) + _UNSURE_TOKENS
        unread, readings, size = list(dict.fromkeys(strings)), {}, _CHARACTERS_PER_TOKEN * needed
        while unread:
            size = min(size, MAX_READ_CHARACTERS)
            clipped = [string[-size:] if left else string[:size] for string in unread]
            for string, ids in zip(unread, self._ids(clipped)):
                if len(string) <= size or len(ids) > needed:
                    readings[string] = Reading(ids, len(string) <= size)
            unread = [s for s in unread if s not in readings and size < MAX_READ_CHARACTERS]
            size *= 4
        return readings

    def join(
        self, text: Text, prompt: str, parts: tuple[str, ...], readings: list[Reading], left: bool
    ) -> TokenizedText:
        """Cut what was read to the model's length, and add the special tokens."""
        special = self._single if len(parts) == 1 else self._pair
        room = self.max_tokens - (0 if self._chat else special.count)
        ids = [reading.ids for reading in readings]
        if truncated := sum(map(len, ids)) > room:
            sizes = [room] if len(ids) == 1 else self._share(room, parts, readings, left)
            ids = [own[len(own) - size :] if left else own[:size] for own, size in zip(ids, sizes)]
        if self._chat is None:
            return special.around(ids, truncated)
        suffix = []
        if truncated and self._chat.keeps_suffix:
            suffix = self._suffix(self._chat, prompt, not isinstance(text, str))[-room:]
        return TokenizedText(ids[0][: room - len(suffix)] + suffix, [0] * len(ids[0]), truncated)

    def unpooled_tokens(self, prompt: str) -> int:
        """How many tokens at the start of a text with this prompt stay out of the pooling."""
        if self._pools_prompt or not prompt:
            return 0
        ids = self._single.around(self._ids([prompt]), False).ids[: self.max_tokens]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _ids(self, strings: list[str]) -> list[list[int]]:
        try:
            if self._fast is None:
                return list(self._tokenizer(strings, add_special_tokens=False)["input_ids"])
            # Only the form that takes a batch lets go of the GIL.
            return [e.ids for e in self._fast.encode_batch_fast(strings, add_special_tokens=False)]
        except (TypeError, UnicodeError):
            raise InvalidRequest("A text is not valid Unicode: it has a lone surrogate.") from None

    def _share(
        self, room: int, parts: tuple[str, ...], readings: list[Reading], left: bool
    ) -> list[int]:
        """The longer of a pair is cut first. If both are cut, it keeps the odd token."""
        first, second = (len(reading.ids) for reading in readings)
        if first <= room // 2 or second <= room // 2:
            return [first, room - first] if first <= second else [room - second, second]
        if room % 2 and not all(reading.whole for reading in readings):
            further = self.read(parts, left, _LONGEST_COMPARED * self.max_tokens)
            readings = [further.get(part, old) for part, old in zip(parts, readings)]
        # Between two that are longer still, characters decide.
        sizes = [(0, len(r.ids)) if r.whole else (1, len(p)) for r, p in zip(readings, parts)]
        odd = room % 2 if sizes[0] > sizes[1] else 0
        return [room // 2 + odd, room - room // 2 - odd]

    def _render(self, chat: ChatFormat, text: Text, prompt: str) -> str:
        turns = [("user", text)] if isinstance(text, str) else zip(("query", "document"), text)
        messages = [
            {"role": role, "content": [{"type": "text", "text": said}] if chat.structured else said}
            for role, said in [*([("system", prompt)] if prompt else []), *turns]
        ]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **chat.options))

    def _suffix(self, chat: ChatFormat, prompt: str, pair: bool) -> list[int]:
        """The tokens that end every rendered text."""
        if (prompt, pair) not in self._suffixes:
            examples = [self._render(chat, (x, x) if pair else x, prompt) for x in ("0", "1 2 3 4")]
            one, other = self._ids(examples)
            shared = (n for n, (a, b) in enumerate(zip(one[::-1], other[::-1])) if a != b)
            self._suffixes[prompt, pair] = one[len(one) - next(shared, 0) :]
        return self._suffixes[prompt, pair]
