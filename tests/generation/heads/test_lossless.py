"""The proof of speculation, with heads that `greenroom train-draft` has just trained."""

import pytest

import greenroom as gr
from generation import tiny
from generation.speculation.proof import Proof


class HeadsProof(Proof):
    @pytest.fixture
    def prompts(self):
        return [[token % 48 for token in prompt] for prompt in tiny.prompts(21, 3, 9, 14)]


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
