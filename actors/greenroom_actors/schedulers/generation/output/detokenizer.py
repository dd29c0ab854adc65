"""Turns tokens into text as they come, holding back whatever may still change."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Self

from greenroom_actors.schedulers.generation.output.words import starts_one_of

_INCOMPLETE = "\ufffd"


class Transcript:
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

    def add(self, token: int) -> None:
        self._recent = [*self._recent, token]  # A new list, which no fork shares.
        decoded = self._decode(self._recent)
        whole = decoded.rstrip(_INCOMPLETE)
        if len(whole) > self._taken:
            self._append(whole[self._taken :])
            self._taken = len(whole)
            if len(whole) == len(decoded):
                self._start_from(self._recent[self._context_length :])

    def close(self) -> None:
        """No more is coming, so the bytes of an unfinished character are shown as they decode."""
        if len(self._recent) > self._context_length:
            self._append(self._decode(self._recent)[self._taken :])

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

    def _append(self, piece: str) -> None:
        if self.stopped:
            return
        start = max(len(self.text) - self._longest_stop, 0)
        self.text += piece
        if found := [at for stop in self._stops if (at := self.text.find(stop, start)) >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
