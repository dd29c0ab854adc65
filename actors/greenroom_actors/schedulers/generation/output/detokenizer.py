"""Turns tokens into text as they come, and finds stop strings and phrases of tokens."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Self, TypeVar

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """`text` grows by whole characters, and is cut at the first stop string.

    A token is decoded together with those just before it, since alone it may lose its leading
    space or be part of a character. `context` is the end of the prompt, for the first token.
    """

    _recent: list[int]  # The context, and the tokens since.
    _context_length: int
    _taken: int  # The characters of their decoding that need no adding to `text`.

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str], context: list[int]
    ) -> None:
        self.text = ""
        self.stopped = False
        self._decode = decode
        self._stops = sorted(stops)
        self._longest_stop = max(map(len, stops), default=0)
        while context and _INCOMPLETE in decode(context):  # It may start inside a character.
            context = context[1:]
        self._start_from(context)

    def fork(self) -> Self:
        return copy(self)

    def add(self, token: int, *, may_stop: bool = True) -> None:
        self._recent = [*self._recent, token]  # A new list, which no fork shares.
        decoded = self._decode(self._recent)
        whole = decoded.rstrip(_INCOMPLETE)
        if len(whole) > self._taken:
            self._append(whole[self._taken :], may_stop)
            self._taken = len(whole)
            if len(whole) == len(decoded):
                self._start_from(self._recent[self._context_length :])

    def close(self, *, may_stop: bool = True) -> None:
        """No more is coming, so the bytes of an unfinished character are shown as they decode."""
        if len(self._recent) > self._context_length:
            self._append(self._decode(self._recent)[self._taken :], may_stop)

    def settled_length(self) -> int:
        """How much of `text` cannot turn out to be the start of a stop string."""
        text = self.text
        for start in range(max(len(text) - self._longest_stop + 1, 0), len(text)):
            if starts_one_of(text[start:], self._stops):
                return start
        return len(text)

    def _start_from(self, context: list[int]) -> None:
        self._recent = context
        self._context_length = len(context)
        self._taken = len(self._decode(context))

    def _append(self, piece: str, may_stop: bool) -> None:
        if self.stopped:
            return
        end = len(self.text) + 1  # A stop string counts only if it ends in the new piece.
        self.text += piece
        places = (self.text.find(stop, max(end - len(stop), 0)) for stop in self._stops)
        if may_stop and (found := [at for at in places if at >= 0]):
            self.text, self.stopped = self.text[: min(found)], True


Run = TypeVar("Run", str, tuple[int, ...])


class TokenPhrases:
    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}  # By all of a word but its last token.
        self._sorted = sorted(map(tuple, words))
        for word in self._sorted:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = sorted({len(start) for start in self._endings}, reverse=True)
        self.longest = self._lengths[0] + 1 if self._lengths else 0

    def endings(self, tokens: list[int]) -> list[int]:
        """The tokens that would complete a word if they came next."""
        return [
            ending
            for length in self._lengths
            if length <= len(tokens)
            for ending in self._endings.get(tuple(tokens[len(tokens) - length :]), ())
        ]

    def completed(self, tokens: list[int]) -> int:
        """The length of the longest word that the tokens end with, or 0."""
        for length in self._lengths:
            start = tuple(tokens[-length - 1 : -1])
            if len(start) == length and tokens[-1] in self._endings.get(start, ()):
                return length + 1
        return 0

    def begun(self, tokens: list[int]) -> int:
        """How many of the last tokens could be the start of a word."""
        lengths = range(min(self.longest - 1, len(tokens)), 0, -1)
        return next((n for n in lengths if starts_one_of(tuple(tokens[-n:]), self._sorted)), 0)


def starts_one_of(start: Run, ordered: Sequence[Run]) -> bool:
    """Whether something longer in a sorted list begins with `start`. It would sort right after."""
    index = bisect_right(ordered, start)
    return index < len(ordered) and ordered[index][: len(start)] == start
