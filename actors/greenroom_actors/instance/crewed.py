"""An instance whose model runs here, with processes of its own: a language model's ranks."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

from greenroom_actors.core.errors import InstanceLost
from greenroom_actors.core.model import Model
from greenroom_actors.instance.actor import Instance
from greenroom_actors.instance.executors.base import Executor

_PARTING_SECONDS = 1.0

log = logging.getLogger("greenroom")


class CrewedModel(Model):
    """It is lost with any of its processes, which hold nothing that needs saving.

    A call that finds one gone raises InstanceLost.
    """

    on_exit: Callable[[], object]  # Set before `load`. For any thread to call when one has ended.

    def loss(self) -> InstanceLost:
        """What happened. Asked on the loop, after `on_exit`, while no call runs."""
        raise NotImplementedError

    def kill(self) -> None:
        """End them, and so any call that waits for them. It may come at any time, on the loop."""
        raise NotImplementedError


class CrewedInstance(Instance):
    _exited: Executor | None = None  # The latest whose model has lost a process.

    def settle(self) -> None:
        # Otherwise its load, its warm-up or its running job finds out.
        idle = self.ready and not self.jobs and hasattr(self, "batcher")
        if idle and self._exited is self._executor:
            error = cast(CrewedModel, self._model).loss()
            log.warning("%s was idle. %s Starting them again.", self._culprit, error)
            self._replace(error)

    def _spawn(self) -> Executor:
        executor = super()._spawn()
        cast(CrewedModel, self._model).on_exit = partial(self._post_exit, executor)
        return executor

    def _post_exit(self, executor: Executor) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self.supervisor.loop.call_soon_threadsafe(self._note_exit, executor)

    def _note_exit(self, executor: Executor) -> None:
        if executor is self._executor:
            self._exited = executor
            self.wake()

    def _disconnect(self) -> Executor | None:
        if self._executor is not None:
            cast(CrewedModel, self._model).kill()
        return super()._disconnect()

    async def _see_out(self, executor: Executor | None, busy: bool) -> None:
        # A busy one soon finds the others gone, unless it is itself the one that hangs.
        with suppress(TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS if busy else None):
                await super()._see_out(executor, busy=False)
