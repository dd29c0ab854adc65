"""Embedders, rerankers and classifiers behind a mounted app, with their real clients."""

import asyncio
import json
from types import SimpleNamespace

import cohere
import httpx
import numpy as np
import openai
import pytest
import pytest_asyncio
from fastapi import FastAPI
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import nn
from transformers import pipeline

import greenroom as gr
from encoders import checkpoints
from serving.live import direct, listening

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUERY = "red room"
TEXTS = ["green", "wait here", checkpoints.text(9), checkpoints.text(400)]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    embedder = str(checkpoints.embedder(folder / "e", prompts={"query": "query "}))
    reranker = checkpoints.classifier(folder / "r")
    classifier = checkpoints.classifier(folder / "c", labels=3)
    pairs, scorer = [(QUERY, text) for text in TEXTS], CrossEncoder(reranker)
    async with gr.Engine() as engine:
        await engine.load("org/embed", gr.Embedder(embedder, threads=1))
        await engine.load("rerank", gr.Reranker(reranker, threads=1))
        await engine.load("mood", gr.Classifier(classifier, threads=1))
        (host := FastAPI()).mount("/ai", gr.inference_app(engine, api_key="k"))
        async with listening(host) as address:
            url, key = f"http://{address}/ai", {"authorization": "Bearer k"}
            async with httpx.AsyncClient(base_url=url, headers=key) as http:
                yield SimpleNamespace(
                    engine=engine,
                    url=url,
                    http=http,
                    embedder=SentenceTransformer(embedder),
                    scores=scorer.predict(pairs),
                    logits=scorer.predict(pairs, activation_fn=nn.Identity()),
                    classify=pipeline("text-classification", classifier, top_k=None),
                )


async def test_openais_client_gets_vectors_true_usage_and_an_id_to_explain(served):
    async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="k") as client:
        create = client.embeddings.create
        for encoding in {}, {"encoding_format": "float"}:
            reply = await create(model="org/embed", input=TEXTS, user="u", **encoding)
            close([row.embedding for row in reply.data], served.embedder.encode(TEXTS))
        tokens = served.embedder.tokenizer(TEXTS, truncation=True)["input_ids"]
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
        assert served.engine.explain(reply._request_id).outcome == "succeeded"

        extra = {"prompt_name": "query"}
        (row,) = (await create(model="org/embed", input=QUERY, dimensions=8, extra_body=extra)).data
        options = {"prompt_name": "query", "truncate_dim": 8, "normalize_embeddings": True}
        close(row.embedding, served.embedder.encode(QUERY, **options))

        with pytest.raises(openai.BadRequestError) as caught:
            await create(model="org/embed", input=TEXTS, extra_body={"truncate": False})
        assert caught.value.code == "context_length_exceeded"
        assert [model.id async for model in client.models.list()] == ["mood", "org/embed", "rerank"]


async def test_coheres_two_clients_rerank(served):
    best = np.argsort(-served.scores)[:3].tolist()
    call, where = {"model": "rerank", "query": QUERY, "top_n": 3}, {"base_url": served.url}
    async with httpx.AsyncClient() as http:
        first = cohere.AsyncClient("k", httpx_client=http, **where)
        second = cohere.AsyncClientV2("k", httpx_client=http, **where)
        documents = [{"text": text} for text in TEXTS]
        old = await first.rerank(**call, documents=documents, return_documents=True)
        new = await second.rerank(**call, documents=TEXTS, max_tokens_per_doc=4096)
        with pytest.raises(cohere.BadRequestError) as caught:
            await second.rerank(**call, documents=TEXTS, max_tokens_per_doc=5)
    assert "max_tokens_per_doc" in caught.value.body["message"]
    for reply in old, new:
        assert [result.index for result in reply.results] == best
        close([result.relevance_score for result in reply.results], served.scores[best])
        assert served.engine.explain(reply.id).outcome == "succeeded"
    assert [result.document.text for result in old.results] == [TEXTS[at] for at in best]
    assert new.meta.tokens.input_tokens > checkpoints.MAX_TOKENS


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/models/rerank/v2/rerank", "/"])
async def test_teis_rerank(served, path):
    order, sent = np.argsort(-served.logits).tolist(), {"query": QUERY, "texts": TEXTS}
    ranks = (await served.http.post(path, json=sent | {"truncate": None})).json()
    assert [(rank["index"], set(rank)) for rank in ranks] == [
        (n, {"index", "score"}) for n in order
    ]
    close([rank["score"] for rank in ranks], served.scores[order])
    sent |= {"raw_scores": True, "return_text": True}
    ranks = (await served.http.post(path, json=sent)).json()
    assert [rank["text"] for rank in ranks] == [TEXTS[at] for at in order]
    close([rank["score"] for rank in ranks], served.logits[order])


