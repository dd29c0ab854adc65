"""The keys and values of EAGLE's own layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.llm.heads.eagle_network import EagleHeads
from greenroom.backends.llm.speculation.proposer import DraftRequest, Target


class EagleMemory:
    """It follows the target's slots, so a cached prefix brings its draft keys with it.

    Where the target keeps only a window, each request holds its own latest `context` positions.
    """

    def __init__(self, heads: EagleHeads, target: Target) -> None:
        self._context = heads.context
        shape = target.num_slots, 2, heads.config.num_key_value_heads, heads.config.head_dim
        self._store = _zeros(shape, target.checkpoint.dtype, target.device)

    def extend(self, request: DraftRequest[Any], pairs: Tensor) -> Tensor:
        """Keeps the latest [positions, key or value, heads, head size].

        Returns those that the turn's draft sees, if it wants one.
        """
        if (slots := request.slot_mapping()) is None:
            own = torch.cat([request.scratch.get("pairs", pairs[:0]), pairs])[-self._context :]
            request.scratch["pairs"] = own
            return own
        self._store.index_copy_(0, slots[-len(pairs) :], pairs)
        return self._store.index_select(0, slots[-self._context :]) if request.depth else pairs[:0]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    if device != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros take no memory until they are written.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
