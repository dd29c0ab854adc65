"""One load's proposers: which a request gets, and how they are asked for drafts after a step."""

from collections.abc import Sequence
from copy import copy
from functools import partial, singledispatch
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.hf.layers.quantization import quantize
from greenroom.backends.hf.layers.replace import LinearFactory
from greenroom.backends.llm.heads.eagle import EagleProposer
from greenroom.backends.llm.heads.medusa import MedusaProposer
from greenroom.backends.llm.heads.redrafter import ReDrafterProposer
from greenroom.backends.llm.runner import ModelRunner
from greenroom.backends.llm.sampler import argmax
from greenroom.backends.llm.speculation.draft_model import DraftModelProposer
from greenroom.backends.llm.speculation.external import ExternalProposer, first_drafting
from greenroom.backends.llm.speculation.lookahead import LookaheadProposer
from greenroom.backends.llm.speculation.options import (
    Draft,
    DraftModel,
    Eagle,
    Lookahead,
    Medusa,
    ReDrafter,
)
from greenroom.backends.llm.speculation.proposer import DraftRequest, Layer, Proposer, Target
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState, Speculation
from greenroom_actors.schedulers.generation.speculation.planner import Planner
from greenroom_actors.schedulers.generation.speculation.verification import (
    Verification,
    plan_moves,
)
from greenroom_actors.schedulers.generation.step import ScheduledTokens


@singledispatch
def make_proposer(options: Speculation, checkpoint: Checkpoint) -> Proposer[Any]:
    """For `gr.LLM(speculative=options)`. It may read files. Raises ConfigError."""
    raise ConfigError(
        f"A gr.{type(options).__name__} belongs to one request, so give it to generate or stream. "
        "For a second model that drafts for all, load with gr.DraftModel."
    )


make_proposer.register(Lookahead, lambda options, checkpoint: LookaheadProposer())
make_proposer.register(DraftModel, DraftModelProposer)
make_proposer.register(Medusa, MedusaProposer)
make_proposer.register(ReDrafter, ReDrafterProposer)
make_proposer.register(Eagle, EagleProposer)


class Modes:
    """The load's own proposer, and those that need no weights and so are open to any request."""

    def __init__(self, default: Speculation | None, checkpoint: Checkpoint) -> None:
        """Raises ConfigError."""
        self.default = default
        self.proposers: dict[type, Proposer[Any]] = {
            Draft: ExternalProposer(),
            Lookahead: LookaheadProposer(),
        }
        if default is not None:
            self.proposers[type(default)] = make_proposer(default, checkpoint)
        self._spec = checkpoint.spec

    def drafting(self, asked: Speculation | None) -> DraftState | None:
        """Raises InvalidRequest."""
        if asked is None:
            return None if self.default is None else DraftState(self.default)
        if isinstance(asked, Draft):
            return first_drafting(asked, self._spec)
        if (proposer := self.proposers.get(type(asked))) is None:
            kind = type(asked).__name__
            raise InvalidRequest(
                f"The request asks for gr.{kind}, whose weights this model has not loaded. Load "
                f"it with gr.LLM(..., speculative=gr.{kind}(...))."
            )
        return DraftState(proposer.for_request(asked))


def describe_target(
    runner: ModelRunner, checkpoint: Checkpoint, limits: Limits, device: str, backend: str
) -> Target:
    bits = checkpoint.bits
    make = LinearFactory(checkpoint.dtype, backend, device, quantized=bits is not None)

    def linear(weight: Tensor, bias: Tensor | None) -> Layer:
        """Beside quantised weights, a head of floats would cost too large a share of a step."""
        placed = weight.to(device) if bits is None else quantize(weight, 8)
        return make(placed, None if bias is None else bias.to(device), weight.dtype)

    blocks = next((pool.blocks + 1 for pool in limits.pools if pool.window is None), 0)
    return Target(
        checkpoint=checkpoint,
        limits=limits,
        device=device,
        backend=backend,
        embed=runner.embed,
        head=runner.head,
        linear=linear,
        num_slots=blocks * limits.block_tokens,
    )


