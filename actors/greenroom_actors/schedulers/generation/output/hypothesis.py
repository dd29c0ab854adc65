"""Outputs in progress: the rules that end one, and the beam search over several."""

from collections.abc import Sequence
from copy import copy
from operator import attrgetter, itemgetter
from typing import Any, Literal, Self

from msgspec import Struct

from greenroom_actors.schedulers.generation.output.detokenizer import Detokenizer, TokenPhrases
from greenroom_actors.schedulers.generation.output.results import FinishReason
from greenroom_actors.schedulers.generation.sampling import SampleResult
from greenroom_actors.schedulers.generation.spec import Grammar


class StopRules(Struct, frozen=True, kw_only=True):
    min_new_tokens: int  # As in vLLM, no stop counts within so many tokens.
    max_new_tokens: int
    end_ids: tuple[int, ...]
    forces_end: bool  # An end id at the limit was forced, so the output was still cut short.
    stop_words: TokenPhrases
    length_penalty: float


class Hypothesis:
    def __init__(self, rules: StopRules, detokenizer: Detokenizer, grammar: Grammar | None) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.total = 0.0
        self.finish_reason: FinishReason | None = None
        self.detokenizer = detokenizer
        self.grammar = grammar
        self.rules = rules
        self._detokenized = 0

    @property
    def score(self) -> float:
        return float(self.total / len(self.tokens) ** self.rules.length_penalty)

    def fork(self) -> Self:
        child = copy(self)
        child.tokens, child.logprobs = self.tokens.copy(), self.logprobs.copy()
        child.top_logprobs = self.top_logprobs.copy()
        child.detokenizer = self.detokenizer.fork()
        child.grammar = self.grammar and self.grammar.fork()
        return child

    def add(self, token: int, logprob: float | None, top: dict[int, float] | None) -> None:
        tokens, rules = self.tokens, self.rules
        tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
            self.total += logprob
        if top is not None:
            self.top_logprobs.append(top)
        may_stop = len(tokens) > rules.min_new_tokens
        # How many of the last tokens stay out of the text: a stop, or what may become one.
        hidden = max(may_stop and rules.stop_words.completed(tokens), token in rules.end_ids)
        if not hidden and self.grammar is not None:
            self.grammar.accept(token)
        stops = hidden or (self.grammar is not None and self.grammar.complete)
        if len(tokens) == rules.max_new_tokens and (rules.forces_end or not stops):
            self.finish_reason = "length"
        elif stops:
            self.finish_reason = "stop"
        else:
            hidden = rules.stop_words.begun(tokens)
        self._detokenize(len(tokens) - hidden)

    def fields(self, first_token: int = 0, first_character: int = 0) -> dict[str, Any]:
        """Those of a `Beam`: all that is certain from these places on, shared with nothing."""
        text = self.detokenizer.text
        end = len(text) if self.finish_reason else self.detokenizer.settled_length()
        return {
            "text": text[first_character:end],
            "token_ids": self.tokens[first_token:],
            "finish_reason": self.finish_reason,
            "logprobs": self.logprobs[first_token:] or None,
            "top_logprobs": [top.copy() for top in self.top_logprobs[first_token:]] or None,
            "cumulative_logprob": self.total if self.logprobs else None,
            "score": self.score if self.logprobs else None,
        }

    def _detokenize(self, count: int) -> None:
        least = self.rules.min_new_tokens
        for index in range(self._detokenized, count):
            self.detokenizer.add(self.tokens[index], may_stop=index >= least)
        self._detokenized = count
        if self.finish_reason:
            self.detokenizer.close(may_stop=count > least)
        if self.detokenizer.stopped:
            self.finish_reason = "stop"


class BeamSearch:
    """Follows the rules of transformers' `generate`.

    `widths` has one width for each step. The last repeats, and is how many outputs are kept.
    """

    def __init__(
        self, widths: Sequence[int], end_ids: int, early_stopping: bool | Literal["never"]
    ) -> None:
        self.finished: list[Hypothesis] = []  # Best first.
        self._widths = widths
        self._early_stopping = early_stopping
        # Enough that a full width goes on even if every beam's best tokens are end ids.
        self._candidates_per_beam = max(2, 1 + end_ids)

    def candidates(self, step: int) -> int:
        return self._candidates_per_beam * self._width(step)

    def advance(
        self, beams: Sequence[Hypothesis], results: Sequence[SampleResult]
    ) -> tuple[list[Hypothesis], list[int]]:
        """The beams that go on, which are none once the search is over, and each one's parent."""
        step = len(beams[0].tokens)
        width = self._width(step)
        options = [
            (beam.total + logprob, parent, token, logprob)
            for parent, (beam, row) in enumerate(zip(beams, results))
            for token, logprob in zip(row.tokens, row.logprobs or ())
        ]
        options.sort(key=itemgetter(0), reverse=True)
        children: list[Hypothesis] = []
        parents: list[int] = []
        for rank, (_, parent, token, logprob) in enumerate(options[: self.candidates(step)]):
            child = beams[parent].fork()
            child.add(token, logprob, results[parent].top)
            if child.finish_reason is None:
                children.append(child)
                parents.append(parent)
                if len(children) == width:
                    break
            elif rank < width:
                self.finished.append(child)
        self.finished.sort(key=attrgetter("score"), reverse=True)
        del self.finished[self._widths[-1] :]
        full = len(self.finished) == self._widths[-1]
        if full and children and not self._may_improve(children[0]):
            return [], []
        return children, parents

    def _may_improve(self, best: Hypothesis) -> bool:
        """Whether the best running beam is still expected to beat a finished one."""
        if self._early_stopping is True:
            return False
        score, rules = best.score, best.rules
        if self._early_stopping == "never" and rules.length_penalty > 0:
            score = best.total / rules.max_new_tokens**rules.length_penalty
        return score > self.finished[-1].score

    def _width(self, step: int) -> int:
        return self._widths[min(step, len(self._widths) - 1)]
