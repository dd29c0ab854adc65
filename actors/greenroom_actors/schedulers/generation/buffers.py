"""The buffers of one step, built from its requests' work.

Tokens are packed end to end, with no padding. A sequence is one beam of one request.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from greenroom_actors.schedulers.generation.masks import mask_rows, pack_mask
from greenroom_actors.schedulers.generation.speculation.drafting import Checked
from greenroom_actors.schedulers.generation.work import Work

Ints = NDArray[np.int64]

_VECTORS = (
    "token_ids",
    "position_ids",
    "token_places",
    "token_sequences",
    "logit_rows",
    "past_lengths",
    "query_lengths",
    "first_lanes",
)


class Patchwork(Struct, frozen=True):
    """A matrix of one value, but for some runs of rows. Only those need cross to a device."""

    shape: tuple[int, int]
    fill: np.generic
    patches: list[tuple[int, NDArray[Any]]]  # The first row, and values from the first column on.

    def dense(self) -> NDArray[Any]:
        matrix = np.full(self.shape, self.fill)
        for row, patch in self.patches:
            matrix[row : row + len(patch), : patch.shape[1]] = patch
        return matrix


Buffer = NDArray[Any] | Patchwork


class BlockTable(Struct, frozen=True):
    blocks: NDArray[np.int32]  # [lanes, columns in use]
    passed: Ints | None  # With a window: for each sequence, the columns cut out after the sinks.


class CrossBuffers(Struct, frozen=True):
    sources: list[tuple[int, NDArray[Any]]]  # The inputs to encode now, each with its sequence.
    lengths: Ints  # For each sequence, its encoder's positions.
    blocks: NDArray[np.int32]  # [sequences, columns in use]
    mask: Patchwork  # [tokens, longest source]. By default a token sees all of its source.
    skip: bool  # No request has a source, so the cross-attention layers need not run.


class StepBuffers(Struct, frozen=True, kw_only=True):
    token_ids: Ints
    position_ids: Ints  # For the model: [tokens], or in the GLM form [2, tokens].
    token_places: Ints  # For the cache: how many tokens come before each in its sequence.
    token_sequences: Ints
    logit_rows: Ints  # The tokens after which a next one is drawn.
    past_lengths: Ints
    query_lengths: Ints
    first_lanes: Ints  # For each sequence, its request's first row in the block tables.
    tables: list[BlockTable]  # One for each pool.
    indirection: Patchwork | None  # [sequences, longest], if any request has beams.
    cross: CrossBuffers | None
    # If drafts branch: whether each token sees the one that lies 0, 1, 2... places before it.
    # It sees all that lie further back, as it does those of the last column.
    tree_mask: Patchwork | None = None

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


def build_buffers(step: Sequence[Work], *, glm_positions: bool, cross: bool) -> StepBuffers:
    tokens: list[int] = []
    logit_rows: list[int] = []
    first_lanes: list[int] = []
    sequences: list[Work] = []
    indirection: list[tuple[int, NDArray[Any]]] = []
    trees: list[tuple[int, Checked]] = []  # Those that branch, each with its first token.
    lanes = 0
    for work in step:
        lease = work.lease
        if lease.indirection is not None:
            indirection.append((len(sequences), lease.indirection[: work.width, : work.stop]))
        for lane in range(work.width):
            tokens += lease.slot.tokens(lane, work.start, work.stop)
            if work.samples:
                logit_rows.append(len(tokens) - 1)
            first_lanes.append(lanes)
            sequences.append(work)
        if (checked := work.checked) is not None:
            if checked.branches:
                trees.append((len(tokens), checked))
            logit_rows += range(len(tokens), len(tokens) + len(checked.tokens))
            tokens += checked.tokens
        lanes += len(lease.tables[0].lanes)
    past = _ints([work.start for work in sequences])
    stops = _ints([work.stop + work.drafts for work in sequences])
    lengths = stops - past
    owners = np.repeat(np.arange(len(sequences)), lengths)
    places = np.arange(len(tokens)) + (stops - lengths.cumsum())[owners]
    positions = places.copy() if trees else places
    for first, checked in trees:
        positions[first : first + len(checked.depths)] = places[first - 1] + _ints(checked.depths)
    widest = len(sequences), int(stops.max())
    return StepBuffers(
        token_ids=_ints(tokens),
        position_ids=_glm_positions(sequences, owners, positions) if glm_positions else positions,
        token_places=places,
        token_sequences=owners,
        logit_rows=_ints(logit_rows),
        past_lengths=past,
        query_lengths=lengths,
        first_lanes=_ints(first_lanes),
        tables=[
            BlockTable(
                _matrix([lane for work in step for lane in work.lease.tables[pool].lanes]),
                _ints([work.lease.tables[pool].passed for work in sequences])
                if table.window
                else None,
            )
            for pool, table in enumerate(step[0].lease.tables)
        ],
        indirection=Patchwork(widest, np.int32(0), indirection) if indirection else None,
        cross=_cross_buffers(sequences, positions) if cross else None,
        tree_mask=_tree_mask(trees, len(tokens)) if trees else None,
    )


def _tree_mask(trees: list[tuple[int, Checked]], tokens: int) -> Patchwork:
    patches: list[tuple[int, NDArray[Any]]] = [(first, tree.mask()) for first, tree in trees]
    return Patchwork((tokens, max(mask.shape[1] for _, mask in patches)), np.True_, patches)


def _glm_positions(sequences: list[Work], owners: Ints, places: Ints) -> Ints:
    """The first row stops at the prompt's mask token, its last but one. The second counts on."""
    mask_places = _ints([len(work.lease.slot.prompt) - 2 for work in sequences])[owners]
    return np.stack([np.minimum(places, mask_places), np.maximum(places - mask_places, 0)])


def _cross_buffers(sequences: list[Work], positions: Ints) -> CrossBuffers:
    sources: list[tuple[int, NDArray[Any]]] = []
    patches: list[tuple[int, NDArray[Any]]] = []
    tokens = 0
    for index, work in enumerate(sequences):
        slot = work.lease.slot
        first_beam = index == 0 or sequences[index - 1] is not work
        if work.encodes and first_beam and slot.source is not None:
            sources.append((index, slot.source))
        count = work.stop - work.start + work.drafts
        if slot.cross_mask is not None:
            patches.append((tokens, mask_rows(slot.cross_mask, positions[tokens : tokens + count])))
        tokens += count
    lengths = _ints([work.lease.slot.source_length for work in sequences])
    longest = int(lengths.max())
    mask = Patchwork((tokens, longest), np.True_, patches)
    blocks = _matrix([work.lease.cross for work in sequences])
    return CrossBuffers(sources, lengths, blocks, mask, skip=not longest)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int64)


def _matrix(rows: list[list[int]]) -> NDArray[np.int32]:
    matrix = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for into, row in zip(matrix, rows):
        into[: len(row)] = row
    return matrix
