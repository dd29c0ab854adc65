"""Medusa: heads that each guess one later token, and the proposer that runs them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from greenroom.backends.llm.heads.base import Heads, TargetShape, keep_rows, residual_stack
from greenroom.backends.llm.heads.files import HeadsFile
from greenroom.backends.llm.heads.proposer import HeadsProposer, last_states
from greenroom.backends.llm.speculation.choices import DEFAULT_CHOICES, ChoiceTree, choice_tree
from greenroom.backends.llm.speculation.options import Medusa
from greenroom.backends.llm.speculation.proposer import DraftRequest
from greenroom_actors.schedulers.generation.speculation.tree import Tree

_WHOLE_MODEL_PREFIX = "medusa_head."
_TRAINED_HEADS = 3


class MedusaHeads(Heads):
    weights_file = "medusa_lm_head.safetensors"

    def __init__(self, width: int, heads: int, blocks: int, vocab_size: int | None) -> None:
        super().__init__()
        self._blocks = blocks
        self.stacks = [residual_stack(width, blocks, vocab_size) for _ in range(heads)]
        for index, stack in enumerate(self.stacks):
            self.add_module(str(index), stack)

    @classmethod
    def read(cls, file: HeadsFile, target: TargetShape) -> Self:
        own = {
            name.removeprefix(_WHOLE_MODEL_PREFIX): tensor
            for name, tensor in file.tensors.items()
            if name.startswith(_WHOLE_MODEL_PREFIX)
        }
        file = replace(file, tensors=own or file.tensors)
        # Published configs miscount the heads, so the tensors decide.
        blocks = file.count("0.{}.linear.weight")
        vocab_size, width = file.shape(f"0.{blocks}.weight")
        file.match("hidden size", width, target.hidden_size)
        file.match("vocabulary", vocab_size, target.vocab_size)
        with torch.device("meta"):
            heads = cls(width, file.count(f"{{}}.{blocks}.weight"), blocks, vocab_size)
        file.fill(heads, spare=["token_map"])
        heads.token_map = file.token_map(file.tensors.get("token_map"), vocab_size)
        for stack in heads.stacks:
            keep_rows(stack[-1], heads.token_map)
        return heads

    @classmethod
    def untrained(cls, target: TargetShape, features: Tensor, embedded: Tensor) -> Self:
        return cls(target.hidden_size, _TRAINED_HEADS, 2, None)

    def unroll(self, features: Tensor, embedded: Tensor) -> list[Tensor]:
        texts, length = features.shape[:2]
        return [
            stack(features[: max(texts >> depth, 1), : length - depth])
            for depth, stack in enumerate(self.stacks)
        ]

    def export(self, head: Tensor, tokens: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {"medusa_num_heads": len(self.stacks), "medusa_num_layers": self._blocks}
        outputs = {f"{index}.{self._blocks}.weight": head for index in range(len(self.stacks))}
        return config, {**self.state_dict(), **outputs, "token_map": tokens}


class MedusaProposer(HeadsProposer[Medusa, MedusaHeads]):
    kind = MedusaHeads
    reads = "last"

    def inspect(self, heads: MedusaHeads) -> None:
        self._head_count = len(heads.stacks)

    def problem(self, options: Medusa) -> str | None:
        if options.choices and (depth := len(options.choices[-1])) > self._head_count:
            return f"choices go {depth} deep, but there are only {self._head_count} heads"
        return self.too_wide(max(_tree(options, self._head_count).top_ks))

    def reach(self, options: Medusa) -> int:
        return len(_tree(options, self._head_count).top_ks)

    def draft(self, requests: Sequence[DraftRequest[Medusa]]) -> Sequence[Tree]:
        trees = [
            _tree(request.options, min(request.depth, self._head_count)) for request in requests
        ]
        states = last_states(requests)
        top_k = max(max(tree.top_ks) for tree in trees)
        depth = max(len(tree.top_ks) for tree in trees)
        best = [self.best(stack(states), top_k, requests) for stack in self.heads.stacks[:depth]]
        drafts = []
        for row, tree in enumerate(trees):
            candidates = [
                candidate
                for (tokens, chances), count in zip(best, tree.top_ks)
                for candidate in zip(tokens[row][:count], chances[row])
            ]
            tokens, chances = zip(*(candidates[tree_id] for tree_id in tree.tree_ids))
            drafts.append(Tree(tokens, tree.parents, chances=chances))
        return drafts


def _tree(options: Medusa, depth: int) -> ChoiceTree:
    return choice_tree(options.choices or DEFAULT_CHOICES, depth)
