"""On a GPU, emulated here, texts run end to end and get the answers that padded ones do."""

import numpy as np
import pytest

import greenroom as gr
from encoders.checkpoints import TEXTS, classifier, transformer

PATH = "variable-length attention"


async def answers(kind, folder, dtype):
    texts = [*TEXTS, "red <pad> room"]
    async with gr.Engine() as engine:
        model = await engine.load("m", kind(folder, backend="torch", dtype=dtype))
        rows = await (model.embed(texts) if kind is gr.Embedder else model.score("red", texts))
        return rows, engine.stats().models["m"].fast_paths[PATH]


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
@pytest.mark.parametrize(("kind", "make"), [(gr.Embedder, transformer), (gr.Reranker, classifier)])
async def test_packed_texts_get_their_own_answers(gpu, family, kind, make, tmp_path):
    make(tmp_path, family)
    padded, why = await answers(kind, tmp_path, "float32")
    assert "needs float16" in why and not gpu["varlen"]
    packed, why = await answers(kind, tmp_path, "float16")
    assert why == "used" and gpu["varlen"]
    np.testing.assert_allclose(packed, padded, atol=0.02)


async def test_if_they_would_not_they_are_padded(gpu, tmp_path, monkeypatch):
    transformer(tmp_path)
    padded, _ = await answers(gr.Embedder, tmp_path, "float32")
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", lambda query, *_, **o: query)
    rows, why = await answers(gr.Embedder, tmp_path, "float16")
    assert "off by" in why
    np.testing.assert_allclose(rows, padded, atol=0.02)
