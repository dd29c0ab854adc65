"""The proof of speculation, with heads that `greenroom train-draft` has just trained."""

import pytest

import greenroom as gr
from generation import tiny
from generation.speculation.proof import Proof
from greenroom_actors.schedulers.generation.sampling import DraftToken
from greenroom_actors.schedulers.generation.speculation import verification


class HeadsProof(Proof):
    @pytest.fixture
    def prompts(self):
        return [[token % 48 for token in prompt] for prompt in tiny.prompts(21, 3, 9, 14)]

    async def test_the_statistical_test_fails_if_a_draft_that_is_merely_likely_is_taken(
        self, folder, speculative, prompts, monkeypatch
    ):
        def first_draft(state, node):
            tree = state.drafting and state.drafting.tree
            if tree and node in tree.children:
                return DraftToken(tree.tokens[tree.children[node][0]], None, 0.2)

        monkeypatch.setattr(verification, "_draft_token", first_draft)
        async with tiny.loaded(folder, speculative=speculative) as (_, llm):
            assert await self.sampled_surprise(llm, prompts[0], monkeypatch) > 4


class TestMedusa(HeadsProof):
    @pytest.fixture
    def speculative(self, train):
        return gr.Medusa(train("medusa"), adaptive=False)


class TestReDrafter(HeadsProof):
    @pytest.fixture
    def speculative(self, train):
        return gr.ReDrafter(train("redrafter"), beam_width=2, beam_length=3, adaptive=False)


class TestEagleWithItsDefaultTree(HeadsProof):
    @pytest.fixture
    def speculative(self, train):
        return gr.Eagle(train("eagle"), adaptive=False)


class TestEagle3WithADynamicTree(HeadsProof):
    @pytest.fixture
    def speculative(self, train):
        return gr.Eagle(train("eagle3"), dynamic=True, depth=3, max_draft_tokens=6, adaptive=False)
