"""A language model's part of `engine.stats()`."""

from msgspec import Struct

from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.generation.kv_cache.blocks import BlockPool
from greenroom_actors.schedulers.generation.scheduler import GenerationScheduler


class PoolStats(Struct, frozen=True, kw_only=True):
    kind: str  # "self" or "cross"
    window: int | None
    blocks: int
    used: int
    cached: int  # Held by no request, and kept for their prefix until they are needed.


class GenerationStats(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int  # Those of the prompts that were found in the cache.
    generated_tokens: int
    preemptions: int
    draft_steps: int  # How often a request had drafts checked.
    draft_tokens: int
    accepted_tokens: int
    slots_in_use: int
    tokens_per_block: int
    pools: tuple[PoolStats, ...]  # The newest load's come first.

    @property
    def blocks_in_use(self) -> int:
        return sum(pool.used for pool in self.pools)

    @property
    def prefix_hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else None

    @property
    def accepted_length(self) -> float | None:
        """The tokens that a request gets from a step with drafts: its own, and those accepted."""
        return 1 + self.accepted_tokens / self.draft_steps if self.draft_steps else None


def generation_stats(endpoint: Endpoint) -> GenerationStats | None:
    schedulers = [s for s in reversed(endpoint.schedulers) if isinstance(s, GenerationScheduler)]
    if not schedulers:
        return None
    pools = []
    for scheduler in schedulers:
        cache, limits = scheduler.policy.cache, scheduler.limits
        pools += [_pool("self", s.window, pool) for s, pool in zip(limits.pools, cache.pools)]
        pools += [_pool("cross", None, cache.cross_pool)] if limits.cross_pool else []
    totals = endpoint.counters.generation
    return GenerationStats(
        prompt_tokens=totals["prompt_tokens"],
        cached_tokens=totals["cached_tokens"],
        generated_tokens=totals["generated_tokens"],
        preemptions=totals["preemptions"],
        draft_steps=totals["draft_steps"],
        draft_tokens=totals["draft_tokens"],
        accepted_tokens=totals["accepted_tokens"],
        slots_in_use=sum(len(scheduler.policy.running) for scheduler in schedulers),
        tokens_per_block=schedulers[0].limits.block_tokens,
        pools=tuple(pools),
    )


def _pool(kind: str, window: int | None, pool: BlockPool) -> PoolStats:
    used = pool.size - pool.available
    return PoolStats(kind=kind, window=window, blocks=pool.size, used=used, cached=pool.idle)
