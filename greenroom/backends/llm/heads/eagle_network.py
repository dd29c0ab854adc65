"""EAGLE's network, in the layout of versions 1 and 2 and in that of version 3."""

from dataclasses import replace
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from greenroom.backends.llm.heads.base import Heads, TargetShape, scale_to_inputs
from greenroom.backends.llm.heads.files import HeadsFile
from greenroom_actors.config.checks import is_whole

_SELF_GAIN = 4.5  # With default weights, a token then scores itself about 7.


class EagleLayer(nn.Module):
    """With one layer, a token's key and value depend on nothing but its own input."""

    frequencies: Tensor

    def __init__(self, config: Any, *, third: bool, qkv_bias: bool) -> None:
        super().__init__()
        width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        inputs = 2 * width if third else width
        self._head_size: int = size
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(inputs, queries, bias=qkv_bias),
                "k_proj": nn.Linear(inputs, keys, bias=qkv_bias),
                "v_proj": nn.Linear(inputs, keys, bias=qkv_bias),
                "o_proj": nn.Linear(queries, width, bias=False),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": nn.Linear(width, inner, bias=False),
                "up_proj": nn.Linear(width, inner, bias=False),
                "down_proj": nn.Linear(inner, width, bias=False),
            }
        )
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        if third:
            self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
            self.hidden_norm = nn.RMSNorm(width, config.rms_norm_eps)
        with torch.device("cpu"):
            rotary = LlamaRotaryEmbedding(config)
        self._gain: float = rotary.attention_scaling
        # With the first half negated, a turn is x * cos + (x's halves, swapped) * sin.
        signed = torch.cat([-rotary.inv_freq, rotary.inv_freq])
        self.register_buffer("frequencies", signed, persistent=False)

    def attend_to_self(self) -> None:
        """A start for training: with its query equal to its key, a token reads its own value."""
        queries, keys = (self.self_attn.get_parameter(f"{x}_proj.weight").detach() for x in "qk")
        queries.copy_(keys.mul_(_SELF_GAIN / self._head_size**0.25))

    def rotation(self, positions: Tensor) -> Tensor:
        """[positions, cosine or sine, 1, head size]."""
        angles = positions[:, None, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self._gain

    def queries(self, inputs: Tensor, rotation: Tensor) -> Tensor:
        """[..., tokens, heads, head size], as are keys and values."""
        return self._draft_request(self._heads("q_proj", inputs), rotation)

    def keys_and_values(self, inputs: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        return self._draft_request(self._heads("k_proj", inputs), rotation), self._heads(
            "v_proj", inputs
        )

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        mlp = self.mlp
        state: Tensor = residual + self.self_attn["o_proj"](attended.flatten(-2))
        normed = self.post_attention_layernorm(state)
        added: Tensor = mlp["down_proj"](silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))
        return state + added

    def _heads(self, projection: str, inputs: Tensor) -> Tensor:
        projected: Tensor = self.self_attn[projection](inputs)
        return projected.view(*projected.shape[:-1], -1, self._head_size)

    def _draft_request(self, x: Tensor, rotation: Tensor) -> Tensor:
        cosines, sines = rotation.to(x.dtype).unbind(1)
        return torch.addcmul(x * cosines, x.roll(self._head_size // 2, -1), sines)


_TAPS = "eagle_aux_hidden_state_layer_ids"
_FIRST, _THIRD = "layers.0.", "midlayer."  # The layer's name, by version.
_MOST_CONTEXT = 2048
_TRAINED_DEPTH = 2


class EagleHeads(Heads):
    """Version 3 has `taps`, and an output layer of its own. The earlier ones use the target's."""

    def __init__(
        self,
        config: Any,
        taps: tuple[int, ...],
        feature_width: int,
        *,
        draft_vocab_size: int | None = None,
        own_embedding: bool = False,
        fc_bias: bool = False,
        qkv_bias: bool = False,
        norm_before_residual: bool = False,
    ) -> None:
        super().__init__()
        width = config.hidden_size
        self.config, self.taps = config, taps
        self.context: int = min(config.max_position_embeddings, _MOST_CONTEXT)
        self._norm_before_residual = norm_before_residual
        self.fc = nn.Linear(feature_width if taps else 2 * width, width, bias=fc_bias)
        self.midlayer = EagleLayer(config, third=bool(taps), qkv_bias=qkv_bias)
        self.norm = nn.RMSNorm(width, config.rms_norm_eps) if taps else nn.Identity()
        self.embed_tokens = nn.Embedding(config.vocab_size, width) if own_embedding else None
        self.lm_head: nn.Module | None = None
        if draft_vocab_size is not None:
            self.lm_head = nn.Linear(width, draft_vocab_size, bias=False)

    @classmethod
    def read(cls, file: HeadsFile, target: TargetShape) -> Self:
        tensors = {
            name.replace(_FIRST, _THIRD): tensor
            for name, tensor in file.tensors.items()
            if not name.endswith("rotary_emb.inv_freq")
        }
        file = replace(file, tensors=tensors)
        width, inputs = file.shape("fc.weight")
        config = _llama_config(file)
        third = "midlayer.hidden_norm.weight" in tensors
        taps = _read_taps(file, target.layers) if third else ()
        file.match("hidden size", inputs // (len(taps) or 2), target.hidden_size)
        file.match("vocabulary", config.vocab_size, target.vocab_size)
        own_embedding = "embed_tokens.weight" in tensors
        if not (third and own_embedding):
            file.match("hidden size", width, target.hidden_size)
        reduced = "token_map" in tensors
        draft_vocab_size = file.shape("lm_head.weight")[0] if third or reduced else None
        with torch.device("meta"):
            heads = cls(
                config,
                taps,
                inputs,
                draft_vocab_size=draft_vocab_size,
                own_embedding=own_embedding,
                fc_bias="fc.bias" in tensors,
                qkv_bias="midlayer.self_attn.q_proj.bias" in tensors,
                norm_before_residual=bool(file.config.get("norm_before_residual")),
            )
        file.fill(heads, spare=["d2t", "t2d", "token_map", "lm_head.weight"])
        if draft_vocab_size not in (None, target.vocab_size):
            name = "token_map" if reduced else "d2t"
            if (ids := tensors.get(name)) is None or ids.shape != (draft_vocab_size,):
                file.refuse(f"its {draft_vocab_size} draft tokens need a {name} of that length")
            tokens = ids if reduced else ids + torch.arange(len(ids))
            heads.token_map = file.token_map(tokens, target.vocab_size)
        return heads

    @classmethod
    def untrained(cls, target: TargetShape, features: Tensor, embedded: Tensor) -> Self:
        width, count = target.hidden_size, target.attention_heads
        taps = cls.default_taps(target.layers)
        # In version 3, the token that was drawn gets in through the values alone.
        group = 1 if taps else next((n for n in (3, 4, 2) if count % n == 0), 1)
        auto: Any = transformers
        config = auto.LlamaConfig(
            vocab_size=target.vocab_size,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=1,
            num_attention_heads=count,
            num_key_value_heads=count // group,
            head_dim=-(-width // count // 2) * 2,
            # It attends no further back than it has learnt to.
            max_position_embeddings=features.shape[1],
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        )
        heads = cls(config, taps, features.shape[-1], fc_bias=not taps)
        inputs = features if taps else torch.cat([embedded, features], -1)
        scale_to_inputs(heads.fc, inputs, len(taps) or 2)
        if taps:
            heads.midlayer.attend_to_self()
        return heads

    def first_state(self, features: Tensor) -> Tensor:
        """The target's states, in the form of the layer's own output."""
        state: Tensor = self.fc(features) if self.taps else features
        return state

    def mix(self, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input and the residual, from a state and the token drawn from it."""
        if not self.taps:
            mixed = self.fc(torch.cat([embedded, state], -1))
            return mixed, mixed
        normed = self.midlayer.hidden_norm(state)
        inputs = torch.cat([self.midlayer.input_layernorm(embedded), normed], -1)
        return inputs, normed if self._norm_before_residual else state

    def unroll(self, features: Tensor, embedded: Tensor) -> list[Tensor]:
        """As when drafting, a guess sees the true text up to its start, then its own guesses."""
        layer, length = self.midlayer, features.shape[1]
        rotation = layer.rotation(torch.arange(length, device=features.device))
        state = self.first_state(features)
        seen: list[tuple[Tensor, Tensor]] = []
        guesses = []
        for depth in range(_TRAINED_DEPTH):
            texts, rows = max(len(features) >> depth, 1), length - depth
            inputs, residual = self.mix(state[:texts, :rows], embedded[:texts, depth:])
            seen.append(layer.keys_and_values(inputs, rotation[depth:]))
            keys, values = (
                torch.cat([part[:texts, :rows] for part in parts], 1) for parts in zip(*seen)
            )
            own = torch.eye(rows, dtype=torch.bool, device=features.device)
            mask = torch.cat([torch.ones_like(own).tril(), *[own] * depth], 1)
            queries = layer.queries(inputs, rotation[depth:])
            state = layer.finish(residual, attend(queries, keys, values, mask))
            guesses.append(self.norm(state))
        return guesses

    def export(self, head: Tensor, tokens: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = self.config.to_diff_dict()
        config["rope_theta"] = self.config.rope_parameters["rope_theta"]
        tensors = {**self.state_dict(), "lm_head.weight": head[tokens]}
        if not self.taps:
            renamed = {name.replace(_THIRD, _FIRST): tensor for name, tensor in tensors.items()}
            return config, renamed | {"token_map": tokens}
        config |= {"draft_vocab_size": len(tokens), _TAPS: list(self.taps)}
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.zeros(len(head), dtype=torch.bool).index_fill_(0, tokens, True)
        return config, tensors


class Eagle3Heads(EagleHeads):
    """To train in the layout of version 3. `EagleHeads` reads both."""

    @classmethod
    def default_taps(cls, layers: int) -> tuple[int, ...]:
        return tuple(min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3))


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Each is [texts, tokens, heads, head size]."""
    return nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), mask, enable_gqa=True
    ).transpose(1, 2)


def _llama_config(file: HeadsFile) -> Any:
    fields = file.config.get("transformer_layer_config", file.config)
    if not isinstance(fields, dict) or "num_attention_heads" not in fields:
        file.refuse("it needs a config.json with its layer's sizes, such as num_attention_heads")
    if (activation := fields.get("hidden_act", "silu")) != "silu":
        file.refuse(f"its hidden_act is {activation!r}, and only silu is run")
    auto: Any = transformers
    try:
        config = auto.LlamaConfig.from_dict(fields | {"model_type": "llama"})
        with torch.device("meta"):
            EagleLayer(config, third=False, qkv_bias=False)
    except Exception as error:  # Transformers checks the fields with errors of many kinds.
        file.refuse(f"its config.json does not describe a Llama layer: {error}")
    for name in "max_position_embeddings", "num_key_value_heads":
        if not is_whole(value := getattr(config, name), 1):
            file.refuse(f"its {name} must be a whole number, 1 or more, not {value!r}")
    if config.num_attention_heads % config.num_key_value_heads:
        file.refuse("its num_attention_heads is no multiple of its num_key_value_heads")
    return config


def _read_taps(file: HeadsFile, layers: int) -> tuple[int, ...]:
    taps, shift = file.config.get(_TAPS), 0
    if taps is None and isinstance(nested := file.config.get("eagle_config"), dict):
        taps, shift = nested.get(_TAPS), 1  # There, a number means the layer's output.
    if taps is None:
        return Eagle3Heads.default_taps(layers)
    if not (isinstance(taps, list) and taps and all(is_whole(tap, 0) for tap in taps)):
        file.refuse(f"its {_TAPS} must be a list of layer numbers, not {taps!r}")
    if max(taps) + shift >= layers:
        file.refuse(f"it reads the layers {taps}, but the model has only {layers}")
    return tuple(tap + shift for tap in taps)
