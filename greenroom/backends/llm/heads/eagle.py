"""EAGLE: a one-layer model that reads the target's states, and then its own."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.llm.heads.eagle_network import EagleHeads, attend
from greenroom.backends.llm.heads.growth import BeamShape, Best, FixedShape, Node, Shape, grow
from greenroom.backends.llm.heads.proposer import HeadsProposer
from greenroom.backends.llm.speculation.choices import DEFAULT_CHOICES, MAX_DEPTH, choice_tree
from greenroom.backends.llm.speculation.options import Eagle
from greenroom.backends.llm.speculation.proposer import DraftRequest, Target
from greenroom_actors.schedulers.generation.speculation.tree import Tree

_TOP_K, _DEPTH, _MAX_DRAFT_TOKENS = 4, 6, 16
_MOST_UNREAD = 16  # Positions.


class EagleProposer(HeadsProposer[Eagle, EagleHeads]):
    kind = EagleHeads
    reads = "all"

    def problem(self, options: Eagle) -> str | None:
        return self.too_wide(_shape(options, MAX_DEPTH).top_k)

    def reach(self, options: Eagle) -> int:
        return _shape(options, MAX_DEPTH).depth

    def load(self, target: Target) -> None:
        super().load(target)
        self._memory = EagleMemory(self.heads, target)
        self.embed = self.heads.embed_tokens or target.embed
        self.output = self.heads.lm_head or target.head

    def propose(self, requests: Sequence[DraftRequest[Eagle]]) -> Sequence[Tree | None]:
        """States wait to be read until a tree is wanted, so a step with no drafts costs little."""
        idle = []
        for request in requests:
            features = torch.cat(list(request.inner), 1) if request.inner else request.hidden
            request.scratch.setdefault("unread", []).append(features)
            start = request.scratch.setdefault("start", request.start)
            if not request.depth and request.stop - start >= _MOST_UNREAD:
                idle.append(request)
        if idle:
            self._catch_up(idle)
        return super().propose(requests)

    def draft(self, requests: Sequence[DraftRequest[Eagle]]) -> Sequence[Tree]:
        last, pasts = self._catch_up(requests)
        shapes = [_shape(request.options, request.depth) for request in requests]
        draft = _Draft(self, requests, pasts, max(shape.top_k for shape in shapes))
        return grow(requests, shapes, draft.start(*last), draft.extend)

    def _catch_up(
        self, requests: Sequence[DraftRequest[Eagle]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Keeps the key and value of every unread position. Only the last needs the whole layer.

        Returns the last positions' inputs, residuals and rotations, and what each draft sees.
        """
        heads, device = self.heads, self.target.device
        features: list[Tensor] = []
        tokens: list[int] = []
        places: list[int] = []
        spans = []
        for request in requests:
            start = request.scratch.pop("start")
            features += request.scratch.pop("unread")
            tokens += request.state.tokens(0, start + 1, request.stop + 1)
            spans.append(slice(len(places), len(tokens)))
            places += range(start, request.stop)
        token_ids, positions = torch.tensor([tokens, places], device=device)
        inputs, residual = heads.mix(heads.first_state(torch.cat(features)), self.embed(token_ids))
        rotation = heads.midlayer.rotation(positions)
        pairs = torch.stack(heads.midlayer.keys_and_values(inputs, rotation), 1)
        pasts = [
            self._memory.extend(request, pairs[span]) for request, span in zip(requests, spans)
        ]
        last = torch.tensor([span.stop - 1 for span in spans], device=device)
        return [part.index_select(0, last) for part in (inputs, residual, rotation)], pasts


