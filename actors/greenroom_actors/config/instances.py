"""How many copies of a model run, and where."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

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


class Worker(ABC):
    """A place outside this process for an instance's model."""

    @abstractmethod
    def device_problem(self, device: str) -> str | None:
        """Why it cannot be on this device, if it cannot."""

    @abstractmethod
    def make_executor(self, terms: Any) -> Any:
        """A `WorkerExecutor` for these `WorkerTerms`. Raises ConfigError or ImportError."""


@dataclass(frozen=True)
class InstanceGroup:
    """`count` instances on a device.

    `device` is "cpu", "cuda" (the first GPU), "cuda:N", "cuda:all" (`count` on every GPU) or
    "auto" (every GPU, or the CPU where there is none). With a `placement`, `gr.WorkerProcess()`
    or `gr.RayActor()`, each runs in a worker of its own; see docs/guide/workers.md.
    """

    count: int = 1
    device: str = "cpu"
    rate_limiter: RateLimiter | None = None
    _: KW_ONLY
    placement: Worker | None = None

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.whole("count", 1)
        fields.one("rate_limiter", RateLimiter)
        if self.count > MAX_INSTANCES:
            fields.refuse(f"count is {self.count}, and the limit is {MAX_INSTANCES}")
        fields.device("device")
        if self.placement is not None:
            if not isinstance(self.placement, Worker):
                fields.refuse(
                    f"placement must be gr.WorkerProcess() or gr.RayActor(), not {self.placement!r}"
                )
            if problem := self.placement.device_problem(self.device):
                fields.refuse(problem)
