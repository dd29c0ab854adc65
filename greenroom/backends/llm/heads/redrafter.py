"""ReDrafter: a recurrent drafter, and the proposer that runs it with beams."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from greenroom.backends.llm.heads.base import (
    Heads,
    TargetShape,
    keep_rows,
    residual_stack,
    scale_to_inputs,
)
from greenroom.backends.llm.heads.files import HeadsFile
from greenroom.backends.llm.heads.growth import BeamShape, Best, Node, grow
from greenroom.backends.llm.heads.proposer import HeadsProposer, last_states
from greenroom.backends.llm.speculation.options import ReDrafter
from greenroom.backends.llm.speculation.proposer import DraftRequest
from greenroom_actors.schedulers.generation.speculation.tree import Tree

_TRAINED_DEPTH = 3


class ReDrafterHeads(Heads):
    def __init__(
        self, width: int, exit_width: int, blocks: int, vocab_size: int | None, *, rnn: bool
    ) -> None:
        super().__init__()
        self._width, self._blocks, self._rnn = width, blocks, rnn
        projects = exit_width != 2 * width
        self.input_proj = nn.Linear(2 * width, exit_width) if projects else nn.Identity()
        self.lm_head = residual_stack(exit_width, blocks, vocab_size)
        if rnn:
            self.rnn_u = nn.Linear(width, width)
            self.rnn_w = nn.Linear(width, width, bias=False)

    @classmethod
    def read(cls, file: HeadsFile, target: TargetShape) -> Self:
        blocks = file.count("lm_head.{}.linear.weight")
        vocab_size, exit_width = file.shape(f"lm_head.{blocks}.weight")
        projects = "input_proj.weight" in file.tensors
        width = (file.shape("input_proj.weight")[1] if projects else exit_width) // 2
        file.match("hidden size", width, target.hidden_size)
        file.match("vocabulary", vocab_size, target.vocab_size)
        rnn = bool(file.config.get("rnn", "rnn_u.weight" in file.tensors))
        with torch.device("meta"):
            heads = cls(width, exit_width, blocks, vocab_size, rnn=rnn)
        file.fill(heads, spare=["token_map"])
        heads.token_map = file.token_map(file.tensors.get("token_map"), vocab_size)
        keep_rows(heads.lm_head[-1], heads.token_map)
        return heads

    @classmethod
    def untrained(cls, target: TargetShape, features: Tensor, embedded: Tensor) -> Self:
        heads = cls(target.hidden_size, target.hidden_size, 2, None, rnn=True)
        scale_to_inputs(heads.rnn_w, embedded / 3)
        return heads

    def forward(self, context: Tensor, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The state once it has read a token, and the logits of the next. It starts at zero."""
        state = silu(self.rnn_w(embedded) + self.rnn_u(state)) if self._rnn else embedded + state
        return state, self.lm_head(self.input_proj(torch.cat([context, state], -1)))

    def unroll(self, features: Tensor, embedded: Tensor) -> list[Tensor]:
        state, guesses = torch.zeros_like(embedded), []
        for depth in range(_TRAINED_DEPTH):
            texts, length = max(len(features) >> depth, 1), features.shape[1] - depth
            state, guess = self(
                features[:texts, :length], state[:texts, :length], embedded[:texts, depth:]
            )
            guesses.append(guess)
        return guesses

    def export(self, head: Tensor, tokens: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {
            "model_type": "recurrent_drafting_drafter",
            "vocab_size": len(head),
            "hidden_size": self._width,
            "exit_dim": head.shape[1],
            "num_draft_layers": self._blocks,
            "rnn": self._rnn,
        }
        output = {f"lm_head.{self._blocks}.weight": head, "token_map": tokens}
        return config, {**self.state_dict(), **output}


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
