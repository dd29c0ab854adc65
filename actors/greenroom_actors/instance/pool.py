"""A scheduler's instances: which exist, which serve, and the move from one set to another."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Literal, assert_never

from msgspec import Struct, field
from msgspec.structs import replace

from greenroom_actors.config import InstanceGroup, ModelConfig
from greenroom_actors.config.instances import Worker
from greenroom_actors.core.errors import ConfigError, Error, Unavailable
from greenroom_actors.core.model import InstanceInfo
from greenroom_actors.core.placement import Placement
from greenroom_actors.core.snapshots import InstanceSnapshot
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.model_copy import CopySource
from greenroom_actors.messages import (
    EndpointRef,
    InstanceDead,
    InstanceDown,
    InstanceNews,
    InstanceReady,
    InstanceRef,
    InstanceReset,
    Join,
    Leave,
    LimiterRef,
    Resize,
    Retired,
    Start,
    ToOwner,
)
from greenroom_runtime.actor import Address
from greenroom_runtime.logs import log


class PoolMember(Struct, eq=False):
    """An instance, as its messages have described it."""

    instance: InstanceRef
    role: Literal["new", "serving", "retiring"] = "new"
    health: Literal["loading", "ready", "down", "dead"] = "loading"
    error: Exception | None = None  # Why it cannot run, until it is ready again.


class PendingResize(Struct, eq=False):
    message: Resize
    surplus: list[PoolMember]
    new: list[PoolMember] = field(default_factory=list)


class InstancePool:
    """Part of a scheduler, which gives work to those that are serving."""

    def __init__(
        self, endpoint: EndpointRef, scheduler: Address[ToOwner], limiter: LimiterRef
    ) -> None:
        self.members: dict[InstanceRef, PoolMember] = {}
        self.unloading: set[asyncio.Future[None]] = set()
        self.resizing: PendingResize | None = None
        self._endpoint = endpoint
        self._scheduler = scheduler
        self._limiter = limiter

    def serving(self) -> list[PoolMember]:
        return [member for member in self.members.values() if member.role == "serving"]

    def snapshots(self) -> tuple[InstanceSnapshot, ...]:
        return tuple(
            replace(each.snapshot(), state="retiring") if m.role == "retiring" else each.snapshot()
            for each, m in self.members.items()
        )

    def note(self, news: InstanceNews) -> PoolMember | None:
        """None if the instance has left the pool."""
        if (member := self.members.get(news.instance)) is None:
            return None
        match news:
            case InstanceReady():
                member.health, member.error = "ready", None
            case InstanceReset():
                member.health = "loading"
            case InstanceDown(_, error):
                member.health, member.error = "down", error
            case InstanceDead(_, why):
                member.health, member.error = "dead", Unavailable(why)
            case Retired():
                self.remove(member)
            case _:
                assert_never(news)
        return member

    def begin_resize(self, message: Resize, source: CopySource) -> None:
        missing, surplus = list(message.placements), []
        if isinstance(source.model, Worker):  # It can run nowhere else.
            missing = [replace(placement, worker=source.model) for placement in missing]
        for member in self.serving():
            if member.instance.placement in missing and member.error is None:
                missing.remove(member.instance.placement)
            else:
                surplus.append(member)
        self.resizing = resize = PendingResize(message, surplus)
        try:
            for placement in missing:
                resize.new.append(self._add(placement, message, source))
        except ConfigError as error:
            self.call_off_resize(error)
            return
        for member in resize.new:
            member.instance.deliver(Start())

    def finish_resize(self, skips_failed: bool) -> ModelConfig | None:
        """Once every new instance has loaded or failed, change the roles and give the config."""
        if (resize := self.resizing) is None:
            return None
        failed = [member for member in resize.new if member.error is not None]
        if resize.message.waits and any(m.health == "loading" and not m.error for m in resize.new):
            return None
        serving = len(self.serving())
        left = serving - len(resize.surplus) + len(resize.new) - len(failed)
        if failed and not (skips_failed and serving and left):
            self.call_off_resize(failed[0].error)
            return None
        for member in failed:
            log.warning("Skipped %s, which failed to load: %r", member.instance.name, member.error)
            self.remove(member)
        resize.new = [member for member in resize.new if member not in failed]
        for member in resize.new:
            member.role = "serving"
        for member in resize.surplus:
            member.role = "retiring"
        self.resizing = None
        if not resize.message.done.done():
            resize.message.done.set_result(None)
        return resize.message.config

    def call_off_resize(self, error: Exception | None) -> None:
        for member in [member for member in self.members.values() if member.role == "new"]:
            self.remove(member)
        if (resize := self.resizing) is not None:
            done, self.resizing = resize.message.done, None
            if error and not done.done() and not done.get_loop().is_closed():
                done.set_exception(error)

    def remove(self, member: PoolMember) -> None:
        """Stop an instance now, whatever it is doing."""
        instance = member.instance
        instance.stop()
        if instance.permit is not None:
            self._limiter.send(Leave(instance.permit))
        if (unloaded := instance.unloaded) is not None and not unloaded.done():
            self.unloading.add(unloaded)
            unloaded.add_done_callback(self.unloading.discard)
        self.members.pop(instance, None)

    def stop(self, error: Error) -> None:
        self.call_off_resize(error)
        for member in list(self.members.values()):
            self.remove(member)

    def _add(self, placement: Placement, resize: Resize, source: CopySource) -> PoolMember:
        used = {instance.index for instance in self.members}
        index = next(index for index in count() if index not in used)
        limits = placement.rate_limiter
        permit = self._limiter.permit_for(limits, placement.device) if limits else None
        info = InstanceInfo(index, placement.device, resize.config)
        instance = Instance(self._endpoint, self._scheduler, source, info, placement, permit)
        self.members[instance] = member = PoolMember(instance)
        if permit is not None:
            self._limiter.deliver(Join(permit))
        return member


def placements(groups: Sequence[InstanceGroup]) -> list[Placement]:
    """From instance groups to single instances. Raises ConfigError for a GPU that is not there."""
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
