"""A request's state: its prompt, its rules, and its output so far.

It knows nothing of blocks, so a pre-emption leaves it unchanged. While its request is in a step it
belongs to the model's thread, and the loop leaves it alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from greenroom_actors.core.errors import InvalidRequest, ModelError
from greenroom_actors.core.request import RequestId
from greenroom_actors.schedulers.generation.adapters import LoraAdapter
from greenroom_actors.schedulers.generation.handover.format import FirstToken, Header, Prefilled
from greenroom_actors.schedulers.generation.kv_cache.blocks import PrefixKeys
from greenroom_actors.schedulers.generation.logits_rules import LogitsRules
from greenroom_actors.schedulers.generation.output.hypothesis import BeamSearch, Hypothesis
from greenroom_actors.schedulers.generation.output.results import (
    Beam,
    Completion,
    OutputParser,
    PromptScores,
    Usage,
)
from greenroom_actors.schedulers.generation.sampling import (
    NEUTRAL,
    SampleRequest,
    SampleResult,
    Sampling,
    SamplingParams,
    resolve,
)
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState

LANGUAGE_PLACE = 1
"""Where the language stands in Whisper's decoder prompt."""

_GREEDY = resolve(Sampling(temperature=0), NEUTRAL)


class AudioWindows(Protocol):
    """The whole of a request for which one state decodes one window of sound."""

    def advance(
        self, state: "GenerationState", request_id: RequestId, cached_tokens: int, streams: bool
    ) -> tuple[Completion | None, "GenerationState | None"]: ...


