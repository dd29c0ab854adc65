"""Which layers, heads and tokens of a model each rank holds."""

from itertools import accumulate, pairwise

from msgspec import Struct

from greenroom_actors.core.errors import ConfigError


class HeadSplit(Struct, frozen=True):
    queries: range
    keys: range


class ParallelLayout(Struct, frozen=True, kw_only=True):
    """Ranks are numbered stage by stage. The `tensor` ranks of a stage share each of its layers."""

    tensor: int
    pipeline: int
    layer_count: int
    head_count: int
    kv_head_count: int
    vocab_size: int

    def __post_init__(self) -> None:
        if self.pipeline > self.layer_count:
            raise ConfigError(
                f"pipeline_parallel is {self.pipeline}, but the model has only {self.layer_count} "
                "layers to share out. Lower it."
            )
        if self.tensor > self.head_count:
            raise ConfigError(
                f"tensor_parallel is {self.tensor}, but the model has only {self.head_count} "
                "attention heads to share out. Lower it, or use pipeline_parallel."
            )

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline

    def layers(self, rank: int) -> range:
        return split(self.layer_count, self.pipeline)[rank // self.tensor]

    def holders(self, layer: int) -> list[int]:
        return [rank for rank in range(self.size) if layer in self.layers(rank)]

    def vocabulary(self, rank: int) -> range:
        """Its rows of the embedding and the output layer. Every stage takes part in those two."""
        return split(self.vocab_size, self.size)[rank]

    def channels(self, rank: int, width: int) -> range:
        """Its part of an MLP."""
        return split(width, self.tensor)[rank % self.tensor]

    def heads(self, rank: int, layer: int) -> HeadSplit:
        """Where heads do not divide evenly, the larger share moves on with each layer."""
        place = (rank + layer) % self.tensor
        group = self.head_count // self.kv_head_count
        if self.tensor <= self.kv_head_count:
            keys = split(self.kv_head_count, self.tensor)[place]
            return HeadSplit(range(keys.start * group, keys.stop * group), keys)
        # Several ranks each keep a copy of one KV head, and share out its queries.
        teams = enumerate(split(self.tensor, self.kv_head_count))
        key, team = next((key, team) for key, team in teams if place in team)
        own = split(group, len(team))[team.index(place)]
        return HeadSplit(
            range(key * group + own.start, key * group + own.stop), range(key, key + 1)
        )


def split(count: int, parts: int) -> list[range]:
    """In order, and as even as can be. The first are the longer."""
    sizes = (count // parts + (part < count % parts) for part in range(parts))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
