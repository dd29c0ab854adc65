"""Trees on every family and both backends, with windows, sinks and masks."""

import asyncio
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import greenroom as gr
from generation import tiny
from generation.scripted import report
from generation.speculation.models import blur
from generation.speculation.proof import long
from generation.test_families import poisoned_cache  # noqa: F401
from greenroom.backends.llm.speculation.proposer import Proposer
from greenroom.backends.llm.speculation.speculator import make_proposer
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from greenroom_actors.schedulers.generation.speculation.tree import ROOT, ScheduledDrafts, Tree


def from_paths(paths):
    """Paths that start alike share nodes."""
    nodes = {}
    for path in paths:
        node = ROOT
        for token in path:
            node = nodes.setdefault((node, token), len(nodes))
    return Tree([token for _, token in nodes], [parent for parent, _ in nodes])


@dataclass(frozen=True)
class Oracle(Speculation, Proposer):
    """Knows the output, and hides part of it among wrong branches, so that its keys must move."""

    output: list = field(default_factory=list)
    turns: list = field(default_factory=list)
    reads: str = "nothing"
    inner_layers: tuple = ()

    def reach(self, options):
        return 5

    def propose(self, turns):
        return [self._tree(turn) for turn in turns]

    def _tree(self, turn):
        turn.options.turns.append(turn)
        done = len(turn.state.beams[0].tokens)
        pick = random.Random(done)
        right = turn.options.output[done : done + pick.randint(0, turn.depth)]
        paths = [
            [*right[:at], pick.randrange(9), pick.randrange(9)] for at in range(len(right) + 1)
        ]
        paths.insert(pick.randint(0, len(paths)), right)
        return from_paths(paths) if turn.depth else None


make_proposer.register(Oracle, lambda oracle, checkpoint: oracle)


async def check(engine, llm, prompts, **options):
    plain = await asyncio.gather(
        *(llm.generate(p, long(logprobs=True), speculative=False, **options) for p in prompts)
    )
    oracles = [Oracle(result.token_ids, adaptive=False) for result in plain]
    results = await asyncio.gather(
        *(
            llm.generate(prompt, long(logprobs=True), speculative=oracle, cache_salt="x", **options)
            for prompt, oracle in zip(prompts, oracles)
        )
    )
    for result, expected in zip(results, plain):
        assert result.token_ids == expected.token_ids
        assert result.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
    assert report(engine).accepted_length > 1.5


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", tiny.CONFIGS)
async def test_every_family_checks_a_tree_as_it_would_each_path(family, backend, tmp_path):
    tiny.build(tiny.CONFIGS[family](), tmp_path)
    options = {"backend": backend, "max_num_tokens": 30, "cache": {"tokens_per_block": 4}}
    async with tiny.loaded(tmp_path, speculative=Oracle(), **options) as (engine, llm):
        await check(engine, llm, tiny.prompts(21, 1, 9))
        if family == "bart":
            mask = np.random.default_rng(0).random((20, 9)) < 0.7
            await check(engine, llm, tiny.prompts(9), cross_attention_mask=mask)


@pytest.mark.parametrize("backend", ["native", "torch"])
async def test_windows_and_sinks_count_only_a_drafts_own_ancestors(backend, small_pair):
    cache = {"attention_windows": [4, 9], "sink_tokens": 3, "tokens_per_block": 2}
    options = {"backend": backend, "cache": cache, "speculative": Oracle()}
    async with tiny.loaded(small_pair[0], **options) as (engine, llm):
        await check(engine, llm, [[1], [3, 4, 5, 6, 7, 8] * 3])


@pytest.mark.parametrize("family", ["t5", "gpt2"])
async def test_other_families_can_be_draft_models(family, tmp_path):
    blur(tiny.build(tiny.CONFIGS[family](), tmp_path / "target"), tmp_path / "draft", 0.01)
    draft = gr.DraftModel(tmp_path / "draft", adaptive=False)
    async with tiny.loaded(tmp_path / "target", speculative=draft) as (engine, llm):
        for prompt in tiny.prompts(12, 5):
            plain = await llm.generate(prompt, long(), speculative=False)
            for own in None, gr.Lookahead(adaptive=False):
                assert (
                    await llm.generate(prompt, long(), speculative=own)
                ).token_ids == plain.token_ids
                assert report(engine).accepted_tokens


async def test_a_proposer_is_shown_the_states_of_the_tokens_that_were_kept(tmp_path):
    model = tiny.build(tiny.CONFIGS["llama"](), tmp_path)
    (prompt,), reader = tiny.prompts(40), Oracle(reads="all", inner_layers=(2, 1))
    async with tiny.loaded(tmp_path, speculative=reader, max_num_tokens=24) as (_, llm):
        output = (await llm.generate(prompt, long(), speculative=False)).token_ids
        oracle = Oracle(output, adaptive=False)
        await llm.generate(prompt, long(), speculative=oracle, cache_salt="x")
    turns = oracle.turns
    assert [turn.start for turn in turns] == [0, *(turn.stop for turn in turns[:-1])]
    tokens = torch.tensor([[*prompt, *output][: turns[-1].stop]])
    states = model(tokens, output_hidden_states=True).hidden_states
    shown = zip(*([turn.hidden, *turn.inner] for turn in turns))
    for rows, layer in zip(shown, (-1, 2, 1), strict=True):
        torch.testing.assert_close(torch.cat(rows), states[layer][0], atol=2e-3, rtol=1e-3)


def test_the_mask_shows_each_node_its_ancestors_and_all_before_the_root():
    tree = from_paths([[7, 8], [9], [7, 5, 6]])
    assert (tree.tokens, tree.parents) == ([7, 8, 9, 5, 6], [-1, 0, -1, 0, 3])
    checked = ScheduledDrafts(tree, [0, 2, 3, 4])
    assert (checked.tokens, checked.depths) == ([7, 9, 5, 6], [1, 1, 2, 3])
    assert checked.mask().astype(int).tolist() == [
        [1, 1, 1, 1, 1],
        [1, 0, 1, 1, 1],
        [1, 0, 1, 1, 1],
        [1, 1, 0, 1, 1],
    ]
    assert not ScheduledDrafts(tree, [0, 3, 4]).branches


@pytest.mark.parametrize(
    ("parents", "options", "cause"),
    [
        ([-1], {}, "2 tokens, but 1 parents"),
        ([1, -1], {}, "Node 0 of a tree follows 1"),
        ([-1, -2], {}, "Node 1 of a tree follows -2"),
        ([-1, -1], {"logits": [0, 0]}, "must be a chain"),
    ],
)
def test_a_bad_tree_is_refused_with_the_cause(parents, options, cause):
    with pytest.raises(ValueError, match=cause):
        Tree([4, 5], parents, **options)
