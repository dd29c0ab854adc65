"""How many copies of a model run, and where."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from greenroom_actors.config.checks import Fields, is_whole

MAX_INSTANCES = 1024


@dataclass(frozen=True, kw_only=True)
class RateLimiter:
    """What an instance must hold while it runs a batch, shared with all the engine's models.

    `resources` are counted for each device and `global_resources` once. Among instances that wait
    for the same resource, one with `priority=2` gets half the turns of one with `priority=1`.
    """

    resources: Mapping[str, int] = field(default_factory=dict)
    global_resources: Mapping[str, int] = field(default_factory=dict)
    priority: int = 1

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.mapping("resources")
        fields.mapping("global_resources")
        fields.whole("priority", 1)
        fields.unique("resource", [*self.resources, *self.global_resources])
        for name, count in {**self.resources, **self.global_resources}.items():
            if not isinstance(name, str) or not is_whole(count, 0):
                fields.refuse(f"a resource needs a name and a whole count, not {name!r}: {count!r}")


@dataclass(frozen=True)
class InstanceGroup:
    """`count` instances on a device.

    `device` is "cpu", "cuda" (the first GPU), "cuda:N", "cuda:all" (`count` on every GPU) or
    "auto" (every GPU, or the CPU where there is none).
    """

    count: int = 1
    device: str = "cpu"
    rate_limiter: RateLimiter | None = None

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.whole("count", 1)
        fields.one("rate_limiter", RateLimiter)
        if self.count > MAX_INSTANCES:
            fields.refuse(f"count is {self.count}, and the limit is {MAX_INSTANCES}")
        device = str(self.device).lower()
        if not re.fullmatch(r"cpu|auto|cuda(:(\d+|all))?", device):
            fields.refuse(
                f"device must be 'cpu', 'cuda', 'cuda:N', 'cuda:all' or 'auto', not {self.device!r}"
            )
        fields.store("device", "cuda:0" if device == "cuda" else device)
