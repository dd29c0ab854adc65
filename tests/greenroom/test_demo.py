"""The demo, on the real MiniLM."""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import greenroom as gr
from greenroom.cli.main import main
from greenroom.tools.demo import show, workload


@pytest.fixture(scope="module")
def minilm():
    try:
        workload.fetch("tokenizer.json")
        return workload.fetch("onnx/model.onnx")
    except workload.DownloadError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


def test_the_demo_prints_each_way_and_an_explanation(minilm, capsys):
    assert main(["demo", "--sentences", "32", "--callers", "16"]) == 0
    printed = capsys.readouterr().out
    table = {
        name: re.search(rf"{name} +\d+ +\d+ +\d+ +([\d.]+) +(\d+)%$", printed, re.M).groups()
        for name in [show.EMBEDDER, *workload.SCHEDULERS]
    }
    assert table[workload.NO_BATCHING] == ("1.0", "0")
    assert int(table[workload.BY_LENGTH][1]) <= 5 < int(table[workload.FIRST_COME][1])
    assert table[show.EMBEDDER][1] == "0" and "x the speed of ONNX Runtime" in printed
    assert re.search(r"Request 'gr.Embedder-\d+' to 'gr.Embedder': succeeded", printed)
    assert "Every way gave the same embeddings" in printed


async def test_padded_batches_give_what_the_runtime_gives_each_sentence_alone(minilm):
    texts = ["The cat sleeps.", "A kitten is taking a long nap on the sofa.", "Taxes rose again."]
    requests = workload.tokenize(texts)
    async with gr.Engine() as engine:
        model = await engine.load(
            "m", gr.OnnxModel(minilm), workload.config(workload.FIRST_COME, 1)
        )
        run = await workload.embed_all(engine, model, requests, callers=3)
    assert run.stats.batch_sizes == {3: 1} and run.stats.padding_share > 0
    session = onnxruntime.InferenceSession(minilm)
    for request, embedding in zip(requests, run.embeddings):
        alone = session.run(None, request)[0][0].mean(axis=0)
        np.testing.assert_allclose(embedding, alone / np.linalg.norm(alone), atol=1e-5)
    cat, kitten, taxes = run.embeddings
    assert cat @ kitten > cat @ taxes + 0.2


def test_the_sentences_have_a_long_tail(minilm):
    lengths = [request["input_ids"].size for request in workload.tokenize(workload.sentences(768))]
    assert len(lengths) == 768
    assert min(lengths) < 8 and max(lengths) > 5 * np.median(lengths)


@pytest.mark.parametrize("wrong", [0.02, np.nan])
def test_embeddings_that_differ_fail_the_demo(capsys, wrong):
    embeddings = {workload.NO_BATCHING: np.zeros(2), workload.BY_LENGTH: np.array([0, wrong])}
    assert show.check_agreement(embeddings) == 1
    assert "differ" in capsys.readouterr().err


def test_a_model_that_cannot_be_had_is_explained(tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "greenroom", "demo"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Could not download onnx/model.onnx" in done.stderr and "Traceback" not in done.stderr


def test_a_missing_extra_and_a_bad_count_are_explained(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert main(["demo"]) == 1
    assert "'demo' extra" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["demo", "--callers", "0"])
    assert "1 or more" in capsys.readouterr().err
