"""From a caller's request to its `GenerationState`.

`check` runs on the loop and takes no time. `make_state` tokenizes, so it runs in the tokenizer
stage unless `is_quick` says that it has next to nothing to do.
"""

import dataclasses
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from greenroom_actors.core.errors import ConfigError, InvalidRequest, too_long
from greenroom_actors.core.request import InputSpec, Options
from greenroom_actors.schedulers.generation import prompts
from greenroom_actors.schedulers.generation.adapters import LoraAdapter, find
from greenroom_actors.schedulers.generation.chat import ChatRequest, ToolChoice, read_chat
from greenroom_actors.schedulers.generation.kv_cache.blocks import PrefixKeys
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.logits_rules import LogitsRules, TimestampRules
from greenroom_actors.schedulers.generation.output.detokenizer import Detokenizer, TokenPhrases
from greenroom_actors.schedulers.generation.output.hypothesis import (
    BeamSearch,
    Hypothesis,
    StopRules,
)
from greenroom_actors.schedulers.generation.output.results import OutputParser, PromptScores
from greenroom_actors.schedulers.generation.sampling import Sampling, SamplingParams, Word, resolve
from greenroom_actors.schedulers.generation.spec import Drafters, ModelSpec, Tokenizer
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_actors.schedulers.generation.speech import Transcription
from greenroom_actors.schedulers.generation.state import LANGUAGE_PLACE, GenerationState
from greenroom_actors.schedulers.tokenizing import LARGE_BYTES

# No tokenizer packs more into a token on average, so longer text is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64

_QUICK_TOKENS = 1024
_QUICK_STOPS = 4
_CONTEXT_TOKENS = 4
_ONE_TOKEN = Sampling(max_new_tokens=1, temperature=0, use_generation_config=False)


class GenerationInput(Struct, frozen=True):
    prompt: Any
    sampling: Sampling
    decoder_prompt: Any = None
    cross_attention_mask: Any = None
    speculative: Speculation | Literal[False] | None = None
    cache_salt: bytes = b""
    prefills: bool = False  # It ends at its first token, with a hand-over.
    chat: bool = False  # The prompt is chat messages, or was made from them.
    tool_choice: ToolChoice | None = None
    adapter_name: str | None = None
    adapter: LoraAdapter | None = None  # What that name meant when the request came.

    @property
    def constrained(self) -> bool:
        return self.sampling.constrained or bool(self.tool_choice and self.tool_choice.constrained)


