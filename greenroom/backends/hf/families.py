"""The architectures that run, and the little that sets each apart.

Most decoders need nothing of their own. `families.json` lists those that give transformers' answer,
and why the others are refused. `make families` writes it, by running every one.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

SWEPT = Path(__file__).with_suffix(".json")


@dataclass(frozen=True, kw_only=True)
class ShardingPlan:
    """The linear layers that tensor parallelism cuts, by their names in a decoder layer."""

    qkv: tuple[str, ...]  # Three layers, or one that gives all three.
    attention_out: str
    mlp_in: tuple[str, ...]
    mlp_out: str
    qkv_width: str | None = None  # The attribute by which it splits a single layer's output.


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults suit a decoder that attends through transformers' AttentionInterface."""

    loader: str = "AutoModelForCausalLM"
    unused: tuple[str, ...] = ()  # Its modules for images, which are dropped.
    llama_layers: bool = False  # From embedding to logits it is a Llama, which C can stand in for.
    sharding: ShardingPlan | None = None
    positions: str | None = "position_ids"  # The keyword that takes them.
    position_module: str | None = None  # In a decoder that numbers tokens itself, what to correct.
    distance_bias: Callable[[Any, int], Tensor] | None = None  # From the decoder and a length.
    glm_positions: bool = False
    encoder_positions: str | None = None  # The config's name for how many its encoder has.
    audio: bool = False
    skip_keyword: str | None = None  # Its source is optional, and this says that none has one.

    def model_inputs(
        self, token_ids: Tensor, positions: Tensor, encoded: Tensor | None, *, skip: bool = False
    ) -> dict[str, Any]:
        """The keywords of a forward pass over packed tokens, as a batch of one."""
        inputs: dict[str, Any] = {"use_cache": False}
        if encoded is None:
            inputs["input_ids"] = token_ids[None]
        else:
            inputs.update(decoder_input_ids=token_ids[None], encoder_outputs=(encoded,))
        if self.positions is not None:
            inputs[self.positions] = positions[None]
        if self.skip_keyword is not None:
            inputs[self.skip_keyword] = skip
        return inputs


def decoder_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The decoder's list of layers, and its name there."""
    children = model.get_decoder().named_children()
    lists = [(name, child) for name, child in children if isinstance(child, nn.ModuleList)]
    return max(lists, key=lambda named: len(named[1]))


def _t5_bias(decoder: Any, length: int) -> Tensor:
    attention = decoder.block[0].layer[0].SelfAttention
    last_query = attention.compute_bias(1, length, past_seen_tokens=length - 1)
    return torch.flip(last_query[0, :, 0], [1])


_LLAMA = Family(
    llama_layers=True,
    sharding=ShardingPlan(
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.o_proj",
        mlp_in=("mlp.gate_proj", "mlp.up_proj"),
        mlp_out="mlp.down_proj",
    ),
)
_GPT2 = Family(
    sharding=ShardingPlan(
        qkv=("attn.c_attn",),
        qkv_width="attn.split_size",
        attention_out="attn.c_proj",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
    )
)
_VISION = "vision_tower", "multi_modal_projector"
_LISTED = json.loads(SWEPT.read_bytes())

FAMILIES: dict[str, Family] = dict.fromkeys(_LISTED["supported"], Family()) | {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gpt2": _GPT2,
    "gemma3": Family(unused=_VISION),
    "mistral3": Family(loader="AutoModelForImageTextToText", unused=_VISION),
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


def refusal(model_type: str) -> str:
    """Why one that is not among `FAMILIES` cannot run."""
    reasons = (reason for reason, kinds in _LISTED["refused"].items() if model_type in kinds)
    return next(
        reasons, f"it is no causal language model of transformers {_LISTED['transformers']}"
    )
