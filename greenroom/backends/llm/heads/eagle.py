"""EAGLE: a one-layer model that reads the target's states, and then its own."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from greenroom._llm_choices import DEFAULT_CHOICES, MAX_DEPTH, choice_tree
from greenroom._llm_heads import Eagle
from greenroom.backends.llm.heads.eagle_memory import EagleMemory
from greenroom.backends.llm.heads.eagle_network import EagleHeads, attend
from greenroom.backends.llm.heads.growth import BeamShape, Best, FixedShape, Node, Shape, grow
from greenroom.backends.llm.heads.proposer import HeadsProposer
from greenroom.backends.llm.speculation.proposer import Target, Turn
from greenroom_actors.generation.speculation.tree import Tree

_TOP_K, _DEPTH, _MAX_DRAFT_TOKENS = 4, 6, 16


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

    def propose(self, turns: Sequence[Turn[Eagle]]) -> Sequence[Tree | None]:
        """Every position's key and value are kept. Only the last of a turn needs the full layer."""
        if not turns:
            return []
        heads, device = self.heads, self.target.device
        tokens = [t for turn in turns for t in turn.slot.tokens(0, turn.start + 1, turn.stop + 1)]
        places = [place for turn in turns for place in range(turn.start, turn.stop)]
        token_ids, positions = torch.tensor([tokens, places], device=device)
        features = torch.cat([_features(turn) for turn in turns])
        inputs, residual = heads.mix(heads.first_state(features), self.embed(token_ids))
        rotation = heads.midlayer.rotation(positions)
        pairs = torch.stack(heads.midlayer.keys_and_values(inputs, rotation), 1)
        wanted, pasts, rows = [], [], []
        for turn, end in zip(turns, accumulate(turn.stop - turn.start for turn in turns)):
            past = self._memory.extend(turn, pairs[end - (turn.stop - turn.start) : end])
            if past is not None:
                wanted.append(turn)
                pasts.append(past)
                rows.append(end - 1)
        if not wanted:
            return [None] * len(turns)
        shapes = [_shape(turn.options, turn.depth) for turn in wanted]
        draft = _Draft(self, pasts, [turn.stop for turn in wanted], max(s.top_k for s in shapes))
        last = torch.tensor(rows, device=device)
        first = draft.start(inputs[last], residual[last], rotation[last])
        trees = iter(grow(wanted, shapes, first, draft.extend))
        return [next(trees) if turn.depth else None for turn in turns]


class _Draft:
    """The layer's state while one step's trees grow. A node sees the text and its own path."""

    def __init__(
        self, proposer: EagleProposer, pasts: list[Tensor], stops: list[int], top_k: int
    ) -> None:
        self._proposer, self._heads, self._top_k = proposer, proposer.heads, top_k
        self._layer = proposer.heads.midlayer
        self._pairs = pasts  # For each tree: the text's keys and values, then those of its nodes.
        self._positions = stops  # Those of the next level.
        self._text_lengths = [len(past) for past in pasts]
        self._paths: list[list[int]] = [[] for _ in pasts]  # For each row, its nodes' places.

    def start(self, inputs: Tensor, residual: Tensor, rotation: Tensor) -> Best:
        queries = self._layer.queries(inputs, rotation).split_with_sizes([1] * len(inputs))
        return self._finish(residual, list(map(_attend, queries, self._pairs)))

    def extend(self, nodes: list[Node]) -> Best:
        fields = [(node.source, node.token, self._positions[node.owner]) for node in nodes]
        sources, tokens, positions = torch.tensor(fields, device=self._states.device).T
        inputs, residual = self._heads.mix(self._states[sources], self._proposer.embed(tokens))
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
        return self._finish(residual, attended)

    def _finish(self, residual: Tensor, attended: list[Tensor]) -> Best:
        self._states: Tensor = self._layer.finish(residual, torch.cat(attended))
        logits = self._proposer.output(self._heads.norm(self._states))
        return self._proposer.best(logits, self._top_k)


def _attend(queries: Tensor, pairs: Tensor, mask: Tensor | None = None) -> Tensor:
    return attend(queries[None], pairs[None, :, 0], pairs[None, :, 1], mask)[0]


def _features(turn: Turn[Eagle]) -> Tensor:
    if turn.inner:
        return torch.cat(list(turn.inner), 1)
    assert turn.hidden is not None
    return turn.hidden


def _shape(options: Eagle, depth: int) -> Shape:
    if not options.dynamic:
        tree = choice_tree(options.choices or DEFAULT_CHOICES, depth)
        return FixedShape(tree)
    return BeamShape(
        min(options.depth or _DEPTH, depth),
        options.top_k or _TOP_K,
        options.max_draft_tokens or _MAX_DRAFT_TOKENS,
    )
