"""Checks a call against the model and its limits, and sets up its decoder state."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from greenroom_actors.core.errors import ConfigError, InvalidRequest, too_long
from greenroom_actors.core.request import InputSpec, Options
from greenroom_actors.schedulers.generation import prompts
from greenroom_actors.schedulers.generation.kv_cache.blocks import PrefixKeys
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.output.detokenizer import Detokenizer, TokenPhrases
from greenroom_actors.schedulers.generation.output.hypothesis import (
    BeamSearch,
    Hypothesis,
    StopRules,
)
from greenroom_actors.schedulers.generation.sampling import Sampling, Word
from greenroom_actors.schedulers.generation.spec import Drafters, ModelSpec, Tokenizer
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState, Speculation
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.tokenizing import LARGE_BYTES

# No tokenizer packs more into a token on average, so longer text is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64

_QUICK_TOKENS = 1024
_QUICK_STOPS = 16
_CONTEXT_TOKENS = 4


class GenerationInput(Struct, frozen=True):
    prompt: Any
    sampling: Sampling
    decoder_prompt: Any = None
    cross_attention_mask: Any = None
    speculative: Speculation | Literal[False] | None = None
    cache_salt: bytes = b""
    prefills: bool = False  # It ends at its first token, with a hand-over.
    chat: bool = False  # Its token ids were made from chat messages.


class GenerationValidator:
    pads = False

    def __init__(
        self,
        spec: ModelSpec,
        limits: Limits,
        tokenizer: Tokenizer,
        drafters: Drafters | None = None,
    ) -> None:
        self._spec = spec
        self._limits = limits
        self._drafters = drafters
        self.tokenizer = tokenizer

    def check(
        self, inputs: GenerationInput, options: Options | None
    ) -> tuple[GenerationInput, InputSpec]:
        """The checks that take no time. `make_state` does the rest."""
        call, limits = inputs, self._limits
        if not isinstance(call.sampling, Sampling):
            raise InvalidRequest(f"sampling must be a gr.Sampling, not {call.sampling!r}.")
        for name in "max_beam_width", "max_num_tokens":
            if (width := max(call.sampling._widths)) > (limit := getattr(limits, name)):
                raise InvalidRequest(
                    f"beam_width is {width}, and the model was loaded with {name}={limit}. Use "
                    "fewer beams, or raise the limit."
                )
        extras = call.decoder_prompt, call.cross_attention_mask
        if self._spec.encoder is None and any(extra is not None for extra in extras):
            raise InvalidRequest(
                "The model has no encoder, so it takes no decoder_prompt or cross_attention_mask."
            )
        parts = call.prompt, call.sampling.logit_bias, call.sampling.json_schema, *extras
        if options is not None and options.cache_salt:
            call = replace(call, cache_salt=options.cache_salt)
        return call, InputSpec(nbytes=sum(map(prompts.byte_size, parts)) + self._check_drafts(call))

    def work_bytes(self, call: GenerationInput, spec: InputSpec) -> int:
        """Its size for the tokenizer stage. Even a short schema can be slow to compile."""
        return spec.nbytes + (0 if call.sampling.json_schema is None else LARGE_BYTES)

    def is_quick(self, call: GenerationInput) -> bool:
        """Whether `make_state` has so little to do that it may run on the event loop."""
        sampling = call.sampling
        heavy = sampling.json_schema, sampling.logit_bias, self._spec.encoder
        return (
            isinstance(call.prompt, list | tuple)
            and len(call.prompt) <= _QUICK_TOKENS
            and not prompts.is_chat(call.prompt)
            and not (call.speculative and call.speculative._nbytes > 8 * _QUICK_TOKENS)
            and not (sampling.bad_words or len(sampling.stop) > _QUICK_STOPS)
            and all(part is None for part in heavy)
        )

    def warmup_state(self) -> GenerationState:
        """For a warm-up: about the smallest request there is. Raises ConfigError."""
        audio = self._spec.encoder is not None and self._spec.encoder.audio
        prompt = np.zeros(1, np.float32) if audio else [0, 0]
        try:
            return self.make_state(
                GenerationInput(prompt, Sampling(max_new_tokens=1, temperature=0))
            )
        except InvalidRequest as error:
            raise ConfigError(f"The limits leave no room for any request. {error}") from None

    def make_state(self, call: GenerationInput) -> GenerationState:
        """Raises InvalidRequest."""
        spec, limits, sampling = self._spec, self._limits, call.sampling
        source, source_length = self._source(call.prompt)
        prompt = self._decoder_prompt(call)
        mask = call.cross_attention_mask
        mask = None if mask is None else prompts.read_mask(mask, source_length)
        width = max(sampling._widths)
        new_tokens = self._new_tokens(len(prompt), sampling, width)
        end_ids = () if sampling.ignore_eos else spec.end_ids
        if sampling.end_id is not None:
            end_ids = tuple(self._tokens("end_id", [sampling.end_id]))
        shareable = len(prompt) + new_tokens
        if spec.glm_positions:  # From the prompt's last token on, they depend on its length.
            shareable = len(prompt) - 1
        elif width > 1:
            shareable = len(prompt)
        keys = (
            PrefixKeys(limits.block_tokens, call.cache_salt, source, mask)
            if limits.reuse_prefixes
            else None
        )
        random = width == 1 and sampling.temperature > 0
        bias = sampling.logit_bias
        state = GenerationState(
            prompt=prompt,
            sampling=sampling,
            max_length=len(prompt) + new_tokens,
            max_width=width,
            beams=[self._first_hypothesis(call, prompt, new_tokens, end_ids)],
            search=BeamSearch(sampling._widths, len(end_ids)) if width > 1 else None,
            random=np.random.default_rng(sampling.seed) if random else None,
            bias=None if bias is None else prompts.read_bias(bias, spec),
            bad_words=self._bad_words(sampling.bad_words),
            end_ids=end_ids,
            banned_first=spec.suppressed_first,
            source=source,
            source_length=source_length,
            cross_mask=mask,
            keys=keys,
            block_tokens=limits.block_tokens,
            shareable=shareable,
            drafting=self._drafting(call),
        )
        if keys is not None:
            state.keyed_columns(len(prompt))  # Hashed here, so that the loop need not.
        return state

    def _check_drafts(self, call: GenerationInput) -> int:
        """Returns the bytes that they hold."""
        if (asked := call.speculative) is False:
            return 0
        if asked is not None and not isinstance(asked, Speculation):
            raise InvalidRequest(
                f"speculative must be False or a kind of speculation, such as gr.Lookahead() or "
                f"gr.Draft(tokens), not {asked!r}."
            )
        used = asked or (self._drafters and self._drafters.default)
        if used and (width := max(call.sampling._widths)) > 1:
            raise InvalidRequest(
                f"beam_width is {width}, and speculation (gr.{type(used).__name__}) follows one "
                "output, so it cannot search beams. Pass speculative=False, or beam_width=1."
            )
        return 0 if asked is None else asked._nbytes

    def _drafting(self, call: GenerationInput) -> DraftState | None:
        if self._drafters is None or call.speculative is False:
            return None
        return self._drafters.drafting(call.speculative)

    def _tokens(self, what: str, value: Any, *, special_tokens: bool = False) -> list[int]:
        most = max(self._limits.max_seq_len, self._limits.max_source_len)
        if (size := prompts.byte_size(value)) > most * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(
                f"{what} holds {size} bytes, far more than the {most} tokens that the model takes "
                "(max_seq_len). Shorten it.",
                token_limit=most,
            )
        return prompts.read_tokens(
            what, value, self._spec, self.tokenizer, special_tokens=special_tokens
        )

    def _source(self, prompt: Any) -> tuple[NDArray[Any] | None, int]:
        limits, encoder = self._limits, self._spec.encoder
        if encoder is None or limits.cross_pool is None:
            return None, 0
        source: NDArray[Any]
        if encoder.audio:
            source, length = prompts.read_audio(prompt, self.tokenizer), limits.max_source_len
        else:
            source = np.array(self._tokens("The prompt", prompt, special_tokens=True), np.int64)
            length = len(source)
        if not length and encoder.optional:
            return None, 0
        if not 0 < length <= (most := limits.max_source_len):
            problem = f"The prompt has {length} tokens, and the encoder takes 1 to {most}."
            raise too_long(problem, token_limit=most) if length else InvalidRequest(problem)
        if length > (room := limits.cross_pool.blocks * limits.block_tokens):
            raise too_long(
                f"The request can never fit: its encoder gives {length} positions, and the KV "
                f"cache holds {room}. Send less, or raise KVCache.max_encoder_tokens.",
                token_limit=room,
            )
        return source, length

    def _decoder_prompt(self, call: GenerationInput) -> list[int]:
        if (encoder := self._spec.encoder) is None:
            prompt = self._tokens("The prompt", call.prompt, special_tokens=True)
        elif call.decoder_prompt is None:
            prompt = list(encoder.decoder_prompt)
        else:
            prompt = self._tokens("decoder_prompt", call.decoder_prompt)
            if isinstance(call.decoder_prompt, str) and prompt[:1] != [encoder.decoder_prompt[0]]:
                prompt = [*encoder.decoder_prompt, *prompt]
        if len(prompt) < (least := 2 if self._spec.glm_positions else 1):
            raise InvalidRequest(f"The prompt has {len(prompt)} tokens. Give {least} or more.")
        return prompt

    def _new_tokens(self, prompt: int, sampling: Sampling, width: int) -> int:
        """As asked for, or by default as many as max_seq_len and the cache allow."""
        limits = self._limits
        least = sampling.max_new_tokens or max(sampling.min_new_tokens, 1)
        if prompt + least > limits.max_seq_len:
            raise too_long(
                f"The request needs {prompt + least} tokens ({prompt} prompt + {least} new), and "
                f"max_seq_len is {limits.max_seq_len}. Shorten the prompt, or lower "
                "max_new_tokens.",
                token_limit=limits.max_seq_len,
            )

        def shortfall(new: int) -> int:
            # The last token is never computed, so it needs no place.
            return max(
                limits.peak_blocks(pool.window, prompt, prompt + new - 1, width) - pool.blocks
                for pool in limits.pools
            )

        if (short := shortfall(least)) > 0:
            held = max(pool.blocks for pool in limits.pools) * limits.block_tokens
            raise too_long(
                f"The request can never fit: {prompt} prompt + {least} new tokens"
                + (f" in {width} beams" if width > 1 else "")
                + f" need a KV cache of {held + short * limits.block_tokens} tokens, and it holds "
                f"{held}. Shorten the prompt, lower max_new_tokens, or raise KVCache.max_tokens.",
                token_limit=held,
            )
        if sampling.max_new_tokens is not None:
            return least
        return bisect_left(range(1, limits.max_seq_len - prompt + 1), 1, key=shortfall)

    def _first_hypothesis(
        self, call: GenerationInput, prompt: list[int], new_tokens: int, end_ids: tuple[int, ...]
    ) -> Hypothesis:
        sampling, tokenizer = call.sampling, self.tokenizer
        strings = [word for word in sampling.stop if isinstance(word, str)]
        if strings:
            tokenizer.encode(strings[0], special_tokens=False)  # Refused if there is no tokenizer.
        words = [self._tokens("stop", word) for word in sampling.stop if not isinstance(word, str)]
        ending = StopRules(new_tokens, end_ids, TokenPhrases(words), sampling.length_penalty)
        context = [] if call.chat or prompts.is_chat(call.prompt) else prompt[-_CONTEXT_TOKENS:]
        grammar = None if sampling.json_schema is None else tokenizer.grammar(sampling.json_schema)
        return Hypothesis(ending, Detokenizer(tokenizer.decode, strings, context), grammar)

    def _bad_words(self, words: Sequence[Word]) -> TokenPhrases:
        # After a space, a word has other tokens than at the start of a line.
        spaced = [f" {word}" for word in words if isinstance(word, str) and not word[0].isspace()]
        spellings = [self._tokens("bad_words", word) for word in [*words, *spaced]]
        return TokenPhrases(
            [*filter(None, spellings), *([token] for token in self._spec.suppressed)]
        )
