"""One output in the making, and the rules that end it."""

from copy import copy
from typing import Self

from msgspec import Struct

from greenroom_actors.schedulers.generation.output.detokenizer import Transcript
from greenroom_actors.schedulers.generation.output.results import Beam, FinishReason
from greenroom_actors.schedulers.generation.output.words import Words
from greenroom_actors.schedulers.generation.spec import Grammar


class Ending(Struct, frozen=True):
    max_new_tokens: int
    end_ids: tuple[int, ...]
    stop_words: Words
    length_penalty: float


class Hypothesis:
    def __init__(self, ending: Ending, transcript: Transcript, grammar: Grammar | None) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.total = 0.0
        self.finish_reason: FinishReason | None = None
        self.transcript = transcript
        self.grammar = grammar
        self._ending = ending
        self._transcribed = 0

    @property
    def score(self) -> float:
        return float(self.total / len(self.tokens) ** self._ending.length_penalty)

    def fork(self) -> Self:
        child = copy(self)
        child.tokens, child.logprobs = self.tokens.copy(), self.logprobs.copy()
        child.top_logprobs = self.top_logprobs.copy()
        child.transcript = self.transcript.fork()
        child.grammar = self.grammar and self.grammar.fork()
        return child

    def add(self, token: int, logprob: float | None, top: dict[int, float] | None) -> None:
        tokens, ending = self.tokens, self._ending
        tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
            self.total += logprob
        if top is not None:
            self.top_logprobs.append(top)
        unspoken = max(ending.stop_words.completed(tokens), token in ending.end_ids)
        if not unspoken and self.grammar is not None:
            self.grammar.accept(token)
        if unspoken or (self.grammar is not None and self.grammar.complete):
            self.finish_reason = "stop"
        elif len(tokens) == ending.max_new_tokens:
            self.finish_reason = "length"
        else:
            unspoken = ending.stop_words.begun(tokens)
        self._transcribe(len(tokens) - unspoken)

    def result(self, first_token: int = 0, first_character: int = 0) -> Beam:
        """All that is certain, from these places on."""
        text = self.transcript.text
        end = len(text) if self.finish_reason else self.transcript.settled_length()
        return Beam(
            text=text[first_character:end],
            token_ids=self.tokens[first_token:],
            finish_reason=self.finish_reason,
            logprobs=self.logprobs[first_token:] or None,
            top_logprobs=self.top_logprobs[first_token:] or None,
            cumulative_logprob=self.total if self.logprobs else None,
            score=self.score if self.logprobs else None,
        )

    def _transcribe(self, count: int) -> None:
        for token in self.tokens[self._transcribed : count]:
            self.transcript.add(token)
        self._transcribed = count
        if self.finish_reason:
            self.transcript.close()
        if self.transcript.stopped:
            self.finish_reason = "stop"