@dataclass(kw_only=True, eq=False, slots=True)
class GenerationState:
    prompt: list[int]
    sampling: SamplingParams
    max_length: int
    max_width: int
    beams: list[Hypothesis]  # Those that go on. They are all of one length.
    search: BeamSearch | None
    random: "np.random.Generator | None"  # Quoted, since numpy.random is slow to import.
    rules: LogitsRules
    source: NDArray[Any] | None  # The encoder's input.
    source_length: int
    cross_mask: NDArray[np.bool_] | None
    keys: PrefixKeys | None
    block_tokens: int
    shareable: int  # Only blocks within this many tokens get a key.
    adapter: LoraAdapter | None = None
    short_rope_length: int | None = None  # None once it has switched, or if it never will.
    long_rope: bool = False
    languages: NDArray[np.bool_] | None = None  # Until one is detected, the tokens to pick from.
    only_detects: bool = False  # Its output is not wanted, only its language.
    windows: AudioWindows | None = None
    scores: PromptScores | None = None  # If asked for, those found so far.
    parser: OutputParser | None = None
    drafting: DraftState | None = None
    departure: Header | None = None  # It is only prefilled here.
    arrival: Prefilled | None = None  # It was prefilled elsewhere.
    outputs: list[Hypothesis] = field(default_factory=list)  # Set at the end, best first.
    _sent_tokens: int = 0
    _sent_characters: int = 0

    @property
    def finished(self) -> bool:
        return bool(self.outputs)

    @property
    def width(self) -> int:
        return len(self.beams)

    @property
    def num_output_tokens(self) -> int:
        return len((self.beams or self.outputs)[0].tokens)

    @property
    def num_tokens(self) -> int:
        """How many are known. A language that is still to be detected hides the rest."""
        if self.languages is not None:
            return LANGUAGE_PLACE
        return len(self.prompt) + len((self.beams or self.outputs)[0].tokens)

    @property
    def outgrew_rope(self) -> bool:
        """With LongRoPE, every key that was computed for it so far is then of no use."""
        return self.short_rope_length is not None and self.num_tokens > self.short_rope_length

    def update_rope(self) -> None:
        """Switch to the long factors if they are due. It must hold no blocks."""
        if self.outgrew_rope:
            self.short_rope_length, self.long_rope, self.arrival = None, True, None
            self.keys = None if self.keys is None else self.keys.salted(b"long rope")

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed, each to score the prompt's next token."""
        if self.scores is None:
            return range(0)
        return range(len(self.scores.logprobs), len(self.prompt) - 1)

    def tokens(self, beam: int, start: int, stop: int) -> list[int]:
        prompt, output = self.prompt, (self.beams or self.outputs)[beam].tokens
        return prompt[start:stop] + output[max(start - len(prompt), 0) : max(stop - len(prompt), 0)]

    def keyed_columns(self, tokens: int) -> int:
        """How many blocks within the first `tokens` can be shared. Their keys are then ready."""
        assert self.keys is not None
        size = self.block_tokens
        columns = min(tokens, self.shareable) // size
        if columns > len(self.keys):
            self.keys.extend(self.tokens(0, len(self.keys) * size, columns * size))
        return columns

    def sample_requests(self) -> list[SampleRequest]:
        """One for each beam. Called once for each new token, so a seed always gives one output."""
        if self.languages is not None:
            return [SampleRequest(_GREEDY, [], [], None, [], self.languages, None, 0)]
        step, rules = len(self.beams[0].tokens), self.rules
        timed = rules.timestamps
        candidates = self.search.candidates(step) if self.search else 0
        return [
            SampleRequest(
                self.sampling,
                self.prompt,
                beam.tokens,
                rules.bias(self.prompt, beam.tokens),
                rules.banned(self.prompt, beam.tokens),
                self._allowed(beam),
                self.random.random() if self.random else None,
                candidates,
                rules.forced.get(step),
                timed.timestamps.first if timed else None,
            )
            for beam in self.beams
        ]

    def _allowed(self, beam: Hypothesis) -> NDArray[np.bool_] | None:
        if (timestamps := self.rules.timestamps) is not None:
            return timestamps.allowed(beam.tokens)
        return None if beam.grammar is None else beam.grammar.allowed()

    def advance(self, results: Sequence[SampleResult]) -> list[int] | None:
        """Take the sampler's results. A beam search returns each new beam's parent."""
        if any(row.broken for row in results) or (self.scores and self.scores.broken):
            raise ModelError(
                "The model gave this request logits that are not numbers. If its dtype is float16, "
                "try bfloat16 or float32."
            )
        if self.languages is not None:
            self.prompt[LANGUAGE_PLACE], self.languages = results[0].tokens[0], None
            return None
        if self.departure is not None:
            first = FirstToken(results[0].tokens, results[0].logprobs, results[0].top)
            self.departure = replace(self.departure, first=first, scores=self.scores)
        if self.search is not None:
            self.beams, parents = self.search.advance(self.beams, results)
            if not self.beams:
                self.outputs = self.search.finished or self._dead_end()
            return parents
        (beam,), (row,) = self.beams, results
        if not row.tokens:
            self._dead_end()
        beam.add(row.tokens[0], row.logprobs[0] if row.logprobs else None, row.top)
        if beam.finish_reason:
            self.beams, self.outputs = [], [beam]
        return None

    def delta(self, request_id: RequestId, cached_tokens: int) -> Completion | None:
        """What the caller has not been sent. Beams can be overtaken, so they wait for the end."""
        best = (self.beams or self.outputs)[0]
        first = self._sent_tokens
        if not self.finished and (self.search is not None or first == len(best.tokens)):
            return None
        usage, prompt_tokens = None, len(self.prompt) + self.source_length
        if self.finished:
            usage = Usage(
                prompt_tokens=prompt_tokens,
                completion_tokens=len(best.tokens),
                cached_tokens=cached_tokens,
            )
        beams = tuple(Beam(**output.fields()) for output in self.outputs)
        new = best.fields(first, self._sent_characters)
        if self.scores is not None and not first:
            new |= self.scores.fields(self.prompt)
        delta = Completion(
            **new, id=request_id, prompt_tokens=prompt_tokens, usage=usage, beams=beams
        )
        self._sent_tokens += len(delta.token_ids)
        self._sent_characters += len(delta.text)
        return delta if self.parser is None else self.parser.parse(delta)

    def _dead_end(self) -> list[Hypothesis]:
        raise InvalidRequest(
            "No token can come next: bad_words, logit_bias, min_new_tokens, no_repeat_ngram_size "
            "and a json_schema or other constraint together rule out every one. Loosen one of them."
        )
