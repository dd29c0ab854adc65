"""What scheduling needs to know about a language model, and to ask of its tokenizer."""

from collections.abc import Collection, Mapping
from typing import Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.chat import ChatRequest, ToolChoice
from greenroom_actors.schedulers.generation.output.results import OutputParser
from greenroom_actors.schedulers.generation.sampling import NEUTRAL, GenerationConfig, Sampling
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState, Speculation


class Languages(Struct, frozen=True):
    """Whisper's decoder prompt has a language in second place, and may have a task in third."""

    ids: Mapping[str, int]  # By code and by name.
    tasks: Mapping[str, int]
    detect: bool  # The checkpoint names none, so its prompt holds only a stand-in.


class Timestamps(Struct, frozen=True, kw_only=True):
    """What Whisper's long-form decoding needs of a checkpoint."""

    first: int  # The token for 0 s. Later times follow it, and "no timestamps" comes before it.
    max_initial: int | None  # How far past `first` a window's first timestamp may lie.
    previous_text: int | None  # The token before an initial prompt.
    by_default: bool
    condition_on_prev_tokens: bool


class AudioFormat(Struct, frozen=True, kw_only=True):
    sampling_rate: int
    window_frames: int  # How many columns of features the encoder takes.
    frame_seconds: float


class EncoderSpec(Struct, frozen=True, kw_only=True):
    max_length: int | None  # In positions of its output. None where positions are relative.
    decoder_prompt: tuple[int, ...]
    languages: Languages | None = None
    timestamps: Timestamps | None = None
    audio: bool = False  # It takes sound, and always gives `max_length` positions.
    optional: bool = False  # A request may come with no input for it.


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_positions: int | None  # None where positions are relative.
    windows: tuple[int | None, ...]  # One for each layer. None sees every earlier token.
    token_bytes: int  # One token's key and value, in one layer.
    end_ids: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    forced_bos: int | None = None  # What must follow a decoder prompt of one token.
    generation_config: GenerationConfig = NEUTRAL
    largest_number: float = float(np.finfo(np.float32).max)
    short_rope_length: int | None = None  # With LongRoPE, a longer sequence is rotated otherwise.
    glm_positions: bool = False
    encoder: EncoderSpec | None = None


class Grammar(Protocol):
    """How far one output has come through a schema, a pattern or the form of a tool call."""

    @property
    def complete(self) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]:
        """Which tokens may come next."""

    def accept(self, token: int) -> None: ...

    def fork(self) -> Self: ...


class Drafters(Protocol):
    """The kinds of speculation that a loaded model can do."""

    default: Speculation | None

    def drafting(self, asked: Speculation | None) -> DraftState | None:
        """For a request that asks for this, or for nothing. Raises InvalidRequest."""


class Tokenizer(Protocol):
    """Between a model's tokens and people's text or sound. Bad input raises InvalidRequest."""

    special_tokens: Mapping[int, str]  # Those that `decode` leaves out.
    audio: AudioFormat | None

    def encode(self, text: str, *, special_tokens: bool) -> list[int]: ...

    def encode_chat(self, chat: ChatRequest) -> list[int]: ...

    def output_parser(
        self, prompt: list[int], sampling: Sampling, tool_choice: ToolChoice | None
    ) -> OutputParser | None:
        """For the reply to a chat's prompt. None leaves it plain text."""

    def decode(self, tokens: list[int], keep: Collection[int] = ()) -> str:
        """Without the special tokens, but for those to `keep`."""

    def token_bytes(self, token: int) -> bytes: ...

    def grammar(
        self, prompt: list[int] | None, sampling: Sampling, tool_choice: ToolChoice | None
    ) -> Grammar:
        """`prompt` is given only for a chat."""

    def features(self, audio: NDArray[np.float32]) -> tuple[NDArray[np.float32], int]:
        """At least a window of them, and how many of their columns hold sound."""