async def test_huggingface_hubs_client(served):
    def talk():
        where = {"model": f"{served.url}/models/org/embed", "provider": "hf-inference"}
        embedder = InferenceClient(**where, token="k")
        close(embedder.feature_extraction(TEXTS), served.embedder.encode(TEXTS))
        left = embedder.feature_extraction(TEXTS[-1], truncate=True, truncation_direction="left")
        end = " ".join(TEXTS[-1].split()[2 - checkpoints.MAX_TOKENS :])
        close(left, served.embedder.encode([end]))
        short = embedder.feature_extraction(QUERY, dimensions=8, normalize=False)
        close(short, served.embedder.encode([QUERY])[:, :8])
        info = embedder.get_endpoint_info()
        assert info["model_type"] == {"embedding": {"pooling": "mean"}}
        assert info["max_input_length"] == checkpoints.MAX_TOKENS and embedder.health_check()

        classifier = InferenceClient(f"{served.url}/models/mood", token="k")
        labels, (expected,) = classifier.text_classification(QUERY, top_k=2), served.classify(QUERY)
        assert [each.label for each in labels] == [each["label"] for each in expected[:2]]
        close([each.score for each in labels], [each["score"] for each in expected[:2]])

    await asyncio.to_thread(talk)


async def test_predict_tells_a_text_a_pair_and_a_batch_apart(served):
    async def scores(inputs):
        reply = (await served.http.post("/predict", json={"inputs": inputs})).json()
        return np.vectorize(lambda each: each["score"])(reply)

    alone, paired = (
        [each["score"] for each in labels]
        for labels in served.classify(["red", {"text": "red", "text_pair": "room"}])
    )
    for inputs, expected in [
        ("red", alone),
        (["red", "room"], paired),
        ([["red"], ["red", "room"]], [alone, paired]),
    ]:
        actual = await scores(inputs)
        assert actual.shape == np.shape(expected)
        close(actual, expected)


async def test_info_and_health(served):
    assert (await served.http.get("/info")).json()["served_model_name"] == "org/embed"
    kind = (await served.http.get("/models/mood/info")).json()["model_type"]
    assert kind["classifier"]["label2id"] == {"LABEL_0": 0, "LABEL_1": 1, "LABEL_2": 2}
    keyless = {"authorization": ""}
    assert (await served.http.get("/health", headers=keyless)).status_code == 200
    assert (await served.http.get("/info", headers=keyless)).status_code == 401


async def test_kserves_generate_route_serves_each_kind(served):
    async def generate(model, **inputs):
        sent = {"text_input": QUERY} | inputs
        return (await served.http.post(f"/v2/models/{model}/generate", json=sent)).json()

    close((await generate("org/embed"))["output"], served.embedder.encode(QUERY))
    close((await generate("rerank", documents=TEXTS))["output"], served.scores)
    assert "two BYTES inputs" in (await generate("rerank"))["error"]
    best = served.classify(QUERY)[0][0]["label"]
    assert (await generate("mood"))["text_output"].startswith(f'{{"{best}":')


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/v1/embeddings", {"model": "org/embed", "input": TEXTS}),
        ("/embed", {"inputs": QUERY}),
        ("/predict", {"inputs": QUERY}),
        ("/rerank", {"query": QUERY, "texts": TEXTS}),
        ("/v2/rerank", {"query": QUERY, "documents": TEXTS}),
    ],
)
async def test_a_priority_reaches_the_models_queue(served, path, sent, tmp_path):
    reply = await served.http.post(path, json=sent | {"priority": 3})
    served.engine.save_trace(file := tmp_path / "trace.json")
    requests = json.loads(file.read_bytes())["requests"]
    assert [r["level"] for r in requests if r.get("id") == reply.headers["x-request-id"]] == [3]


@pytest.mark.parametrize(
    ("path", "sent", "status", "words"),
    [
        ("/embed", {"inputs": []}, 400, "1 to 2048"),
        ("/embed", {"inputs": [""] * 2049}, 400, "1 to 2048"),
        ("/embed", {"inputs": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ("/embed", {"inputs": "a" * (2**20 + 1)}, 413, "max_prompt_length"),
        ("/embed", {"inputs": "a", "prompt_name": "other"}, 400, "prompt_name must be one of"),
        ("/embed", {"inputs": "a", "dimensions": 49}, 400, "1 to 48"),
        ("/embed", {"inputs": "a", "normalise": True}, 400, "normalise"),
        ("/embed", {"inputs": "a", "model": "mood"}, 400, "needs a gr.Embedder"),
        ("/embed", {"inputs": "a", "model": "absent"}, 404, "No model named"),
        ("/embed", {"inputs": TEXTS, "truncate": False}, 400, "Text 3 of the list"),
        ("/", {"inputs": "a"}, 400, "['org/embed', 'mood'] all serve"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 400, "a pair"),
        ("/predict", {"inputs": ["a", ["b"]]}, 400, "a pair"),
        ("/predict", {"inputs": []}, 400, "1 to 2048"),
        ("/rerank", {"query": "a"}, 400, "texts"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "title"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "max_chunks_per_doc": 9}, 400, "chunks"),
    ],
)
async def test_a_bad_request_says_why(served, path, sent, status, words):
    reply = await served.http.post(path, json=sent)
    assert (reply.status_code, reply.json()["error_type"]) == (status, "Validation")
    assert words in reply.json()["error"]


async def test_a_route_with_no_model_of_its_kind_says_so():
    async with gr.Engine() as engine, direct(engine) as client:
        reply = await client.post("/rerank", json={"query": "a", "texts": ["b"]})
    assert (reply.status_code, reply.json()["error"]) == (404, "No gr.Reranker is loaded.")