class GenerationValidator:
    """Every method raises InvalidRequest for a request that is wrong."""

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
        self.adapters: Mapping[str, LoraAdapter] = {}  # Replaced whole, since threads read it.
        self.vocab_size = spec.vocab_size
        self._suppressed = TokenPhrases([token] for token in spec.suppressed)
        self._checkpoint_bad_words = TokenPhrases(spec.generation_config.bad_words_ids)

    def check(
        self, inputs: GenerationInput, options: Options | None
    ) -> tuple[GenerationInput, InputSpec]:
        if not isinstance(sampling := inputs.sampling, Sampling):
            raise InvalidRequest(f"sampling must be a gr.Sampling, not {sampling!r}.")
        if isinstance(prompt := read_chat(inputs.prompt), ChatRequest):
            inputs = replace(inputs, chat=True, tool_choice=prompt.tool_choice)
        salt = options.cache_salt if options else b""
        call = replace(inputs, prompt=prompt, cache_salt=salt)
        if call.adapter_name is not None:
            call = replace(call, adapter=find(self.adapters, call.adapter_name))
        extras = call.decoder_prompt, call.cross_attention_mask
        if (encoder := self._spec.encoder) is None and any(part is not None for part in extras):
            raise InvalidRequest(
                "The model has no encoder, so it takes no decoder_prompt or cross_attention_mask."
            )
        if not (encoder and encoder.audio):
            self._check_size("The prompt", prompt)
        self._check_size("decoder_prompt", call.decoder_prompt)
        if not isinstance(drafts := call.speculative, Speculation | None) and drafts is not False:
            raise InvalidRequest(
                f"speculative must be False or a kind of speculation, such as gr.Lookahead() or "
                f"gr.Draft(tokens), not {drafts!r}."
            )
        parts = prompt, sampling.logit_bias, sampling.json_schema, drafts, *extras
        return call, InputSpec(nbytes=sum(map(prompts.byte_size, parts)))

    def work_bytes(self, call: GenerationInput, spec: InputSpec) -> int:
        """Its size for the tokenizer stage. Even a short schema can be slow to compile."""
        sampling = call.sampling
        words = len(sampling.stop or ()) + len(sampling.bad_words or ())
        return spec.nbytes + 64 * words + LARGE_BYTES * call.constrained

    def is_quick(self, call: GenerationInput) -> bool:
        sampling = call.sampling
        return (
            isinstance(call.prompt, list | tuple)
            and len(call.prompt) <= _QUICK_TOKENS
            and prompts.byte_size(call.speculative) <= 8 * _QUICK_TOKENS
            and len(sampling.stop or ()) + len(sampling.stop_token_ids) <= _QUICK_STOPS
            and not (sampling.bad_words or sampling.constrained or self._spec.encoder)
            and sampling.logit_bias is None
        )

    def warmup_state(self) -> GenerationState:
        """About the smallest request there is. Raises ConfigError."""
        audio = self._spec.encoder is not None and self._spec.encoder.audio
        prompt = np.zeros(1, np.float32) if audio else [0, 0]
        try:
            return self.make_state(GenerationInput(prompt, _ONE_TOKEN))
        except InvalidRequest as error:
            raise ConfigError(f"The limits leave no room for any request. {error}") from None

    def make_state(self, call: GenerationInput) -> GenerationState:
        sampling, encoder = call.sampling, self._spec.encoder
        if call.adapter and (text := call.adapter.text) and text[1] is not self.tokenizer:
            own = GenerationValidator(text[0], self._limits, text[1], self._drafters)
            return own.make_state(call)
        if encoder is not None and encoder.audio:
            features, frames = prompts.read_audio(call.prompt, self.tokenizer)
            if (transcription := self._transcription(call, features, frames)) is not None:
                return transcription.next_state()
            call = replace(call, prompt=features)
        elif sampling.timestamps or sampling.initial_prompt:
            raise InvalidRequest("Only Whisper takes timestamps or an initial_prompt.")
        return self._new_state(call, *self._decoder_prompt(call))

    def _new_state(
        self,
        call: GenerationInput,
        prompt: list[int],
        languages: NDArray[np.bool_] | None,
        timestamps: TimestampRules | None = None,
    ) -> GenerationState:
        spec, limits = self._spec, self._limits
        params = resolve(call.sampling, spec.generation_config)
        self._check_beams(call, width := max(params.beam_widths))
        source, source_length = self._source(call.prompt)
        mask = call.cross_attention_mask
        mask = None if mask is None else prompts.read_mask(mask, source_length)
        stops, rules = self._rules(call, params, prompt, source)
        rules = dataclasses.replace(rules, timestamps=timestamps) if timestamps else rules
        parser = None
        if call.chat:
            parser = self.tokenizer.output_parser(prompt, call.sampling, call.tool_choice)
        shareable = max_length = len(prompt) + stops.max_new_tokens
        if spec.glm_positions:  # From the prompt's last token on, they depend on its length.
            shareable = len(prompt) - 1
        elif width > 1:
            shareable = len(prompt)
        state = GenerationState(
            prompt=prompt,
            sampling=params,
            max_length=max_length,
            max_width=width,
            beams=[self._first_hypothesis(call, params, prompt, stops, parser)],
            search=None,
            random=np.random.default_rng(params.seed) if params.temperature > 0 else None,
            rules=rules,
            source=source,
            source_length=source_length,
            cross_mask=mask,
            keys=None,
            block_tokens=limits.block_tokens,
            shareable=shareable,
            adapter=call.adapter,
            short_rope_length=spec.short_rope_length,
            languages=languages,
            parser=parser,
        )
        if width > 1:
            state.search = BeamSearch(params.beam_widths, len(stops.end_ids), params.early_stopping)
        if (top := params.prompt_logprobs) is not False:
            if spec.encoder is not None and (call.decoder_prompt is None or languages is not None):
                raise InvalidRequest(
                    "With an encoder, prompt_logprobs scores the decoder_prompt. Give one, and for "
                    "Whisper its language."
                )
            state.scores = PromptScores(top_logprobs=[] if top and top is not True else None)
        if self._drafters is not None and call.speculative is not False:
            state.drafting = self._drafters.drafting(call.speculative)
        if limits.reuse_prefixes:
            state.keys = PrefixKeys(limits.block_tokens, call.cache_salt, source, mask)
            if call.adapter is not None:
                state.keys = state.keys.salted(call.adapter.digest)
        state.update_rope()
        if state.keys is not None:
            state.keyed_columns(state.num_tokens)  # Hashed here, so that the loop need not.
        return state

    def _check_size(self, what: str, prompt: Any) -> None:
        most = max(self._limits.max_seq_len, self._limits.max_source_len)
        if isinstance(prompt, list | tuple) and len(prompt) > max(most, _QUICK_TOKENS):
            size = f"{len(prompt)} tokens"
        elif (nbytes := prompts.byte_size(prompt)) > most * MAX_CHARACTERS_PER_TOKEN:
            size = f"{nbytes} bytes"
        else:
            return
        raise too_long(
            f"{what} holds {size}, and so more than the {most} tokens that the model takes "
            "(max_seq_len). Shorten it.",
            token_limit=most,
        )

    def _check_beams(self, call: GenerationInput, width: int) -> None:
        if width == 1:
            return
        said = f"beam_width is {width}"
        if call.sampling.beam_width is None:
            said += " (the checkpoint's num_beams)"
        for name in "max_beam_width", "max_num_tokens":
            if width > (limit := getattr(self._limits, name)):
                raise InvalidRequest(
                    f"{said}, and the model was loaded with {name}={limit}. Use fewer beams, or "
                    "raise the limit."
                )
        default = self._drafters.default if self._drafters else None
        if used := default if call.speculative is None else call.speculative:
            raise InvalidRequest(
                f"{said}, and speculation (gr.{type(used).__name__}) follows one output, so it "
                "cannot search beams. Pass speculative=False, or beam_width=1."
            )

    def _tokens(self, what: str, value: Any, *, special_tokens: bool = False) -> list[int]:
        return prompts.read_tokens(
            what, value, self._spec, self.tokenizer, special_tokens=special_tokens
        )

    def _source(self, prompt: Any) -> tuple[NDArray[Any] | None, int]:
        limits, encoder = self._limits, self._spec.encoder
        if encoder is None or limits.cross_pool is None:
            return None, 0
        source: NDArray[Any]
        if encoder.audio:
            source, length = prompt, limits.max_source_len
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

    def _decoder_prompt(self, call: GenerationInput) -> tuple[list[int], NDArray[np.bool_] | None]:
        """With it, the tokens to choose among if its language is to be detected."""
        given, spec = call.decoder_prompt, self._spec
        start, languages = self._decoder_start(call.sampling)
        if spec.encoder is None:
            prompt = self._tokens("The prompt", call.prompt, special_tokens=True)
        else:
            prompt = [] if given is None else self._tokens("decoder_prompt", given)
            continues = given is None or (isinstance(given, str) and prompt[:1] != start[:1])
            if spec.encoder.audio and isinstance(given, str):
                self._check_control_tokens(given, continues=continues)
            if continues:
                bos = [spec.forced_bos] if prompt and spec.forced_bos is not None else []
                prompt = start + bos + prompt
            elif call.sampling.language or call.sampling.task:
                raise InvalidRequest(
                    "This decoder_prompt is the decoder's whole start, so it must name the "
                    "language and the task itself. Leave those two out."
                )
            else:
                languages = None
        if len(prompt) < (least := 2 if spec.glm_positions else 1):
            raise InvalidRequest(f"The prompt has {len(prompt)} tokens. Give {least} or more.")
        if call.constrained and len(prompt) == 1:
            prompt += [] if spec.forced_bos is None else [spec.forced_bos]  # No grammar has it.
        return prompt, languages

    def _decoder_start(self, sampling: Sampling) -> tuple[list[int], NDArray[np.bool_] | None]:
        encoder = self._spec.encoder
        start = list(encoder.decoder_prompt) if encoder else []
        if encoder is None or (known := encoder.languages) is None:
            english = (sampling.language or "en").lower() in ("en", "english")
            hears = encoder and encoder.audio and english and sampling.task in (None, "transcribe")
            if (sampling.language or sampling.task) and not hears:
                raise InvalidRequest("Only a multilingual Whisper takes a language or a task.")
            return start, None
        named = [token for token in start if token in known.tasks.values()]
        if sampling.task or (sampling.language and not named):
            task = _look_up("task", sampling.task or "transcribe", known.tasks)
            start[LANGUAGE_PLACE + 1 : LANGUAGE_PLACE + 1 + len(named)] = [task]
        if sampling.language:
            start[LANGUAGE_PLACE] = _look_up("language", sampling.language, known.ids)
        if sampling.language or not known.detect:
            return start, None
        choices = np.zeros(self._spec.vocab_size, bool)
        choices[list(known.ids.values())] = True
        return start, choices

    def _transcription(
        self, call: GenerationInput, features: NDArray[np.float32], frames: int
    ) -> Transcription | None:
        """None if the request is one plain window of sound."""
        spec, asked, audio = self._spec, call.sampling, self.tokenizer.audio
        assert spec.encoder is not None and audio is not None
        known, long = spec.encoder.timestamps, frames > audio.window_frames
        by_default = bool(known and known.by_default and asked.use_generation_config)
        timed = long or (by_default if asked.timestamps is None else asked.timestamps)
        if not (timed or asked.initial_prompt):
            return None
        clashes = {
            "timestamps=False": long and asked.timestamps is False,
            "a decoder_prompt": call.decoder_prompt is not None,
            "a cross_attention_mask": call.cross_attention_mask is not None,
            "prefill": call.prefills,
            "a stop": asked.stop or asked.stop_token_ids,
            "a json_schema, regex or choice": call.constrained,
            "a checkpoint that sets condition_on_prev_tokens": (
                known and known.condition_on_prev_tokens and asked.use_generation_config
            ),
        }
        if known is None or any(clashes.values()):
            clash = next((name for name, used in clashes.items() if used), "this checkpoint")
            raise InvalidRequest(
                f"Timestamps, an initial_prompt and sound of over "
                f"{audio.window_frames * audio.frame_seconds:g} s do not work with {clash}."
            )
        start, choices = self._decoder_start(asked)
        start = [token for token in start if not timed or token != known.first - 1]
        previous = self._previous_text(asked.initial_prompt, known.previous_text)
        rules = TimestampRules(known, min(spec.end_ids), spec.vocab_size) if timed else None

        def make_state(window: NDArray[np.float32], language: int | None) -> GenerationState:
            own, prompt = replace(call, prompt=window), start.copy()
            if language is not None:
                prompt[LANGUAGE_PLACE] = language
            if language is not None or choices is None:
                return self._new_state(own, previous + prompt, None, rules)
            if previous:  # The language is detected with no text before it.
                own = replace(own, sampling=_ONE_TOKEN)
            state = self._new_state(own, prompt, choices, rules)
            state.only_detects = bool(previous)
            return state

        keep = () if asked.skip_special_tokens else self.tokenizer.special_tokens
        decode = partial(self.tokenizer.decode, keep=keep)
        languages = spec.encoder.languages
        return Transcription(features, frames, audio, known.first, languages, decode, make_state)

    def _previous_text(self, text: str | None, marker: int | None) -> list[int]:
        """Whisper was trained with at most half of its positions for this, so the end is kept."""
        if text is None:
            return []
        if marker is None:
            raise InvalidRequest("The checkpoint has no prev_sot_token_id, so no initial_prompt.")
        tokens = self._tokens("initial_prompt", f" {text.strip()}")
        if special := [token for token in tokens if token >= min(self._spec.end_ids)]:
            raise InvalidRequest(f"initial_prompt has the control token {special[0]}. Remove it.")
        return [marker, *tokens[-max(self._limits.max_seq_len // 2 - 1, 1) :]]

    def _check_control_tokens(self, text: str, *, continues: bool) -> None:
        """Whisper's tokenizer would spell a control token that it lacks as plain text."""
        known = self._spec.encoder and self._spec.encoder.languages
        for name in dict.fromkeys(re.findall(r"<\|[^|<>]{0,40}\|>", text)):
            if len(ids := self._tokens("decoder_prompt", name)) != 1:
                raise InvalidRequest(
                    f"decoder_prompt has {name}, which is no language or other token of this "
                    "model. A language is a code such as <|es|>."
                )
            if continues and known and ids[0] in (*known.ids.values(), *known.tasks.values()):
                raise InvalidRequest(
                    f"decoder_prompt has {name}, which counts only after <|startoftranscript|>. "
                    "Start with that, or set language and task in gr.Sampling."
                )

    def _rules(
        self,
        call: GenerationInput,
        params: SamplingParams,
        prompt: list[int],
        source: NDArray[Any] | None,
    ) -> tuple[StopRules, LogitsRules]:
        spec, asked, config = self._spec, call.sampling, params.config
        least = asked.min_new_tokens
        least = config.min_new_tokens if least is None else least
        least = config.min_length - len(prompt) if least is None else least
        most = self._max_new_tokens(call, params, len(prompt))
        end_ids = () if asked.ignore_eos else spec.end_ids
        if asked.end_id is not None:
            end_ids = tuple(self._tokens("end_id", [asked.end_id]))
        stop_words = self._stop_words(_stops(asked, params))
        if asked.stop_token_ids:
            stop_words += [[n] for n in self._tokens("stop_token_ids", asked.stop_token_ids)]
        forced = {} if len(prompt) > 1 or spec.forced_bos is None else {0: spec.forced_bos}
        begin_step = len(forced)
        forces_end = config.forced_eos_token_id in end_ids and not call.constrained
        if forces_end and config.forced_eos_token_id is not None:
            forced[most - 1] = config.forced_eos_token_id
        bad_words = [self._suppressed]
        if asked.bad_words is not None:
            bad_words.append(self._bad_words(asked.bad_words))
        elif config.bad_words_ids:
            bad_words.append(self._checkpoint_bad_words)
        text = prompt if source is None else source.tolist() if source.ndim == 1 else []
        stops = StopRules(
            min_new_tokens=least,
            max_new_tokens=1 if call.prefills else most,
            end_ids=end_ids,
            forces_end=forces_end,
            stop_words=TokenPhrases(stop_words),
            length_penalty=params.length_penalty,
        )
        return stops, LogitsRules(
            forced=forced,
            bad_words=[phrases for phrases in bad_words if phrases.longest],
            begin_step=begin_step,
            banned_at_begin=spec.suppressed_first,
            min_new_tokens=least,
            stop_ids=(*end_ids, *(word[0] for word in stop_words if len(word) == 1)),
            no_repeat_ngram_size=params.no_repeat_ngram_size,
            source_ngram_size=config.encoder_no_repeat_ngram_size,
            source=text,
            logit_bias=prompts.read_bias(asked.logit_bias, spec),
            sequence_bias=config.sequence_bias if asked.logit_bias is None else (),
        )

    def _max_new_tokens(self, call: GenerationInput, params: SamplingParams, prompt: int) -> int:
        """As asked for. Otherwise the checkpoint's, within what max_seq_len and the cache allow."""
        limits, asked, config = self._limits, call.sampling, params.config
        width = max(params.beam_widths)
        # A prefill needs room for its prompt alone.
        least = 1 if call.prefills else asked.max_new_tokens or asked.min_new_tokens or 1
        if prompt + least > limits.max_seq_len:
            raise too_long(
                f"The request needs {prompt + least} tokens ({prompt} prompt + {least} new), and "
                f"max_seq_len is {limits.max_seq_len}. Shorten the prompt, or lower "
                "max_new_tokens.",
                token_limit=limits.max_seq_len,
                tokens=(prompt, least),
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
                tokens=(prompt, least),
            )
        if asked.max_new_tokens is not None:
            return asked.max_new_tokens
        length = config.max_length or limits.max_seq_len
        most = max(config.max_new_tokens or length - prompt, asked.min_new_tokens or 0)
        if most < 1:
            raise too_long(
                f"The prompt has {prompt} tokens, and the checkpoint's generation config has "
                f"max_length={length}. Shorten the prompt, or set max_new_tokens.",
                token_limit=length,
            )
        if call.prefills:
            return most
        return bisect_left(range(1, min(most, limits.max_seq_len - prompt) + 1), 1, key=shortfall)

    def _first_hypothesis(
        self,
        call: GenerationInput,
        params: SamplingParams,
        prompt: list[int],
        stops: StopRules,
        parser: OutputParser | None,
    ) -> Hypothesis:
        tokenizer, asked, grammar = self.tokenizer, call.sampling, None
        keep = parser.markers if parser else ()
        keep = keep if asked.skip_special_tokens else tokenizer.special_tokens
        decode = partial(tokenizer.decode, keep=keep) if keep else tokenizer.decode
        strings = [word for word in _stops(call.sampling, params) if isinstance(word, str)]
        context = [] if call.chat else prompt[-_CONTEXT_TOKENS:]
        if call.constrained:
            grammar = tokenizer.grammar(prompt if call.chat else None, asked, call.tool_choice)
        return Hypothesis(stops, Detokenizer(decode, strings, context), grammar)

    def _stop_words(self, words: Sequence[Word]) -> list[list[int]]:
        """Those to match by their tokens. A special token is not in the text to be found."""
        special, phrases = self.tokenizer.special_tokens, []
        for word in words:
            ids = self._tokens("stop", word)
            if not isinstance(word, str) or any(special[n] in word for n in ids if n in special):
                phrases.append(ids)
        return phrases

    def _bad_words(self, words: Sequence[Word]) -> TokenPhrases:
        # After a space, a word has other tokens than at the start of a line.
        spaced = [f" {word}" for word in words if isinstance(word, str) and not word[0].isspace()]
        spellings = [self._tokens("bad_words", word) for word in [*words, *spaced]]
        return TokenPhrases(filter(None, spellings))


def _stops(asked: Sampling, params: SamplingParams) -> Sequence[Word]:
    return params.config.stop_strings if asked.stop is None else asked.stop


def _look_up(what: str, name: str, ids: Mapping[str, int]) -> int:
    if (token := ids.get(name.lower().strip("<|>"))) is None:
        some = ", ".join(map(repr, list(ids)[:5]))
        raise InvalidRequest(f"The model has no {what} {name!r:.80}. It has some such as {some}.")
    return token
