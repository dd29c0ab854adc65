"""Which sequence an id means now, and how the last ones with each id ended."""

from collections import Counter, OrderedDict
from itertools import islice

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import SequenceId
from greenroom_actors.schedulers.sequence.record import Sequence, Why

REMEMBERED = 16_384

_WORDS: dict[Why, str] = {
    "ended": "has ended",
    "closed": "has ended, since its `async with` block was left",
    "restarted": "was restarted by another caller",
    "cancelled": "was cancelled",
    "timed_out": "timed out while it waited for a slot",
    "lost": "lost its state, since its instance was replaced or its scheduler restarted",
    "shutdown": "has ended, since the model stopped",
}


class SequenceIds:
    """Every load of a model shares one, since a sequence may outlive its load.

    Sequences that reuse an id run one after another, so that none overtakes the last one's release.
    """

    def __init__(self) -> None:
        self.live: dict[SequenceId, list[Sequence]] = {}  # Oldest first.
        self._endings: OrderedDict[SequenceId, tuple[Why, int, int]] = OrderedDict()

    def latest(self, sequence_id: SequenceId) -> Sequence | None:
        return sequences[-1] if (sequences := self.live.get(sequence_id)) else None

    def is_first(self, sequence: Sequence) -> bool:
        return self.live[sequence.id][0] is sequence

    def add(self, sequence: Sequence) -> None:
        self.live.setdefault(sequence.id, []).append(sequence)

    def remove(self, sequence: Sequence, limit_ns: int) -> Sequence | None:
        """Gives the sequence that may now begin, if one was waiting for this one."""
        if sequence not in (sequences := self.live.get(sequence.id, [])):
            return None
        was_first = sequences[0] is sequence
        sequences.remove(sequence)
        if sequences:
            return sequences[0] if was_first else None
        del self.live[sequence.id]
        self._endings.pop(sequence.id, None)
        self._endings[sequence.id] = sequence.closed or "lost", sequence.last_reply_ns, limit_ns
        if len(self._endings) > REMEMBERED:
            self._endings.popitem(last=False)
        return None

    def recent_endings(self, count: int) -> Counter[str]:
        return Counter([ending[0] for ending in islice(reversed(self._endings.values()), count)])

    def refusal(self, sequence_id: SequenceId, now_ns: int) -> InvalidRequest:
        """For a step whose id means no sequence."""
        if (ending := self._endings.get(sequence_id)) is None:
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
