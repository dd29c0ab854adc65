"""The buffers of one step, built from the tokens that were scheduled.

Tokens are packed end to end, with no padding. A sequence is one beam of one request.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.adapters import LoraAdapter
from greenroom_actors.schedulers.generation.speculation.tree import ScheduledDrafts
from greenroom_actors.schedulers.generation.step import ScheduledTokens

Ints = NDArray[np.int64]

_VECTORS = (
    "token_ids",
    "position_ids",
    "token_places",
    "token_sequences",
    "logit_rows",
    "past_lengths",
    "query_lengths",
    "first_beams",
)


class SparseRows(Struct, frozen=True):
    """A matrix of one value, but for some runs of rows. Only those need cross to a device."""

    shape: tuple[int, int]
    fill: np.generic
    patches: list[tuple[int, NDArray[Any]]]  # The first row, and values from the first column on.

    def dense(self) -> NDArray[Any]:
        matrix = np.full(self.shape, self.fill)
        for row, patch in self.patches:
            matrix[row : row + len(patch), : patch.shape[1]] = patch
        return matrix


Buffer = NDArray[Any] | SparseRows


class PoolBuffers(Struct, frozen=True):
    blocks: NDArray[np.int32]  # [beams, columns in use]
    passed: Ints | None  # With a window: for each sequence, the columns cut out after the sinks.


class CrossBuffers(Struct, frozen=True):
    sources: list[tuple[int, NDArray[Any]]]  # The inputs to encode now, each with its sequence.
    lengths: Ints  # For each sequence, its encoder's positions.
    blocks: NDArray[np.int32]  # [sequences, columns in use]
    mask: SparseRows  # [tokens, longest source]. By default a token sees all of its source.
    skip: bool  # No request has a source, so the cross-attention layers need not run.


class AdapterBuffers(Struct, frozen=True):
    weights: list[Any]  # Those of each adapter in the step.
    chosen: Ints  # For each token, its place among them, or -1 for the base model.


class StepBuffers(Struct, frozen=True, kw_only=True):
    token_ids: Ints
    position_ids: Ints  # For the model: [tokens], or in the GLM form [2, tokens].
    token_places: Ints  # For the cache: how many tokens come before each in its sequence.
    token_sequences: Ints
    logit_rows: Ints  # The tokens after which a next one is scored or drawn.
    past_lengths: Ints
    query_lengths: Ints
    first_beams: Ints  # For each sequence, its request's first row in the block tables.
    tables: list[PoolBuffers]  # One for each pool.
    indirection: SparseRows | None  # [sequences, longest], if any request has beams.
    cross: CrossBuffers | None
    # If drafts branch: whether each token sees the one that lies 0, 1, 2... places before it.
    # It sees all that lie further back, as it does those of the last column.
    tree_mask: SparseRows | None = None
    long_rope: NDArray[np.bool_] | None = None  # If any token takes LongRoPE's long factors, which.
    adapters: AdapterBuffers | None = None
    key_width: int | None = None  # For a graph: room for so many keys, whatever the lengths say.

    def named(self, *, packed_mask: bool) -> dict[str, Buffer]:
        """All that must be on the model's device."""
        named: dict[str, Buffer] = {name: getattr(self, name) for name in _VECTORS}
        for pool, table in enumerate(self.tables):
            named[f"blocks {pool}"] = table.blocks
            if table.passed is not None:
                named[f"passed {pool}"] = table.passed
        if self.indirection is not None:
            named["indirection"] = self.indirection
        if self.tree_mask is not None:
            named["tree_mask"] = self.tree_mask
        if self.long_rope is not None:
            named["long_rope"] = self.long_rope
        if (cross := self.cross) is None or cross.skip:
            return named
        named["source_lengths"], named["cross_blocks"] = cross.lengths, cross.blocks
        named.update((f"source {sequence}", source) for sequence, source in cross.sources)
        if packed_mask:
            named["packed_mask"], named["packed_row_starts"] = pack_mask(
                cross.mask.dense(), self.query_lengths.tolist(), cross.lengths.tolist()
            )
        elif cross.mask.patches:  # Without any, the lengths say it all.
            named["cross_mask"] = cross.mask
        return named


