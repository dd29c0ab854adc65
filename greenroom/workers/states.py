"""The state dicts of a worker's sequences, which travel with each step and come back with it."""

from typing import Any

from greenroom.workers.link import Packed
from greenroom.workers.packing import ReplyPickler, seal, unpack
from greenroom_actors.core.request import SequenceId, Step
from greenroom_actors.schedulers.sequence.record import UnpicklableValue


class States:
    """A value that cannot be pickled stays here until its sequence ends, and a token travels."""

    def __init__(self) -> None:
        self.kept: dict[SequenceId, dict[int, object]] = {}

    def arrive(self, steps: list[Step | None], packed: Packed) -> None:
        states = [{} for _ in steps] if packed is None else unpack(packed)
        for step, state in zip(steps, states):
            if step is None:
                continue
            step.state = state
            if before := self.kept.pop(step.sequence_id, None):
                # Older values can go. These may be needed again, if this step is rolled back.
                self.kept[step.sequence_id] = used = {}
                for key, value in state.items():
                    if type(value) is UnpicklableValue:
                        state[key] = used[value.token] = before[value.token]

    def depart(self, steps: list[Step | None]) -> Packed:
        """Each step's state and `again`, or None if they are all as new."""
        if not any(step and (step.state or step.again) for step in steps):
            return None
        try:
            return seal([step and (step.state, step.again) for step in steps], ReplyPickler)
        except Exception:
            return seal([step and (self._tokens(step), step.again) for step in steps], ReplyPickler)

    def _tokens(self, step: Step) -> dict[Any, Any]:
        state: dict[Any, Any] = step.state.copy()
        for key, value in state.items():
            try:
                seal(value, ReplyPickler)
            except Exception:
                self.kept.setdefault(step.sequence_id, {})[id(value)] = value
                state[key] = UnpicklableValue(id(value))
        return state
