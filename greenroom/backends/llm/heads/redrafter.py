"""ReDrafter: a beam search with a small recurrent network. Beams that start alike share nodes."""

from collections.abc import Sequence

import torch

from greenroom.api.llm.heads import ReDrafter
from greenroom.backends.llm.heads.growth import BeamShape, Best, Node, grow
from greenroom.backends.llm.heads.proposer import HeadsProposer, last_states
from greenroom.backends.llm.heads.redrafter_network import ReDrafterHeads
from greenroom.backends.llm.speculation.proposer import DraftRequest
from greenroom_actors.schedulers.generation.speculation.tree import Tree


class ReDrafterProposer(HeadsProposer[ReDrafter, ReDrafterHeads]):
    kind = ReDrafterHeads
    reads = "last"

    def problem(self, options: ReDrafter) -> str | None:
        return self.too_wide(options.beam_width)

    def reach(self, options: ReDrafter) -> int:
        return options.beam_length

    def draft(self, requests: Sequence[DraftRequest[ReDrafter]]) -> Sequence[Tree]:
        shapes = [_shape(request.options, request.depth) for request in requests]
        top_k = max(shape.top_k for shape in shapes)
        contexts = last_states(requests)
        states = torch.zeros_like(contexts)

        def extend(nodes: list[Node]) -> Best:
            nonlocal states
            fields = [(node.owner, node.source, node.token) for node in nodes]
            owners, sources, tokens = torch.tensor(fields, device=states.device).T
            embedded = self.target.embed(tokens)
            states, logits = self.heads(contexts[owners], states[sources], embedded)
            return self.best(logits, top_k, [requests[node.owner] for node in nodes])

        roots = [
            Node(owner, request.state.tokens(0, request.stop, request.stop + 1)[0], source=owner)
            for owner, request in enumerate(requests)
        ]
        return grow(requests, shapes, extend(roots), extend)


def _shape(options: ReDrafter, depth: int) -> BeamShape:
    width, length = options.beam_width, min(options.beam_length, depth)
    return BeamShape(length, width, width * length)
