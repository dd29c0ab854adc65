"""The clean-up worker: retires an instance, and its batcher, once its last sequence has left."""

from msgspec import Struct

from greenroom_actors.batcher.actor import Batcher
from greenroom_actors.schedulers.base import Scheduler
from greenroom_actors.schedulers.sequence.record import Sequence
from greenroom_actors.schedulers.sequence.slots import Slots
from greenroom_runtime.actor import Actor


class Retire(Struct, frozen=True):
    batcher: Batcher


class Cleanup(Actor[Retire]):
    def __init__(self, scheduler: Scheduler, slots: Slots[Batcher, Sequence]) -> None:
        super().__init__(f"{scheduler.name}/clean-up", scheduler.supervisor)
        self.leaving: list[Batcher] = []
        self._scheduler = scheduler
        self._slots = slots

    def receive(self, message: Retire) -> None:
        if message.batcher not in self.leaving and not message.batcher.stopped:
            self.leaving.append(message.batcher)

    def settle(self) -> None:
        for batcher in list(self.leaving):
            (instance,) = batcher.instances
            if batcher.idle and not self._slots.in_use(batcher) and not instance.releases.pending:
                self.leaving.remove(batcher)
                self._slots.remove_place(batcher)
                self._scheduler.batchers.remove(batcher)
                self._scheduler.dismiss(instance)
                batcher.stop()

    def give_up(self, error: Exception) -> None:
        self._scheduler.give_up(error)
