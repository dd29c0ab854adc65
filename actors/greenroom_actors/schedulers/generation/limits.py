"""The sizes that a loaded language model runs with: its steps, and its pools of KV blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from msgspec import Struct

from greenroom_actors.config.checks import Fields, is_whole
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.schedulers.generation.spec import ModelSpec

DEFAULT_RELATIVE_POSITIONS = 1024


@dataclass(frozen=True, kw_only=True)
class KVCache:
    """The memory for keys and values; docs/reference/llm.md describes each field."""

    max_tokens: int | None = None
    tokens_per_block: int = 16
    attention_windows: Sequence[int | None] = ()
    sink_tokens: int = 0
    max_encoder_tokens: int | None = None
    reuse_prefixes: bool = True

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.whole("tokens_per_block", 1)
        for name in "max_tokens", "max_encoder_tokens":
            if getattr(self, name) is not None:
                fields.whole(name, self.tokens_per_block)
        fields.whole("sink_tokens")
        fields.flag("reuse_prefixes")
        windows = self.attention_windows
        if not isinstance(windows, Sequence) or not all(
            window is None or is_whole(window, 1) for window in windows
        ):
            fields.refuse(
                "attention_windows must be a list of whole numbers, each 1 or more, or None for a "
                f"layer with the model's own window, not {windows!r}"
            )
        fields.store("attention_windows", tuple(w and int(w) for w in windows))


class PoolSpec(Struct, frozen=True):
    """Layers with the same window share block tables. Block ids run from 1 to `blocks`."""

    window: int | None
    layers: tuple[int, ...]
    blocks: int


class Limits(Struct, frozen=True, kw_only=True):
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    max_beam_width: int
    max_source_len: int
    block_tokens: int
    sink_tokens: int
    reuse_prefixes: bool
    pools: tuple[PoolSpec, ...]
    cross_pool: PoolSpec | None
    runs_ahead: bool = False  # The model starts a step early if the next token has a slot.

    @property
    def sink_columns(self) -> int:
        return self.columns(self.sink_tokens)

    def columns(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def passed_columns(self, window: int | None, computed: int) -> int:
        """How many blocks, after those of the sinks, no later token can see."""
        if window is None:
            return 0
        return max((computed - window + 1) // self.block_tokens - self.sink_columns, 0)

    def peak_blocks(self, window: int | None, prompt: int, tokens: int, width: int) -> int:
        """The most that a request must hold at once on its way to `tokens` computed tokens."""
        first = self.columns(tokens)
        other = first - prompt // self.block_tokens if tokens > prompt else 0
        if window is not None:
            bound = self.sink_columns + self.columns(window - 1) + 1
            first, other = min(first, bound), min(other, bound)
        return first + (width - 1) * other


def plan_limits(
    spec: ModelSpec,
    cache: KVCache,
    *,
    max_batch_size: int,
    max_num_tokens: int,
    max_seq_len: int | None,
    max_beam_width: int,
    budget: int = 0,
) -> Limits:
    """Fill in the defaults from the model, and a cache's size from `budget` bytes at most.

    Raises ConfigError.
    """
    length = max_seq_len or spec.max_positions or DEFAULT_RELATIVE_POSITIONS
    if length > (spec.max_positions or length):
        raise ConfigError(
            f"max_seq_len is {length}, but the model has {spec.max_positions} positions. Lower it."
        )
    windows = _windows(spec, cache)
    block = cache.tokens_per_block
    shares = 1 if spec.encoder is None else 2
    affordable = max(budget // (shares * spec.token_bytes * len(windows) * block), 1)
    beams = max_batch_size * max_beam_width
    blocks = (cache.max_tokens or 0) // block or min(affordable, beams * -(-length // block))
    pools = []
    for window in dict.fromkeys(windows):
        layers = tuple(layer for layer, own in enumerate(windows) if own == window)
        # No more than a full batch can hold, with a part-used block at each edge.
        seen = beams * (cache.sink_tokens + (window or 0) + 3 * block) + max_num_tokens
        pools.append(PoolSpec(window, layers, min(blocks, seen // block) if window else blocks))
    source, cross_pool = 0, None
    if spec.encoder is not None:
        source = spec.encoder.max_length or length
        full_batch = min(affordable, max_batch_size * -(-source // block))
        cross_blocks = (cache.max_encoder_tokens or 0) // block or full_batch
        cross_pool = PoolSpec(None, tuple(range(len(windows))), cross_blocks)
    elif cache.max_encoder_tokens is not None:
        raise ConfigError("KVCache: the model has no encoder, so leave out max_encoder_tokens.")
    return Limits(
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        max_seq_len=length,
        max_beam_width=max_beam_width,
        max_source_len=source,
        block_tokens=block,
        sink_tokens=cache.sink_tokens,
        reuse_prefixes=cache.reuse_prefixes,
        pools=tuple(pools),
        cross_pool=cross_pool,
    )


def _windows(spec: ModelSpec, cache: KVCache) -> list[int | None]:
    if len(cache.attention_windows) > len(spec.windows):
        raise ConfigError(
            f"KVCache: attention_windows has {len(cache.attention_windows)} entries, but the model "
            f"has {len(spec.windows)} layers. Give one for each layer, or a pattern to repeat."
        )
    asked = cycle(cache.attention_windows or [None])
    windows = [min(filter(None, pair), default=None) for pair in zip(spec.windows, asked)]
    if cache.sink_tokens and not any(windows):
        raise ConfigError(
            "KVCache: sink_tokens are kept when a window moves past them, and no layer has a "
            "window. Set attention_windows too."
        )
    return windows
