"""A checkpoint of the BERT family, in the same terms whichever family it is of.

`Architecture.forward` is the network in a few lines of NumPy. The kernels compute the same, and are
compared with it at each load, on the CPU and with the weights that will serve.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from greenroom.backends.encoder import head
from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom.backends.encoder.native.families import FAMILIES
from greenroom.backends.encoder.native.weights import CheckpointWeights
from greenroom_runtime.tensors.host import Array


def _tanh_gelu(x: float) -> float:
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": lambda x: max(x, 0.0),
}


def unsupported(checkpoint: EncoderCheckpoint) -> str | None:
    """Why the kernels cannot run this checkpoint, if they cannot."""
    config = checkpoint.config
    if config.model_type not in FAMILIES:
        return f"they run {', '.join(FAMILIES)}, and this is {config.model_type}"
    if checkpoint.task == "text-generation" or getattr(config, "is_decoder", False):
        return "this checkpoint is a decoder"
    if getattr(config, "is_causal", False):
        return "this checkpoint's attention is causal"
    if _activation_name(config) not in _ACTIVATIONS:
        return f"they have no activation {_activation_name(config)}"
    if config.hidden_size % config.num_attention_heads or not config.num_hidden_layers:
        return "its sizes do not fit together"
    return None


class Architecture:
    """Each method reads its weights anew, so few are in memory at once. Raises ConfigError."""

    def __init__(self, checkpoint: EncoderCheckpoint) -> None:
        self._config = config = checkpoint.config
        self._family = family = FAMILIES[config.model_type]
        self._read = CheckpointWeights(checkpoint, family.prefix)
        distilled = family.prefix == "distilbert"
        self.layers: int = config.num_hidden_layers
        self.hidden: int = config.hidden_size
        self.heads: int = config.num_attention_heads
        self.inner: int = config.hidden_dim if distilled else config.intermediate_size
        self.epsilon: float = 1e-12 if distilled else config.layer_norm_eps
        self.padding_id = family.first_position(config) - 1  # Or -1, where positions start at 0.
        self.longest: int = config.max_position_embeddings - family.first_position(config)
        self.table_rows: dict[str, int] = {
            "word": config.vocab_size,
            "position": config.max_position_embeddings,
            "token_type": config.type_vocab_size if family.has_token_types else 0,
        }

    def table(self, name: str) -> Array:
        rows = self.table_rows[name]
        return self._read(f"embeddings.{name}_embeddings.weight", rows, self.hidden)

    def norm(self, index: int) -> head.LayerNorm:
        """The embeddings' is the first, and each layer has two more."""
        layer, which = divmod(index - 1, 2)
        name = self._name(layer, self._family.norms[which]) if index else "embeddings.LayerNorm"
        weight, bias = (self._read(f"{name}.{part}", self.hidden) for part in ("weight", "bias"))
        return head.LayerNorm(weight, bias, self.epsilon)

    def attention(self, layer: int) -> list[tuple[Array, Array]]:
        """The weight and bias for queries, keys, values and the output."""
        names = (self._name(layer, name) for name in self._family.attention)
        return [self._linear(name, self.hidden, self.hidden) for name in names]

    def feed_forward(self, layer: int) -> list[tuple[Array, Array]]:
        up, down = (self._name(layer, name) for name in self._family.feed_forward)
        sizes = self.inner, self.hidden
        return [self._linear(up, *sizes), self._linear(down, *sizes[::-1])]

    def bump(self, sizes: Array) -> Array:
        """The activation is max(x, 0) - bump(|x|)."""
        return -np.array([_ACTIVATIONS[_activation_name(self._config)](-size) for size in sizes])

    def attention_bias(self, distances: range) -> Array | None:
        """As [heads, distances], for a query so far after a key."""
        if (name := self._family.relative_bias) is None:
            return None
        buckets = self._config.relative_attention_num_buckets
        return self._read(f"{name}.weight", buckets, self.heads)[list(map(_bucket, distances))].T

    def classifier(self) -> list[head.Layer]:
        first, activation, second = self._family.classifier
        return [
            head.Dense(
                *self._linear(first, self.hidden, self.hidden), head.ACTIVATIONS[activation]
            ),
            head.Dense(*self._linear(second, self._config.num_labels, self.hidden)),
        ]

    def check_all_read(self) -> None:
        self._read.check_all_read("embeddings.", *(self._name(n, "") for n in range(self.layers)))

    def forward(self, ids: Array) -> Array:
        """The last state of each token of one text."""
        count, real, sizes = len(ids), ids != self.padding_id, np.linspace(0, 8, 8192)
        x = self.table("word")[ids] + self.table("position")[real.cumsum() * real + self.padding_id]
        x = self.norm(0)(x + self.table("token_type")[0] if self.table_rows["token_type"] else x)
        bias, bumps = self.attention_bias(range(-count, count)), self.bump(sizes)
        distances = np.subtract.outer(range(count), range(count))
        for layer in range(self.layers):
            *inputs, output = self.attention(layer)
            q, k, v = (_apply(x, w).reshape(count, self.heads, -1).swapaxes(0, 1) for w in inputs)
            scores = q @ k.swapaxes(1, 2) / math.sqrt(self.hidden // self.heads)
            shares = head.softmax(scores if bias is None else scores + bias[:, count + distances])
            attended = (shares @ v).swapaxes(0, 1).reshape(count, -1)
            x = self.norm(2 * layer + 1)(x + _apply(attended, output))
            up, down = self.feed_forward(layer)
            wide = _apply(x, up)
            wide = head.relu(wide) - np.interp(abs(wide), sizes, bumps).astype(np.float32)
            x = self.norm(2 * layer + 2)(x + _apply(wide, down))
        return np.asarray(x)

    def _name(self, layer: int, name: str) -> str:
        return f"{self._family.layer}.{layer}.{name}"

    def _linear(self, name: str, outputs: int, inputs: int) -> tuple[Array, Array]:
        return self._read(f"{name}.weight", outputs, inputs), self._read(f"{name}.bias", outputs)


def _apply(x: head.Floats, linear: tuple[Array, Array]) -> head.Floats:
    return head.Dense(*linear)(x)


def _activation_name(config: Any) -> str:
    return str(config.activation if config.model_type == "distilbert" else config.hidden_act)


def _bucket(distance: int) -> int:
    """MPNet's: exact up to 8, then two to each doubling."""
    size = abs(distance)
    return 16 * (distance < 0) + (size if size < 8 else min(7 + (size**2 // 64).bit_length(), 15))
