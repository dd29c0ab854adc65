"""Drafts with a second, smaller model, which has a paged cache of its own."""

import dataclasses
from collections.abc import Sequence
from copy import copy

from torch import Tensor

from greenroom.api.llm.drafts import DraftModel
from greenroom.backends.hf.checkpoint import Checkpoint, read_checkpoint
from greenroom.backends.llm.runner import Network, on_host
from greenroom.backends.llm.sampler import draw_drafts
from greenroom.backends.llm.speculation.proposer import Proposer, Target, Turn
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.schedulers.generation.buffers import build_buffers
from greenroom_actors.schedulers.generation.kv_cache.manager import Lease, PagedCache
from greenroom_actors.schedulers.generation.limits import KVCache, plan_limits
from greenroom_actors.schedulers.generation.speculation.tree import Tree
from greenroom_actors.schedulers.generation.state import Slot
from greenroom_actors.schedulers.generation.work import Work


@dataclasses.dataclass(eq=False, slots=True)
class _Seat:
    """A request as the draft model sees it. Its slot is a copy, whose output runs ahead."""

    lease: Lease
    output: list[int]
    certain: int = 0  # How many tokens the request knew when `output` last ran ahead.
    logits: list[Tensor] = dataclasses.field(default_factory=list)


class DraftModelProposer(Proposer[DraftModel]):
    """It reads a request's tokens only when asked for drafts, so it costs nothing otherwise."""

    def __init__(self, source: str, target: Checkpoint) -> None:
        dtype = str(target.dtype).removeprefix("torch.")
        self._checkpoint = draft = read_checkpoint(source, dtype, on_cpu=True)
        if problem := _mismatch(draft, target):
            raise ConfigError(
                f"{source!r} cannot draft for {target.source!r}: {problem}. Use a smaller model "
                "of the same family."
            )
        self.level_cost = _rough_size(draft) / _rough_size(target)

    def for_request(self, asked: DraftModel) -> DraftModel:
        if asked.source != self._checkpoint.source:
            raise InvalidRequest(
                f"The request asks for the draft model {asked.source!r}, but the one loaded is "
                f"{self._checkpoint.source!r}. A request can change only the other options."
            )
        return asked

    def load(self, target: Target) -> None:
        limits, spec = target.limits, self._checkpoint.spec
        size, cross = limits.block_tokens, limits.cross_pool
        memory = KVCache(
            max_tokens=max(pool.blocks for pool in limits.pools) * size,
            tokens_per_block=size,
            max_encoder_tokens=None if cross is None else cross.blocks * size,
        )
        self._limits = plan_limits(
            spec,
            memory,
            max_batch_size=limits.max_batch_size,
            max_num_tokens=limits.max_num_tokens,
            max_seq_len=min(limits.max_seq_len, spec.max_positions or limits.max_seq_len),
            max_beam_width=1,
        )
        self._device = target.device
        self._network = Network(self._checkpoint, self._limits, target.device, target.backend)
        self._cache = PagedCache(self._limits)
        self._seats: dict[Slot, _Seat] = {}

    def reach(self, options: DraftModel) -> int:
        return options.num_draft_tokens

    def unread(self, turn: Turn[DraftModel]) -> int:
        # A prefix that the target found in its cache is shared, so reading it once serves many.
        # A prompt that was handed over is not.
        shared: int = turn.state.setdefault("shared", 0 if turn.slot.keys is None else turn.start)
        if (seat := self._seats.get(turn.slot)) is None:
            return turn.stop - shared + turn.slot.source_length
        return max(turn.start - seat.lease.computed, 0)

    def propose(self, turns: Sequence[Turn[DraftModel]]) -> list[Tree | None]:
        # A request that only missed a step finds its blocks again, as a cached prefix.
        for slot in self._seats.keys() - {turn.slot for turn in turns}:
            self._cache.close(self._seats.pop(slot).lease)
        ends = {
            seat: end
            for turn in turns
            if turn.slot.known
            < (end := min(turn.slot.known + turn.depth, self._limits.max_seq_len))
            and (seat := self._sit(turn.slot))
        }
        drafting = list(ends)
        while drafting := [
            seat for seat in self._step(drafting) if seat.lease.slot.known < ends[seat]
        ]:
            pass
        return [_tree(seat) if (seat := self._seats.get(t.slot)) in ends else None for t in turns]

    def _sit(self, slot: Slot) -> _Seat | None:
        """Bring the copy up to date, and keep what was computed of the drafts that proved right."""
        if (seat := self._seats.get(slot)) is None:
            beam = copy(slot.beams[0])
            beam.tokens = beam.tokens.copy()
            if (lease := self._cache.open(dataclasses.replace(slot, beams=[beam]))) is None:
                return None
            seat = self._seats[slot] = _Seat(lease, beam.tokens)
        else:
            lease = seat.lease
            valid, most = min(seat.certain, lease.computed), min(lease.computed, slot.known - 1)
            while valid < most and lease.slot.tokens(0, valid, valid + 1) == slot.tokens(
                0, valid, valid + 1
            ):
                valid += 1
            seat.output[:] = slot.beams[0].tokens
            if lease.encoded:
                self._cache.commit(lease, valid, None)
        seat.certain, seat.logits = slot.known, []
        return seat

    def _step(self, seats: list[_Seat]) -> list[_Seat]:
        """Run the draft model once. Returns the seats that have not run out of blocks."""
        budget, step, going_on = self._limits.max_num_tokens, dict[_Seat, Work](), []
        for seat in seats:
            lease, known = seat.lease, seat.lease.slot.known
            if granted := budget and self._cache.grow(
                lease, min(known - lease.computed, budget), 1
            ):
                stop = lease.computed + granted
                step[seat] = Work(lease, lease.computed, stop, 1, stop == known, not lease.encoded)
            if granted or not budget:
                going_on.append(seat)
            budget -= granted
        if not step:
            return []
        spec, network = self._checkpoint.spec, self._network
        works = list(step.values())
        buffers = build_buffers(works, glm_positions=spec.glm_positions, cross=bool(spec.encoder))
        named = on_host(buffers.named(packed_mask=network.attention.reads_packed_mask))
        logits = network.logits(
            buffers, {n: tensor.to(self._device) for n, tensor in named.items()}
        )
        for seat, work in step.items():
            if work.stop <= seat.certain:
                self._cache.commit(work.lease, work.stop, None)
            else:  # No draft may be published, or move a window on.
                work.lease.computed = work.stop
        sampled = [seat for seat, work in step.items() if work.samples]
        for seat, (token, row) in zip(
            sampled, draw_drafts(logits, [s.lease.slot for s in sampled])
        ):
            seat.output.append(token)
            seat.logits += [] if row is None else [row]
        return going_on


def _tree(seat: _Seat | None) -> Tree | None:
    assert seat is not None
    tokens = seat.lease.slot.tokens(0, seat.certain, seat.lease.slot.known)
    # The logits are views of the draft model's own output.
    logits = seat.logits if len(seat.logits) == len(tokens) else None
    return Tree.chain(tokens, logits=logits) if tokens else None


def _rough_size(checkpoint: Checkpoint) -> int:
    """The weights that a step reads."""
    width: int = checkpoint.config.hidden_size
    return (12 * width * len(checkpoint.spec.windows) + checkpoint.spec.vocab_size) * width


def _mismatch(draft: Checkpoint, target: Checkpoint) -> str | None:
    ours, theirs = draft.spec, target.spec
    if ours.vocab_size != theirs.vocab_size:
        return f"its vocabulary has {ours.vocab_size} tokens, and the target's {theirs.vocab_size}"
    if (token := draft.codec.first_difference(target.codec)) is not None:
        return f"their vocabularies give {token!r} different ids"
    if ours.encoder != theirs.encoder or draft.codec.feature_shape != target.codec.feature_shape:
        return "they need the same kind of encoder, or none"
    return None
