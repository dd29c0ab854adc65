"""What follows the transformer: pooling, and small layers that see one row for each text.

It is NumPy, so both networks share it. Products go through `einsum`, since BLAS would wake threads
of its own, which then compete with the network's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from greenroom_runtime.tensors.host import Array

Floats = Any  # An array of float32. NumPy's own types lose the dtype in arithmetic.
Layer = Callable[[Floats], Floats]

POOLING_MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"


def pooling_weights(mode: str, lengths: Array, prompt_lengths: Array) -> Floats:
    """Each token's share in its text's row, as [texts, longest]. For "max", 1 if it takes part."""
    positions, lengths, skipped = (
        np.arange(lengths.max()),
        lengths[:, None],
        prompt_lengths[:, None],
    )
    weights = ((positions >= skipped) & (positions < lengths)).astype(np.float32)
    if mode == "max":
        return weights
    if mode == "cls":
        return (positions == np.where(skipped < lengths, skipped, 0)).astype(np.float32)
    if mode == "lasttoken":
        return weights * (positions == lengths - 1)
    if mode == "weightedmean":
        weights *= positions + 1
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
    return weights / (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)


def identity(x: Floats) -> Floats:
    return x


def relu(x: Floats) -> Floats:
    return np.maximum(x, 0)


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu(x: Floats) -> Floats:
    return x / 2 * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2)))


def softmax(x: Floats) -> Floats:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def normalize(x: Floats) -> Floats:
    return x / np.maximum(np.sqrt(np.einsum("ti,ti->t", x, x)), 1e-12)[:, None]


ACTIVATIONS: dict[str, Layer] = {
    "Identity": identity,
    "Tanh": np.tanh,
    "ReLU": relu,
    "Sigmoid": sigmoid,
    "SiLU": silu,
    "GELU": gelu,
    "Softmax": softmax,
}
"""By the name of PyTorch's module."""


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array | None
    activation: Layer = identity
    residual: Layer | None = None

    def __call__(self, x: Floats) -> Floats:
        out = np.einsum("ti,oi->to", x, self.weight)
        out = self.activation(out if self.bias is None else out + self.bias)
        return out if self.residual is None else out + self.residual(x)


@dataclass(frozen=True)
class LayerNorm:
    weight: Array
    bias: Array
    epsilon: float = 1e-5

    def __call__(self, x: Floats) -> Floats:
        x = x - x.mean(axis=1, keepdims=True)
        return x / np.sqrt(x.var(axis=1, keepdims=True) + self.epsilon) * self.weight + self.bias
