"""Drafts with a second, smaller model, which has a paged cache of its own."""

import dataclasses
from collections.abc import Sequence
from copy import copy

from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint, read_checkpoint
from greenroom.backends.llm.runner import load_runner
from greenroom.backends.llm.sampler import sample_drafts
from greenroom.backends.llm.speculation.options import DraftModel
from greenroom.backends.llm.speculation.proposer import DraftRequest, Proposer, Target
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.schedulers.generation.buffers import build_buffers
from greenroom_actors.schedulers.generation.kv_cache.manager import BlockAllocation, KVCacheManager
from greenroom_actors.schedulers.generation.limits import KVCache, plan_limits
from greenroom_actors.schedulers.generation.speculation.tree import Tree
from greenroom_actors.schedulers.generation.state import GenerationState
from greenroom_actors.schedulers.generation.step import ScheduledTokens


@dataclasses.dataclass(eq=False, slots=True)
class _DraftSequence:
    """A request as the draft model sees it. Its state is a copy, whose output runs ahead."""

    allocation: BlockAllocation
    output: list[int]
    certain: int = 0  # How many tokens the request knew when `output` last ran ahead.
    logits: list[Tensor] = dataclasses.field(default_factory=list)


class DraftModelProposer(Proposer[DraftModel]):
    """It reads a request's tokens only when asked for drafts, so it costs nothing otherwise."""

    def __init__(self, options: DraftModel, target: Checkpoint) -> None:
        source = str(options.source)
        dtype = str(target.dtype).removeprefix("torch.")
        self._checkpoint = draft = read_checkpoint(source, dtype, on_cpu=True, bits=target.bits)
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
        self._runner = load_runner(self._checkpoint, self._limits, target.device, target.backend)
        self._cache = KVCacheManager(self._limits)
        self._sequences: dict[GenerationState, _DraftSequence] = {}

    def reach(self, options: DraftModel) -> int:
        return options.num_draft_tokens

    def unread(self, request: DraftRequest[DraftModel]) -> int:
        # A prefix that the target found in its cache is shared, so reading it once serves many.
        # A prompt that was handed over is not.
        shared: int = request.scratch.setdefault(
            "shared", 0 if request.state.keys is None else request.start
        )
        if (sequence := self._sequences.get(request.state)) is None:
            return request.stop - shared + request.state.source_length
        return max(request.start - sequence.allocation.computed, 0)

    def propose(self, requests: Sequence[DraftRequest[DraftModel]]) -> list[Tree | None]:
        # A request that only missed a step finds its blocks again, as a cached prefix.
        for state in self._sequences.keys() - {request.state for request in requests}:
            self._cache.close(self._sequences.pop(state).allocation)
        ends = {
            sequence: end
            for request in requests
            if request.state.num_tokens
            < (end := min(request.state.num_tokens + request.depth, self._limits.max_seq_len))
            and (sequence := self._catch_up(request.state))
        }
        drafting = list(ends)
        while drafting := [
            sequence
            for sequence in self._step(drafting)
            if sequence.allocation.state.num_tokens < ends[sequence]
        ]:
            pass
        return [
            _tree(sequence) if (sequence := self._sequences.get(t.state)) in ends else None
            for t in requests
        ]

    def _catch_up(self, state: GenerationState) -> _DraftSequence | None:
        """Bring the copy up to date, and keep what was computed of the drafts that proved right."""
        if (sequence := self._sequences.get(state)) is None:
            beam = copy(state.beams[0])
            beam.tokens = beam.tokens.copy()
            if (allocation := self._cache.open(dataclasses.replace(state, beams=[beam]))) is None:
                return None
            sequence = self._sequences[state] = _DraftSequence(allocation, beam.tokens)
        else:
            allocation = sequence.allocation
            valid, most = (
                min(sequence.certain, allocation.computed),
                min(allocation.computed, state.num_tokens - 1),
            )
            while valid < most and allocation.state.tokens(0, valid, valid + 1) == state.tokens(
                0, valid, valid + 1
            ):
                valid += 1
            sequence.output[:] = state.beams[0].tokens
            if allocation.encoded:
                self._cache.commit(allocation, valid, None)
        sequence.certain, sequence.logits = state.num_tokens, []
        return sequence

    def _step(self, sequences: list[_DraftSequence]) -> list[_DraftSequence]:
        """Run the draft model once. Returns the sequences that have not run out of blocks."""
        budget, step, going_on = (
            self._limits.max_num_tokens,
            dict[_DraftSequence, ScheduledTokens](),
            [],
        )
        for sequence in sequences:
            allocation, known = sequence.allocation, sequence.allocation.state.num_tokens
            if granted := budget and self._cache.grow(
                allocation, min(known - allocation.computed, budget), 1
            ):
                stop = allocation.computed + granted
                step[sequence] = ScheduledTokens(
                    allocation, allocation.computed, stop, 1, stop == known, not allocation.encoded
                )
            if granted or not budget:
                going_on.append(sequence)
            budget -= granted
        if not step:
            return []
        spec, runner = self._checkpoint.spec, self._runner
        all_scheduled = list(step.values())
        buffers = build_buffers(
            all_scheduled, glm_positions=spec.glm_positions, cross=bool(spec.encoder)
        )
        logits = runner.forward(runner.prepare(buffers))
        for sequence, scheduled in step.items():
            if scheduled.stop <= sequence.certain:
                self._cache.commit(scheduled.allocation, scheduled.stop, None)
            else:  # No draft may be published, or move a window on.
                scheduled.allocation.computed = scheduled.stop
        sampled = [sequence for sequence, scheduled in step.items() if scheduled.samples]
        for sequence, (token, row) in zip(
            sampled, sample_drafts(logits, [s.allocation.state for s in sampled])
        ):
            sequence.output.append(token)
            sequence.logits += [] if row is None else [row]
        return going_on


def _tree(sequence: _DraftSequence | None) -> Tree | None:
    assert sequence is not None
    tokens = sequence.allocation.state.tokens(
        0, sequence.certain, sequence.allocation.state.num_tokens
    )
    # The logits are views of the draft model's own output.
    logits = sequence.logits if len(sequence.logits) == len(tokens) else None
    return Tree.chain(tokens, logits=logits) if tokens else None


def _rough_size(checkpoint: Checkpoint) -> int:
    """The weights that a step reads."""
    width: int = checkpoint.config.hidden_size
    return (12 * width * len(checkpoint.spec.windows) + checkpoint.spec.vocab_size) * width


def _mismatch(draft: Checkpoint, target: Checkpoint) -> str | None:
    ours, theirs = draft.spec, target.spec
    if ours.vocab_size != theirs.vocab_size:
        return f"its vocabulary has {ours.vocab_size} tokens, and the target's {theirs.vocab_size}"
    if (token := draft.tokenizer.first_difference(target.tokenizer)) is not None:
        return f"their vocabularies give {token!r} different ids"
    if (
        ours.encoder != theirs.encoder
        or draft.tokenizer.feature_shape != target.tokenizer.feature_shape
    ):
        return "they need the same kind of encoder, or none"
    return None