class Speculator:
    """One instance's proposers."""

    def __init__(self, modes: Modes, runner: ModelRunner, target: Target) -> None:
        self._runner = runner
        self._target = target
        self._proposers = {kind: copy(proposer) for kind, proposer in modes.proposers.items()}
        for proposer in self._proposers.values():
            proposer.load(target)
            if proposer.reads != "nothing":
                runner.watch(proposer.inner_layers, every_token=proposer.reads == "all")
        level_costs = {kind: proposer.level_cost for kind, proposer in self._proposers.items()}
        self._planner = Planner(target.limits, level_costs)

    def propose(
        self, verifications: Sequence[Verification], logits: Tensor, seconds: float
    ) -> None:
        """Keep the accepted drafts' keys, and get the next drafts. The step took `seconds`."""
        if moves := plan_moves(verifications, self._target.limits):
            self._runner.kv_cache.move(moves)
        going_on = [w for w in verifications if w.error is None and not w.scheduled.state.finished]
        planner = self._planner
        planner.begin(
            sum(verified.scheduled.tokens for verified in verifications), seconds, going_on
        )
        for verified in verifications:
            for output in verified.scheduled.state.outputs[:1]:
                planner.ended(len(output.tokens), cut_short=output.finish_reason == "length")
        states = self._runner.states()
        by_kind: dict[type, list[Verification]] = {}
        for verified in going_on:
            if (drafting := verified.scheduled.state.drafting) is not None:
                by_kind.setdefault(type(drafting.options), []).append(verified)
        for kind, own in by_kind.items():
            proposer = self._proposers[kind]
            requests = [self._draft_request(verified, logits) for verified in own]
            reaches = [proposer.reach(request.options) for request in requests]
            unread = [proposer.unread(request) for request in requests]
            depths = planner.depths(kind, own, reaches, unread, free=proposer.free)
            for verified, request, depth in zip(own, requests, depths):
                request.depth = depth
                request.least_chance, request.scouts = planner.outlook(request.options)
                _show_states(proposer, request, verified, states)
            began = perf_counter()
            trees = proposer.propose(requests)
            planner.take(kind, own, depths, trees, perf_counter() - began, free=proposer.free)
        planner.choose()

    def _draft_request(self, verified: Verification, logits: Tensor) -> DraftRequest[Any]:
        scheduled, allocation = verified.scheduled, verified.scheduled.allocation
        assert allocation.state.drafting is not None
        stop = scheduled.stop + len(verified.path)
        return DraftRequest(
            options=allocation.state.drafting.options,
            state=allocation.state,
            scratch=allocation.proposer_state,
            start=scheduled.start,
            stop=stop,
            picks=_picks(verified, logits),
            slot_mapping=partial(self._slot_mapping, scheduled, stop),
        )

    def _slot_mapping(self, scheduled: ScheduledTokens, stop: int) -> Tensor | None:
        table = next((t for t in scheduled.allocation.tables if t.window is None), None)
        if table is None:
            return None
        slots = table.slot_mapping(np.arange(stop), self._target.limits)
        return torch.from_numpy(slots).to(self._target.device)


def _picks(verified: Verification, logits: Tensor) -> dict[int, int]:
    if (checked := verified.scheduled.checked) is None or not checked.tree.scouts:
        return {}
    first = len(checked.tree) - checked.tree.scouts
    scouts = [node for node in checked.nodes if node >= first]
    rows = [verified.first_logits + checked.offsets[node] for node in scouts]
    return dict(zip(scouts, argmax(logits[rows].float()).tolist()))


def _show_states(
    proposer: Proposer[Any],
    request: DraftRequest[Any],
    verified: Verification,
    states: Sequence[Tensor],
) -> None:
    if proposer.reads == "nothing" or (proposer.reads == "last" and not request.depth):
        return
    root = verified.first_token + verified.scheduled.stop - verified.scheduled.start - 1
    rows = [*range(verified.first_token, root + 1), *(root + offset for offset in verified.path)]
    rows = rows if proposer.reads == "all" else rows[-1:]
    # Copies, so that a proposer that keeps them does not keep the whole step's.
    index = torch.tensor(rows, device=states[0].device)
    request.hidden, *request.inner = [layer.index_select(0, index) for layer in states]
