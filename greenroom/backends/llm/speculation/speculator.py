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
from greenroom.backends.llm.speculation.proposer import Layer, Proposer, Target, Turn
from greenroom_actors.core.errors import Error
from greenroom_actors.schedulers.generation.collector import Step
from greenroom_actors.schedulers.generation.draws import Draw, Drawn
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.planner import Planner
from greenroom_actors.schedulers.generation.speculation.walk import Walk, plan_moves, walk_trees
from greenroom_actors.schedulers.generation.work import Advance, Work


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
        cells=blocks * limits.block_tokens,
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

    def finish(self, step: Step, logits: Tensor, began: float) -> list[Advance | Error]:
        """`began` is the `perf_counter` from before the target ran."""
        walks = walk_trees(step.works, step.draws, partial(_sample_rows, logits))
        if moves := plan_moves(walks, self._target.limits):
            self._network.move(moves)
        going_on = [w for w in walks if w.error is None and not w.work.lease.slot.outputs]
        planner = self._planner
        planner.begin(len(step.buffers.token_ids), perf_counter() - began, going_on)
        for walk in walks:
            if outputs := walk.work.lease.slot.outputs:
                planner.ended(
                    len(outputs[0].tokens), cut_short=outputs[0].finish_reason == "length"
                )
        states = self._network.states()
        by_kind: dict[type, list[Walk]] = {}
        for walk in going_on:
            if (drafting := walk.work.lease.slot.drafting) is not None:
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

    def _turn(self, walk: Walk, logits: Tensor) -> Turn[Any]:
        work, lease = walk.work, walk.work.lease
        assert lease.slot.drafting is not None
        stop = work.stop + len(walk.path)
        return Turn(
            options=lease.slot.drafting.options,
            slot=lease.slot,
            state=lease.proposer_state,
            start=work.start,
            stop=stop,
            picks=_picks(walk, logits),
            cells=partial(self._cells, work, stop),
        )

    def _cells(self, work: Work, stop: int) -> Tensor | None:
        if (table := next((t for t in work.lease.tables if t.window is None), None)) is None:
            return None
        cells = table.cells(np.arange(stop), self._target.limits)
        return torch.from_numpy(cells).to(self._target.device)


def _sample_rows(logits: Tensor, rows: list[int], draws: list[Draw]) -> list[Drawn]:
    in_a_run = rows[-1] - rows[0] == len(rows) - 1
    return sample(logits[rows[0] : rows[-1] + 1] if in_a_run else logits[rows], draws)


def _picks(walk: Walk, logits: Tensor) -> dict[int, int]:
    if (checked := walk.work.checked) is None or not checked.tree.scouts:
        return {}
    first = len(checked.tree) - checked.tree.scouts
    scouts = [node for node in checked.nodes if node >= first]
    rows = [walk.first_logits + checked.offsets[node] for node in scouts]
    return dict(zip(scouts, argmax(logits[rows].float()).tolist()))


def _show_states(
    proposer: Proposer[Any], turn: Turn[Any], walk: Walk, states: Sequence[Tensor]
) -> None:
    if proposer.reads == "nothing" or (proposer.reads == "last" and not turn.depth):
        return
    root = walk.first_token + walk.work.stop - walk.work.start - 1
    rows = [*range(walk.first_token, root + 1), *(root + offset for offset in walk.path)]
    rows = rows if proposer.reads == "all" else rows[-1:]
    # Copies, so that a proposer that keeps them does not keep the whole step's.
    index = torch.tensor(rows, device=states[0].device)
    turn.hidden, *turn.inner = [layer.index_select(0, index) for layer in states]
