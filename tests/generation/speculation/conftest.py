import pytest
import torch
import transformers as tf

from generation import tiny
from generation.speculation.models import FEW_TOKENS, blur

pytest.register_assert_rewrite("generation.speculation.proof")


@pytest.fixture(scope="session")
def small_pair(tmp_path_factory):
    """A target with so few tokens that its n-grams recur, and a copy that is sometimes wrong."""
    target, draft = tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("draft")
    config = tf.LlamaConfig(**tiny.LLAMA | {"vocab_size": FEW_TOKENS, "num_hidden_layers": 2})
    with torch.random.fork_rng():
        blur(tiny.build(config, target), draft)
    return target, draft
