"""Medusa: one head for each depth, so a whole tree comes from one state."""

from collections.abc import Sequence

from greenroom.api.llm.choices import DEFAULT_CHOICES, ChoiceTree, choice_tree
from greenroom.api.llm.heads import Medusa
from greenroom.backends.llm.heads.medusa_network import MedusaHeads
from greenroom.backends.llm.heads.proposer import HeadsProposer, last_states
from greenroom.backends.llm.speculation.proposer import DraftRequest
from greenroom_actors.schedulers.generation.speculation.tree import Tree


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
