"""The C kernels give PyTorch's answer at every vector width, and are checked before they serve."""

import asyncio
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import greenroom as gr
from encoders.checkpoints import TEXTS, classifier, loaded, transformer
from greenroom.backends.encoder.checkpoint import CheckpointReader
from greenroom.backends.encoder.native import network
from greenroom.backends.encoder.native.network import NativeNetwork
from greenroom.backends.encoder.padded import PaddedNetwork
from greenroom.tools.demo.workload import sentences

# Around the edges of tiles, panels and blocks.
LENGTHS = np.array([1, 2, 3, 5, 7, 12, 13, 16, 17, 31, 33, 150, 198])


def packed(lengths=LENGTHS):
    """With padding tokens in the texts, which RoBERTa's and MPNet's positions skip."""
    ids = np.random.default_rng(0).integers(0, 20, lengths.sum())
    return ids, ids * 0, lengths, lengths * 0


def checkpoint(folder, kind="embedder"):
    return CheckpointReader(folder, kind, None).checkpoint


def error(got, expected):
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def change_weights(folder, change):
    weights = load_file(f"{folder}/model.safetensors")
    save_file(change(weights) or weights, f"{folder}/model.safetensors")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return transformer(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    new = tmp_path_factory.mktemp
    checkpoints = [
        checkpoint(transformer(new("mpnet"), "mpnet", intermediate_size=800)),
        checkpoint(transformer(new("relu"), hidden_act="relu", num_attention_heads=1)),
        checkpoint(
            classifier(new("roberta"), "roberta", 8, hidden_act="gelu_new", num_attention_heads=4),
            "classifier",
        ),
    ]
    return [(c, PaddedNetwork(c, "cpu", "float32", 2048).run(*packed())) for c in checkpoints]


# This CPU's own form, AVX2's where it has a better one, and the portable form at two widths.
@pytest.mark.parametrize("options", ["", "-DLANES=8 -U__AVXVNNI__", "-DLANES=4", "-DLANES=16 -O1"])
def test_each_form_agrees_with_pytorch_whatever_shares_the_batch(cases, monkeypatch, options):
    monkeypatch.setenv("CC", f"cc {options}")
    ids, types, lengths, unpooled = packed()
    for own, expected in cases:
        for dtype, tolerance in ("float32", 2e-5), ("int16", 3e-3):
            together = NativeNetwork(own, dtype, threads=3).run(ids, types, lengths, unpooled)
            assert error(together, expected) < tolerance
            single, texts = NativeNetwork(own, dtype, threads=1), np.split(ids, lengths.cumsum())
            alone = [single.run(t, t * 0, np.array([len(t)]), unpooled[:1]) for t in texts[:-1]]
            np.testing.assert_array_equal(np.concatenate(alone), together)


@pytest.mark.parametrize("spread", [1, 4, 48])
def test_no_integer_overflows_where_weights_and_activations_line_up(tmp_path, spread):
    def line_up(weights):
        direction = (torch.arange(48) < spread).float()
        weights["embeddings.LayerNorm.weight"] *= 1e-3
        weights["embeddings.LayerNorm.bias"] = direction
        weights["encoder.layer.0.attention.self.value.weight"][:2] = torch.outer(
            torch.tensor([1, -1]) / spread, direction
        )

    change_weights(folder := transformer(tmp_path), line_up)
    exact, quick = (NativeNetwork(checkpoint(folder), t, 1) for t in ("float32", "int16"))
    assert error(quick.run(*packed()), exact.run(*packed())) < 3e-3


@pytest.mark.parametrize(
    ("ids", "types", "lengths"),
    [
        ([99], [0], [1]),
        ([-1], [0], [1]),
        ([0], [2], [1]),
        ([0], [0], [2]),
        ([0] * 201, None, [201]),
    ],
)
def test_c_never_sees_an_index_outside_its_tables(bert, ids, types, lengths):
    arrays = map(np.array, (ids, types or ids, lengths, [0]))
    with pytest.raises(gr.InvalidRequest):
        NativeNetwork(checkpoint(bert), "int16", 1).run(*arrays)


@pytest.mark.parametrize(
    ("weight", "named"),
    [("encoder.layer.1.output.dense.bias", "shape"), ("encoder.layer.0.gate.weight", "no place")],
)
def test_weights_that_the_config_does_not_describe_are_refused(tmp_path, weight, named):
    change_weights(folder := transformer(tmp_path), lambda w: w | {weight: torch.ones(7)})
    with pytest.raises(gr.ConfigError, match=named):
        NativeNetwork(checkpoint(folder), "int16", 1)


@pytest.mark.parametrize(("dtype", "remedy"), [("int16", "float32"), ("float32", "torch")])
def test_kernels_that_give_a_wrong_answer_never_serve(bert, monkeypatch, dtype, remedy):
    monkeypatch.setitem(network._REACH, dtype, 0.3)
    with pytest.raises(gr.ConfigError, match=f'is off by .* with .*"{remedy}"'):
        NativeNetwork(checkpoint(bert), dtype, 1)


async def test_with_no_compiler_pytorch_gives_the_same_answers(bert, monkeypatch, caplog, tmp_path):
    async with loaded(gr.Embedder(bert)) as model:
        assert model.info.backend == "native"
        native = await model.embed(TEXTS)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", str(tmp_path))
    with caplog.at_level(logging.WARNING):
        async with loaded(gr.Embedder(bert)) as model:
            assert (model.info.backend, model.info.dtype) == ("torch", "float32")
            assert error(await model.embed(TEXTS), native) < 3e-3
    assert "no-such-compiler" in caplog.text
    with pytest.raises(gr.ConfigError, match="no-such-compiler"):
        async with loaded(gr.Embedder(bert, backend="native")):
            pass


def test_bfloat16_weights_run_with_no_pytorch_installed(tmp_path):
    change_weights(transformer(tmp_path), lambda w: {name: w[name].bfloat16() for name in w})
    code = f"""if True:
        import sys
        sys.modules["torch"] = None
        import greenroom as gr
        with gr.Engine().sync as engine:
            print(*engine.load("m", gr.Embedder({str(tmp_path)!r})).embed("red room"))"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    expected = SentenceTransformer(str(tmp_path)).encode(["red room"])
    assert error(np.array([printed.split()], float), expected) < 3e-3


async def test_real_models_give_their_librarys_answers_by_default():
    texts = [*sentences(12), " ".join(sentences(40)), "", "Ünïcödé 文字 🙂"]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    async with loaded(gr.Embedder(name)) as embedder:
        assert embedder.info.backend == "native"
        vectors = np.stack(await asyncio.gather(*map(embedder.embed, texts)))
    assert error(vectors, SentenceTransformer(name).encode(texts, batch_size=1)) < 3e-3
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    async with loaded(gr.Reranker(name)) as reranker:
        scores = await reranker.score(texts[0], texts)
    expected = CrossEncoder(name).predict([(texts[0], text) for text in texts], batch_size=1)
    np.testing.assert_allclose(scores, expected, atol=0.02)
