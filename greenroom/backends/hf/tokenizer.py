"""A checkpoint's tokenizer, chat template and feature extractor."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from greenroom.backends.hf.chat import ChatTemplate
from greenroom.backends.hf.grammar import Grammars, Matcher
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.chat import ChatRequest, ToolChoice
from greenroom_actors.schedulers.generation.output.parser import ReplyFormat
from greenroom_actors.schedulers.generation.output.results import OutputParser
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_actors.schedulers.generation.spec import AudioFormat, ModelSpec

_FEATURE_RANGE = 2  # Whisper's features go no lower than this below the loudest of a whole sound.


class TransformersTokenizer:
    """One thread may encode while another decodes."""

    def __init__(self, tokenizer: Any, extractor: Any, spec: ModelSpec) -> None:
        self._tokenizer = tokenizer
        self._extractor = extractor
        self.feature_shape = extractor and (extractor.feature_size, extractor.nb_max_frames)
        self.audio: AudioFormat | None = extractor and AudioFormat(
            sampling_rate=extractor.sampling_rate,
            window_frames=extractor.nb_max_frames,
            frame_seconds=extractor.hop_length / extractor.sampling_rate,
        )
        # Transformers' wrapper changes settings on every call, which threads would trip over.
        self._fast = None if tokenizer is None else tokenizer.backend_tokenizer
        self.special_tokens: Mapping[int, str] = {}
        if self._fast is not None:
            added = self._fast.get_added_tokens_decoder().items()
            self.special_tokens = {n: token.content for n, token in added if token.special}
            self._fast.no_truncation()
            self._fast.no_padding()
            # Now, since making it holds the GIL long enough to stall every stream.
            self._grammars = Grammars(tokenizer, spec)
            self._chat = ChatTemplate(tokenizer)

    @property
    def wrapped(self) -> Any:
        """Transformers' own tokenizer, if the checkpoint has one."""
        return self._tokenizer

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        self._need_tokenizer()
        assert self._fast is not None
        try:
            # Only the form that takes a batch lets go of the GIL.
            (encoded,) = self._fast.encode_batch_fast([text], add_special_tokens=special_tokens)
        except (TypeError, UnicodeError):
            raise InvalidRequest(
                "The text is not valid Unicode: it has a lone surrogate."
            ) from None
        return list(encoded.ids)

    def encode_chat(self, chat: ChatRequest) -> list[int]:
        self._need_tokenizer()
        prompt = self._chat.render(chat)
        return self.encode(prompt, special_tokens=False) if isinstance(prompt, str) else prompt

    def output_parser(
        self, prompt: list[int], sampling: Sampling, tool_choice: ToolChoice | None
    ) -> OutputParser | None:
        self._need_tokenizer()
        return self._chat.output_parser(prompt, sampling, tool_choice, self.special_tokens)

    def decode(self, tokens: list[int], keep: Collection[int] = ()) -> str:
        if keep:
            tokens = [n for n in tokens if n in keep or n not in self.special_tokens]
        return "" if self._fast is None else str(self._fast.decode(tokens, not keep))

    def token_bytes(self, token: int) -> bytes:
        """Its share of the text, which may be part of a character, or a special token's name."""
        self._need_tokenizer()
        assert self._fast is not None
        exact = self._grammars.token_bytes(token)
        return str(self._fast.decode([token], False)).encode() if exact is None else exact

    def first_difference(self, other: Self) -> str | None:
        """A token that both tokenizers have, under different ids."""
        if self._fast is None or other._fast is None:
            return None
        ours, theirs = self._fast.get_vocab(), other._fast.get_vocab()
        return min((token for token, n in ours.items() if theirs.get(token, n) != n), default=None)

    def grammar(
        self, prompt: list[int] | None, sampling: Sampling, tool_choice: ToolChoice | None
    ) -> Matcher:
        self._need_tokenizer()
        reply = ReplyFormat() if prompt is None else self._chat.reply_format(prompt, tool_choice)
        return self._grammars.start(sampling, reply)

    def features(self, audio: NDArray[np.float32]) -> tuple[NDArray[np.float32], int]:
        extractor, (bins, window) = self._extractor, self.feature_shape
        if audio.shape[:-1] in ((bins,), (1, bins)) and audio.shape[-1] >= window:
            return audio.reshape(bins, -1), audio.shape[-1]
        if audio.ndim != 1 or not len(audio):
            raise InvalidRequest(
                f"The sound has the shape {list(audio.shape)}. Give mono samples at "
                f"{extractor.sampling_rate} Hz, or features of shape [{bins}, {window} or more]."
            )
        frames = max(len(audio) // extractor.hop_length, 1)
        if len(audio) <= extractor.n_samples:
            return self._extract(audio), frames
        return self._extract_long(audio, frames), frames

    def _extract(self, audio: NDArray[np.float32], **options: Any) -> NDArray[np.float32]:
        rate = self._extractor.sampling_rate
        extracted = self._extractor(audio, sampling_rate=rate, return_tensors="np", **options)
        return np.asarray(extracted["input_features"][0], np.float32)

    def _extract_long(self, audio: NDArray[np.float32], frames: int) -> NDArray[np.float32]:
        """A window at a time, since all at once takes six times the memory of the sound."""
        hop, (bins, window) = self._extractor.hop_length, self.feature_shape
        margin = -(-self._extractor.n_fft // hop)
        features = np.empty((bins, frames), np.float32)
        for start in range(0, frames, window):
            first, stop = max(start - margin, 0), min(start + window, frames)
            piece = audio[first * hop : (stop + margin) * hop]
            extracted = self._extract(piece, truncation=False, padding="longest")
            features[:, start:stop] = extracted[:, start - first : stop - first]
        np.maximum(features, features.max() - _FEATURE_RANGE, out=features)
        return features

    def _need_tokenizer(self) -> None:
        if self._tokenizer is None:
            raise InvalidRequest("The model's folder has no tokenizer, so it takes only token ids.")
