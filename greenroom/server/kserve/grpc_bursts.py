"""Lets calls that reached the server together reach their model together."""

import asyncio

from greenroom.server.limits import Capacity

_QUIET_TURNS = 10
_MAX_CALLS = 16


class Bursts:
    """grpc.aio hands over one call in several turns of the loop, however many have come.

    An idle model would take each as a batch of its own. So calls wait until a few turns bring no
    more, which takes microseconds on an idle loop, and then go on in the order they came.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._loop = asyncio.get_running_loop()
        self._waiting: list[asyncio.Future[None]] = []
        self._quiet_turns = 0
        self._last_size = 1

    async def join(self) -> None:
        """For a call that holds its RequestPermit. A server's only caller does not wait."""
        if self._last_size == self._capacity.requests == 1:
            return
        if not self._waiting:
            self._loop.call_soon(self._turn)
        self._waiting.append(waiter := self._loop.create_future())
        self._quiet_turns = 0
        await waiter

    def _turn(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns < _QUIET_TURNS and len(self._waiting) < _MAX_CALLS:
            self._loop.call_soon(self._turn)
            return
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_result(None)
        self._last_size = len(self._waiting)
        self._waiting.clear()
