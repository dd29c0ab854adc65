"""LangChain and LlamaIndex against `greenroom serve` with three real models.

`make test-frameworks` runs this, in a venv that has the frameworks and not greenroom.
"""

import os
import subprocess
from importlib.resources import files
from pathlib import Path

import cohere
import httpx
import numpy as np
import openai
import pytest
from langchain_cohere import CohereRerank as LangChainRerank
from langchain_core.documents import Document
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.cohere_rerank import CohereRerank
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", DO_NOT_TRACK="1")

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERY = "What is the capital of France?"
TEXTS = ["Bananas are yellow.", "Paris is the capital of France.", "Rome is in Italy."]


@pytest.fixture(scope="module")
def url():
    greenroom = Path(__file__).parents[2] / ".venv/bin/greenroom"
    command = [greenroom, "serve", EMBEDDER, RERANKER, CHAT, "--no-grpc", "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(line.split()[1] for line in server.stdout if line.startswith("HTTP"))
        finally:
            server.kill()


def check_vectors(url, query, documents):
    expected = httpx.post(f"{url}/embed", json={"inputs": [QUERY, *TEXTS]}, timeout=60).json()
    np.testing.assert_allclose([query, *documents], expected, atol=1e-4)
    assert np.argmax(np.dot(documents, query)) == 1


def test_langchain_embeds(url):
    client = OpenAIEmbeddings(
        model=EMBEDDER, base_url=f"{url}/v1", api_key="k", check_embedding_ctx_length=False
    )
    check_vectors(url, client.embed_query(QUERY), client.embed_documents(TEXTS))


def test_langchains_token_ids_are_refused_with_the_remedy(url, monkeypatch):
    # LlamaIndex ships tiktoken's tables, which tiktoken would otherwise download.
    tables = files("llama_index.core") / "_static/tiktoken_cache"
    assert tables.is_dir()
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tables))
    client = OpenAIEmbeddings(model=EMBEDDER, base_url=f"{url}/v1", api_key="k")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embed_documents(TEXTS)


def test_langchain_reranks(url):
    client = LangChainRerank(client=cohere.ClientV2("k", base_url=url), model=RERANKER, top_n=2)
    best, second = client.compress_documents(list(map(Document, TEXTS)), QUERY)
    assert best.page_content == TEXTS[1]
    assert 1 > best.metadata["relevance_score"] > 0.9 > second.metadata["relevance_score"] > 0


def test_langchain_chats_and_knows_a_prompt_that_is_too_long(url):
    chat = ChatOpenAI(model=CHAT, base_url=f"{url}/v1", api_key="k", temperature=0, max_tokens=12)
    assert "Paris" in (text := chat.invoke(QUERY).content)
    assert "".join(chunk.content for chunk in chat.stream(QUERY)) == text
    with pytest.raises(ContextOverflowError):
        chat.invoke("word " * 9000)


def test_llamaindex_embeds_through_both_protocols(url):
    for client in (
        OpenAILikeEmbedding(model_name=EMBEDDER, api_base=f"{url}/v1", api_key="k"),
        TextEmbeddingsInference(model_name=EMBEDDER, base_url=url),
    ):
        query, documents = client.get_query_embedding(QUERY), client.get_text_embedding_batch(TEXTS)
        check_vectors(url, query, documents)


def test_llamaindex_reranks_through_both_protocols(url):
    for client in (
        CohereRerank(model=RERANKER, base_url=url, api_key="k", top_n=1),
        TextEmbeddingInference(base_url=url, top_n=1),
    ):
        nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
        (best,) = client.postprocess_nodes(nodes, query_str=QUERY)
        assert (best.text, 0.9 < best.score < 1) == (TEXTS[1], True)
