"""Heads that do not fit, files that are broken, and trees that cannot be."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import greenroom as gr
from generation.heads import published
from generation.scripted import greedy
from generation.tiny import CONFIGS, build, loaded

KINDS = {
    "medusa": (gr.Medusa, published.medusa),
    "redrafter": (gr.ReDrafter, published.redrafter),
    "eagle": (gr.Eagle, published.eagle),
    "eagle3": (gr.Eagle, published.eagle3),
}


async def refusal(target, speculative):
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError) as caught:
            await engine.load("m", gr.LLM(target, speculative=speculative))
    return str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
async def test_heads_for_another_model_are_refused_with_both_sizes(kind, deep, tmp_path):
    option, write = KINDS[kind]
    write(deep[1], tmp_path / "heads")
    for change, cause in (
        ({"vocab_size": 200}, "a vocabulary of 211, but the model's is 200"),
        ({"hidden_size": 48}, "a hidden size of 32, but the model's is 48"),
    ):
        tf.LlamaConfig(**published.TARGET | change).save_pretrained(tmp_path / "other")
        assert cause in await refusal(tmp_path / "other", option(tmp_path / "heads"))


@pytest.mark.parametrize("kind", KINDS)
async def test_another_kind_of_checkpoint_is_refused(kind, deep, tmp_path):
    own, write = KINDS[kind]
    write(deep[1], tmp_path)
    for option in {gr.Medusa, gr.ReDrafter, gr.Eagle} - {own}:
        assert "another kind of checkpoint" in await refusal(deep[0], option(tmp_path))
    assert "another kind of checkpoint" in await refusal(deep[0], own(deep[0]))


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"norm.weight": None}, {}, "lacks the tensor norm.weight"),
        ({"norm.weight": torch.ones(5)}, {}, "norm.weight has the shape [5], not [32]"),
        ({"norm.weight": torch.ones(32).char()}, {}, "norm.weight is quantised"),
        ({"layers.1.x": torch.ones(1)}, {}, "no place for: layers.1.x"),
        ({"fc.weight": torch.ones(3)}, {}, "fc.weight must be a matrix"),
        ({"d2t": None}, {}, "70 draft tokens need a d2t"),
        ({"d2t": torch.full([70], 150)}, {}, "ids from 150 to 219"),
        ({"d2t": -torch.arange(70)}, {}, "names a token twice"),
        ({}, {"greenroom_format_version": 2}, "version is 2, and this greenroom reads up to 1"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}, "the model has only 7"),
        ({}, {"eagle_aux_hidden_state_layer_ids": "2"}, "must be a list of layer numbers"),
        ({}, {"num_key_value_heads": 3}, "no multiple of"),
        ({}, {"max_position_embeddings": 0}, "max_position_embeddings must be"),
        ({}, {"hidden_size": "wide"}, "does not describe a Llama layer"),
        ({}, {"hidden_act": "gelu"}, "only silu"),
    ],
)
async def test_a_broken_checkpoint_is_refused_with_the_cause(
    tensors, config, cause, deep, tmp_path
):
    published.eagle3(deep[1], tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | tensors
    config = json.loads((tmp_path / "config.json").read_text()) | config
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    published.save(tmp_path / "broken", "model.safetensors", kept, config)
    assert cause in await refusal(deep[0], gr.Eagle(tmp_path / "broken"))


async def test_files_that_cannot_be_read_are_refused_with_the_cause(deep, tmp_path):
    assert "needs the path of its heads" in await refusal(deep[0], gr.Eagle())
    assert "no file, folder or" in await refusal(deep[0], gr.Eagle(tmp_path / "absent"))
    assert "has none of" in await refusal(deep[0], gr.Eagle(tmp_path))
    torch.save([1], tmp_path / "pytorch_model.bin")
    assert "must map names to tensors" in await refusal(deep[0], gr.Eagle(tmp_path))
    published.eagle(deep[1], tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not JSON" in await refusal(deep[0], gr.Eagle(tmp_path))
    (tmp_path / "config.json").unlink()
    assert "needs a config.json" in await refusal(deep[0], gr.Eagle(tmp_path))
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "model.safetensors is damaged" in await refusal(deep[0], gr.Eagle(tmp_path))


async def test_a_name_on_the_hub_downloads_one_format(deep, tmp_path, monkeypatch):
    published.eagle(deep[1], hub := tmp_path / "hub")
    published.eagle3(deep[1], hub)
    (cache := tmp_path / "cache").mkdir()

    def download(name, allow_patterns):
        for path in (path for pattern in allow_patterns for path in hub.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    async with loaded(deep[0], speculative=gr.Eagle("someone/heads")):
        assert sorted(os.listdir(cache)) == ["config.json", "model.safetensors"]


async def test_a_pickle_is_never_run(deep, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"0.0.weight": MakesAFolder()}, tmp_path / "medusa_lm_head.pt")
    assert "holds more than tensors" in await refusal(deep[0], gr.Medusa(tmp_path))
    assert not (tmp_path / "ran").exists()


async def test_a_config_with_a_byte_order_mark_and_a_path_to_the_weights_are_read(deep, tmp_path):
    published.eagle(deep[1], tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    speculative = gr.Eagle(tmp_path / "pytorch_model.bin", adaptive=False)
    async with loaded(deep[0], speculative=speculative) as (engine, llm):
        await llm.generate([5, 6], greedy(4, ignore_eos=True))
        assert engine.stats().models["m"].generation.draft_tokens


async def test_a_model_with_an_encoder_is_refused(tmp_path):
    build(CONFIGS["t5"](), tmp_path)
    assert "encoder" in await refusal(tmp_path, gr.Medusa(tmp_path))


@pytest.mark.parametrize("option", [gr.Medusa, gr.Eagle])
@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ([], "1 to 255 nodes, not 0"),
        ([[a, b] for a in range(16) for b in range(16)], "1 to 255 nodes, not 256"),
        ([0, 1], "a list of lists"),
        ("[[0]]", "a list of lists"),
        ([[0], []], "1 to 16 deep"),
        ([[0] * depth for depth in range(1, 18)], "1 to 16 deep"),
        ([[-1]], "ranks from 0 to 31"),
        ([[32]], "ranks from 0 to 31"),
        ([[0.5]], "ranks from 0 to 31"),
        ([[0], [0]], r"has \[0\] twice"),
        ([[0], [1, 0]], r"has \[1, 0\] but not its parent, \[1\]"),
    ],
)
def test_a_bad_tree_is_refused_with_the_cause(option, choices, cause):
    with pytest.raises(gr.ConfigError, match=cause):
        option("heads", choices=choices)


def test_a_trees_order_and_container_do_not_matter():
    assert gr.Eagle(choices=[np.array([0, 0]), (1,), [0]]) == gr.Eagle(choices=[[0], [1], [0, 0]])


@pytest.mark.parametrize(
    ("option", "fields", "cause"),
    [
        (gr.Eagle, {"dynamic": True, "choices": [[0]]}, "cannot go with dynamic=True"),
        (gr.Eagle, {"top_k": 3}, "top_k shapes a dynamic tree"),
        (gr.Eagle, {"dynamic": True, "depth": 0}, "depth must be a whole number"),
        (gr.Eagle, {"dynamic": True, "max_draft_tokens": 256}, "up to 255, not 256"),
        (gr.ReDrafter, {"beam_width": 32, "beam_length": 8}, "is 256, and a tree may have 255"),
        (gr.ReDrafter, {"path": 3}, "path must be a string"),
    ],
)
def test_bad_options_are_refused_with_the_cause(option, fields, cause):
    with pytest.raises(gr.ConfigError, match=cause):
        option(**fields)


async def test_a_tree_that_the_heads_cannot_give_is_refused_for_an_engine_or_a_request(
    deep, tmp_path
):
    published.medusa(deep[1], tmp_path)
    too_deep = [[0] * depth for depth in range(1, 5)]
    cause = "go 4 deep, but there are only 3 heads"
    assert cause in await refusal(deep[0], gr.Medusa(tmp_path, choices=too_deep))
    async with loaded(deep[0], speculative=gr.Medusa(tmp_path)) as (_, llm):
        with pytest.raises(gr.InvalidRequest, match=cause):
            await llm.generate([5], greedy(2), speculative=gr.Medusa(choices=too_deep))
        with pytest.raises(gr.InvalidRequest, match="cannot bring heads of its own"):
            await llm.generate([5], greedy(2), speculative=gr.Medusa("others"))

    tensors = torch.load(tmp_path / "medusa_lm_head.pt") | {"token_map": torch.tensor([4, 9])}
    published.save(tmp_path / "narrow", "medusa_lm_head.pt", tensors, {})
    cause = "the best 5 tokens, but the heads have only 2"
    assert cause in await refusal(deep[0], gr.Medusa(tmp_path / "narrow"))
