"""A checkpoint's tokenizer, chat template and feature extractor."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from greenroom.backends.hf.grammar import Grammars, JsonGrammar
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.output.results import OutputParser
from greenroom_actors.schedulers.generation.spec import ChatRequest, ModelSpec


class TransformersTokenizer:
    """One thread may encode while another decodes."""

    def __init__(self, tokenizer: Any, extractor: Any, spec: ModelSpec) -> None:
        self._tokenizer = tokenizer
        self._extractor = extractor
        self.feature_shape = extractor and (extractor.feature_size, extractor.nb_max_frames)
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
        if not self._tokenizer.chat_template:
            raise InvalidRequest("The model has no chat template. Give the prompt as text.")
        try:
            text = self._tokenizer.apply_chat_template(
                list(chat.messages), tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template may raise anything.
            raise InvalidRequest(f"The chat template refused the messages: {error}") from None
        return self.encode(text, special_tokens=False)

    def output_parser(self, chat: ChatRequest) -> OutputParser | None:
        """No model's replies are parsed: they are plain text."""
        return None

    def decode(self, tokens: list[int]) -> str:
        return "" if self._fast is None else str(self._fast.decode(tokens, True))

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

    def grammar(self, schema: Mapping[str, Any] | str) -> JsonGrammar:
        self._need_tokenizer()
        return self._grammars.start(schema)

    def features(self, audio: NDArray[np.float32]) -> NDArray[np.float32]:
        extractor, shape = self._extractor, self.feature_shape
        if audio.shape in (shape, (1, *shape)):
            return audio.reshape(shape)
        if audio.ndim != 1 or not 0 < len(audio) <= extractor.n_samples:
            raise InvalidRequest(
                f"The sound has the shape {list(audio.shape)}. Give 1 to {extractor.n_samples} "
                f"mono samples at {extractor.sampling_rate} Hz, or features of shape {list(shape)}."
            )
        extracted = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="np")
        return np.asarray(extracted["input_features"][0], np.float32)

    def _need_tokenizer(self) -> None:
        if self._tokenizer is None:
            raise InvalidRequest("The model's folder has no tokenizer, so it takes only token ids.")
