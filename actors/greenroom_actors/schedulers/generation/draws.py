"""What a slot asks of the sampler for one row of logits, and what it gets back."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.sampling import Sampling


class Bias(Struct, frozen=True):
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]


class Guess(Struct, frozen=True, gc=False):
    """A draft token, which is taken if its chance is at least `bar` times that by its own logits.

    A bar drawn at random keeps the target's distribution. A fixed one is `lossy`.
    """

    token: int
    logits: Any  # None if the token was certain.
    bar: float
    lossy: bool = False


class Draw(Struct, frozen=True, gc=False):
    sampling: Sampling
    prompt: list[int]
    output: list[int]
    bias: Bias | None
    banned: list[int]
    allowed: NDArray[np.bool_] | None
    uniform: float | None  # From the request's own generator. None takes the likeliest token.
    candidates: int  # For a beam, how many of the best tokens to return. Otherwise 0.
    guess: Guess | None = None


class Drawn(Struct, frozen=True, gc=False):
    """No tokens means that none is possible. `broken` logits were not numbers."""

    tokens: list[int]
    logprobs: list[float] | None = None
    top: dict[int, float] | None = None
    broken: bool = False
