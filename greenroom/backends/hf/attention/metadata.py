"""What an attention backend is given, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class LayerCache:
    """Each is [KV heads, slots, channels]. Block b is the slots from b * tokens_per_block on."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionMetadata:
    """What each sequence of a step may see in one pool.

    With `causal`, a sequence's queries belong to its last keys, and each sees those up to its own:
    the last `window` of them, and the first `sinks`.
    """

    key_slots: Tensor  # [sequences, most keys]. A shorter row repeats its last slot.
    key_counts: Tensor
    slot_mapping: Tensor  # Where the step's new keys and values go.
    host_key_counts: list[int]
    query_starts: list[int]  # For each sequence, and then the end.
    causal: bool
    window: int | None = None
    sinks: int = 0
    key_places: Tensor | None = None  # Like `key_slots`: how many tokens come before each key.
    distance_bias: Tensor | None = None  # [heads, distance], added to the scores.
    mask: Tensor | None = None  # [tokens, most keys]
    packed_mask: Tensor | None = None  # The same as bits, for a backend that asks for it.
    packed_row_starts: Tensor | None = None
    # [tokens, columns]: whether a token sees the key so many before its own. Keys that it hides
    # count towards neither a window nor a distance. The last column stands for all that follow.
    tree_mask: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    soft_cap: float | None = None  # A score becomes soft_cap * tanh(score / soft_cap).
    sink_logits: Tensor | None = None  # For each head, one more score, whose value is zero.


class Attention(Protocol):
    """An attention backend. One is made for each pool in each step, and serves all its layers."""

    reads_packed_mask: bool

    def __init__(self, metadata: AttentionMetadata) -> None: ...

    def attend(
        self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, channels].

        A sequence with no keys gets zeros.
        """
