"""LongRoPE, whose rotation depends on the length of the whole sequence.

A sequence uses the short factors until it outgrows the length that the model was first trained on.
From then on all its tokens use the long ones. Transformers picks once for a forward pass, by the
largest position, so in a shared step one request would decide for the others.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def short_rope_lengths(config: Any) -> set[int]:
    """For each kind of layer that switches, the longest sequence that has the short factors."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [own for own in rope.values() if isinstance(own, dict)] or [rope]
    return {
        own["original_max_position_embeddings"]
        for own in kinds
        if own.get("rope_type") == "longrope" or "long_mscale" in own
    }


def rotate_by_token(model: Any, short_length: int, is_long: Callable[[], Tensor | None]) -> None:
    """`is_long` says which tokens of the running step take the long factors, if any do."""
    for name, module in list(model.get_decoder().named_modules()):
        if type(module).__name__.endswith("RotaryEmbedding"):
            model.get_decoder().set_submodule(name, _LongRope(module, short_length, is_long))


class _LongRope(nn.Module):
    def __init__(
        self, rotary: nn.Module, short_length: int, is_long: Callable[[], Tensor | None]
    ) -> None:
        super().__init__()
        self.rotary = rotary
        self._short_length = short_length
        self._is_long = is_long

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> Any:
        short = self.rotary(x, position_ids.clamp(max=self._short_length - 1), *args, **options)
        if (is_long := self._is_long()) is None:
            return short
        # One more position, far enough on to bring the long factors in.
        beyond = nn.functional.pad(position_ids, (0, 1), value=self._short_length)
        long = self.rotary(x, beyond, *args, **options)

        def choose(long: Tensor, short: Tensor) -> Tensor:
            return torch.where(is_long[:, None], long[..., :-1, :], short)

        return choose(long, short) if isinstance(short, Tensor) else tuple(map(choose, long, short))