def build_buffers(
    step: Sequence[ScheduledTokens], *, glm_positions: bool, cross: bool, adapters: bool = False
) -> StepBuffers:
    tokens: list[int] = []
    logit_rows: list[int] = []
    first_beams: list[int] = []
    sequences: list[ScheduledTokens] = []
    indirection: list[tuple[int, NDArray[Any]]] = []
    trees: list[tuple[int, ScheduledDrafts]] = []  # Those that branch, each with its first token.
    beams = 0
    for scheduled in step:
        allocation = scheduled.allocation
        if allocation.indirection is not None:
            indirection.append(
                (len(sequences), allocation.indirection[: scheduled.width, : scheduled.stop])
            )
        if scheduled.scored:
            first = len(tokens) + allocation.state.unscored.start - scheduled.start
            logit_rows += range(first, first + scheduled.scored)
        for beam in range(scheduled.width):
            tokens += allocation.state.tokens(beam, scheduled.start, scheduled.stop)
            if scheduled.samples:
                logit_rows.append(len(tokens) - 1)
            first_beams.append(beams)
            sequences.append(scheduled)
        if (checked := scheduled.checked) is not None:
            if checked.branches:
                trees.append((len(tokens), checked))
            logit_rows += range(len(tokens), len(tokens) + len(checked.tokens))
            tokens += checked.tokens
        beams += len(allocation.tables[0].beams)
    past = _ints([scheduled.start for scheduled in sequences])
    stops = _ints([scheduled.stop + scheduled.drafts for scheduled in sequences])
    lengths = stops - past
    owners = np.repeat(np.arange(len(sequences)), lengths)
    places = np.arange(len(tokens)) + (stops - lengths.cumsum())[owners]
    positions = places.copy() if trees else places
    for first, checked in trees:
        positions[first : first + len(checked.depths)] = places[first - 1] + _ints(checked.depths)
    widest = len(sequences), int(stops.max())
    long_rope = [scheduled.state.long_rope for scheduled in sequences]
    return StepBuffers(
        token_ids=_ints(tokens),
        position_ids=_glm_positions(sequences, owners, positions) if glm_positions else positions,
        token_places=places,
        token_sequences=owners,
        logit_rows=_ints(logit_rows),
        past_lengths=past,
        query_lengths=lengths,
        first_beams=_ints(first_beams),
        tables=[
            PoolBuffers(
                _matrix(
                    [beam for scheduled in step for beam in scheduled.allocation.tables[pool].beams]
                ),
                _ints([scheduled.allocation.tables[pool].passed for scheduled in sequences])
                if table.window
                else None,
            )
            for pool, table in enumerate(step[0].allocation.tables)
        ],
        indirection=SparseRows(widest, np.int32(0), indirection) if indirection else None,
        cross=_cross_buffers(sequences, positions) if cross else None,
        tree_mask=_tree_mask(trees, len(tokens)) if trees else None,
        long_rope=np.array(long_rope)[owners] if any(long_rope) else None,
        adapters=_adapter_buffers(sequences, owners) if adapters else None,
    )


def _adapter_buffers(sequences: list[ScheduledTokens], owners: Ints) -> AdapterBuffers | None:
    places: dict[LoraAdapter, int] = {}
    adapters = (scheduled.state.adapter for scheduled in sequences)
    chosen = [-1 if own is None else places.setdefault(own, len(places)) for own in adapters]
    if not places:
        return None
    return AdapterBuffers([adapter.weights for adapter in places], _ints(chosen)[owners])


def _tree_mask(trees: list[tuple[int, ScheduledDrafts]], tokens: int) -> SparseRows:
    patches: list[tuple[int, NDArray[Any]]] = [(first, tree.mask()) for first, tree in trees]
    return SparseRows((tokens, max(mask.shape[1] for _, mask in patches)), np.True_, patches)


def _glm_positions(sequences: list[ScheduledTokens], owners: Ints, places: Ints) -> Ints:
    """The first row stops at the prompt's mask token, its last but one. The second counts on."""
    mask_places = _ints([len(scheduled.state.prompt) - 2 for scheduled in sequences])[owners]
    return np.stack([np.minimum(places, mask_places), np.maximum(places - mask_places, 0)])


def _cross_buffers(sequences: list[ScheduledTokens], positions: Ints) -> CrossBuffers:
    sources: list[tuple[int, NDArray[Any]]] = []
    patches: list[tuple[int, NDArray[Any]]] = []
    tokens = 0
    for index, scheduled in enumerate(sequences):
        state = scheduled.state
        first_beam = index == 0 or sequences[index - 1] is not scheduled
        if scheduled.encodes and first_beam and state.source is not None:
            sources.append((index, state.source))
        count = scheduled.stop - scheduled.start + scheduled.drafts
        if state.cross_mask is not None:
            patches.append(
                (tokens, mask_rows(state.cross_mask, positions[tokens : tokens + count]))
            )
        tokens += count
    lengths = _ints([scheduled.state.source_length for scheduled in sequences])
    longest = int(lengths.max())
    mask = SparseRows((tokens, longest), np.True_, patches)
    blocks = _matrix([scheduled.allocation.cross for scheduled in sequences])
    return CrossBuffers(sources, lengths, blocks, mask, skip=not longest)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int64)


def _matrix(rows: list[list[int]]) -> NDArray[np.int32]:
    matrix = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for into, row in zip(matrix, rows):
        into[: len(row)] = row
    return matrix


ROW_ALIGNMENT = 128
COLUMN_ALIGNMENT = 256


def mask_rows(mask: NDArray[np.bool_], positions: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The rows for these positions of the decoder. A short mask repeats its last row."""
    return mask[np.minimum(positions, len(mask) - 1)]


def pack_mask(
    mask: NDArray[np.bool_], query_lengths: Sequence[int], key_lengths: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The words, as [rows, columns / 32], and the row at which each sequence starts.

    Each 64 x 64 tile takes 128 words: one for each thread of the four warps that multiply it.
    """
    starts = np.cumsum([0, *(_round_up(rows, ROW_ALIGNMENT) for rows in query_lengths)])
    columns = _round_up(mask.shape[1], COLUMN_ALIGNMENT)
    padded = np.zeros((starts[-1], columns), bool)
    token = 0
    for start, rows, keys in zip(starts, query_lengths, key_lengths):
        padded[start : start + rows, :keys] = mask[token : token + rows, :keys]
        token += rows
    # A row is (tile, warp, half, quad) and a column is (tile, group, thread, pair).
    split = padded.reshape(-1, 4, 2, 8, columns // 64, 8, 4, 2)
    bits = split.transpose(0, 4, 1, 3, 6, 5, 2, 7).reshape(-1, 32)
    words = np.packbits(bits, axis=1, bitorder="little").view("<i4")
    return words.reshape(-1, columns // 32), starts.astype(np.int32)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
