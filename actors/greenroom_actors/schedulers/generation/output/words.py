"""Matches the end of a run of tokens against stop words or bad words."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import TypeVar

Run = TypeVar("Run", str, tuple[int, ...])


class Words:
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
