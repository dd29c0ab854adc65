from functools import cache

import pytest
import transformers as tf

from generation.heads.published import TARGET
from generation.tiny import build
from greenroom.cli.main import main

pytest.register_assert_rewrite("generation.speculation.proof")


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """(folder, model): a target with enough layers that EAGLE 3 reads three different ones."""
    folder = tmp_path_factory.mktemp("deep")
    return folder, build(tf.LlamaConfig(**TARGET), folder)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A target whose layers count for a little, so that a second's training learns some of it."""
    folder = tmp_path_factory.mktemp("learnable")
    model = build(tf.LlamaConfig(**TARGET | {"num_hidden_layers": 3, "vocab_size": 48}), folder)
    model.get_input_embeddings().weight *= 30
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def train(folder, tmp_path_factory):
    """Gives the folder of heads of a kind, trained once by the command."""

    @cache
    def train(kind):
        output = tmp_path_factory.mktemp(kind)
        sizes = ["--samples=48", "--max-new-tokens=24", "--epochs=8", "--draft-vocab-size=40"]
        assert main(["train-draft", str(folder), str(output), f"--kind={kind}", *sizes]) == 0
        return output

    return train
