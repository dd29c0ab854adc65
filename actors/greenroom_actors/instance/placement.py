"""From instance groups to single instances on devices that exist."""

from collections.abc import Sequence

from msgspec import Struct

from greenroom_actors.config import InstanceGroup, RateLimiter


class Placement(Struct, frozen=True):
    device: str
    rate_limiter: RateLimiter | None


def placements(groups: Sequence[InstanceGroup]) -> list[Placement]:
    """Raises ConfigError for a GPU that is not there."""
    return [
        Placement(device, group.rate_limiter)
        for group in groups or [InstanceGroup()]
        for device in _devices(group.device)
        for _ in range(group.count)
    ]


def _devices(device: str) -> list[str]:
    if device == "cpu":
        return [device]
    from greenroom_actors.collector.device import resolve_devices

    return resolve_devices(device)
