"""How recent sequences ended, so that a late step is told what happened to its own."""

from collections import OrderedDict
from itertools import islice

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import SequenceId
from greenroom_actors.schedulers.sequence.record import Why

REMEMBERED = 16_384

_WORDS: dict[Why, str] = {
    "ended": "has ended",
    "closed": "has ended, since its `async with` block was left",
    "restarted": "was restarted by another caller",
    "cancelled": "was cancelled",
    "timed_out": "timed out while it waited for a slot",
    "lost": "lost its state, since its instance was replaced",
    "shutdown": "has ended, since the model stopped",
}


class Endings:
    def __init__(self) -> None:
        self._recent: OrderedDict[SequenceId, tuple[Why, int, int]] = OrderedDict()

    def note(self, sequence_id: SequenceId, why: Why, last_reply_ns: int, limit_ns: int) -> None:
        self._recent.pop(sequence_id, None)
        self._recent[sequence_id] = why, last_reply_ns, limit_ns
        if len(self._recent) > REMEMBERED:
            self._recent.popitem(last=False)

    def latest(self, count: int) -> list[Why]:
        return [ending[0] for ending in islice(reversed(self._recent.values()), count)]

    def refusal(self, sequence_id: SequenceId, now_ns: int) -> InvalidRequest:
        if (ending := self._recent.get(sequence_id)) is None:
            return InvalidRequest(
                f"Sequence {sequence_id!r} was never started, or is long gone. Its first step "
                "needs the START flag (start=True)."
            )
        why, last_reply_ns, limit_ns = ending
        return too_late(sequence_id, why, now_ns - last_reply_ns, limit_ns)


def too_late(sequence_id: SequenceId, why: Why, idle_ns: int, limit_ns: int) -> InvalidRequest:
    if why == "expired":
        return InvalidRequest(
            f"Sequence {sequence_id!r} expired: it has been idle for {idle_ns / 1e9:.6g} s, and "
            f"max_sequence_idle is {limit_ns / 1e9:g} s. Begin a new sequence, or raise the limit."
        )
    return InvalidRequest(f"Sequence {sequence_id!r} {_WORDS[why]}. Begin a new sequence.")