class _Draft:
    """The layer's state while one step's trees grow. A node sees the text and its own path."""

    def __init__(
        self,
        proposer: EagleProposer,
        requests: Sequence[DraftRequest[Eagle]],
        pasts: list[Tensor],
        top_k: int,
    ) -> None:
        self._proposer, self._requests, self._top_k = proposer, requests, top_k
        self._heads, self._layer = proposer.heads, proposer.heads.midlayer
        self._pairs = pasts  # For each tree: the text's keys and values, then those of its nodes.
        self._positions = [request.stop for request in requests]  # Those of the next level.
        self._text_lengths = [len(past) for past in pasts]
        self._paths: list[list[int]] = [[] for _ in pasts]  # For each row, its nodes' places.

    def start(self, inputs: Tensor, residual: Tensor, rotation: Tensor) -> Best:
        queries = self._layer.queries(inputs, rotation).split_with_sizes([1] * len(inputs))
        return self._finish(residual, list(map(_attend, queries, self._pairs)), self._requests)

    def extend(self, nodes: list[Node]) -> Best:
        fields = [(node.source, node.token, self._positions[node.owner]) for node in nodes]
        sources, tokens, positions = torch.tensor(fields, device=self._states.device).T
        inputs, residual = self._heads.mix(
            self._states.index_select(0, sources), self._proposer.embed(tokens)
        )
        rotation = self._layer.rotation(positions)
        queries = self._layer.queries(inputs, rotation)
        pairs = torch.stack(self._layer.keys_and_values(inputs, rotation), 1)
        paths: list[list[int]] = []
        attended = []
        for owner, group in groupby(nodes, key=lambda node: node.owner):
            text, known = self._text_lengths[owner], len(self._pairs[owner])
            own = [[*self._paths[node.source], known + n] for n, node in enumerate(group)]
            rows = slice(len(paths), len(paths) + len(own))
            seen = self._pairs[owner] = torch.cat([self._pairs[owner], pairs[rows]])
            mask = torch.zeros(len(own), len(seen), dtype=torch.bool, device=seen.device)
            mask[:, :text] = True
            mask.scatter_(1, torch.tensor(own, device=seen.device), True)
            attended.append(_attend(queries[rows], seen, mask))
            self._positions[owner] += 1
            paths += own
        self._paths = paths
        return self._finish(residual, attended, [self._requests[node.owner] for node in nodes])

    def _finish(
        self, residual: Tensor, attended: list[Tensor], requests: Sequence[DraftRequest[Eagle]]
    ) -> Best:
        self._states: Tensor = self._layer.finish(residual, torch.cat(attended))
        logits = self._proposer.output(self._heads.norm(self._states))
        return self._proposer.best(logits, self._top_k, requests)


def _attend(queries: Tensor, pairs: Tensor, mask: Tensor | None = None) -> Tensor:
    return attend(queries[None], pairs[None, :, 0], pairs[None, :, 1], mask)[0]


def _shape(options: Eagle, depth: int) -> Shape:
    if not options.dynamic:
        tree = choice_tree(options.choices or DEFAULT_CHOICES, depth)
        return FixedShape(tree)
    return BeamShape(
        min(options.depth or _DEPTH, depth),
        options.top_k or _TOP_K,
        options.max_draft_tokens or _MAX_DRAFT_TOKENS,
    )


class EagleMemory:
    """It follows the target's slots, so a cached prefix brings its draft keys with it.

    Where the target keeps only a window, each request holds its own latest `context` positions.
    """

    def __init__(self, heads: EagleHeads, target: Target) -> None:
        self._context = heads.context
        shape = target.num_slots, 2, heads.config.num_key_value_heads, heads.config.head_dim
        self._store = _zeros(shape, target.checkpoint.dtype, target.device)

    def extend(self, request: DraftRequest[Any], pairs: Tensor) -> Tensor:
        """Keeps the latest [positions, key or value, heads, head size].

        Returns those that the request's draft sees, if it wants one.
        """
        if (slots := request.slot_mapping()) is None:
            own = torch.cat([request.scratch.get("pairs", pairs[:0]), pairs])[-self._context :]
            request.scratch["pairs"] = own
            return own
        self._store.index_copy_(0, slots[-len(pairs) :], pairs)
        return self._store.index_select(0, slots[-self._context :]) if request.depth else pairs[:0]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    if device != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros take no memory until they are written.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
