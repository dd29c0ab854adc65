"""The trees that heads propose inside the engine are those that their formulas give."""

import asyncio
import dataclasses
import itertools
from functools import partial

import pytest
import torch

import greenroom as gr
from generation.heads import published
from generation.tiny import loaded, prompts
from greenroom.backends.llm.heads.proposer import GREEDY_TEMPERATURE, HeadsProposer
from greenroom.backends.llm.speculation.choices import DEFAULT_CHOICES, choice_tree
from greenroom_actors.schedulers.generation.speculation.planner import Planner
from greenroom_actors.schedulers.generation.speculation.tree import ROOT

SAMPLING = gr.Sampling(max_new_tokens=8, temperature=0, ignore_eos=True)
CHOICES = [[0], [2], [0, 1], [2, 0], [2, 2], [2, 0, 1], [0, 1, 0]]


@pytest.fixture
def proposed(monkeypatch):
    """(text, depth asked for, {path: chance}) for each tree."""
    found = []

    propose = HeadsProposer.propose

    def spy(self, turns):
        trees = propose(self, turns)
        for turn, tree in zip(turns, trees, strict=True):
            assert (tree is None) == (turn.depth == 0)
            if tree is not None:
                paths = {ROOT: ()}
                for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents)):
                    paths[node] = (*paths[parent], token)
                own = {paths[node]: chance for node, chance in enumerate(tree.chances)}
                found.append((turn.state.tokens(0, 0, turn.stop + 1), turn.depth, own))
        return trees

    monkeypatch.setattr(HeadsProposer, "propose", spy)
    return found


@torch.inference_mode()
def chances(logits, text, path):
    return (logits(text, list(path)) / GREEDY_TEMPERATURE).softmax(0)


def fixed_tree(choices, logits, text, depth):
    paths, tree, best = {(): ()}, {}, {}
    for choice in sorted((tuple(c) for c in choices if len(c) <= depth), key=len):
        above = paths[choice[:-1]]
        if above not in best:
            best[above] = chances(logits, text, above).topk(8)
        paths[choice] = (*above, int(best[above].indices[choice[-1]]))
        tree[paths[choice]] = float(best[above].values[choice[-1]])
    return tree


def beam_tree(width, size, logits, text, depth):
    beams, found = [(1.0, (), 1.0)], []
    for _ in range(depth):
        level = [
            (likelihood * float(chance), (*path, int(token)), float(chance))
            for likelihood, path, _ in beams
            for chance, token in zip(*chances(logits, text, path).topk(width))
        ]
        found += level
        beams = sorted(level, reverse=True)[:width]
    return {path: chance for _, path, chance in sorted(found, reverse=True)[: size(depth)]}


def check(proposed, logits, expected, *, start=()):
    """The first tree, which follows a prompt, and one that follows several steps."""
    own = [found for found in proposed if found[0][: len(start)] == list(start)]
    assert len(own) >= 4
    for text, depth, tree in own[0], own[3]:
        assert tree == pytest.approx(expected(logits, text, depth), abs=1e-3)


