"""An encoder gives its own library's answer, or is refused."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import greenroom as gr
from encoders.checkpoints import (
    CONFIGS,
    MAX_TOKENS,
    TEXTS,
    classifier,
    edit,
    embedder,
    loaded,
    text,
    transformer,
)
from greenroom.backends.encoder.files import checkpoint_kind
from greenroom.backends.encoder.native.families import FAMILIES

BACKENDS = "torch", "auto"
TEMPLATE = "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}yes no"


def close(got, expected):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, atol=3e-5, rtol=1e-4)


def runs_on(model):
    return "native" if model.info.architecture in FAMILIES else "torch"


async def embeds_alike(folder, texts=TEXTS, prompt=None):
    expected = SentenceTransformer(str(folder)).encode(texts, prompt_name=prompt, batch_size=1)
    for backend in BACKENDS:
        async with loaded(gr.Embedder(folder, dtype="float32", backend=backend)) as model:
            assert model.info.backend == backend.replace("auto", runs_on(model))
            close(await model.embed(texts, prompt=prompt), expected)
            close(await model.embed(texts[1], prompt=prompt), expected[1])


async def scores_alike(folder, query="green room", documents=TEXTS):
    pairs = [(query, document) for document in documents]
    expected = CrossEncoder(str(folder)).predict(pairs, batch_size=1)
    for backend in BACKENDS:
        async with loaded(gr.Reranker(folder, dtype="float32", backend=backend)) as model:
            assert model.info.backend == backend.replace("auto", runs_on(model))
            close(await model.score(query, documents), expected)


@pytest.mark.parametrize("family", CONFIGS)
async def test_each_architecture_embeds_as_sentence_transformers_does(tmp_path, family):
    await embeds_alike(transformer(tmp_path, family))


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "distilbert", "qwen3"])
async def test_each_architecture_scores_as_a_cross_encoder_does(tmp_path, family):
    await scores_alike(classifier(tmp_path, family))


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_mode_with_and_without_the_prompt(tmp_path, include_prompt):
    pooling = modules.Pooling(48, modules.Pooling.POOLING_MODES, include_prompt)
    prompts = {"query": "query here ", "other": "document "}
    folder = embedder(tmp_path, pooling, prompts=prompts, default_prompt_name="other")
    await embeds_alike(folder, TEXTS[1:], "query")
    await embeds_alike(folder, TEXTS[1:])


async def test_the_flags_of_older_checkpoints_choose_the_pooling_and_the_length(tmp_path):
    folder = embedder(tmp_path)
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(flags | {"word_embedding_dimension": 48})
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 9, "do_lower_case": true}'
    )
    await embeds_alike(folder)


async def test_the_layers_after_pooling_and_truncate_dim_apply(tmp_path):
    folder = embedder(
        tmp_path,
        modules.Pooling(48),
        modules.Dense(48, 20),
        modules.Dropout(),
        modules.Dense(20, 20, False, torch.nn.GELU(), use_residual=True),
        modules.Dense(20, 12, activation_function=None, use_residual=True),
        modules.LayerNorm(12),
        modules.Normalize(),
        truncate_dim=5,
    )
    await embeds_alike(folder)
    reference = SentenceTransformer(str(folder))
    async with loaded(gr.Embedder(folder, dtype="float32")) as model:
        assert (model.info.dimensions, model.info.max_dimensions) == (5, 12)
        close(await model.embed(TEXTS, dimensions=9), reference.encode(TEXTS, truncate_dim=9))
        expected = reference.encode(TEXTS, normalize_embeddings=True)
        close(await model.embed(TEXTS, normalize=True), expected)


async def test_processing_kwargs_apply(tmp_path):
    processing = {"text": {"max_length": 7, "add_special_tokens": False}}
    await embeds_alike(embedder(tmp_path, reading={"processing_kwargs": processing}), TEXTS[1:])


async def test_a_tokenizer_that_cuts_on_the_left_keeps_the_end(tmp_path):
    await embeds_alike(transformer(tmp_path, tokenizing={"truncation_side": "left"}))


async def test_a_chat_template_applies_and_its_end_survives_a_cut(tmp_path):
    base = transformer(
        tmp_path / "base", "qwen3", tf.AutoModelForCausalLM, {"chat_template": TEMPLATE}
    )
    await embeds_alike(base)
    await scores_alike(base)
    pooling = modules.Pooling(48, "lasttoken")
    await embeds_alike(embedder(tmp_path, pooling, base=base, prompts={"q": "wait"}), prompt="q")


async def test_a_lora_adapter_is_merged(tmp_path):
    base = transformer(tmp_path / "base")
    model = SentenceTransformer(base)
    model.add_adapter(peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    assert np.abs(model.encode(TEXTS) - SentenceTransformer(base).encode(TEXTS)).max() > 0.01
    await embeds_alike(tmp_path / "tuned")


async def test_a_saved_cross_encoder_keeps_its_activation_and_its_prompt(tmp_path):
    options = {"prompts": {"q": "query "}, "default_prompt_name": "q"}
    model = CrossEncoder(classifier(tmp_path / "base"), activation_fn=torch.nn.Tanh(), **options)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    await scores_alike(tmp_path / "saved")
    logits = model.predict([("a", t) for t in TEXTS], activation_fn=torch.nn.Identity())
    async with loaded(gr.Reranker(tmp_path / "saved", dtype="float32")) as reranker:
        close(await reranker.score("a", TEXTS, raw_scores=True), logits)


@pytest.mark.parametrize("words", [22, 23, 30, 400])
async def test_a_pair_shares_the_length_as_the_tokenizer_does(tmp_path, words):
    documents = [text(n, seed=1) for n in (3, 22, 23, 24, 29, 30, 31, 399, 400, 401, 5000)]
    await scores_alike(classifier(tmp_path), text(words), documents)


@pytest.mark.parametrize(
    ("family", "labels", "problem"),
    [
        ("distilbert", 3, None),
        ("bert", 3, "multi_label_classification"),
        ("xlm-roberta", 1, "regression"),
        ("modernbert", 1, None),
    ],
)
async def test_a_classifier_equals_the_pipeline(tmp_path, family, labels, problem):
    folder = classifier(tmp_path, family, labels, problem_type=problem)
    pipeline = tf.pipeline("text-classification", folder, top_k=None, truncation=True)
    expected = pipeline([*TEXTS, {"text": "red", "text_pair": "blue room"}])
    async with loaded(gr.Classifier(folder, dtype="float32")) as model:
        results = await model.classify([*TEXTS, ("red", "blue room")])
        assert await model.classify(TEXTS[3]) == pytest.approx(results[3], abs=1e-5)
    for result, wanted in zip(results, expected, strict=True):
        assert list(result) == [entry["label"] for entry in wanted]
        assert list(result.values()) == pytest.approx([e["score"] for e in wanted], abs=3e-5)


async def test_texts_with_few_tokens_for_their_size_are_read_far_enough(tmp_path):
    folder, blob = transformer(tmp_path), "x" * 30_000
    await embeds_alike(folder, [blob, f"{blob} red {blob} green", f"{blob} {text(400)}"])
    async with loaded(gr.Embedder(folder)) as model:
        with pytest.raises(gr.InvalidRequest, match="next to no tokens in 1,048,576 characters"):
            await model.embed("x" * 2**20 + " red")
        # Nothing past the start is read, or the tokenizer would stumble on the surrogate.
        start = text(MAX_TOKENS * 10)
        close(await model.embed(f"{start}\ud800{start * 10_000}"), await model.embed(start))


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("sentence_bert_config.json", {"query_length": 8}, "query_length=8"),
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, "config_args"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"truncation": False}}},
            "truncation=False",
        ),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method": "get_text_features"}}},
            "modality_config",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "mine.Swish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"num_hidden_layers": 3}, "lacks"),
    ],
)
async def test_a_setting_that_cannot_be_applied_is_refused_by_name(tmp_path, file, changes, named):
    folder = embedder(tmp_path, modules.Pooling(48), modules.Dense(48, 8))
    edit(folder / file, **changes)
    for backend in BACKENDS:
        with pytest.raises((gr.ConfigError, gr.ModelError), match=named):
            async with loaded(gr.Embedder(folder, backend=backend)):
                pass


async def test_a_checkpoint_tells_its_kind_and_is_refused_as_another(tmp_path):
    folders = {
        "embedder": transformer(tmp_path / "embedder"),
        "reranker": classifier(tmp_path / "reranker"),
        "classifier": classifier(tmp_path / "classifier", labels=2),
        "llm": transformer(tmp_path / "llm", "qwen3", tf.AutoModelForCausalLM),
    }
    assert [checkpoint_kind(folder) for folder in folders.values()] == list(folders)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=r"BertModel.*use gr\.Embedder"):
            await engine.load("m", gr.Reranker(folders["embedder"]))
        with pytest.raises(gr.ConfigError, match=r"2 scores.*Use gr\.Classifier"):
            await engine.load("m", gr.Reranker(folders["classifier"]))
        with pytest.raises(gr.ConfigError, match="no folder or Hugging Face model"):
            await engine.load("m", gr.Embedder(tmp_path / "absent"))
