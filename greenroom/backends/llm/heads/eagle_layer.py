"""The one Llama layer that every EAGLE has, with the attention itself left to the caller."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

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
