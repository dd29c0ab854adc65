"""Where one instance runs, and what it must hold while it does."""

from msgspec import Struct

from greenroom_actors.config import RateLimiter
from greenroom_actors.config.instances import Worker

Resource = tuple[str, str | None]  # A name and its device, or None for a global one.


class Placement(Struct, frozen=True):
    device: str
    rate_limiter: RateLimiter | None
    worker: Worker | None = None


class Permit(Struct, frozen=True, eq=False):
    """One instance's needs. The rate limiter knows whether they are met now."""

    needs: dict[Resource, int]
    priority: int