FIXED = {"choices": CHOICES}, partial(fixed_tree, CHOICES)
BEAMS = {"beam_width": 2, "beam_length": 3}, partial(beam_tree, 2, lambda depth: 2 * depth)
DYNAMIC = (
    {"dynamic": True, "top_k": 3, "depth": 3, "max_draft_tokens": 14},
    partial(beam_tree, 3, lambda _: 14),
)
LAYOUTS = {
    "medusa": (gr.Medusa, published.medusa, FIXED),
    "medusa in a whole model": (gr.Medusa, partial(published.medusa, whole_model=True), FIXED),
    "redrafter": (gr.ReDrafter, published.redrafter, BEAMS),
    "redrafter, bare": (gr.ReDrafter, partial(published.redrafter, rnn=False, exit_dim=64), BEAMS),
    "eagle": (gr.Eagle, published.eagle, FIXED),
    "eagle 2": (gr.Eagle, published.eagle, DYNAMIC),
    "eagle 3": (gr.Eagle, published.eagle3, DYNAMIC),
    "eagle 3, specforge": (gr.Eagle, partial(published.eagle3, style="specforge"), FIXED),
    "eagle 3, speculators": (gr.Eagle, partial(published.eagle3, style="speculators"), FIXED),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_each_published_layout_drafts_by_its_formula(layout, deep, tmp_path, proposed):
    kind, write, (options, expected) = LAYOUTS[layout]
    logits = write(deep[1], tmp_path)
    speculative = kind(tmp_path, adaptive=False, **options)
    texts = prompts(3, 45)  # The second is read in chunks.
    async with loaded(deep[0], speculative=speculative, max_num_tokens=32) as (_, llm):
        await asyncio.gather(*(llm.generate(text, SAMPLING) for text in texts))
    for text in texts:
        check(proposed, logits, expected, start=text)


@pytest.mark.parametrize(
    ("layout", "default", "others"),
    [
        ("medusa", partial(fixed_tree, DEFAULT_CHOICES), [FIXED]),
        ("redrafter", partial(beam_tree, 4, lambda depth: 4 * depth), [BEAMS]),
        ("eagle 3", partial(fixed_tree, DEFAULT_CHOICES), [FIXED, DYNAMIC]),
    ],
)
async def test_requests_in_one_batch_each_get_their_own_tree(
    layout, default, others, deep, tmp_path, proposed
):
    kind, write, _ = LAYOUTS[layout]
    logits = write(deep[1], tmp_path)
    asked = [(None, default), *((kind(adaptive=False, **own), tree) for own, tree in others)]
    texts = prompts(4, 5, 6)
    speculative = kind(tmp_path, adaptive=False)
    async with loaded(deep[0], speculative=speculative, backend="torch") as (_, llm):
        calls = (llm.generate(t, SAMPLING, speculative=own) for t, (own, _) in zip(texts, asked))
        await asyncio.gather(*calls)
    for text, (_, expected) in zip(texts, asked):
        check(proposed, logits, expected, start=text)


async def test_eagle_sees_a_prefix_that_came_from_the_cache(deep, tmp_path, proposed):
    logits = published.eagle(deep[1], tmp_path)
    (text,) = prompts(40)
    speculative = gr.Eagle(tmp_path, adaptive=False, choices=CHOICES)
    async with loaded(deep[0], speculative=speculative) as (engine, llm):
        await llm.generate(text, SAMPLING)
        await llm.generate([*text[:35], 7], SAMPLING)
        assert engine.stats().models["m"].generation.cached_tokens == 32
    check(proposed, logits, FIXED[1], start=[*text[:35], 7])


async def test_eagle_keeps_its_own_keys_when_every_layer_has_a_window(deep, tmp_path, proposed):
    logits = published.eagle(deep[1], tmp_path)
    speculative = gr.Eagle(tmp_path, adaptive=False, choices=CHOICES)
    cache = {"attention_windows": [64]}
    async with loaded(deep[0], speculative=speculative, cache=cache) as (_, llm):
        await llm.generate(prompts(9)[0], SAMPLING)
    check(proposed, logits, FIXED[1])


async def test_eagle_catches_up_after_steps_that_wanted_no_drafts(
    deep, tmp_path, proposed, monkeypatch
):
    logits = published.eagle3(deep[1], tmp_path)
    depths, steps = Planner.depths, itertools.count()
    monkeypatch.setattr(
        Planner, "depths", lambda *a, **k: depths(*a, **k) if next(steps) > 20 else [0]
    )
    speculative = gr.Eagle(tmp_path, adaptive=False, choices=CHOICES)
    async with loaded(deep[0], speculative=speculative) as (_, llm):
        await llm.generate(prompts(3)[0], dataclasses.replace(SAMPLING, max_new_tokens=30))
    assert len(proposed[0][0]) == 25
    check(proposed, logits, FIXED[1])


def test_choices_become_paths_tree_ids_and_top_k_counts():
    tree = choice_tree(gr.Medusa(choices=[[0, 2], [1], [0], [1, 0], [0, 2, 0]]).choices)
    assert tree.top_ks == [2, 3, 1]
    assert tree.tree_ids == [0, 1, 4, 2, 5]
    assert tree.paths == [[0], [1], [0, 2], [1, 3], [0, 2, 4]]
