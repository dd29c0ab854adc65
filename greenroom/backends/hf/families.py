"""The architectures that are known to work, and the little that sets each apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Family:
    """Its decoder must attend through transformers' AttentionInterface, and pass keywords on."""

    loader: str = "AutoModelForCausalLM"
    windows: bool = False  # Its attention follows the config's `sliding_window`.
    llama_layers: bool = False  # The native kernels can stand in for its layers.
    positions: str | None = "position_ids"  # The keyword that takes them.
    position_module: str | None = None  # In a decoder that numbers tokens itself, what to correct.
    distance_bias: Callable[[Any, int], Tensor] | None = None  # From the decoder and a length.
    glm_positions: bool = False
    encoder_positions: str | None = None  # The config's name for how many its encoder has.
    audio: bool = False
    skip_keyword: str | None = None  # Its source is optional, and this says that none has one.


def _t5_bias(decoder: Any, length: int) -> Tensor:
    attention = decoder.block[0].layer[0].SelfAttention
    last_query = attention.compute_bias(1, length, past_seen_tokens=length - 1)
    return torch.flip(last_query[0, :, 0], [1])


_WINDOWED_LLAMA = Family(llama_layers=True, windows=True)

FAMILIES = {
    "llama": Family(llama_layers=True),
    "mistral": _WINDOWED_LLAMA,
    "qwen2": _WINDOWED_LLAMA,
    "qwen3": _WINDOWED_LLAMA,
    "gpt2": Family(),
    "t5": Family(loader="AutoModelForSeq2SeqLM", positions=None, distance_bias=_t5_bias),
    "bart": Family(
        loader="AutoModelForSeq2SeqLM",
        positions=None,
        position_module="embed_positions",
        encoder_positions="max_position_embeddings",
    ),
    "whisper": Family(
        loader="AutoModelForSpeechSeq2Seq",
        positions="decoder_position_ids",
        encoder_positions="max_source_positions",
        audio=True,
    ),
}
"""By the `model_type` in a checkpoint's config."""
