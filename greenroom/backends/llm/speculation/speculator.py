"""After the target has run: accept drafts, keep their keys, and ask for the next trees."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.hf.checkpoint import Checkpoint
from greenroom.backends.hf.layers.replace import quick_linear
from greenroom.backends.llm.runner import Network
from greenroom.backends.llm.sampler import argmax, sample
from greenroom.backends.llm.speculation.modes import Modes
from greenroom.backends.llm.speculation.proposer import DraftRequest, Layer, Proposer, Target
from greenroom_actors.core.errors import Error
from greenroom_actors.schedulers.generation.collector import StepInput
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.sampling import SampleRequest, SampleResult
from greenroom_actors.schedulers.generation.speculation.planner import Planner
from greenroom_actors.schedulers.generation.speculation.verification import (
    Verification,
    plan_moves,
    verify_drafts,
)
from greenroom_actors.schedulers.generation.step import ScheduledTokens, StepOutput


def describe_target(
    network: Network, checkpoint: Checkpoint, limits: Limits, device: str, backend: str
) -> Target:
    def linear(weight: Tensor, bias: Tensor | None) -> Layer:
        if device == "cpu" and (quick := quick_linear(weight.dtype, backend)):
            return quick(weight, bias)
        weight, bias = weight.to(device), None if bias is None else bias.to(device)
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)

    blocks = next((pool.blocks + 1 for pool in limits.pools if pool.window is None), 0)
    return Target(
        checkpoint=checkpoint,
        limits=limits,
        device=device,
        backend=backend,
        embed=network.embed,
        head=network.head,
        linear=linear,
        num_slots=blocks * limits.block_tokens,
    )


class Speculator:
    """One instance's proposers."""

    def __init__(self, modes: Modes, network: Network, target: Target) -> None:
        self._network = network
        self._target = target
        self._proposers = {kind: copy(proposer) for kind, proposer in modes.proposers.items()}
        for proposer in self._proposers.values():
            proposer.load(target)
            if proposer.reads != "nothing":
                network.watch(proposer.inner_layers, every_token=proposer.reads == "all")
        level_costs = {kind: proposer.level_cost for kind, proposer in self._proposers.items()}
        self._planner = Planner(target.limits, level_costs)

    def finish(self, step: StepInput, logits: Tensor, began: float) -> list[StepOutput | Error]:
        """`began` is the `perf_counter` from before the target ran."""
        walks = verify_drafts(step.scheduled, step.draws, partial(_sample_rows, logits))
        if moves := plan_moves(walks, self._target.limits):
            self._network.move(moves)
        going_on = [w for w in walks if w.error is None and not w.scheduled.state.outputs]
        planner = self._planner
        planner.begin(len(step.buffers.token_ids), perf_counter() - began, going_on)
        for walk in walks:
            if outputs := walk.scheduled.state.outputs:
                planner.ended(
                    len(outputs[0].tokens), cut_short=outputs[0].finish_reason == "length"
                )
        states = self._network.states()
        by_kind: dict[type, list[Verification]] = {}
        for walk in going_on:
            if (drafting := walk.scheduled.state.drafting) is not None:
                by_kind.setdefault(type(drafting.options), []).append(walk)
        for kind, own in by_kind.items():
            proposer = self._proposers[kind]
            turns = [self._turn(walk, logits) for walk in own]
            reaches = [proposer.reach(turn.options) for turn in turns]
            unread = [proposer.unread(turn) for turn in turns]
            depths = planner.depths(kind, own, reaches, unread, free=proposer.free)
            for walk, turn, depth in zip(own, turns, depths):
                turn.depth = depth
                turn.least_chance, turn.scouts = planner.outlook(turn.options)
                _show_states(proposer, turn, walk, states)
            began = perf_counter()
            trees = proposer.propose(turns)
            planner.take(kind, own, depths, trees, perf_counter() - began, free=proposer.free)
        planner.choose()
        return [walk.outcome() for walk in walks]

    def _turn(self, walk: Verification, logits: Tensor) -> DraftRequest[Any]:
        scheduled, allocation = walk.scheduled, walk.scheduled.allocation
        assert allocation.state.drafting is not None
        stop = scheduled.stop + len(walk.path)
        return DraftRequest(
            options=allocation.state.drafting.options,
            state=allocation.state,
            scratch=allocation.proposer_state,
            start=scheduled.start,
            stop=stop,
            picks=_picks(walk, logits),
            slot_mapping=partial(self._slot_mapping, scheduled, stop),
        )

    def _slot_mapping(self, scheduled: ScheduledTokens, stop: int) -> Tensor | None:
        if (
            table := next((t for t in scheduled.allocation.tables if t.window is None), None)
        ) is None:
            return None
        slots = table.slot_mapping(np.arange(stop), self._target.limits)
        return torch.from_numpy(slots).to(self._target.device)


def _sample_rows(logits: Tensor, rows: list[int], draws: list[SampleRequest]) -> list[SampleResult]:
    in_a_run = rows[-1] - rows[0] == len(rows) - 1
    return sample(logits[rows[0] : rows[-1] + 1] if in_a_run else logits[rows], draws)


def _picks(walk: Verification, logits: Tensor) -> dict[int, int]:
    if (checked := walk.scheduled.checked) is None or not checked.tree.scouts:
        return {}
    first = len(checked.tree) - checked.tree.scouts
    scouts = [node for node in checked.nodes if node >= first]
    rows = [walk.first_logits + checked.offsets[node] for node in scouts]
    return dict(zip(scouts, argmax(logits[rows].float()).tolist()))


def _show_states(
    proposer: Proposer[Any], turn: DraftRequest[Any], walk: Verification, states: Sequence[Tensor]
) -> None:
    if proposer.reads == "nothing" or (proposer.reads == "last" and not turn.depth):
        return
    root = walk.first_token + walk.scheduled.stop - walk.scheduled.start - 1
    rows = [*range(walk.first_token, root + 1), *(root + offset for offset in walk.path)]
    rows = rows if proposer.reads == "all" else rows[-1:]
    # Copies, so that a proposer that keeps them does not keep the whole step's.
    index = torch.tensor(rows, device=states[0].device)
    turn.hidden, *turn.inner = [layer.index_select(0, index) for layer in states]
