"""What a hand-over needs of a model: its cache as bytes, and a way to tell it from others."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.hf.layers.stored import stored_weight
from greenroom_actors.schedulers.generation.handover.payload import KVPayload

_SAMPLED = 256  # Values, from each end and the middle of every weight.
_SETTINGS = (
    "num_attention_heads",
    "rope_parameters",
    "rms_norm_eps",
    "layer_norm_epsilon",
    "hidden_act",
    "activation_function",
)


@dataclass(frozen=True)
class PayloadLayout:
    """The form of one token's keys and values in a payload."""

    kv_heads: int
    head_size: int
    dtype: torch.dtype

    def views(self, payload: KVPayload) -> Iterator[Tensor]:
        """Each layer's part of the payload's own memory."""
        return (self._shaped(torch.from_numpy(part)) for part in self._parts(payload))

    def copies(self, payload: KVPayload) -> Iterator[Tensor]:
        """The same for a payload that is read-only, which a tensor cannot be."""
        return (self._shaped(torch.tensor(part)) for part in self._parts(payload))

    def _parts(self, payload: KVPayload) -> list[NDArray[np.uint8]]:
        counts = [len(slots) for slots in (*payload.slots.layers, *payload.slots.cross_layers)]
        token_bytes = 2 * self.kv_heads * self.head_size * self.dtype.itemsize
        return np.split(payload.data, np.cumsum(counts[:-1], dtype=np.int64) * token_bytes)

    def _shaped(self, part: Tensor) -> Tensor:
        if not len(part):  # A window of one token leaves nothing to hand over.
            return torch.empty(2, self.kv_heads, 0, self.head_size, dtype=self.dtype)
        return part.view(self.dtype).view(2, self.kv_heads, -1, self.head_size)


def identify(checkpoint: Checkpoint, model: Any) -> dict[str, str]:
    """It depends on no path, backend, device or number of ranks. Weights are only sampled."""
    digests = set()
    for weight in model.parameters():
        stored = stored_weight(weight)
        flat = (weight.detach() if stored is None else stored.mapped()).flatten()
        sample = torch.cat([flat[:_SAMPLED], flat[len(flat) // 2 :][:_SAMPLED], flat[-_SAMPLED:]])
        values = sample.to(checkpoint.dtype).float().numpy()
        digests.add(hashlib.sha256(values.tobytes()).digest())
    config = checkpoint.config
    settings = {name: getattr(config, name) for name in _SETTINGS if hasattr(config, name)}
    return {
        "model_type": config.model_type,
        "dtype": str(checkpoint.dtype).removeprefix("torch."),
        **({"quantize": f"int{checkpoint.bits}"} if checkpoint.bits else {}),
        "layers": str(len(checkpoint.spec.windows)),
        "KV heads": f"{checkpoint.kv_heads} of {checkpoint.head_size} channels",
        "vocabulary": str(checkpoint.spec.vocab_size),
        **{name: json.dumps(value, sort_keys=True) for name, value in settings.items()},
        "weights": hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16],
    }
