"""From instance groups to single instances on devices that exist."""

from collections.abc import Sequence

from msgspec import Struct

from greenroom_actors.config import InstanceGroup, RateLimiter
from greenroom_actors.config.instances import Worker


class Placement(Struct, frozen=True):
    device: str
    rate_limiter: RateLimiter | None
    worker: Worker | None = None


def placements(groups: Sequence[InstanceGroup]) -> list[Placement]:
    """Raises ConfigError for a GPU that is not there."""
    return [
        Placement(device, group.rate_limiter, group.placement)
        for group in groups or [InstanceGroup()]
        for device in _devices(group)
        for _ in range(group.count)
    ]


def _devices(group: InstanceGroup) -> list[str]:
    # A worker looks for its own GPU, which may be on another machine.
    if (device := group.device) == "cpu" or (group.placement and device[-1].isdigit()):
        return [device]
    from greenroom_actors.collector.gpu.collector import resolve_devices

    return resolve_devices(device)
