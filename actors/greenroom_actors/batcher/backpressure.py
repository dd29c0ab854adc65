"""Streaming batches that are set aside until one of their readers catches up."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from greenroom_actors.core.job import Job
from greenroom_actors.core.stream import Stream
from greenroom_actors.instance.runner import readers_behind

if TYPE_CHECKING:
    from greenroom_actors.endpoint.actor import Endpoint
    from greenroom_actors.instance.actor import Instance


class Parking:
    """A job stays in `homes` until it runs again, which only its own instance can do."""

    def __init__(self, endpoint: Endpoint, on_room: Callable[[Job], None]) -> None:
        self.homes: dict[Job, Instance] = {}
        self.resumable: dict[Instance, deque[Job]] = {}
        self._endpoint = endpoint
        self._on_room = on_room

    def park(self, job: Job, instance: Instance) -> None:
        self.homes[job] = instance
        if not readers_behind(job):
            self.resume(job)
            return
        for request in job.requests:
            if isinstance(request.reply, Stream):
                request.reply.on_room = partial(self._on_room, job)
                self._endpoint.hold(request, "slow_reader")

    def resume(self, job: Job) -> None:
        if (instance := self.homes.get(job)) is None:
            return
        if job not in (resumable := self.resumable.setdefault(instance, deque())):
            resumable.append(job)
            for request in job.requests:
                if isinstance(request.reply, Stream):
                    request.reply.on_room = None
                    self._endpoint.hold(request, None)

    def evict(self, instance: Instance) -> list[Job]:
        """Take out the jobs of an instance that is gone."""
        self.resumable.pop(instance, None)
        jobs = [job for job, home in self.homes.items() if home is instance]
        for job in jobs:
            del self.homes[job]
        return jobs

    def clear(self) -> None:
        self.homes.clear()
        self.resumable.clear()
